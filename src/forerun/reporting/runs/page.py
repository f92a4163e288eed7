"""The page of one run or of several: its tables, and its charts of whatever the runs logged."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from forerun.console.quantities import duration, format_memory, format_mfu, format_seconds
from forerun.reporting.pages.parts import (
    Bar,
    Bars,
    Chart,
    ChartLine,
    Figure,
    Level,
    Page,
    Part,
    Passages,
    Section,
    Table,
    Tiles,
)
from forerun.reporting.pages.render import short, time_unit
from forerun.reporting.runs.clicks import calibration_tables, id_tables
from forerun.reporting.runs.data import BASELINES, KINDS, RunData, differing_settings
from forerun.reporting.runs.details import evaluation_details
from forerun.training.attempt_log import Attempt
from forerun.training.logs import Figures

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
_MAX_ATTEMPTS = 200
_MAX_POINTS, _MAX_SPEEDS, _MAX_CHARTS = 300, 100, 24
_TOTALS = "step", "tokens", "seconds"
_TITLES = {
    "masked_lm_loss": "Masked-LM loss",
    "masked_lm_accuracy": "Masked-LM accuracy",
    "masked_lm_prob": "Mask rate",
    "auc": "AUC",
    "user_auc": "AUC per user",
    "calibration": "Predicted over observed clicks",
    "ndcg_at_10": "nDCG@10",
    "mrr_at_10": "MRR@10",
    "recall_at_10": "Recall@10",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "random_ltd": "Tokens kept by token dropping",
    "batch_size": "Examples in a batch",
    "batch_tokens": "Tokens in a batch",
}
_MASKS_DIFFER = (
    "The training loss is at the training mask rate, with any dropout and pair loss, and may be "
    "estimated from a sample of the vocabulary, so it is not comparable with the evaluation's."
)


def runs_page(runs: Sequence[RunData]) -> Page:
    curves, is_alone = Curves(runs), len(runs) == 1
    settings = Section("Settings", list(_settings(runs[0]) if is_alone else _differences(runs)))
    sections = [
        Section("", [_headline(runs[0]) if is_alone else _comparison(runs), *curves.quality()]),
        Section("What it gets right and wrong", list(evaluation_details(runs))),
        Section("Inputs", list(_inputs(runs))),
        Section("Calibration", list(calibration_tables(runs))),
        Section("New and rare ids", list(id_tables(runs))),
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


def _describe(run: RunData) -> str:
    layers, width, device, ranks, precision = map(
        run.settings.get,
        ("model.num_hidden_layers", "model.hidden_size", "device", "ranks", "precision"),
    )
    where = f"on {device}" if ranks == 1 else f"on {ranks} ranks of {device}"
    facts = [
        run.kind.title,
        f"from {run.base}" if run.base else "",
        f"{layers} layers of width {width}" if layers else "",
        where if precision in (None, "auto") else f"{precision} {where}",
        _STATUS.get(run.status, run.status),
    ]
    if run.attempts and run.attempts[-1].cause:
        facts[-1] += f": {run.attempts[-1].cause}"
    return " · ".join(filter(None, facts))


def _headline(run: RunData) -> Tiles:
    scores, totals, unit = run.scores, run.totals, run.kind.unit

    setup = ""
    if run.attempts and not run.attempts[0].step and run.attempts[0].seconds >= 1:
        setup = f"; {duration(run.attempts[0].seconds)} to start"

    def score(key: str) -> Figure:
        baseline, name = BASELINES.get(key, ("", ""))
        remarks = [f"before training: {_score(key, run.before[key])}"] if key in run.before else []
        if baseline in scores:
            remarks.append(f"{name}: {_score(baseline, scores[baseline])}")
        when = "" if run.summary else f" at step {run.evaluations[-1]['step']:,}"
        return Figure(title_of(key) + when, _score(key, scores[key]), "; ".join(remarks))

    return Tiles(
        [
            *(score(key) for key in run.kind.scores if key in scores),
            Figure("Time", duration(totals["seconds"]), f"{totals['step']:,} steps{setup}"),
            Figure(unit.capitalize(), short(totals["tokens"]), f"{short(_speed(run))} a second"),
            *_step_speed(run),
        ]
    )


def _step_speed(run: RunData) -> Iterator[Figure]:
    """Yield the speed of the last attempt's training steps alone, and their MFU."""
    unit, timed = run.kind.unit, run.timed
    if speed := timed.get(f"{unit}_per_second"):
        yield Figure(f"{unit.capitalize()}/s", short(speed), "in the training steps alone")
    if mfu := timed.get("mfu"):
        text = format_mfu(mfu, timed.get("peak_flops_per_second", 0), run.peak_source)
        yield Figure("MFU", *text.split(maxsplit=1))


