"""What the schedules say at a step. Here steps count from 1, as DeepSpeed's do."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from forerun.data.curriculum.step_plan import Forecast, StepPlan, sampled_steps
from forerun.files.errors import UserError
from forerun.settings.data_efficiency import (
    BATCHING_PATH,
    LEGACY,
    LENGTH_METRICS,
    TRUNCATE,
    DifficultySchedule,
    DynamicBatching,
    EfficiencyConfig,
    LayerTokenSchedule,
    RandomLtd,
)
from forerun.settings.functions import Function

Schedule = Callable[[int], int]


@dataclass(frozen=True)
class Ramp:
    lowest: int
    highest: int
    steps: int
    multiple: int
    root: float = 1

    def __call__(self, step: int) -> int:
        try:
            # In doubles and in this order, so that it rounds as DeepSpeed does.
            share = (step / self.steps) ** (1 / self.root)
            value = math.floor(share * (self.highest - self.lowest) + self.lowest)
        except OverflowError:
            return self.highest
        least = self.lowest + -self.lowest % self.multiple
        return min(self.highest, max(value - value % self.multiple, least))


@dataclass(frozen=True)
class Stairs:
    values: tuple[int, ...]
    last_steps: tuple[int, ...]

    def __call__(self, step: int) -> int:
        return self.values[bisect_left(self.last_steps, step)]


@dataclass(frozen=True)
class Custom:
    name: str
    function: Function

    def __call__(self, step: int) -> int:
        try:
            return math.floor(float(self.function(step)))
        except Exception as error:
            cause = f"the schedule of {self.name} gives no number at step {step}"
            raise UserError(f"{cause}: {error!r:.200}") from error


def dropping_plan(config: RandomLtd | None, step: int, length: int) -> StepPlan:
    """With no curriculum. Kept tokens start at their minimum, one step behind a difficulty."""
    plan = StepPlan(step=step, truncated=length, length=length)
    if config is None:
        return plan
    schedule, pace = config.random_ltd_schedule, config.random_ltd_schedule.schedule_config
    ramp = Ramp(schedule.min_value, schedule.max_value, pace.require_steps, pace.seq_per_step)
    layers, depth = config.random_ltd_layer_id, config.total_layer_num
    return replace(plan, kept=ramp(step - 1), dropping_layers=layers, depth=depth)


def learning_rate_factor(
    config: DynamicBatching | None, examples: int, packs_per_step: int
) -> float:
    """What the learning rate is multiplied by in a step of so many examples."""
    if config is None or config.lr_scaling_method == "none":
        return 1.0
    per_pack = examples / packs_per_step
    return per_pack if config.lr_scaling_method == "linear" else math.sqrt(per_pack)


class Schedules:
    def __init__(
        self,
        efficiency: EfficiencyConfig,
        functions: Mapping[str, Function],
        max_seq_length: int,
        *,
        shortest: float = -math.inf,
        layers: int | None = None,
    ) -> None:
        """To cut examples to fewer than `shortest` tokens is an error."""
        self.efficiency, self._max_seq_length = efficiency, max_seq_length
        self._shortest, self._layers = shortest, layers
        self._difficulties = {
            name: self._schedule(name, config, functions.get(name))
            for name, config in efficiency.schedules.items()
        }

    def at(self, step: int) -> StepPlan:
        difficulties = {name: schedule(step) for name, schedule in self._difficulties.items()}
        longest = self._max_seq_length
        cuts = {name: min(difficulties.get(name, longest), longest) for name in LENGTH_METRICS}
        if (length := min(cuts.values())) < self._shortest:
            raise UserError(
                f"{self.efficiency.path_of(min(cuts, key=cuts.__getitem__))}.min_difficulty: "
                f"step {step} would cut examples to {length} tokens, and they need {self._shortest}"
            )
        plan = dropping_plan(self.efficiency.token_dropping, step, length)
        truncated, depth = min(cuts[TRUNCATE], cuts[LEGACY]), self._layers or plan.depth
        return replace(plan, difficulties=difficulties, truncated=truncated, depth=depth)

    def custom_values(self, last_step: int) -> dict[str, list[int]]:
        """Enough of each user's schedule to know it again."""
        return {
            name: [schedule(step) for step in sampled_steps(last_step)]
            for name, schedule in self._difficulties.items()
            if isinstance(schedule, Custom)
        }

    def _schedule(
        self, name: str, config: DifficultySchedule, function: Function | None
    ) -> Schedule:
        keys = config.schedule_config
        if config.schedule_type == "custom":
            if function is None:
                raise UserError(
                    f"{self.efficiency.path_of(name)}.schedule_type: custom needs a function of "
                    f"the step; give --schedule_functions {name}=FILE.py:FUNCTION"
                )
            return Custom(name, function)
        if config.schedule_type == "fixed_discrete":
            return Stairs(keys.difficulty or (), keys.max_step or ())
        assert keys.total_curriculum_step and keys.difficulty_step
        root = keys.root_degree if config.schedule_type == "fixed_root" else None
        limits = config.min_difficulty, config.max_difficulty
        return Ramp(*limits, keys.total_curriculum_step, keys.difficulty_step, root or 1)


