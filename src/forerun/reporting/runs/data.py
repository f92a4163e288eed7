"""Reads a run's folder, whether the run is finished, stopped, dead or under way."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forerun.files.errors import UserError
from forerun.files.structured import read_json, read_versioned_json
from forerun.reporting.pages.parts import Blank, Guess
from forerun.settings.blocks import leaves
from forerun.training.attempt_log import Attempt, read_attempts
from forerun.training.logs import Figures, numbers_in, sample_log
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

_LINES_READ = 2000
_FINETUNE_SCORES = (
    "f1",
    "micro_f1",
    "accuracy",
    "exact_match",
    "pearson",
    "spearman",
    "ndcg_at_10",
    "recall_at_10",
    "loss",
)


class RunKind(NamedTuple):
    """What the runs of one command count and are judged by."""

    title: str
    unit: str
    loss: str
    scores: Sequence[str]
    """The evaluation's keys, the most important first."""


KINDS = {
    "train": RunKind(
        "Pre-training", "tokens", "masked_lm_loss", ("masked_lm_loss", "masked_lm_accuracy")
    ),
    "dlrm": RunKind("DLRM", "rows", "log_loss", ("auc", "user_auc", "log_loss")),
    "finetune": RunKind("Fine-tuning", "tokens", "loss", _FINETUNE_SCORES),
}
BASELINES = {
    "masked_lm_loss": ("unigram_loss", "guessing by frequency"),
    "log_loss": ("base_log_loss", "guessing the click rate"),
    "accuracy": ("majority_accuracy", "guessing the commonest class"),
}


@dataclass(frozen=True, kw_only=True)
class RunData:
    name: str
    folder: Path
    command: str
    settings: Mapping[str, Any]
    """The flattened settings, with the model's shape, the device and the versions."""
    given: Sequence[str]
    metrics: Sequence[Figures]
    evaluations: Sequence[Figures]
    is_thinned: bool
    attempts: Sequence[Attempt]
    summary: Figures
    """The summary is empty unless the run has finished."""
    timed: Figures
    """The totals and `phase_seconds.*`, at the run's end or else at its newest checkpoint."""
    peak_source: str | None
    """Where the peak of the MFU comes from. Only a finished run records it."""
    passages: Sequence[Sequence[str | Blank]]
    passages_step: int
    before: Figures
    """The scores before the first step, of a model that had been trained already."""
    inputs: Mapping[str, Figures]
    """The `share`, `tokens` and `repeats` of each input of a mixture."""
    calibration_bins: Sequence[Figures]
    """A finished DLRM's predicted and observed click rates, by range of probability."""

    @property
    def kind(self) -> RunKind:
        return KINDS[self.command]

    @property
    def base(self) -> str | None:
        """The model that the run started from, as the command named it."""
        if self.settings.get("random_weights"):
            return None
        names = (self.settings.get(flag) for flag in ("init_checkpoint", "model"))
        return next((str(name) for name in names if name), None)

    @property
    def status(self) -> str:
        if self.attempts and self.attempts[-1].ending:
            return self.attempts[-1].ending
        return "finished" if self.summary else "unfinished"

    @property
    def totals(self) -> Figures:
        latest = max([self.timed, *self.metrics[-1:]], key=lambda each: each.get("step", 0))
        return {key: latest.get(key, 0) for key in ("step", "tokens", "seconds")}

    @property
    def scores(self) -> Figures:
        """The exported model's scores, which early stopping may take from an earlier step."""
        latest = self.evaluations[-1] if self.evaluations else {}
        return {key: self.summary.get(key, latest[key]) for key in latest if key != "step"}

    @property
    def phase_seconds(self) -> Figures:
        pairs = ((key.partition("."), value) for key, value in self.timed.items())
        return {name: value for (group, _, name), value in pairs if group == "phase_seconds"}

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "output_dir": str(self.folder),
            "command": self.command,
            "status": self.status,
            **self.totals,
            **{key: self.timed.get(key) for key in (f"{self.kind.unit}_per_second", "mfu")},
            "evaluation": self.scores,
            "phase_seconds": self.phase_seconds,
            "restart_steps": [attempt.step for attempt in self.attempts[1:]],
        }


