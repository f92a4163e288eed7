"""Schedules of difficulty, kept tokens and learning rate. Steps count from 1, as in DeepSpeed."""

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

logger = logging.getLogger(__name__)

Schedule = Callable[[int], int]
_LARGE_LEARNING_RATE_FACTOR = 4


@dataclass(frozen=True)
class Ramp:
    lowest: int
    highest: int
    steps: int
    multiple: int
    root: float = 1

    def __call__(self, step: int) -> int:
        try:
            # Doubles and this order of operations make it round as DeepSpeed does.
            share = (step / self.steps) ** (1 / self.root)
            value = math.floor(share * (self.highest - self.lowest) + self.lowest)
        except OverflowError:
            return self.highest
        least = self.lowest + -self.lowest % self.multiple
        return min(self.highest, max(value - value % self.multiple, least))


@dataclass(frozen=True)
class DiscreteSchedule:
    values: tuple[int, ...]
    last_steps: tuple[int, ...]

    def __call__(self, step: int) -> int:
        return self.values[bisect_left(self.last_steps, step)]


@dataclass(frozen=True)
class CustomSchedule:
    name: str
    function: Function

    def __call__(self, step: int) -> int:
        try:
            return math.floor(float(self.function(step)))
        except Exception as error:
            cause = f"the schedule of {self.name} gives no number at step {step}"
            raise UserError(f"{cause}: {error!r:.200}") from error


def dropping_plan(config: RandomLtd | None, step: int, length: int) -> StepPlan:
    """Plan a step without a curriculum. Kept tokens lag a difficulty by one step, so that they
    start at their minimum."""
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
    """Return what dynamic batching multiplies the learning rate by in this step."""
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
        """Sample enough of each user's schedule to recognise it on a resume."""
        return {
            name: [schedule(step) for step in sampled_steps(last_step)]
            for name, schedule in self._difficulties.items()
            if isinstance(schedule, CustomSchedule)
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
            return CustomSchedule(name, function)
        if config.schedule_type == "fixed_discrete":
            return DiscreteSchedule(keys.difficulty or (), keys.max_step or ())
        assert keys.total_curriculum_step and keys.difficulty_step
        root = keys.root_degree if config.schedule_type == "fixed_root" else None
        low, high = config.min_difficulty, config.max_difficulty
        return Ramp(low, high, keys.total_curriculum_step, keys.difficulty_step, root or 1)


@dataclass(frozen=True)
class LayerTokenDecay:
    """The learning rate follows the tokens processed by all layers (arXiv 2211.11586), so that
    cheap steps use up less of the schedule."""

    config: LayerTokenSchedule
    forecast: Forecast
    decay: Callable[[float], float]
    """This maps the progress after the warm-up to a share of the peak learning rate."""

    def share(self, layer_tokens: float, step: int, warmup_steps: int, total_steps: int) -> float:
        """Return the share of the peak learning rate. `layer_tokens` includes those of `step`."""
        warmup, total = self.config.warmup_layer_tokens, self.config.total_layer_tokens
        if warmup is None:
            warmup = self.forecast.total(warmup_steps).undropped_layer_tokens
        if layer_tokens < warmup:
            if self.config.warmup_type == "log":
                return math.log1p(layer_tokens) / math.log1p(warmup)
            return layer_tokens / warmup
        if total is None:  # Only the rest is forecast, so its error shrinks to nothing.
            done = self.forecast.total(step).layer_tokens
            total = layer_tokens + self.forecast.total(total_steps).layer_tokens - done
        progress = (layer_tokens - warmup) / (total - warmup) if total > warmup else 1
        return self.decay(min(progress, 1))


def log_learning_rate_factors(config: DynamicBatching, fewest: int, most: int, packs: int) -> None:
    """Log the factor's range over steps of `packs` packs and `fewest` to `most` examples."""
    low = learning_rate_factor(config, fewest, packs)
    high = learning_rate_factor(config, most, packs)
    logger.info(
        f"Dynamic batches: {packs} packs of up to {config.max_tokens} tokens a step, "
        f"with {_span(fewest / packs, most / packs)} examples a pack; "
        f"the learning rate is multiplied by {_span(low, high)}."
    )
    if high >= _LARGE_LEARNING_RATE_FACTOR:
        logger.warning(
            f"{BATCHING_PATH}.lr_scaling_method is {config.lr_scaling_method}, which multiplies "
            f'the learning rate by up to {high:.3g}; unless it was tuned for that, say "none"'
        )


def warn_of_left_out(config: DynamicBatching, too_long: int, in_small_packs: int, of: str) -> None:
    causes = {
        f"longer than max_tokens, {config.max_tokens}": too_long,
        f"in packs under min_batch_size, {config.min_batch_size}": in_small_packs,
    }
    if total := too_long + in_small_packs:
        details = "; ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        logger.warning(f"dynamic batching leaves out {total:,} of {of}: {details}")


def _span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{bound:.3g}" for bound in (low, high)))
