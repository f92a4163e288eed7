"""Telling how a run is going: its logs on disk, and the display."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.console.progress import ShowProgress
from forerun.console.quantities import duration
from forerun.training.optim.step_budget import StepBudget
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_RECENT_STEPS = 50


class _Step(NamedTuple):
    line: dict[str, Any]
    tokens: int
    seconds: float
    read_loss: Callable[[], float]


class MetricsLogger:
    """Reading a loss waits for the device, so on a TPU it is done only every `read_every` steps.
    It waits for the other ranks too, so the last `lag` steps are left for later."""

    def __init__(
        self,
        run: RunFolder,
        budget: StepBudget,
        state: TrainingState,
        show: ShowProgress,
        print_steps: int,
        read_every: int,
        lag: int,
        unit: str,
    ) -> None:
        self._run, self._budget, self._state, self._show = run, budget, state, show
        self._print_steps, self._read_every, self._lag = print_steps, read_every, lag
        self._unit = unit
        self._unread: deque[_Step] = deque()
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=max(_RECENT_STEPS, read_every))
        self._last_step_at = time.monotonic()

    def stepped(
        self,
        read_loss: Callable[[], float],
        learning_rate: float,
        tokens: int,
        figures: Mapping[str, Any],
    ) -> None:
        state, now = self._state, time.monotonic()
        line = {
            "learning_rate": learning_rate,
            "tokens": state.tokens,
            "seconds": round(state.seconds, 3),
            **figures,
        }
        self._unread.append(_Step(line, tokens, now - self._last_step_at, read_loss))
        self._last_step_at = now
        if state.step % self._read_every == 0:
            self.catch_up(but=self._lag)

    def catch_up(self, but: int = 0) -> None:
        state = self._state
        for step in range(state.step - len(self._unread) + 1, state.step - but + 1):
            line, tokens, seconds, read_loss = self._unread.popleft()
            self._recent.append((seconds, tokens, loss := read_loss()))
            if math.isfinite(loss):
                state.loss_sum, state.loss_count = state.loss_sum + loss, state.loss_count + 1
            total = self._budget.end(step)
            if step % self._print_steps == 0 or step == total:
                mean = state.loss_sum / state.loss_count if state.loss_count else None
                self._run.append(self._run.metrics_file, {"step": step, "loss": mean, **line})
                state.loss_sum, state.loss_count = 0.0, 0
                logger.info("%s", self._status(step, total))
            elif step == state.step - but:
                self._show(step / total, self._status(step, total))

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        step = self._state.step
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._run.append(self._run.evaluations_file, {"step": step, **finite})
        figures = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        logger.info("step %d  evaluation: %s", step, figures)

    def _status(self, step: int, total: int) -> str:
        durations, tokens, losses = zip(*self._recent, strict=True)
        finite = [loss for loss in losses if math.isfinite(loss)] or [math.nan]
        seconds = max(sum(durations), 1e-9)
        return (
            f"step {step}/{total}  loss {sum(finite) / len(finite):.3f}  "
            f"{sum(tokens) / seconds:,.0f} {self._unit}/s  "
            f"{duration((total - step) * seconds / len(durations))} left"
        )
