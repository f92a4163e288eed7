"""Keeping a run's attempts and its page. Neither is worth losing the run for."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from forerun.files.errors import UserError
from forerun.reporting.pages.render import write_page
from forerun.reporting.runs.data import read_runs
from forerun.reporting.runs.page import runs_page
from forerun.training.attempt_log import Attempt, Ending, read_attempts, write_attempts
from forerun.training.logs import last_step, numbers_in
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)


@contextmanager
def dispensable(path: Path) -> Iterator[None]:
    """Whatever goes wrong in writing this file is only a warning."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        logger.warning("%s was not written, which does the run no harm: %s", path.name, cause)


class Chronicle:
    """Of one attempt, on a rank that keeps the run. Made before the logs are rewound."""

    def __init__(self, run: RunFolder, state: TrainingState, ranks: int) -> None:
        self._run, self._state = run, state
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        own = Attempt(
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            step=state.step,
            tokens=state.tokens,
            seconds=round(state.seconds, 3),
            ranks=ranks,
            launcher_restarts=int(restarts) if restarts.isdecimal() else 0,
        )
        self._attempts = [own]
        with dispensable(run.attempts_file):
            if (earlier := read_attempts(run)) and earlier[-1].ending is None:
                earlier[-1].last_step = max(last_step(run.metrics_file), state.step)
            self._attempts = [*earlier, own]
            write_attempts(run, self._attempts)

    def close(self, ending: Ending, cause: str | None, findings: Mapping[str, Any]) -> None:
        run, state, own = self._run, self._state, self._attempts[-1]
        totals = {"tokens": state.tokens, "seconds": state.seconds}
        own.ending, own.cause, own.last_step = ending, cause, state.step
        own.figures = numbers_in({**totals, "phase_seconds": state.phase_seconds, **findings})
        with dispensable(run.attempts_file):
            write_attempts(run, self._attempts)
        with dispensable(run.report_file):
            write_page(run.report_file, runs_page(read_runs([run.path])))
            logger.info("The report is in %s", run.report_file)