def _comparison(runs: Sequence[RunData]) -> Table:
    keys = dict.fromkeys(key for run in runs for key in run.kind.scores if key in run.scores)
    rows = []
    for run in runs:
        scored = run.scores.keys() & run.kind.scores
        row = [run.name, _STATUS.get(run.status, run.status)]
        row += [_change(run, key) if key in scored else "" for key in keys]
        row += [duration(run.totals["seconds"]), f"{run.totals['step']:,}"]
        row += [f"{short(run.totals['tokens'])} {run.kind.unit}", f"{short(_speed(run))}/s"]
        row.append(f"{run.timed['mfu']:.1%}" if "mfu" in run.timed else "")
        rows.append(row)
    header = ["Run", "State", *map(title_of, keys), "Time", "Steps", "Trained on", "Speed", "MFU"]
    return Table("", header, rows, "<<>")


def _change(run: RunData, key: str) -> str:
    before = f"{_score(key, run.before[key])} → " if key in run.before else ""
    return before + _score(key, run.scores[key])


def _inputs(runs: Sequence[RunData]) -> Iterator[Table]:
    header = "Input", "Share of the tokens", "Its tokens", "Repeats in an epoch", "Held-out loss"
    for run in filter(lambda run: run.inputs, runs):
        rows = []
        for name, each in run.inputs.items():
            share, tokens, repeats = (each.get(key, 0) for key in ("share", "tokens", "repeats"))
            loss = run.scores.get(f"masked_lm_loss/{name}")
            shown = "" if loss is None else _score("loss", loss)
            rows.append([name, f"{share:.1%}", short(tokens), f"{repeats:,.2f}", shown])
        yield Table(run.name if len(runs) > 1 else "", header, rows, "<>")


def _passages(runs: Sequence[RunData]) -> Iterator[Passages]:
    note = (
        "From the evaluation text. Green: the model's first guess was the hidden token. Orange: it "
        "guessed what is struck out. Point at a mask, or tap it, for the five likeliest."
    )
    shown = [run for run in runs if run.passages]
    for run in shown:
        whose, count = ("At", None) if len(runs) == 1 else (f"{run.name} at", 2)
        title = f"{whose} step {run.passages_step:,}"
        yield Passages(title, run.passages[:count], note if run is shown[-1] else "")


def _phases(runs: Sequence[RunData]) -> Iterator[Part]:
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


def _predictions(runs: Sequence[RunData]) -> Iterator[Table]:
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


def _restarts(runs: Sequence[RunData]) -> Iterator[Table]:
    for run in runs:
        if len(attempts := run.attempts) > 1:
            numbers = range(len(attempts))[-_MAX_ATTEMPTS:]
            rows = [_attempt_row(attempts, number) for number in numbers]
            header = "#", "Started (UTC)", "By", "Ranks", "From step", "To step", "Ending"
            was_killed = any(attempt.ending is None for attempt in attempts[:-1])
            note = "A killed attempt's last step is the last that it logged." if was_killed else ""
            yield Table(run.name if len(runs) > 1 else "", header, rows, "><<>>><", note)


