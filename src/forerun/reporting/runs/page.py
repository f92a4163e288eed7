"""The sections of the page of runs."""

from collections.abc import Iterator, Sequence

from forerun.console.quantities import duration, format_memory, format_seconds
from forerun.reporting.pages.parts import (
    Bar,
    Bars,
    Figure,
    Page,
    Part,
    Passages,
    Section,
    Table,
    Tiles,
)
from forerun.reporting.pages.scales import short
from forerun.reporting.runs.curves import Curves, title_of
from forerun.reporting.runs.reading import BASELINES, Run, differing_settings
from forerun.training.attempt_log import Attempt

_PHASES = {
    "data": ("waiting for data", 5),
    "forward": ("forward", 0),
    "backward": ("backward", 4),
    "exchange": ("exchange", 1),
    "update": ("update", 2),
    "evaluation": ("evaluation", 6),
    "saving": ("saving", 3),
    "other": ("other", 7),
}
_CLOCKS = {
    "cuda": "On CUDA these are the GPU's times, so it waits for data only when it has run dry.",
    "mps": "On MPS these are the host's times: work is booked where the host waits for it.",
    "xla": "On XLA these are the host's times: work is booked where the host waits for it.",
}
_STATUS = {"unfinished": "running, or killed"}
_MOST_ATTEMPTS = 200


def runs_page(runs: Sequence[Run]) -> Page:
    curves, is_alone = Curves(runs), len(runs) == 1
    settings = Section("Settings", list(_settings(runs[0]) if is_alone else _differences(runs)))
    sections = [
        Section("", [_headline(runs[0]) if is_alone else _comparison(runs), *curves.quality()]),
        Section("Filled-in masks", list(_passages(runs))),
        Section("Speed", [*curves.throughput(), *_phases(runs), *_predictions(runs)]),
        Section("Schedules", list(curves.schedules())),
        Section("Restarts", list(_restarts(runs))),
    ]
    sections.insert(len(sections) if is_alone else 1, settings)
    subtitle = _describe(runs[0]) if is_alone else ", ".join(run.name for run in runs)
    if any(run.is_thinned for run in runs):
        subtitle += " · a long log is shown by a sample of its lines"
    title = runs[0].name if is_alone else f"{len(runs)} runs"
    return Page(title, subtitle, sections, curves.axes if any(run.metrics for run in runs) else ())


def _describe(run: Run) -> str:
    layers, width, device, ranks, precision = map(
        run.settings.get,
        ("model.num_hidden_layers", "model.hidden_size", "device", "ranks", "precision"),
    )
    facts = [
        run.kind.title,
        f"{layers} layers of width {width}" if layers else "",
        f"{precision} " * (precision not in (None, "auto"))
        + (f"on {device}" if ranks == 1 else f"on {ranks} ranks of {device}"),
        _STATUS.get(run.status, run.status),
    ]
    if run.attempts and run.attempts[-1].cause:
        facts[-1] += f": {run.attempts[-1].cause}"
    return " · ".join(filter(None, facts))


def _headline(run: Run) -> Tiles:
    scores, totals, unit = run.scores, run.totals, run.kind.unit

    first = run.attempts[0] if run.attempts else None
    setup = (
        f"; {duration(first.seconds)} to start"
        if first and not first.step and first.seconds >= 1
        else ""
    )

    def score(key: str) -> Figure:
        baseline, name = BASELINES.get(key, ("", ""))
        remark = f"{name}: {_score(baseline, scores[baseline])}" if baseline in scores else ""
        when = "" if run.summary else f" at step {run.evaluations[-1]['step']:,}"
        return Figure(title_of(key) + when, _score(key, scores[key]), remark)

    return Tiles(
        [
            *(score(key) for key in run.kind.scores if key in scores),
            Figure("Time", duration(totals["seconds"]), f"{totals['step']:,} steps{setup}"),
            Figure(unit.capitalize(), short(totals["tokens"]), f"{short(_rate(run))} a second"),
        ]
    )


def _comparison(runs: Sequence[Run]) -> Table:
    keys = dict.fromkeys(key for run in runs for key in run.kind.scores if key in run.scores)
    rows = [
        [
            *(run.name, _STATUS.get(run.status, run.status)),
            *(
                _score(key, run.scores[key]) if key in run.kind.scores and key in run.scores else ""
                for key in keys
            ),
            *(duration(run.totals["seconds"]), f"{run.totals['step']:,}"),
            f"{short(run.totals['tokens'])} {run.kind.unit}",
            f"{short(_rate(run))}/s",
        ]
        for run in runs
    ]
    header = ["Run", "State", *map(title_of, keys), "Time", "Steps", "Trained on", "Speed"]
    return Table("", header, rows, "<<>")


