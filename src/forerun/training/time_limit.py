"""Keeping a command within `--max_minutes` and within its Slurm job. How many steps that leaves
is worked out in `optim/step_budget.py`."""

import logging
import time
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from torch import Tensor

from forerun.cluster import clock
from forerun.console.quantities import duration
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.errors import UserError
from forerun.training.attempt_log import read_attempts
from forerun.training.job import Task
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

# A byte of weights is saved with its optimizer state, read back, and exported.
_CLOSING_BYTES_PER_SECOND = 1e8
_REPORT_AND_EXIT_SECONDS, _MAX_REPORT_SHARE = 2.5, 0.1
_JOB_MARGIN_SECONDS, _FINISHING_MARGIN_SECONDS = 30.0, 10.0
_STEPS_TO_STOP = 3  # One may begin just too early, and the ranks learn of a stop a step late.


def seconds_before_restart(run: RunFolder) -> float | None:
    """If this command has trained before, in workers that its launcher has since replaced, return
    what the run's clock read when the command started. The checkpoint's clock cannot tell, since
    it holds part of the command's time, but not that of the steps that were lost."""
    command_start = time.time() - clock.elapsed()
    with suppress(UserError, ValueError):  # A damaged log must not end a run.
        for attempt in read_attempts(run):
            waited = datetime.fromisoformat(attempt.started_at).timestamp() - command_start
            if 0 <= waited <= clock.elapsed():
                return attempt.seconds - waited
    return None


class SlowStartWarning:
    """Says once, as soon as it can be foreseen, that little of the limit is left for training."""

    def __init__(self, max_minutes: float | None) -> None:
        self._limit_seconds = max_minutes and 60 * max_minutes

    def expect(self, seconds_to_come: float) -> None:
        seconds, limit = clock.elapsed() + seconds_to_come, self._limit_seconds
        if limit and seconds > limit / 2:
            self._limit_seconds = None
            logger.warning(
                "starting and preparing take about %s, and --max_minutes allows %s in all. "
                "Preparing goes on to its end, and training gets the rest, or one step if that "
                "is more. To train for longer, stop now and raise the limit; what has been "
                "prepared is kept",
                duration(seconds),
                duration(limit),
            )


class ClosingCost(NamedTuple):
    """What the end of a run takes."""

    steps: float
    """The last step and the last evaluation, as so many steps' time."""
    writing_seconds: float
    """The last checkpoint and the export."""

    @classmethod
    def of(cls, task: Task[Any], comm: HostCommunicator) -> "ClosingCost":
        weights = task.state_dict().values()
        size = sum((each if isinstance(each, Tensor) else each.tensor).nbytes for each in weights)
        seconds = max(comm.gather(size)) / _CLOSING_BYTES_PER_SECOND
        return cls(1 + task.evaluation_cost, seconds)

    def seconds(self, limit_seconds: float) -> float:
        """Return all that does not depend on the speed of a step."""
        return self.writing_seconds + min(
            _REPORT_AND_EXIT_SECONDS, _MAX_REPORT_SHARE * limit_seconds
        )


class JobEnd:
    """Tells rank 0 when to save and stop, because its Slurm job is about to end."""

    def __init__(self, seconds_left: float, closing: ClosingCost) -> None:
        self._ends_at, self._closing = clock.elapsed() + seconds_left, closing
        self._previous_step_seconds = 0.0
        logger.info("Slurm ends this job in %s; the run saves before that.", duration(seconds_left))

    def is_near(self, step_seconds: float, steps_left: int) -> bool:
        """A run that will just finish is left to."""
        # The shorter of two steps stands for those to come, since the other may have compiled.
        step = min(step_seconds, self._previous_step_seconds) or step_seconds / _STEPS_TO_STOP
        self._previous_step_seconds = step_seconds
        left = self._ends_at - clock.elapsed()
        spare = left - self._closing.steps * step - 2 * self._closing.writing_seconds
        if spare > _STEPS_TO_STOP * step + _JOB_MARGIN_SECONDS:
            return False
        if not steps_left or spare > steps_left * step + _FINISHING_MARGIN_SECONDS:
            return False
        logger.warning("Slurm ends this job in %s, so the run saves and stops", duration(left))
        return True