def _attempt_row(attempts: Sequence[Attempt], number: int) -> list[str]:
    attempt = attempts[number]
    ending = attempt.ending or (_STATUS["unfinished"] if attempt is attempts[-1] else "killed")
    return [
        str(number + 1),
        attempt.started_at[:19].replace("T", " "),
        "the launcher" if attempt.launcher_restarts else "a command",
        f"{attempt.ranks:,}",
        f"{attempt.step:,}",
        "" if attempt.last_step is None else f"{attempt.last_step:,}",
        f"{ending}: {attempt.cause}" if attempt.cause else ending,
    ]


def _settings(run: RunData) -> Iterator[Table]:
    rows = [[name, _setting(value)] for name, value in run.settings.items()]
    given = [row for row in rows if row[0].partition(".")[0] in run.given]
    yield Table("As given", ("Setting", "Value"), given)
    yield Table("With all defaults and choices", ("Setting", "Value"), rows, is_folded=True)


def _differences(runs: Sequence[RunData]) -> Iterator[Table]:
    rows = [[name, *map(_setting, values)] for name, values in differing_settings(runs).items()]
    title = "Those that differ" if rows else "None differs"
    yield Table(title, ["Setting", *(run.name for run in runs)] if rows else [], rows)


def _setting(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting, value)) or "–"
    return "–" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _score(key: str, value: float) -> str:
    if key.endswith(("accuracy", "f1", "exact_match")):
        return f"{value:.1%}"
    return f"{value:.3f}" if abs(value) >= 1 else f"{value:.4f}"


def _speed(run: RunData) -> float:
    return run.totals["tokens"] / max(run.totals["seconds"], 1e-3)


def title_of(key: str) -> str:
    metric, _, input_name = key.partition("/")
    if input_name and metric == "masked_lm_loss":
        return f"{title_of(metric)} on {input_name}"
    words = key.replace("_", " ").replace(".", ": ")
    return _TITLES.get(key, words[:1].upper() + words[1:])


class Curves:
    """The charts of some runs. A run has the same colour in every chart."""

    def __init__(self, runs: Sequence[RunData]) -> None:
        self._runs = runs
        self._unit_seconds, clock = time_unit(max(1, *(run.totals["seconds"] for run in runs)))
        self.axes = clock, " or ".join(dict.fromkeys(run.kind.unit for run in runs)), "steps"

    def quality(self) -> Iterator[Chart]:
        commands = dict.fromkeys(run.command for run in self._runs)
        for command in commands:
            kind, runs = KINDS[command], [run for run in self._runs if run.command == command]
            prefix = f"{kind.title}: " if len(commands) > 1 else ""
            if lines := [line for run in runs for line in self._losses(run)]:
                note = _MASKS_DIFFER if command == "train" else ""
                title, levels = prefix + title_of(kind.loss), _levels(runs, kind.loss)
                yield Chart(title, lines, levels, note, is_main=True)
            shown = {"step", "loss", kind.loss, *(key for key, _ in BASELINES.values())}
            for key in _keys([line for run in runs for line in run.evaluations], but=shown):
                lines = [line for run in runs for line in self._evaluated(run, key, run.name)]
                if any(len(line.ys) > 1 for line in lines):
                    yield Chart(prefix + title_of(key), lines, _levels(runs, key))

    def throughput(self) -> Iterator[Chart]:
        for unit in dict.fromkeys(run.kind.unit for run in self._runs):
            runs = (run for run in self._runs if run.kind.unit == unit)
            lines = [line for run in runs for line in self._line(run, _speeds(run), "speed")]
            if lines:
                note = "On all ranks, with no padding. Evaluations, saving and restarts count."
                yield Chart(f"{unit.capitalize()} a second", lines, note=note, from_zero=True)

    def schedules(self) -> Iterator[Chart]:
        logged = [line for run in self._runs for line in run.metrics]
        for key in _keys(logged, but={*_TOTALS, "loss"}):
            lines = [each for run in self._runs for each in self._line(run, run.metrics, key)]
            yield Chart(title_of(key), lines, from_zero=True)

    def _losses(self, run: RunData) -> Iterator[ChartLine]:
        name = f"{run.name}, " if len(self._runs) > 1 else ""
        evaluated = list(self._evaluated(run, run.kind.loss, f"{name}evaluation"))
        for line in self._line(run, run.metrics, "loss"):
            yield line._replace(name=f"{name}training", style="faint" if evaluated else "solid")
        yield from evaluated

    def _evaluated(self, run: RunData, key: str, name: str) -> Iterator[ChartLine]:
        known = _known_totals(run)
        placed = [_totals_at(each["step"], known) | each for each in run.evaluations]
        return (each._replace(name=name, style="dotted") for each in self._line(run, placed, key))

    def _line(self, run: RunData, logged: Sequence[Figures], key: str) -> Iterator[ChartLine]:
        """Yield the line of `key`, unless the run never logged it."""
        if groups := _grouped([each for each in logged if key in each]):
            steps, tokens, seconds, ys = (
                [fmean(each[name] for each in group) for group in groups]
                for name in (*_TOTALS, key)
            )
            times = [each / self._unit_seconds for each in seconds]
            xs = dict(zip(self.axes, (times, tokens, steps), strict=True))
            yield ChartLine(run.name, self._runs.index(run), xs, ys)


