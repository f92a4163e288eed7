"""When a run evaluates, saves and stops."""

from collections.abc import Callable, Mapping

from forerun.settings.training import RunSettings
from forerun.training.optim.step_budget import StepBudget
from forerun.training.state import TrainingState

_LOSS_POINTS, _EVALUATION_POINTS = 40, 8
_MAX_EVALUATION_SHARE, _MIN_EVALUATION_INTERVAL = 0.05, 20
_POINTS_OF_A_CURVE, _SHARE_FOR_A_CURVE = 3, 0.15


def log_interval(settings: RunSettings, steps: int) -> int:
    """Return the steps between lines of `metrics.jsonl`: by default, few enough for a curve."""
    if "print_steps" in settings.asked_for:
        return settings.print_steps
    fitting = range(1, max(1, min(steps // _LOSS_POINTS, settings.print_steps)) + 1)
    return max(interval for interval in fitting if settings.print_steps % interval == 0)


def evaluation_interval(settings: RunSettings, steps: int, cost_in_steps: float) -> int:
    """By default a short run is evaluated a few times on its way, if that costs it little."""
    if "eval_steps" in settings.asked_for or not cost_in_steps:
        return settings.eval_steps

    def affordable(share: float) -> int:
        return int(steps / max(cost_in_steps / share, _MIN_EVALUATION_INTERVAL))

    fewest = min(_POINTS_OF_A_CURVE, affordable(_SHARE_FOR_A_CURVE))
    points = max(fewest, min(_EVALUATION_POINTS, affordable(_MAX_EVALUATION_SHARE)))
    return min(settings.eval_steps, -(-steps // points)) if points > 1 else settings.eval_steps


class Intervals:
    def __init__(
        self,
        settings: RunSettings,
        budget: StepBudget,
        state: TrainingState,
        target_metric: str,
        eval_steps: int,
    ) -> None:
        self._eval_steps = eval_steps
        self._settings, self._budget, self._state, self._target_metric = (
            settings,
            budget,
            state,
            target_metric,
        )
        self._epoch, self._at_save_interval, self.checkpoint_is_due = (
            state.cursor.epoch,
            False,
            False,
        )
        self.after_save()

    def after_step(self, *, was_applied: Callable[[], bool]) -> None:
        """Nothing is saved after a skipped step, so that divergence keeps the good checkpoints.
        `was_applied` may wait for the device, so it is called only when a checkpoint is near."""
        settings, state = self._settings, self._state
        epoch_ended, self._epoch = state.cursor.epoch > self._epoch, state.cursor.epoch
        on_step = state.step % settings.save_checkpoints_steps == 0
        at_interval = epoch_ended if settings.save_checkpoints_per_epoch else on_step
        is_overdue = state.seconds - self._saved_seconds >= 60 * settings.save_checkpoints_minutes
        self.checkpoint_is_due = (at_interval or is_overdue) and was_applied()
        self._at_save_interval = self.checkpoint_is_due and at_interval

    def after_evaluation(self, metrics: Mapping[str, float]) -> None:
        state = self._state
        if not self._checks_early_stopping:
            return
        state.judged_seconds = state.seconds
        if (
            not state.best_metrics
            or metrics[self._target_metric] > state.best_metrics[self._target_metric]
        ):
            state.best_step, state.best_metrics, state.setbacks = state.step, dict(metrics), 0
        else:
            state.setbacks += 1

    def after_save(self) -> None:
        self._saved_step, self._saved_seconds = self._state.step, self._state.seconds

    @property
    def stopped_early(self) -> bool:
        patience = self._settings.max_steps_without_increase
        return self._settings.early_stop and self._state.setbacks >= patience

    @property
    def finished(self) -> bool:
        return self.stopped_early or self._state.step >= self._budget.end(self._state.step)

    @property
    def paused(self) -> bool:
        last = self._settings.stop_after_step
        return last is not None and self._state.step >= last

    @property
    def evaluation_is_due(self) -> bool:
        """The final evaluation is never due here, since it follows the final checkpoint."""
        settings = self._settings
        on_step = self._eval_steps > 0 and self._state.step % self._eval_steps == 0
        per_epoch = self._at_save_interval and settings.save_checkpoints_per_epoch
        at_checkpoint = self._checks_early_stopping if settings.early_stop else per_epoch
        return (on_step or at_checkpoint) and not self.finished

    @property
    def has_unsaved_steps(self) -> bool:
        return self._state.step > self._saved_step

    @property
    def _checks_early_stopping(self) -> bool:
        settings, state = self._settings, self._state
        waited = state.seconds - state.judged_seconds
        throttled = bool(state.best_metrics) and waited < settings.throttle_secs
        return (
            settings.early_stop and self._at_save_interval and not throttled and not self.finished
        )
