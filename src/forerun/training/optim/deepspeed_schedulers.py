"""DeepSpeed's learning-rate schedulers, as functions of the step, which counts from 0.

DeepSpeed advances a scheduler after each update, from a count of -1. So step `s` here is its
`last_batch_iteration` of `s - 1`, and the first step has the value that the scheduler starts with.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forerun.settings.deepspeed_scheduler import SchedulerBlock
from forerun.training.optim.step_budget import StepBudget

if TYPE_CHECKING:  # `forerun schedule` shows these curves without importing torch.
    from torch.optim import Optimizer


@dataclass(frozen=True)
class DeepSpeedScheduler:
    """If `peak` is not the block's own, the whole curve is scaled to it."""

    block: SchedulerBlock
    peak: float
    budget: StepBudget
    warmup_steps: Callable[[int], int]
    """The length of the warm-up, as known at a step."""

    def __call__(self, step: int, layer_tokens: int = 0) -> float:
        params, key = self.block.params, self.block.peak_key
        high = params[key] if key else self.peak
        if self.block.type == "OneCycle":
            rate = OneCycle(params).learning_rate(step, high)
        elif self.block.type == "WarmupCosineLR":
            rate = high * self._cosine_ratio(step)
        else:
            low = params["warmup_min_lr"]
            rate = low + (high - low) * self._height(step)
        return float(rate * (self.peak / high))

    def _height(self, step: int) -> float:
        count, (warmup, total) = step - 1, self._lengths(step)
        if count < warmup:
            return self._rise(max(count, 0), warmup)
        if self.block.type == "WarmupLR":
            return 1.0
        return max(0, total - count) / max(1, total - warmup)

    def _cosine_ratio(self, step: int) -> float:
        count, (warmup, total) = step - 1, self._lengths(step)
        if count < 0:
            return 0.0
        if count < warmup:
            low, height = self.block.params["warmup_min_ratio"], self._rise(count, warmup)
        else:
            progress = min(1, (step - warmup) / max(1, total - warmup))
            low, height = self.block.params["cos_min_ratio"], math.cos(math.pi * progress / 2) ** 2
        return float(low + (1 - low) * height)

    def _rise(self, count: int, warmup: int) -> float:
        is_linear = self.block.params["warmup_type"] == "linear"
        return count / warmup if is_linear else math.log(count + 1, warmup)

    def _lengths(self, step: int) -> tuple[int, int]:
        total = self.block.params.get("total_num_steps") or self.budget.total(step)
        return max(2, self.warmup_steps(step)), total


class OneCycle:
    """The learning rate rises and falls once and then decays, and Adam's β₁ does the opposite."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = params
        self._up, self._down = self._halves("step_size")
        self._stairs = self._halves("stair_count")

    def learning_rate(self, step: int, high: float) -> float:
        low: float = self._params["cycle_min_lr"]
        return (low + (high - low) * self._height(step)) / self._decay(step, "decay_lr_rate")

    def beta1(self, step: int) -> float:
        low: float = self._params["cycle_min_mom"]
        high: float = self._params["cycle_max_mom"]
        if step == 0:
            return low
        return (high - (high - low) * self._height(step)) * self._decay(step, "decay_mom_rate")

    def drive(self, optimizers: Sequence["Optimizer"], current_step: Callable[[], int]) -> None:
        """Set β₁ before each update, in the optimizers that have one."""

        def set_beta1(optimizer: "Optimizer", *_: object) -> None:
            for group in optimizer.param_groups:
                group["betas"] = self.beta1(current_step()), group["betas"][1]

        for optimizer in optimizers:
            if "betas" in optimizer.defaults:
                optimizer.register_step_pre_hook(set_beta1)

    def _halves(self, name: str) -> tuple[int, int]:
        first, second = self._params[f"cycle_first_{name}"], self._params[f"cycle_second_{name}"]
        return first, first if second is None else second

    def _height(self, step: int) -> float:
        left = self._up + self._down - step
        if left <= 0:
            return 0.0
        is_rising = step <= self._up
        distance, length = (step, self._up) if is_rising else (left, self._down)
        stairs = self._stairs[0 if is_rising else 1]
        return distance * stairs // length / stairs if stairs else distance / length

    def _decay(self, step: int, rate: str) -> float:
        interval, past = self._params["decay_step_size"], max(0, step - self._up - self._down)
        return float(1 + self._params[rate] * past / interval) if interval else 1.0
