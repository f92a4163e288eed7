"""Learning-rate schedules: each gives the rate of a step from how many came before it."""

from dataclasses import dataclass
from typing import Protocol

from forerun.data.curriculum.schedules import LayerTokenDecay
from forerun.data.curriculum.step_plan import Forecast
from forerun.settings.commands import BertSettings
from forerun.training.optim.step_budget import StepBudget

WARMUP_SHARE = 0.05


class Schedule(Protocol):
    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        """`layer_tokens` is the run's total, with this step's."""


@dataclass(frozen=True)
class Trapezoid:
    """Rise, hold, and fall in a line to 0."""

    peak: float
    budget: StepBudget
    decay_share: float
    warmup_steps: int | None = None
    warmup_from: int = 0
    """Not 0 where a finished run is extended, and its rate has to rise again."""

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        return self.peak * min(self.rising(step), self.falling(self.budget.progress(step)))

    def falling(self, progress: float) -> float:
        return min(1.0, (1 - progress) / self.decay_share)

    def rising(self, step: int) -> float:
        if self.warmup_steps is not None:
            return (step + 1 - self.warmup_from) / max(self.warmup_steps, 1)
        start, now = self.budget.progress(self.warmup_from), self.budget.progress(step)
        # Where this step ends by the present fit: a later fit must not change its rate.
        end = now + (1 - now) / max(self.budget.total(step) - step, 1)
        return (end - start) / (WARMUP_SHARE * (1 - start)) if start < 1 else 0.0


@dataclass(frozen=True)
class Polynomial:
    """The classic scripts' schedule. The first step has rate 0, and since the decay counts from
    step 0, the rate drops where the warm-up ends."""

    peak: float
    budget: StepBudget
    power: float = 1.0
    warmup_steps: int | None = None
    start_warmup_step: int = 0

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        warmup = _warmup_steps(self, step)
        if warmup and step - self.start_warmup_step < warmup:
            return self.peak * max(step - self.start_warmup_step, 0) / warmup
        return self.peak * self.falling(self.budget.progress(step))

    def falling(self, progress: float) -> float:
        return float((1 - progress) ** self.power)


@dataclass(frozen=True)
class ByLayerTokens:
    """The same rise and fall, but over layer tokens in place of steps."""

    curve: Trapezoid | Polynomial
    rate: LayerTokenDecay

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        steps = _warmup_steps(self.curve, step), self.curve.budget.total(step)
        share = self.rate.share(layer_tokens, step + 1, *steps)
        if isinstance(self.curve, Trapezoid) and self.curve.warmup_from:
            share = min(share, self.curve.rising(step))
        return self.curve.peak * share


def make_schedule(
    settings: BertSettings,
    peak: float,
    budget: StepBudget,
    forecast: Forecast,
    warmup_from: int = 0,
) -> Schedule:
    warmup = settings.num_warmup_steps
    curve: Trapezoid | Polynomial
    if settings.lr_schedule == "polynomial":
        curve = Polynomial(peak, budget, settings.poly_power, warmup, settings.start_warmup_step)
    else:
        curve = Trapezoid(peak, budget, settings.decay_share, warmup, warmup_from)
    if config := settings.efficiency.layer_token_schedule:
        return ByLayerTokens(curve, LayerTokenDecay(config, forecast, curve.falling))
    return curve


def _warmup_steps(curve: Trapezoid | Polynomial, step: int) -> int:
    if curve.warmup_steps is None:
        return round(WARMUP_SHARE * curve.budget.total(step))
    return curve.warmup_steps
