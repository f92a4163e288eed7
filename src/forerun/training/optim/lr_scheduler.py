"""Learning-rate schedulers. Each is a function of the step, which counts from 0."""

from dataclasses import dataclass
from typing import Protocol

from forerun.data.curriculum.schedules import LayerTokenDecay
from forerun.data.curriculum.step_plan import Forecast
from forerun.settings.commands import BertSettings
from forerun.training.optim.deepspeed_schedulers import DeepSpeedScheduler
from forerun.training.optim.step_budget import StepBudget

WARMUP_SHARE = 0.05


class LRScheduler(Protocol):
    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        """`layer_tokens` is the run's total, with this step's."""


@dataclass(frozen=True)
class Trapezoid:
    """Warm up linearly, hold, and decay linearly to 0."""

    peak: float
    budget: StepBudget
    decay_share: float
    warmup_steps: int | None = None
    warmup_from: int = 0
    """The step at which the warm-up starts. A finished run that is extended warms up again."""

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        return self.peak * min(
            self.warmup_factor(step), self.decay_factor(self.budget.progress(step))
        )

    def decay_factor(self, progress: float) -> float:
        return min(1.0, (1 - progress) / self.decay_share)

    def warmup_factor(self, step: int) -> float:
        if self.warmup_steps is not None:
            return (step + 1 - self.warmup_from) / max(self.warmup_steps, 1)
        start, now = self.budget.progress(self.warmup_from), self.budget.progress(step)
        # The step's end comes from the present fit, so that a later fit cannot change its value.
        end = now + (1 - now) / max(self.budget.total(step) - step, 1)
        return (end - start) / (WARMUP_SHARE * (1 - start)) if start < 1 else 0.0


@dataclass(frozen=True)
class Polynomial:
    """The classic scripts' schedule. The first step has a learning rate of 0, and since the
    decay counts from step 0, the learning rate drops where the warm-up ends."""

    peak: float
    budget: StepBudget
    power: float = 1.0
    warmup_steps: int | None = None
    start_warmup_step: int = 0

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        warmup = _warmup_steps(self, step)
        if warmup and step - self.start_warmup_step < warmup:
            return self.peak * max(step - self.start_warmup_step, 0) / warmup
        return self.peak * self.decay_factor(self.budget.progress(step))

    def decay_factor(self, progress: float) -> float:
        return float((1 - progress) ** self.power)


@dataclass(frozen=True)
class Constant:
    peak: float
    warmup_steps: int = 0

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        return self.peak * min(1, (step + 1) / max(self.warmup_steps, 1))


@dataclass(frozen=True)
class ByLayerTokens:
    """The same warm-up and decay, but over layer tokens in place of steps."""

    curve: Trapezoid | Polynomial
    rate: LayerTokenDecay

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        steps = _warmup_steps(self.curve, step), self.curve.budget.total(step)
        share = self.rate.share(layer_tokens, step + 1, *steps)
        if isinstance(self.curve, Trapezoid) and self.curve.warmup_from:
            share = min(share, self.curve.warmup_factor(step))
        return self.curve.peak * share


def make_lr_scheduler(
    settings: BertSettings,
    peak: float,
    budget: StepBudget,
    forecast: Forecast,
    warmup_from: int = 0,
) -> LRScheduler:
    # A recipe's own warm-up belongs to its own schedule.
    asked_warmup: int | None = settings.asked_for.get("num_warmup_steps")
    if settings.lr_schedule == "constant":
        return Constant(peak, asked_warmup or 0)
    if settings.lr_schedule == "deepspeed" and (block := settings.scheduler_block):
        steps = block.params.get("warmup_num_steps") if asked_warmup is None else asked_warmup

        def warmup_steps(step: int) -> int:
            return round(WARMUP_SHARE * budget.total(step)) if steps is None else steps

        return DeepSpeedScheduler(block, peak, budget, warmup_steps)
    warmup = settings.num_warmup_steps
    curve: Trapezoid | Polynomial
    if settings.lr_schedule == "polynomial":
        curve = Polynomial(peak, budget, settings.poly_power, warmup, settings.start_warmup_step)
    else:
        curve = Trapezoid(peak, budget, settings.decay_share, warmup, warmup_from)
    if config := settings.efficiency.layer_token_schedule:
        return ByLayerTokens(curve, LayerTokenDecay(config, forecast, curve.decay_factor))
    return curve


def _warmup_steps(curve: Trapezoid | Polynomial, step: int) -> int:
    if curve.warmup_steps is None:
        return round(WARMUP_SHARE * curve.budget.total(step))
    return curve.warmup_steps
