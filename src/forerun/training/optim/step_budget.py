"""How many steps a run has, and so how far along each step is.

Under a time limit that number is an estimate, fitted again as the run goes. Each fit is recorded
before it takes effect, so a resumed run takes the same steps at the same learning rates.
"""

import math
import statistics
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.files.errors import UserError

_TIMED_STEPS = 64
_STEPS_BEFORE_FIRST_FIT = 7  # The first ones warm up caches, and may compile.
_TOLERANCE = 0.05
_MIN_STEPS_TO_DECAY = 4


class Fit(NamedTuple):
    """From `step` on, progress goes evenly from `progress` to 1, which it reaches at `total`."""

    step: int
    progress: float
    total: int


@dataclass(frozen=True, kw_only=True)
class BudgetChoices:
    """The limits of a run, as its manifest records them."""

    max_steps: int | None
    deadline_seconds: float | None
    expected_steps: int
    """The length of the schedule. Under a deadline it is only a first guess."""
    last_step: int | None = None
    """The step at which the epochs run out, if that is before the end of the schedule."""
    # The rest are 0 unless the run branches from another.
    first_step: int = 0
    first_progress: float = 0.0
    warmup_from: int = 0

    @property
    def first_fit(self) -> Fit:
        return Fit(self.first_step, self.first_progress, self.expected_steps)


def choose_budget(
    start_step: int,
    start_seconds: float,
    max_steps: int | None,
    max_minutes: float | None,
    step_seconds: float,
    *,
    last_step: int | None = None,
    warmup_from: int = 0,
) -> BudgetChoices:
    """Apply limits that count from the start of the first run, also in a branch of it."""
    deadline = max_minutes and 60 * max_minutes
    limits = [] if max_steps is None else [max_steps]
    if deadline:
        seconds_left = deadline - start_seconds
        steps_left = max(10, round(seconds_left / step_seconds)) if seconds_left > 0 else 0
        limits.append(start_step + steps_left)
    if min(*limits, last_step or math.inf) <= start_step:
        raise UserError(
            f"the run is at its end, after {start_step} steps and {start_seconds / 60:.1f} "
            "minutes; extend it with a higher limit, such as --max_epochs or --max_minutes"
        )
    return BudgetChoices(
        max_steps=max_steps,
        deadline_seconds=deadline,
        expected_steps=min(limits),
        last_step=last_step,
        first_step=start_step if deadline else 0,
        first_progress=start_seconds / deadline if deadline else 0.0,
        warmup_from=warmup_from,
    )


class StepBudget:
    """A fixed number of steps. Here steps count from 0."""

    def __init__(self, fits: Sequence[Fit], last_step: int | None = None) -> None:
        """With `last_step`, the run stops there although the schedule goes further."""
        self._fits, self._last_step = list(fits), last_step

    def end(self, step: int) -> int:
        return min(self.total(step), self._last_step or self.total(step))

    def total(self, step: int) -> int:
        return self._fit(step).total

    def progress(self, step: int) -> float:
        start, progress, total = self._fit(step)
        if step >= total:
            return 1.0
        return progress + (1 - progress) * (step - start) / (total - start)

    def observe(self, step: int, step_seconds: float, seconds: float) -> None:
        """Note that `step` steps are done in `seconds`, and that the last took `step_seconds`."""

    def _fit(self, step: int) -> Fit:
        return self._fits[max(0, bisect_right(self._fits, step, key=lambda fit: fit.step) - 1)]


class TimeBudget(StepBudget):
    """As many steps as fit before a deadline, less `closing_steps`' worth of time for the last
    evaluation and the export."""

    def __init__(
        self,
        fits: Sequence[Fit],
        record: Callable[[Sequence[Fit]], None],
        *,
        deadline_seconds: float,
        closing_steps: float,
        max_steps: int | None,
    ) -> None:
        super().__init__(fits)
        self._record = record
        self._deadline_seconds, self._closing_steps = deadline_seconds, closing_steps
        self._max_steps = max_steps
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)

    def observe(self, step: int, step_seconds: float, seconds: float) -> None:
        self._step_seconds.append(step_seconds)
        last = self._fits[-1]
        planned = last.total - step
        if step <= last.step:
            return  # An earlier attempt came this far, and its fits stand.
        if planned <= 0:
            self._add(Fit(step, 1.0, step))
        elif self._is_time_to_refit(step - last.step, planned, seconds):
            possible = self._steps_possible(seconds)
            total = step + max(possible, min(planned, _MIN_STEPS_TO_DECAY))
            total = min(total, self._max_steps or total)
            if abs(total - last.total) > _TOLERANCE * planned:
                self._add(Fit(step, self.progress(step), total))

    def _is_time_to_refit(self, since_last: int, planned: int, seconds: float) -> bool:
        if len(self._step_seconds) < _STEPS_BEFORE_FIRST_FIT:
            return sum(self._step_seconds) > (self._deadline_seconds - seconds) / 4
        return since_last >= min(_TOLERANCE * planned, len(self._step_seconds) / 2)

    def _steps_possible(self, seconds: float) -> int:
        steps = (self._deadline_seconds - seconds) / statistics.median_low(self._step_seconds)
        # A huge evaluation set must not take the run's time for itself.
        total_steps = self._deadline_seconds / statistics.median_low(self._step_seconds)
        return int(steps - min(self._closing_steps, total_steps / 5))

    def _add(self, fit: Fit) -> None:
        self._record([*self._fits, fit])
        self._fits.append(fit)