@dataclass(frozen=True)
class LayerTokenDecay:
    config: LayerTokenSchedule
    forecast: Forecast
    decay: Callable[[float], float]
    """From the progress after the warm-up to the share of the peak rate."""

    def share(self, layer_tokens: float, step: int, warmup_steps: int, total_steps: int) -> float:
        """Of the peak rate. `layer_tokens` are those up to and including `step`."""
        warmup, total = self.config.warmup_layer_tokens, self.config.total_layer_tokens
        if warmup is None:
            warmup = self.forecast.total(warmup_steps).undropped_layer_tokens
        if layer_tokens < warmup:
            if self.config.warmup_type == "log":
                return math.log1p(layer_tokens) / math.log1p(warmup)
            return layer_tokens / warmup
        if total is None:  # only the rest is forecast, so an error in it shrinks to nothing
            done, in_all = (self.forecast.total(each).layer_tokens for each in (step, total_steps))
            total = layer_tokens + in_all - done
        return self.decay(
            min((layer_tokens - warmup) / (total - warmup), 1) if total > warmup else 1
        )


logger = logging.getLogger(__name__)

_LARGE_RATE_FACTOR = 4


def log_learning_rate_factors(config: DynamicBatching, fewest: int, most: int, packs: int) -> None:
    """For steps of so many packs, with from `fewest` to `most` examples."""
    low, high = (learning_rate_factor(config, examples, packs) for examples in (fewest, most))
    logger.info(
        "Dynamic batches: %d packs of up to %d tokens a step, with %s examples a pack; "
        "the learning rate is multiplied by %s.",
        *(packs, config.max_tokens, _span(fewest / packs, most / packs), _span(low, high)),
    )
    if high >= _LARGE_RATE_FACTOR:
        logger.warning(
            "%s.lr_scaling_method is %s, which multiplies the learning rate by up to %.3g; "
            'unless the rate was tuned for that, say "none"',
            *(BATCHING_PATH, config.lr_scaling_method, high),
        )


def warn_of_left_out(config: DynamicBatching, too_long: int, in_small_packs: int, of: str) -> None:
    causes = {
        f"longer than max_tokens, {config.max_tokens}": too_long,
        f"in packs under min_batch_size, {config.min_batch_size}": in_small_packs,
    }
    if too_long or in_small_packs:
        logger.warning(
            "dynamic batching leaves out %s of %s: %s",
            *(f"{too_long + in_small_packs:,}", of),
            "; ".join(f"{count:,} {cause}" for cause, count in causes.items() if count),
        )


def _span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{each:.3g}" for each in (low, high)))
