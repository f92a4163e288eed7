"""The files of a run. docs/formats.md describes them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forerun.cluster import reservation
from forerun.files.atomic import remove_leftovers, write_json, write_text
from forerun.files.errors import UserError, reporting_os_errors
from forerun.files.hub import checkpoint_folders
from forerun.files.lock import exclusive
from forerun.files.structured import read_versioned_json
from forerun.training.optim.step_budget import Fit

FORMAT_VERSION = 1


class RunFolder:
    """With many ranks, `writes` is true only on those that write the logs and checkpoints."""

    def __init__(self, path: Path, *, writes: bool = True) -> None:
        self.path, self.writes = path, writes
        self.manifest_file = path / "run.json"
        self.metrics_file = path / "metrics.jsonl"
        self.evaluations_file = path / "evaluations.jsonl"
        self.evaluation_file = path / "evaluation.json"
        self.clock_file = path / "clock.json"
        self.summary_file = path / "summary.json"
        self.results_file = path / "eval_results.txt"
        self.attempts_file = path / "attempts.json"
        self.guesses_file = path / "guesses.json"
        self.report_file = path / "report.html"
        self.trace_file = path / "trace.json"
        self.workload_file = path / "workload.txt"
        self.chakra_trace = path / "chakra_trace"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.stores = path / "stores"
        self.trackers = path / "trackers"
        self.logs = path / "logs"

    @property
    def results(self) -> list[Path]:
        """Every path that training writes."""
        logs = self.metrics_file, self.evaluations_file, self.clock_file, self.summary_file
        shown = self.attempts_file, self.guesses_file, self.report_file, self.trackers
        traced = self.trace_file, self.workload_file, self.chakra_trace
        return [*logs, *shown, *traced, self.evaluation_file, self.checkpoints, self.model]

    @property
    def is_finished(self) -> bool:
        return self.summary_file.exists() and self.model.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive(self.path, "run"):
            reservation.claim(self.path)
            manifest = self.read_manifest()
            if (
                not manifest
                and (last := self.newest_checkpoint())
                and (last / "state.json").exists()
            ):
                cause = f"is gone; restore it, or give {last} to a new run as its initial model"
                raise UserError(cause, self.manifest_file)
            for path in () if manifest else self.results:
                if os.path.lexists(path):
                    cause = "was not written by forerun and is in the way"
                    raise UserError(f"{cause}; choose another --output_dir", path)
            remove_leftovers(self.path)
            remove_leftovers(self.checkpoints)
            yield

    def read_manifest(self) -> dict[str, Any] | None:
        exists = self.manifest_file.is_file()
        return read_versioned_json(self.manifest_file, FORMAT_VERSION) if exists else None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(checkpoint_folders(self.path)), None)

    def read_fits(self) -> list[Fit]:
        if not self.clock_file.is_file():
            return []
        content = read_versioned_json(self.clock_file, FORMAT_VERSION, limit=1 << 27)
        try:
            return [Fit(**fit) for fit in content["fits"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"is damaged ({error}); restore it", self.clock_file) from None

    def write_fits(self, fits: Sequence[Fit]) -> None:
        if self.writes:
            content = {"format_version": FORMAT_VERSION, "fits": [fit._asdict() for fit in fits]}
            write_json(self.clock_file, content)

    def append(self, log: Path, line: Mapping[str, Any]) -> None:
        if not self.writes:
            return
        with reporting_os_errors(log), log.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def read_first_scores(self) -> dict[str, float]:
        """Return the evaluation of step 0, if there was one."""
        with reporting_os_errors(self.evaluations_file), self.evaluations_file.open() as file:
            line = file.readline()
        scores = json.loads(line) if _step_of(line) == 0 else {}
        return {name: value for name, value in scores.items() if name != "step"}

    def rewind(self, step: int, *, finished: bool) -> None:
        """Drop what was logged after `step`, since it is about to be done again. So is
        the last evaluation of a finished run, and the first of one that has taken no step."""
        last_evaluation = step - 1 if finished or not step else step
        if not self.writes:
            return
        for log, last in ((self.metrics_file, step), (self.evaluations_file, last_evaluation)):
            lines = log.read_text(errors="replace").splitlines(True) if log.exists() else []
            write_text(log, "".join(line for line in lines if _step_of(line) <= last))


def _step_of(line: str) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else float("inf")
    except (ValueError, KeyError, TypeError):
        return float("inf")  # A crash cut the line off.
