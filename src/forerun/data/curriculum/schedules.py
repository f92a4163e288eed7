"""What the schedules say at a step. Here steps count from 1, as DeepSpeed's do."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from forerun.data.curriculum.forecast import sampled_steps
from forerun.data.curriculum.plan import StepPlan
from forerun.files.errors import UserError
from forerun.settings.data_efficiency import (
    LEGACY,
    LENGTH_METRICS,
    TRUNCATE,
    DifficultySchedule,
    DynamicBatching,
    RandomLtd,
    Techniques,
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


def rate_factor(config: DynamicBatching | None, examples: int, packs_per_step: int) -> float:
    """What the learning rate is multiplied by in a step of so many examples."""
    if config is None or config.lr_scaling_method == "none":
        return 1.0
    per_pack = examples / packs_per_step
    return per_pack if config.lr_scaling_method == "linear" else math.sqrt(per_pack)


class Schedules:
    def __init__(
        self,
        techniques: Techniques,
        functions: Mapping[str, Function],
        max_seq_length: int,
        *,
        shortest: float = -math.inf,
        layers: int | None = None,
    ) -> None:
        """To cut examples to fewer than `shortest` tokens is an error."""
        self.techniques, self._max_seq_length = techniques, max_seq_length
        self._shortest, self._layers = shortest, layers
        self._difficulties = {
            name: self._schedule(name, config, functions.get(name))
            for name, config in techniques.schedules.items()
        }

    def at(self, step: int) -> StepPlan:
        difficulties = {name: schedule(step) for name, schedule in self._difficulties.items()}
        longest = self._max_seq_length
        cuts = {name: min(difficulties.get(name, longest), longest) for name in LENGTH_METRICS}
        if (length := min(cuts.values())) < self._shortest:
            raise UserError(
                f"{self.techniques.path_of(min(cuts, key=cuts.__getitem__))}.min_difficulty: "
                f"step {step} would cut examples to {length} tokens, and they need {self._shortest}"
            )
        plan = dropping_plan(self.techniques.token_dropping, step, length)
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
                    f"{self.techniques.path_of(name)}.schedule_type: custom needs a function of "
                    f"the step; give --schedule_functions {name}=FILE.py:FUNCTION"
                )
            return Custom(name, function)
        if config.schedule_type == "fixed_discrete":
            return Stairs(keys.difficulty or (), keys.max_step or ())
        assert keys.total_curriculum_step and keys.difficulty_step
        root = keys.root_degree if config.schedule_type == "fixed_root" else None
        limits = config.min_difficulty, config.max_difficulty
        return Ramp(*limits, keys.total_curriculum_step, keys.difficulty_step, root or 1)
