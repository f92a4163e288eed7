"""A run's metrics, in its logs and on the console."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from forerun.console.progress import ShowProgress
from forerun.console.quantities import duration, format_seconds
from forerun.training.optim.step_budget import StepBudget
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_RECENT_STEPS = 50
_WARMUP_STEPS, _STEPS_BEFORE_COMPARING = 10, 30


class _PendingStep(NamedTuple):
    line: dict[str, Any]
    tokens: int
    seconds: float
    read_loss: Callable[[], float]


class MetricsLogger:
    """Reading a loss waits for the device, so it is done only every `read_interval` steps.
    It waits for the other ranks too, so the last `lag` steps are left for later."""

    def __init__(
        self,
        run: RunFolder,
        budget: StepBudget,
        state: TrainingState,
        show: ShowProgress,
        *,
        log_steps: int,
        print_steps: int,
        read_interval: int,
        lag: int,
        unit: str,
    ) -> None:
        self._run, self._budget, self._state, self._show = run, budget, state, show
        self._print_steps, self._read_interval, self._lag = print_steps, read_interval, lag
        self._log_steps, self._unit = log_steps, unit
        self._pending: deque[_PendingStep] = deque()
        self._recent: deque[tuple[float, int, float]] = deque(
            maxlen=max(_RECENT_STEPS, read_interval)
        )
        self._last_step_at = time.monotonic()

    def log_step(
        self,
        read_loss: Callable[[], float],
        learning_rate: float,
        tokens: int,
        fields: Mapping[str, Any],
    ) -> None:
        state, now = self._state, time.monotonic()
        line = {
            "learning_rate": learning_rate,
            "tokens": state.tokens,
            "seconds": round(state.seconds, 3),
            **fields,
        }
        self._pending.append(_PendingStep(line, tokens, now - self._last_step_at, read_loss))
        self._last_step_at = now
        if state.step % self._read_interval == 0:
            self.flush(except_last=self._lag)

    def flush(self, except_last: int = 0) -> None:
        state = self._state
        for step in range(state.step - len(self._pending) + 1, state.step - except_last + 1):
            line, tokens, seconds, read_loss = self._pending.popleft()
            self._recent.append((seconds, tokens, loss := read_loss()))
            if math.isfinite(loss):
                state.loss_sum, state.loss_count = state.loss_sum + loss, state.loss_count + 1
            total = self._budget.end(step)
            if step % self._log_steps == 0 or step == total:
                mean = state.loss_sum / state.loss_count if state.loss_count else None
                self._run.append(self._run.metrics_file, {"step": step, "loss": mean, **line})
                state.loss_sum, state.loss_count = 0.0, 0
            if step % self._print_steps == 0 or step == total:
                logger.info("%s", self._status(step, total))
            elif step == state.step - except_last:
                self._show(step / total, self._status(step, total))

    def log_evaluation(self, metrics: Mapping[str, float]) -> None:
        step = self._state.step
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._run.append(self._run.evaluations_file, {"step": step, **finite})
        fields = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        logger.info("step %d  evaluation: %s", step, fields)

    def _status(self, step: int, total: int) -> str:
        durations, tokens, losses = zip(*self._recent, strict=True)
        finite = [loss for loss in losses if math.isfinite(loss)] or [math.nan]
        seconds = max(sum(durations), 1e-9)
        return (
            f"step {step}/{total}  loss {sum(finite) / len(finite):.3f}  "
            f"{sum(tokens) / seconds:,.0f} {self._unit}/s  "
            f"{duration((total - step) * seconds / len(durations))} left"
        )


class MeanStep(NamedTuple):
    seconds: float
    tokens: float
    flops: float


class StepTimes:
    """The mean step, from one step's end to the next. It gives a run's speed, and is set beside a
    plan's prediction."""

    def __init__(self, predicted_seconds: float | None) -> None:
        self._predicted_seconds = predicted_seconds
        self._last_step_at: float | None = None
        self._first_steps: list[MeanStep] = []
        self._totals, self.count = np.zeros(len(MeanStep._fields)), 0
        self.flops_per_token = 0.0
        """That of the latest step, for a run in which none could be timed."""

    def after_step(self, tokens: int, flops: float) -> None:
        previous, self._last_step_at = self._last_step_at, time.perf_counter()
        self.flops_per_token = flops / max(tokens, 1)
        if previous is None:
            return
        step = MeanStep(self._last_step_at - previous, tokens, flops)
        self._totals, self.count = self._totals + step, self.count + 1
        if self.count <= _WARMUP_STEPS:
            self._first_steps.append(step)
        # This is early enough to stop a run that is far slower than planned.
        if self._predicted_seconds and self.count == _STEPS_BEFORE_COMPARING:
            measured, predicted = (
                format_seconds(self.mean().seconds),
                format_seconds(self._predicted_seconds),
            )
            logger.info("So far a step takes %s; the plan's mean is %s.", measured, predicted)

    def skip_next(self) -> None:
        """Leave out the next interval, which holds an evaluation or a save."""
        self._last_step_at = None

    def mean(self) -> MeanStep:
        """The first steps are left out, since they also pay for allocating and compiling."""
        warmup = self._first_steps[: self.count // 3]
        totals = self._totals - np.sum(warmup, axis=0)
        return MeanStep(*(totals / (self.count - len(warmup))).tolist())
