"""The charts of runs: their losses and scores, their throughput, and whatever else they logged."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from forerun.reporting.pages.parts import Chart, Level, Line
from forerun.reporting.pages.scales import time_unit
from forerun.reporting.runs.reading import BASELINES, KINDS, Run
from forerun.training.logs import Figures

_MOST_POINTS, _MOST_RATES, _MOST_CHARTS = 300, 100, 24
_TOTALS = "step", "tokens", "seconds"
_TITLES = {
    "masked_lm_loss": "Masked-LM loss",
    "masked_lm_accuracy": "Masked-LM accuracy",
    "masked_lm_prob": "Mask rate",
    "auc": "AUC",
    "random_ltd": "Tokens kept by token dropping",
    "batch_size": "Examples in a batch",
    "batch_tokens": "Tokens in a batch",
}
_MASKS_DIFFER = (
    "The training loss is at the training mask rate, with any dropout and pair loss, and may be "
    "estimated from a sample of the words, so it is not comparable with the evaluation's."
)


def title_of(key: str) -> str:
    words = key.replace("_", " ").replace(".", ": ")
    return _TITLES.get(key, words[:1].upper() + words[1:])


class Curves:
    """A run has the same colour in every chart."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._unit_seconds, clock = time_unit(max(1, *(run.totals["seconds"] for run in runs)))
        self.axes = clock, " or ".join(dict.fromkeys(run.kind.unit for run in runs)), "steps"

    def quality(self) -> Iterator[Chart]:
        commands = dict.fromkeys(run.command for run in self._runs)
        for command in commands:
            kind, runs = KINDS[command], [run for run in self._runs if run.command == command]
            prefix = f"{kind.title}: " * (len(commands) > 1)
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
            lines = [each for run in runs for each in self._line(run, _rates(run), "rate")]
            if lines:
                note = "On all ranks, with no padding. Evaluations, saving and restarts count."
                yield Chart(f"{unit.capitalize()} a second", lines, note=note, from_zero=True)

    def schedules(self) -> Iterator[Chart]:
        logged = [line for run in self._runs for line in run.metrics]
        for key in _keys(logged, but={*_TOTALS, "loss"}):
            lines = [each for run in self._runs for each in self._line(run, run.metrics, key)]
            yield Chart(title_of(key), lines, from_zero=True)

    def _losses(self, run: Run) -> Iterator[Line]:
        name = f"{run.name}, " * (len(self._runs) > 1)
        evaluated = list(self._evaluated(run, run.kind.loss, f"{name}evaluation"))
        for line in self._line(run, run.metrics, "loss"):
            yield line._replace(name=f"{name}training", style="faint" if evaluated else "solid")
        yield from evaluated

    def _evaluated(self, run: Run, key: str, name: str) -> Iterator[Line]:
        course = _course(run)
        placed = [_totals_at(each["step"], course) | each for each in run.evaluations]
        return (each._replace(name=name, style="dotted") for each in self._line(run, placed, key))

    def _line(self, run: Run, logged: Sequence[Figures], key: str) -> Iterator[Line]:
        """None, if the run has no such figure."""
        if groups := _grouped([each for each in logged if key in each]):
            steps, tokens, seconds, ys = (
                [fmean(each[name] for each in group) for group in groups]
                for name in (*_TOTALS, key)
            )
            times = [each / self._unit_seconds for each in seconds]
            xs = dict(zip(self.axes, (times, tokens, steps), strict=True))
            yield Line(run.name, self._runs.index(run), xs, ys)


def _keys(lines: Sequence[Figures], but: set[str]) -> list[str]:
    keys = dict.fromkeys(key for line in lines for key in line)
    return [key for key in keys if key not in but][:_MOST_CHARTS]


def _levels(runs: Sequence[Run], key: str) -> list[Level]:
    """Runs that were scored on other text, or with another vocabulary, have each their own."""
    baseline, name = BASELINES.get(key, ("", ""))
    alike: dict[str, Run] = {}
    for run in runs:
        if baseline in run.scores:
            alike.setdefault(f"{run.scores[baseline]:.3g}", run)
    return [
        Level(f"{name}{f' ({run.name})' * (len(alike) > 1)}: {shown}", run.scores[baseline])
        for shown, run in alike.items()
    ]


def _grouped(lines: Sequence[Figures]) -> list[Sequence[Figures]]:
    """Neighbours to average. The first and the last stay as they are."""
    if len(lines) <= _MOST_POINTS:
        return [[line] for line in lines]
    inner, size = lines[1:-1], -(-len(lines) // _MOST_POINTS)
    return [lines[:1], *(inner[at : at + size] for at in range(0, len(inner), size)), lines[-1:]]


def _course(run: Run) -> list[Figures]:
    """Every step of which the totals are known, in order."""
    starts: list[Figures] = [
        {"step": each.step, "tokens": each.tokens, "seconds": each.seconds} for each in run.attempts
    ]
    by_step = {each["step"]: each for each in [*starts, run.totals, *run.metrics]}
    return [by_step[step] for step in sorted(by_step)]


def _totals_at(step: float, course: Sequence[Figures]) -> Figures:
    index = bisect_left(course, step, key=lambda each: each["step"])
    before, after = course[max(index - 1, 0)], course[min(index, len(course) - 1)]
    share = (step - before["step"]) / (after["step"] - before["step"]) if after != before else 0
    return {key: before[key] + share * (after[key] - before[key]) for key in _TOTALS}


def _rates(run: Run) -> list[Figures]:
    course = _course(run)
    every = -(-len(course) // _MOST_RATES)
    return [
        after | {"rate": (after["tokens"] - before["tokens"]) / seconds}
        for before, after in pairwise(course[(len(course) - 1) % every :: every])
        if (seconds := after["seconds"] - before["seconds"]) > 1e-6
    ]
