"""Settings for curricula, dynamic batches and token dropping."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.files.errors import UserError
from forerun.settings.base import Settings, declarations, setting
from forerun.settings.blocks import ConfigKeyError, JsonObject
from forerun.settings.data_efficiency import EfficiencyConfig
from forerun.settings.deepspeed import BLOCKS, DeepSpeedConfig, SourcedValue, read_deepspeed_config
from forerun.settings.deepspeed_scheduler import SchedulerBlock, read_scheduler
from forerun.settings.functions import Function, Functions

FUNCTIONS = ("metric_functions", "schedule_functions")
# The first is given up where a flag has broken the file's own batch = micro-batch × accumulation.
_BATCH_SIZES = ("gradient_accumulation_steps", "micro_batch_size", "global_batch_size")
_SCHEDULE_FLAGS = {"decay_share", "poly_power", "start_warmup_step"}


@dataclass(frozen=True, kw_only=True)
class EfficiencySettings(Settings):
    """Data efficiency."""

    deepspeed_config: Path | None = setting(
        None,
        "a ds_config.json; --config and flags win over it",
        aliases=("deepspeed",),
        resume="content",
    )
    data_efficiency: JsonObject | None = setting(
        None, "DeepSpeed's block of this name, or changes to that of the file", resume="content"
    )
    curriculum_learning: JsonObject | None = setting(
        None, "the same for its legacy block", resume="content"
    )
    deepspeed_scheduler: JsonObject | None = setting(
        None, "DeepSpeed's `scheduler` block, in place of the file's; it sets --lr_schedule"
    )
    metric_functions: Functions | None = setting(
        None,
        "your own metrics: each gives the difficulty of an example from its token ids",
        resume="content",
        inherit="never",
    )
    schedule_functions: Functions | None = setting(
        None,
        "for each metric with a custom schedule, its difficulty from the step",
        resume="content",
        inherit="never",
        per_node=True,
    )

    deepspeed: DeepSpeedConfig = field(init=False, repr=False, compare=False)
    from_deepspeed: Mapping[str, Any] = field(init=False, repr=False, compare=False)
    """The settings that have their values from there."""

    @property
    def efficiency(self) -> EfficiencyConfig:
        return self.deepspeed.efficiency

    @property
    def asked_for(self) -> dict[str, Any]:
        """What was given, with the content of the DeepSpeed config in place of its name."""
        asked = {**self.from_deepspeed, **self.given, **self.efficiency.blocks()}
        return {
            name: value
            for name, value in asked.items()
            if name != "deepspeed_config" and (value or name not in BLOCKS)
        }

    def recorded_values(self) -> dict[str, Any]:
        """A user's functions are recorded by the names of their metrics alone."""
        functions = {name: sorted(getattr(self, name) or ()) or None for name in FUNCTIONS}
        return super().recorded_values() | self.efficiency.blocks() | functions

    @property
    def unused_deepspeed_keys(self) -> list[str]:
        keys = [*self.deepspeed.unused, *self.deepspeed.custom_loop_keys]
        is_replaced = "deepspeed_scheduler" in self.deepspeed.schedule.keys() - self.from_deepspeed
        return [*keys, "scheduler"] if is_replaced else keys

    @property
    def scheduler_block(self) -> SchedulerBlock | None:
        return _scheduler_of(self.deepspeed_scheduler)

    def load_schedule_functions(self) -> dict[str, Function]:
        return self.schedule_functions.load() if self.schedule_functions else {}

    def read_deepspeed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that the file has, where `given` leaves room for them."""
        path = given.get("deepspeed_config")
        config = read_deepspeed_config(path, {key: given[key] for key in BLOCKS if given.get(key)})
        declared, values = declarations(type(self)), {}
        sourced = {**config.optimizer_defaults, **config.settings, **_schedule_of(config, given)}
        for name, (value, key) in sourced.items():
            try:
                if name in declared and name not in given:
                    values[name] = declared[name].check(value)
            except UserError as error:
                raise UserError(f"{key}, as {error}", path) from None
        sizes = {name for name in _BATCH_SIZES if given.get(name)}
        if given.get("train_batch_size"):
            values.pop("global_batch_size", None)
            sizes.add("global_batch_size")
        if sizes and all(name in {*sizes, *values} for name in _BATCH_SIZES):
            values.pop(next((name for name in _BATCH_SIZES if name in values), ""), None)
        object.__setattr__(self, "deepspeed", config)
        object.__setattr__(self, "from_deepspeed", values)
        return values

    def validate(self) -> None:
        super().validate()
        check_function_names(self.efficiency, self.metric_functions, self.schedule_functions)


def _schedule_of(config: DeepSpeedConfig, given: Mapping[str, Any]) -> Mapping[str, SourcedValue]:
    """The file's schedule gives way to flags that ask for another, and to one by layer tokens."""
    if block := _scheduler_of(given.get("deepspeed_scheduler")):
        config = read_deepspeed_config({"scheduler": block.to_json()})
    elif config.efficiency.layer_token_schedule or any(
        given.get(name) is not None for name in _SCHEDULE_FLAGS
    ):
        return {}
    own = config.schedule.get("lr_schedule")
    return config.schedule if own and given.get("lr_schedule") in (None, own.value) else {}


def _scheduler_of(content: JsonObject | None) -> SchedulerBlock | None:
    try:
        block = None if content is None else read_scheduler(content, "--deepspeed_scheduler")
    except ConfigKeyError as error:
        raise UserError(str(error)) from None
    if content is not None and not block:
        known = "WarmupLR, WarmupDecayLR, WarmupCosineLR or OneCycle"
        raise UserError(f"--deepspeed_scheduler: its type must be {known}")
    return block


def check_function_names(
    efficiency: EfficiencyConfig, metrics: Iterable[str] | None, schedules: Iterable[str] | None
) -> None:
    custom = [name for name, each in efficiency.schedules.items() if each.schedule_type == "custom"]
    for flag, given, names, kind in (
        ("metric_functions", metrics, efficiency.selecting_metrics, "is schedule_based"),
        ("schedule_functions", schedules, custom, "has a custom schedule"),
    ):
        for name in set(given or ()) - set(names):
            raise UserError(f"--{flag}: the curriculum has no metric {name} that {kind}")
