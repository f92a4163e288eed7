"""DeepSpeed's `data_efficiency` and `curriculum_learning` blocks, under its names and defaults."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Literal

from forerun.files.errors import UserError
from forerun.settings.blocks import (
    ConfigBlock,
    ConfigKeyError,
    Count,
    OptInBlock,
    OptOutBlock,
    Positive,
    Whole,
    to_json,
)

TRUNCATE, RESHAPE, LEGACY = "seqlen_truncate", "seqlen_reshape", "legacy"
LENGTH_METRICS = TRUNCATE, RESHAPE, LEGACY
SAMPLING_PATH = "data_efficiency.data_sampling"
METRICS_PATH = f"{SAMPLING_PATH}.curriculum_learning.curriculum_metrics"
BATCHING_PATH = f"{SAMPLING_PATH}.dynamic_batching"
DROPPING_PATH = "data_efficiency.data_routing.random_ltd"

_SCHEDULE_KEYS = {
    "fixed_linear": ("total_curriculum_step", "difficulty_step"),
    "fixed_root": ("total_curriculum_step", "difficulty_step", "root_degree"),
    "fixed_discrete": ("difficulty", "max_step"),
    "custom": (),
}


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(ConfigBlock):
    total_curriculum_step: Positive | None = None
    difficulty_step: Positive | None = None
    root_degree: float | None = None
    difficulty: tuple[Whole, ...] | None = None
    max_step: tuple[Count, ...] | None = None

    def check(self) -> None:
        if self.root_degree is not None and self.root_degree <= 0:
            raise ConfigKeyError("root_degree", f"must be above 0, not {self.root_degree:g}")


@dataclass(frozen=True, kw_only=True)
class DifficultySchedule(ConfigBlock):
    min_difficulty: Whole
    max_difficulty: Whole
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete", "custom"]
    schedule_config: ScheduleConfig = ScheduleConfig()

    def check(self) -> None:
        if self.min_difficulty > self.max_difficulty:
            cause = f"{self.min_difficulty} is above max_difficulty, {self.max_difficulty}"
            raise ConfigKeyError("min_difficulty", cause)
        for key in _SCHEDULE_KEYS[self.schedule_type]:
            if getattr(self.schedule_config, key) is None:
                raise ConfigKeyError(
                    f"schedule_config.{key}", f"is required for {self.schedule_type}"
                )
        if self.schedule_type == "fixed_discrete":
            self._check_discrete()

    def idle_keys(self) -> Collection[str]:
        others = {field.name for field in fields(ScheduleConfig)}
        others -= set(_SCHEDULE_KEYS[self.schedule_type])
        return [f"schedule_config.{key}" for key in sorted(others)]

    def _check_discrete(self) -> None:
        values, steps = self.schedule_config.difficulty or (), self.schedule_config.max_step or ()
        if len(values) != len(steps) + 1:
            cause = (
                f"has {len(steps)} entries, and must have one fewer than difficulty's {len(values)}"
            )
            raise ConfigKeyError("schedule_config.max_step", cause)
        if any(a >= b for a, b in pairwise(steps)):
            raise ConfigKeyError("schedule_config.max_step", "must rise")
        if any(a > b for a, b in pairwise(values)):
            raise ConfigKeyError("schedule_config.difficulty", "must not fall")
        if values[0] < self.min_difficulty or values[-1] > self.max_difficulty:
            cause = "must lie between min_difficulty and max_difficulty"
            raise ConfigKeyError("schedule_config.difficulty", cause)


@dataclass(frozen=True, kw_only=True)
class Metric(DifficultySchedule):
    difficulty_type: Literal["value", "percentile"]
    clustering_type: Literal["schedule_based", "single_cluster"]
    index_to_sample_path: str | None = None
    index_to_metric_path: str | None = None

    @property
    def selects(self) -> bool:
        return self.clustering_type == "schedule_based"

    def check(self) -> None:
        super().check()
        if self.difficulty_type == "percentile" and self.max_difficulty <= 0:
            raise ConfigKeyError("max_difficulty", "stands for all the data, so it must be above 0")


@dataclass(frozen=True, kw_only=True)
class LegacyCurriculum(DifficultySchedule, OptInBlock):
    curriculum_type: Literal["seqlen"]


@dataclass(frozen=True, kw_only=True)
class Curriculum(OptInBlock):
    UNUSED = ("data_cluster_path",)

    curriculum_metrics: dict[str, Metric]

    def check(self) -> None:
        if not self.curriculum_metrics:
            raise ConfigKeyError("curriculum_metrics", "names no metric")

    def idle_keys(self) -> Collection[str]:
        return [
            f"curriculum_metrics.{name}"
            for name, metric in self.curriculum_metrics.items()
            if not metric.selects and name not in LENGTH_METRICS
        ]


@dataclass(frozen=True, kw_only=True)
class DynamicBatching(OptInBlock):
    UNUSED = ("metrics_path",)

    max_tokens: Positive
    min_batch_size: Count | None = 1
    max_batch_size: Positive | None = None
    sequence_picking_order: Literal["dataloader", "random", "seqlen"] = "dataloader"
    lr_scaling_method: Literal["linear", "sqrt", "none"] = "linear"
    verbose: bool = False

    def check(self) -> None:
        for key in ("max_batch_size", "max_tokens"):
            if (limit := getattr(self, key)) and (self.min_batch_size or 1) > limit:
                raise ConfigKeyError(
                    "min_batch_size", f"{self.min_batch_size} is above {key}, {limit}"
                )


@dataclass(frozen=True, kw_only=True)
class DataSampling(OptOutBlock):
    num_epochs: Positive = 1000
    num_workers: Count = 0
    pin_memory: bool = False
    curriculum_learning: Curriculum | None = None
    dynamic_batching: DynamicBatching | None = None


@dataclass(frozen=True, kw_only=True)
class KeptTokensRamp(ConfigBlock):
    require_steps: Positive
    seq_per_step: Positive


@dataclass(frozen=True, kw_only=True)
class KeptTokensSchedule(ConfigBlock):
    min_value: Positive
    max_value: Positive
    schedule_type: Literal["fixed_linear"]
    schedule_config: KeptTokensRamp

    def check(self) -> None:
        if self.min_value > self.max_value:
            raise ConfigKeyError(
                "min_value", f"{self.min_value} is above max_value, {self.max_value}"
            )


@dataclass(frozen=True, kw_only=True)
class LayerTokenSchedule(OptInBlock):
    total_layer_tokens: float | None = None
    warmup_layer_tokens: float | None = None
    warmup_type: Literal["linear", "log"] = "linear"

    def check(self) -> None:
        warmup, total = self.warmup_layer_tokens or 0, self.total_layer_tokens
        if warmup < 0:
            raise ConfigKeyError("warmup_layer_tokens", f"must be at least 0, not {warmup:g}")
        if total is not None and total <= warmup:
            raise ConfigKeyError(
                "total_layer_tokens", f"must be above warmup_layer_tokens, {warmup:g}"
            )


@dataclass(frozen=True, kw_only=True)
class RandomLtd(OptInBlock):
    UNUSED = ("micro_batch_size", "global_batch_size")

    total_layer_num: Positive
    random_ltd_layer_num: Count
    random_ltd_layer_id: tuple[Count, ...]
    random_ltd_schedule: KeptTokensSchedule
    layer_token_lr_schedule: LayerTokenSchedule | None = None
    # These describe the layers of a user's own model.
    model_mask_name: str | None = None
    model_type: Literal["encoder", "decoder"] = "encoder"
    hidden_state_order: Literal["batch_seq_dim", "seq_batch_dim"] = "batch_seq_dim"

    def check(self) -> None:
        layers = self.random_ltd_layer_id
        if len(set(layers)) < len(layers):
            raise ConfigKeyError("random_ltd_layer_id", "names a layer twice")
        if layers and max(layers) >= self.total_layer_num:
            cause = f"{max(layers)} is not below total_layer_num, {self.total_layer_num}"
            raise ConfigKeyError("random_ltd_layer_id", cause)
        if len(layers) != self.random_ltd_layer_num:
            cause = f"is {self.random_ltd_layer_num}, but random_ltd_layer_id lists {len(layers)}"
            raise ConfigKeyError("random_ltd_layer_num", cause)

    def check_depth(self, layers: int) -> None:
        if layers != self.total_layer_num:
            cause = f"is {self.total_layer_num}, but the model has {layers} layers"
            raise UserError(f"{DROPPING_PATH}.total_layer_num: {cause}")


@dataclass(frozen=True, kw_only=True)
class DataRouting(OptOutBlock):
    random_ltd: RandomLtd | None = None


@dataclass(frozen=True, kw_only=True)
class DataEfficiencyBlock(OptOutBlock):
    seed: int = 1234
    data_sampling: DataSampling = DataSampling()
    data_routing: DataRouting = DataRouting()


@dataclass(frozen=True)
class EfficiencyConfig:
    """This holds both blocks, and is true if any technique in them is enabled."""

    data_efficiency: DataEfficiencyBlock = DataEfficiencyBlock()
    curriculum_learning: LegacyCurriculum | None = None

    def __bool__(self) -> bool:
        return bool(self.schedules or self.dynamic_batching or self.token_dropping)

    @property
    def metrics(self) -> dict[str, Metric]:
        curriculum = self.data_efficiency.data_sampling.curriculum_learning
        return curriculum.curriculum_metrics if curriculum else {}

    @property
    def selecting_metrics(self) -> dict[str, Metric]:
        return {name: metric for name, metric in self.metrics.items() if metric.selects}

    @property
    def schedules(self) -> dict[str, DifficultySchedule]:
        legacy = {LEGACY: self.curriculum_learning} if self.curriculum_learning else {}
        return {**self.metrics, **legacy}

    @property
    def dynamic_batching(self) -> DynamicBatching | None:
        return self.data_efficiency.data_sampling.dynamic_batching

    @property
    def token_dropping(self) -> RandomLtd | None:
        return self.data_efficiency.data_routing.random_ltd

    @property
    def layer_token_schedule(self) -> LayerTokenSchedule | None:
        return self.token_dropping.layer_token_lr_schedule if self.token_dropping else None

    @property
    def selects_examples(self) -> bool:
        """Say whether a curriculum or dynamic batching replaces the ordinary order of examples."""
        return bool(self.metrics or self.dynamic_batching)

    def length_ranges(self) -> dict[str, tuple[int, int]]:
        """Return the start and end of each schedule that counts tokens, by its path."""
        ranges = {
            self.path_of(name): (schedule.min_difficulty, schedule.max_difficulty)
            for name, schedule in self.schedules.items()
            if name in LENGTH_METRICS
        }
        if self.token_dropping:
            kept = self.token_dropping.random_ltd_schedule
            ranges[f"{DROPPING_PATH}.random_ltd_schedule"] = kept.min_value, kept.max_value
        return ranges

    def blocks(self) -> dict[str, Any]:
        """Return each block as JSON, or None if it is off, without keys that are other settings."""
        block = to_json(self.data_efficiency)
        for key in ("num_epochs", "num_workers", "pin_memory"):
            del block["data_sampling"][key]
        return {
            "data_efficiency": block if self.selects_examples or self.token_dropping else None,
            "curriculum_learning": to_json(self.curriculum_learning),
        }

    def path_of(self, metric: str) -> str:
        return f"{METRICS_PATH}.{metric}" if metric in self.metrics else "curriculum_learning"