def read_runs(folders: Sequence[Path]) -> list[RunData]:
    """Read each folder once, and name the runs by as much of their paths as tells them apart."""
    by_place = {folder.resolve(): folder for folder in folders}
    paths = [Path(os.path.abspath(folder)) for folder in by_place.values()]  # noqa: PTH100
    depths = range(1, max(len(path.parts) for path in paths) + 1)
    namings = ([str(Path(*path.parts[-depth:])) for path in paths] for depth in depths)
    names = next((each for each in namings if len(set(each)) == len(each)), map(str, paths))
    return [
        _read(RunFolder(each), name) for each, name in zip(by_place.values(), names, strict=True)
    ]


def differing_settings(runs: Sequence[RunData]) -> dict[str, list[Any]]:
    """Find the settings that differ. One that a run's command lacks is no difference."""
    found = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        commands = {run.command for run in runs if name in run.settings}
        first, *others = (run.settings.get(name) for run in runs if run.command in commands)
        if name != "output_dir" and any(each != first for each in others):
            found[name] = [run.settings.get(name) for run in runs]
    return found


def _read(run: RunFolder, name: str) -> RunData:
    if (record := run.read_manifest()) is None:
        cause = "is not a run's folder: it has no run.json"
        raise UserError(cause if run.path.exists() else "no such folder", run.path)
    command, given = str(record.get("command", "train")), record.get("given")
    if not (command in KINDS and isinstance(record.get("settings"), dict) and type(given) is list):
        raise UserError("is damaged: it lacks the run's command or settings", run.manifest_file)
    found = {key: record.get(key) for key in ("model", "device", "ranks", "threads", "versions")}
    metrics, evaluations = (
        sample_log(log, _LINES_READ) for log in (run.metrics_file, run.evaluations_file)
    )
    attempts = read_attempts(run)
    passages_step, passages = _passages(run.guesses_file)
    summary = read_json(run.summary_file) if run.summary_file.is_file() else {}
    return RunData(
        name=name,
        folder=run.path,
        command=command,
        settings=dict(leaves(record["settings"]))
        | {key: value for key, value in leaves(found) if value is not None},
        given=list(map(str, given)),
        metrics=[each for each in metrics.lines if {"tokens", "seconds"} <= each.keys()],
        evaluations=evaluations.lines,
        is_thinned=metrics.is_thinned or evaluations.is_thinned,
        attempts=attempts,
        summary=numbers_in(summary),
        timed=_timed(run, attempts),
        peak_source=summary.get("peak_source"),
        passages=passages,
        passages_step=passages_step,
        before=_before(summary, evaluations.lines),
        inputs=_inputs(record),
        calibration_bins=_calibration_bins(summary),
    )


def _before(summary: Mapping[str, Any], evaluations: Sequence[Figures]) -> Figures:
    """A finished run's summary leaves these scores out if they were on other text."""
    if summary:
        before = summary.get("before_training")
        return numbers_in(before) if isinstance(before, dict) else {}
    return evaluations[0] if len(evaluations) > 1 and evaluations[0]["step"] == 0 else {}


def _inputs(record: Mapping[str, Any]) -> dict[str, Figures]:
    try:
        return {str(each["name"]): numbers_in(each) for each in record["data"]["inputs"]}
    except (KeyError, TypeError):
        return {}


def _calibration_bins(summary: Mapping[str, Any]) -> list[Figures]:
    stored = summary.get("calibration_bins")
    bins = stored if isinstance(stored, list) else []
    return [numbers_in(each) for each in bins if isinstance(each, dict)]


def _timed(run: RunFolder, attempts: Sequence[Attempt]) -> Figures:
    if attempts and attempts[-1].ending:
        return {"step": attempts[-1].last_step or 0, **attempts[-1].figures}
    try:
        checkpoint = run.newest_checkpoint()
        return numbers_in(read_json(checkpoint / "state.json")) if checkpoint else {}
    except (UserError, OSError):
        return {}  # a run that is under way deletes its old checkpoints


def _passages(path: Path) -> tuple[int, list[list[str | Blank]]]:
    def blank(stored: Mapping[str, Any]) -> Blank:
        first, *others = (Guess(str(a), float(b), bool(c)) for a, b, c in stored["guesses"])
        return Blank(str(stored["answer"]), [first, *others])

    if not path.is_file():
        return 0, []
    stored = read_versioned_json(path, FORMAT_VERSION, limit=1 << 22)
    try:
        return int(stored["step"]), [
            [each if isinstance(each, str) else blank(each) for each in passage]
            for passage in stored["passages"]
        ]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"is damaged ({type(error).__name__}: {error}); delete it", path) from None
