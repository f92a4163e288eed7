"""How many steps a run has, and so how far along each step is.

Under a time limit that number is an estimate, fitted again as the run goes. Each fit is recorded
before it takes effect, so a resumed run takes the same steps at the same learning rates.
"""

import logging
import math
import statistics
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.console.quantities import duration
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

_TIMED_STEPS = 64
_STEPS_BEFORE_FIRST_FIT = 7  # The first ones warm up caches, and may compile.
_TOLERANCE = 0.05
_STEPS_TO_DECAY, _DECAY_OVERTIME_SHARE, _DECAY_OVERTIME_SECONDS = 4, 0.01, 1.0
_WARMING_UP_FACTOR = 10  # A first step that is this much slower than guessed tells nothing.
_MAX_EVALUATION_SHARE = 0.5
_PRECISION_SECONDS = 10.0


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
        if steps_left and step_seconds > max(_PRECISION_SECONDS, _TOLERANCE * seconds_left):
            logger.warning(
                "a step may take %s here, and --max_minutes allows %s. The run takes one step "
                "at least, and may end a step's time from its limit; a smaller model or batch "
                "has shorter steps",
                duration(step_seconds),
                duration(seconds_left),
            )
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

    def has_time_to_evaluate(self, step: int) -> bool:
        """Tell whether an evaluation after `step` leaves time for the last one."""
        return True

    def _fit(self, step: int) -> Fit:
        return self._fits[max(0, bisect_right(self._fits, step, key=lambda fit: fit.step) - 1)]


class TimeBudget(StepBudget):
    """As many steps as fit before a deadline. The last step and the last evaluation take
    `closing_steps`' worth of time, and what follows them takes `closing_seconds`."""

    def __init__(
        self,
        fits: Sequence[Fit],
        record: Callable[[Sequence[Fit]], None],
        *,
        deadline_seconds: float,
        closing_steps: float,
        max_steps: int | None,
        closing_seconds: float = 0.0,
    ) -> None:
        super().__init__(fits)
        self._record = record
        self._deadline_seconds, self._closing_steps = deadline_seconds, closing_steps
        self._max_steps, self._closing_seconds = max_steps, closing_seconds
        self._has_warned = False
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
            total = step + max(self._steps_possible(seconds), self._steps_to_decay(planned))
            total = min(total, self._max_steps or total)
            if abs(total - last.total) > _TOLERANCE * planned:
                self._add(Fit(step, self.progress(step), total))

    def has_time_to_evaluate(self, step: int) -> bool:
        """This asks the fits and not the clock, so that steps done again evaluate as before."""
        total = self.total(step)
        return total == self._max_steps or total - step >= self._closing_steps

    def _is_time_to_refit(self, since_last: int, planned: int, seconds: float) -> bool:
        timed, left = self._step_seconds, self._deadline_seconds - seconds
        if len(timed) == 1 and left > 0 and timed[0] > _WARMING_UP_FACTOR * self._guessed_step():
            return False
        if len(timed) < _STEPS_BEFORE_FIRST_FIT:
            is_near_the_end = min(planned, self._steps_possible(seconds)) < _STEPS_BEFORE_FIRST_FIT
            return is_near_the_end or sum(timed) > left / 4
        return since_last >= min(_TOLERANCE * planned, len(self._step_seconds) / 2)

    def _steps_possible(self, seconds: float) -> int:
        step = statistics.median_low(self._step_seconds)
        # A huge evaluation set must not take all of the run's time.
        most = max(1, _MAX_EVALUATION_SHARE * self._deadline_seconds / step)
        if self._closing_steps > most + _PRECISION_SECONDS / step and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the last evaluation may take %s, and gets no more than half of --max_minutes, so "
                "the run will end late; evaluate on less",
                duration((self._closing_steps - 1) * step),
            )
        steps = (self._deadline_seconds - self._closing_seconds - seconds) / step
        return math.floor(steps - min(self._closing_steps, most)) + 1

    def _steps_to_decay(self, planned: int) -> int:
        """A run that is out of time decays its learning rate in a few steps, if they are short."""
        overtime = max(_DECAY_OVERTIME_SECONDS, _DECAY_OVERTIME_SHARE * self._deadline_seconds)
        affordable = int(overtime / statistics.median_low(self._step_seconds))
        return min(planned, _STEPS_TO_DECAY, affordable)

    def _guessed_step(self) -> float:
        step, progress, total = self._fits[0]
        return (1 - progress) * self._deadline_seconds / max(1, total - step)

    def _add(self, fit: Fit) -> None:
        self._record([*self._fits, fit])
        self._fits.append(fit)