def _passages(runs: Sequence[Run]) -> Iterator[Passages]:
    note = (
        "From the evaluation text. Green: the model's first guess was the hidden token. Orange: it "
        "guessed what is struck out. Point at a mask, or tap it, for the five likeliest."
    )
    shown = [run for run in runs if run.passages]
    for run in shown:
        whose, count = ("At", None) if len(runs) == 1 else (f"{run.name} at", 2)
        title = f"{whose} step {run.passages_step:,}"
        yield Passages(title, run.passages[:count], note if run is shown[-1] else "")


def _phases(runs: Sequence[Run]) -> Iterator[Part]:
    timed = [run for run in runs if run.timed.get("step") and sum(run.phase_seconds.values()) > 0]
    if not timed:
        return
    phases = [key for key in _PHASES if any(key in run.phase_seconds for run in timed)]
    bars = []
    for run in timed:
        steps, total = run.timed["step"], sum(run.phase_seconds.values())
        seconds = {_PHASES[key][0]: run.phase_seconds.get(key, 0) for key in phases}
        mean = {name: each / steps for name, each in seconds.items()}
        bars.append(Bar(run.name, mean, format_seconds(total / steps)))
    notes = ["The mean over the run, on the first rank."]
    if "exchange" in phases:
        notes.append("Exchange is the part that computing does not hide.")
    if any(run.command == "dlrm" for run in timed):
        notes.append("A DLRM updates within its forward pass.")
    notes += dict.fromkeys(_CLOCKS.get(str(run.settings.get("device")), "") for run in timed)
    colours = dict(_PHASES[key] for key in phases)
    yield Bars("Where a step's time goes", colours, bars, " ".join(notes))
    rows = [[name, *(f"{bar.amounts[name] / bar.total:.1%}" for bar in bars)] for name in colours]
    yield Table("As shares", ["Phase", *(bar.name for bar in bars)], rows, "<>", is_folded=True)


def _predictions(runs: Sequence[Run]) -> Iterator[Table]:
    rows = [
        [run.name, title, shown(predicted), shown(measured), f"{predicted / measured - 1:+.1%}"]
        for run in runs
        for key, title, shown in (
            ("step_seconds", "a step", format_seconds),
            ("memory_bytes", "peak memory", lambda size: format_memory(int(size))),
        )
        if (predicted := run.timed.get(f"predicted.{key}"))
        and (measured := run.timed.get(f"measured.{key}"))
    ]
    if rows:
        header = "Run", "Figure", "Predicted", "Measured", "Error"
        note = "The step is measured without evaluations, saving and the first few steps."
        yield Table("Predicted against measured", header, rows, "<<>", note)


def _restarts(runs: Sequence[Run]) -> Iterator[Table]:
    for run in runs:
        if len(attempts := run.attempts) > 1:
            numbers = range(len(attempts))[-_MOST_ATTEMPTS:]
            rows = [_attempt_row(attempts, number) for number in numbers]
            header = "#", "Started (UTC)", "By", "Ranks", "From step", "To step", "Ending"
            note = "Of an attempt that was killed, the last step is the last that it logged."
            has_deaths = any(each.ending is None for each in attempts[:-1])
            yield Table(run.name * (len(runs) > 1), header, rows, "><<>>><", note * has_deaths)


def _attempt_row(attempts: Sequence[Attempt], number: int) -> list[str]:
    attempt = attempts[number]
    ending = attempt.ending or (_STATUS["unfinished"] if attempt is attempts[-1] else "killed")
    return [
        str(number + 1),
        attempt.started_at[:19].replace("T", " "),
        "the launcher" if attempt.launcher_restarts else "a command",
        *(f"{attempt.ranks:,}", f"{attempt.step:,}"),
        "" if attempt.last_step is None else f"{attempt.last_step:,}",
        f"{ending}: {attempt.cause}" if attempt.cause else ending,
    ]


def _settings(run: Run) -> Iterator[Table]:
    rows = [[name, _setting(value)] for name, value in run.settings.items()]
    given = [row for row in rows if row[0].partition(".")[0] in run.given]
    yield Table("As given", ("Setting", "Value"), given)
    yield Table("With all defaults and choices", ("Setting", "Value"), rows, is_folded=True)


def _differences(runs: Sequence[Run]) -> Iterator[Table]:
    rows = [[name, *map(_setting, values)] for name, values in differing_settings(runs).items()]
    title = "Those that differ" if rows else "None differs"
    yield Table(title, ["Setting", *(run.name for run in runs)] if rows else [], rows)


def _setting(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting, value)) or "–"
    return "–" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _score(key: str, value: float) -> str:
    if key.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:.3f}" if abs(value) >= 1 else f"{value:.4f}"


def _rate(run: Run) -> float:
    return run.totals["tokens"] / max(run.totals["seconds"], 1e-3)