def _keys(lines: Sequence[Figures], but: set[str]) -> list[str]:
    keys = dict.fromkeys(key for line in lines for key in line)
    return [key for key in keys if key not in but][:_MAX_CHARTS]


def _levels(runs: Sequence[RunData], key: str) -> list[Level]:
    """List the baselines. Runs scored on other text, or another vocabulary, have their own."""
    baseline, name = BASELINES.get(key, ("", ""))
    alike: dict[str, RunData] = {}
    for run in runs:
        if baseline in run.scores:
            alike.setdefault(f"{run.scores[baseline]:.3g}", run)
    label = "{name} ({run}): {score}" if len(alike) > 1 else "{name}: {score}"
    return [
        Level(label.format(name=name, run=run.name, score=score), run.scores[baseline])
        for score, run in alike.items()
    ]


def _grouped(lines: Sequence[Figures]) -> list[Sequence[Figures]]:
    """Group neighbouring lines to be averaged. The first and the last stay as they are."""
    if len(lines) <= _MAX_POINTS:
        return [[line] for line in lines]
    inner, size = lines[1:-1], -(-len(lines) // _MAX_POINTS)
    return [lines[:1], *(inner[at : at + size] for at in range(0, len(inner), size)), lines[-1:]]


def _known_totals(run: RunData) -> list[Figures]:
    """List, in order, every step whose totals are known."""
    starts: list[Figures] = [
        {"step": each.step, "tokens": each.tokens, "seconds": each.seconds} for each in run.attempts
    ]
    by_step = {each["step"]: each for each in [*starts, run.totals, *run.metrics]}
    return [by_step[step] for step in sorted(by_step)]


def _totals_at(step: float, known: Sequence[Figures]) -> Figures:
    index = bisect_left(known, step, key=lambda each: each["step"])
    before, after = known[max(index - 1, 0)], known[min(index, len(known) - 1)]
    share = (step - before["step"]) / (after["step"] - before["step"]) if after != before else 0
    return {key: before[key] + share * (after[key] - before[key]) for key in _TOTALS}


def _speeds(run: RunData) -> list[Figures]:
    known = _known_totals(run)
    every = -(-len(known) // _MAX_SPEEDS)
    return [
        after | {"speed": (after["tokens"] - before["tokens"]) / seconds}
        for before, after in pairwise(known[(len(known) - 1) % every :: every])
        if (seconds := after["seconds"] - before["seconds"]) > 1e-6
    ]
