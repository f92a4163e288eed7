"""A DeepSpeed config: its data-efficiency blocks, and what else of it is a setting of forerun's."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.settings.blocks import (
    BlockReader,
    ConfigKeyError,
    JsonObject,
    Positive,
    as_object,
    has_key,
    merged,
    read_scalar,
    refuse_misspelling,
)
from forerun.settings.data_efficiency import (
    BATCHING_PATH,
    DROPPING_PATH,
    SAMPLING_PATH,
    DataEfficiencyBlock,
    EfficiencyConfig,
    LegacyCurriculum,
)
from forerun.settings.deepspeed_scheduler import read_scheduler

BLOCKS = ("data_efficiency", "curriculum_learning")
_READ_WHOLE = (*BLOCKS, "scheduler")
_BATCH = "train_batch_size"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_Amount = Annotated[float, 0]

# Each of these keys is a setting under another name, and has the given type.
_RENAMED: dict[str, tuple[str, Any]] = {
    _BATCH: ("global_batch_size", Positive),
    _MICRO_BATCH: ("micro_batch_size", Positive),
    _ACCUMULATION: ("gradient_accumulation_steps", Positive),
    "gradient_clipping": ("max_grad_norm", _Amount),
    "steps_per_print": ("print_steps", Positive),
    "optimizer.params.lr": ("learning_rate", _Amount),
    "optimizer.params.eps": ("adam_epsilon", _Amount),
    "optimizer.params.weight_decay": ("weight_decay", _Amount),
}
_TRANSLATED: dict[str, Any] = {
    "fp16.enabled": bool,
    "bf16.enabled": bool,
    "bfloat16.enabled": bool,
    "zero_optimization.stage": Literal["0", "1", "2", "3"],
    "zero_optimization.reduce_bucket_size": _Amount,
    "communication_data_type": str,
    "optimizer.type": str,
    "optimizer.params.betas": tuple[_Amount, ...],
    "optimizer.params.bias_correction": bool,
    "optimizer.params.torch_adam": bool,
}
_KINDS = {path: kind for path, (_, kind) in _RENAMED.items()} | _TRANSLATED
# DeepSpeed has these too, though each looks like a misspelling of a key above.
_LOOKALIKES = ("gradient_accumulation_dtype", "seq_parallel_communication_data_type")
_MISPLACED = {
    "data_sampling": "data_efficiency.data_sampling",
    "data_routing": "data_efficiency.data_routing",
    "dynamic_batching": BATCHING_PATH,
    "random_ltd": DROPPING_PATH,
}
_OPTIMIZERS = {
    **dict.fromkeys(
        ["adam", "adamw", "fusedadam", "cpuadam", "onebitadam", "zerooneadam"], "adamw"
    ),
    **dict.fromkeys(["lamb", "fusedlamb", "onebitlamb"], "lamb"),
    "muon": "muon",
}
_FIRST_BETA = 0.9
# These are the defaults of DeepSpeed's Adam and LAMB, each with the key that would replace it.
_OPTIMIZER_DEFAULTS = {
    "learning_rate": ("optimizer.params.lr", 1e-3),
    "weight_decay": ("optimizer.params.weight_decay", 0.0),
    "adam_beta2": ("optimizer.params.betas", 0.999),
    "adam_epsilon": ("optimizer.params.eps", 1e-8),
    "bias_correction": ("optimizer.params.bias_correction", True),
}
_TORCH_ADAMW_DECAY = 0.01
_ONE_CYCLE_BETA2 = 0.99
_EXTENSION = r"\.(idx|bin)$"


class SourcedValue(NamedTuple):
    value: Any
    key: str


@dataclass(frozen=True)
class DeepSpeedConfig:
    efficiency: EfficiencyConfig
    settings: Mapping[str, SourcedValue]
    """These go by forerun's names. A key that says "auto" gives no setting."""
    unused: tuple[str, ...]
    """The keys at these JSON paths have no effect."""
    custom_loop_keys: tuple[str, ...]
    """These keys have an effect only in a user's own training loop."""
    optimizer_defaults: Mapping[str, SourcedValue] = field(default_factory=dict)
    """What DeepSpeed's optimizer does where its block is silent."""
    schedule: Mapping[str, SourcedValue] = field(default_factory=dict)
    """The settings that give DeepSpeed's learning rates. They win over the two mappings above."""


def read_deepspeed_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    changes: Mapping[str, JsonObject] | None = None,
) -> DeepSpeedConfig:
    """Read a file or its content. `changes` holds blocks whose keys win over the file's."""
    file = None if source is None or isinstance(source, Mapping) else Path(source)
    content = source if isinstance(source, Mapping) else {}
    if file:
        content = read_json(file)
    changes = changes or {}
    try:
        config = _read(as_object(merged(content, changes), ""))
    except ConfigKeyError as error:
        block = changes.get(error.path.partition(".")[0])
        if block is not None and (not file or has_key(changes, error.path)):
            file = block.file
        raise UserError(str(error), file) from None
    metrics = config.efficiency.metrics
    for name, metric in metrics.items():
        metrics[name] = replace(
            metric,
            index_to_sample_path=_locate_table(metric.index_to_sample_path, file),
            index_to_metric_path=_locate_table(metric.index_to_metric_path, file),
        )
    return config


def _locate_table(table: str | None, config_file: Path | None) -> str | None:
    """DeepSpeed looks in the working folder; beside the config is the next place to try."""
    for folder in (Path(), *([config_file.parent] if config_file else [])):
        if table and os.path.exists(f"{folder / re.sub(_EXTENSION, '', table)}.idx"):  # noqa: PTH110
            return str((folder / table).absolute())
    return table


def _read(content: Mapping[str, Any]) -> DeepSpeedConfig:
    reader = BlockReader()
    efficiency = EfficiencyConfig(
        reader.value(DataEfficiencyBlock, content.get("data_efficiency"), "data_efficiency"),
        reader.value(LegacyCurriculum, content.get("curriculum_learning"), "curriculum_learning"),
    )
    keys = _OtherKeys(content)
    has_other_optimizer = keys.values.get("optimizer.type", "adam").lower() not in _OPTIMIZERS
    if has_other_optimizer:
        for path in [path for path in keys.values if path.startswith("optimizer.")]:
            keys.unused.append(path)  # Another optimizer's hyperparameters would not suit ours.
            del keys.values[path]
    settings = {
        name: SourcedValue(keys.values[path], path)
        for path, (name, _) in _RENAMED.items()
        if path in keys.values
    }
    for translate in (_batch_sizes, _precision, _distribution, _optimizer):
        settings |= translate(keys)
    settings |= _sampling(content, efficiency)
    defaults, schedule = _optimizer_defaults(keys), _schedule(content, keys)
    if has_other_optimizer and (peak := schedule.pop("learning_rate", None)):
        keys.unused.append(peak.key)
    unused, custom_loop_keys = (
        (*keys.unused, *reader.unused),
        _custom_loop_keys(content, efficiency),
    )
    return DeepSpeedConfig(efficiency, settings, unused, custom_loop_keys, defaults, schedule)


class _OtherKeys:
    """These are the keys outside the two blocks, by path. DeepSpeed has hundreds and adds more, so
    an unknown one is only listed, unless it looks like a misspelling."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.automatic: set[str] = set()
        self.unused: list[str] = []
        for key in _MISPLACED.keys() & content.keys():
            raise ConfigKeyError(key, f"belongs at {_MISPLACED[key]}")
        self._visit({key: value for key, value in content.items() if key not in _READ_WHOLE}, "")

    def _visit(self, content: Mapping[str, Any], prefix: str) -> None:
        paths = [path for path in (*_KINDS, *_READ_WHOLE, *_LOOKALIKES) if path.startswith(prefix)]
        known = {path.removeprefix(prefix).partition(".")[0] for path in paths}
        for key, value in content.items():
            path = f"{prefix}{key}"
            refuse_misspelling(str(key), known, prefix.rstrip("."))
            if key not in known or path in _LOOKALIKES:
                self.unused.append(path)
            elif value is None or (isinstance(value, str) and value.lower() == "auto"):
                self.automatic |= {path} if value else set()
            elif path == "zero_optimization" and isinstance(value, bool):
                self.values["zero_optimization.stage"] = str(int(value))  # This is its oldest form.
            elif path in _KINDS:
                value = str(value) if path == "zero_optimization.stage" else value
                self.values[path] = read_scalar(_KINDS[path], value, path)
            else:
                self._visit(as_object(value, path), f"{path}.")


def _batch_sizes(keys: _OtherKeys) -> dict[str, SourcedValue]:
    """The number of ranks that the three sizes imply is checked where the ranks are known."""
    factors = {key: keys.values[key] for key in (_MICRO_BATCH, _ACCUMULATION) if key in keys.values}
    per_rank = factors.get(_MICRO_BATCH, 1) * factors.get(_ACCUMULATION, 1)
    if keys.values.get(_BATCH, per_rank) % per_rank:
        cause = f"{keys.values[_BATCH]} is no multiple of {' × '.join(factors)}, {per_rank}"
        raise ConfigKeyError(_BATCH, cause)
    if _MICRO_BATCH in factors and not {_BATCH, _ACCUMULATION} & {*keys.values, *keys.automatic}:
        return {"gradient_accumulation_steps": SourcedValue(1, _MICRO_BATCH)}
    return {}


def _precision(keys: _OtherKeys) -> dict[str, SourcedValue]:
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    given = [path for path in switches if path in keys.values]
    on = {switches[path]: path for path in given if keys.values[path]}
    if len(on) > 1:
        raise ConfigKeyError(on["bf16"], "contradicts fp16.enabled; choose one")
    if on:
        return {"precision": SourcedValue(*on.popitem())}
    is_open = not given or keys.automatic & switches.keys()
    return {} if is_open else {"precision": SourcedValue("fp32", given[0])}


def _distribution(keys: _OtherKeys) -> dict[str, SourcedValue]:
    settings = {}
    if stage := keys.values.get(path := "zero_optimization.stage"):
        settings["sharding"] = SourcedValue("none" if stage == "0" else "fsdp", path)
    if elements := keys.values.get(path := "zero_optimization.reduce_bucket_size"):
        settings["bucket_megabytes"] = SourcedValue(4 * elements / 2**20, path)
    if dtype := keys.values.get(path := "communication_data_type"):
        if compression := {"bf16": "bf16", "fp32": "none"}.get(dtype.lower()):
            settings["gradient_compression"] = SourcedValue(compression, path)
        else:
            keys.unused.append(path)
    return settings


def _optimizer(keys: _OtherKeys) -> dict[str, SourcedValue]:
    settings = {}
    if name := keys.values.get(path := "optimizer.type"):
        settings["optimizer"] = SourcedValue(_OPTIMIZERS[name.lower()], path)
    if (betas := keys.values.get(path := "optimizer.params.betas")) is not None:
        if len(betas) != 2:
            raise ConfigKeyError(path, f"expected two numbers, got {len(betas)}")
        settings["adam_beta2"] = SourcedValue(betas[1], f"{path}[1]")
        if betas[0] != _FIRST_BETA:
            keys.unused.append(f"{path}[0]")
    return settings


def _optimizer_defaults(keys: _OtherKeys) -> dict[str, SourcedValue]:
    if not (kind := keys.values.get("optimizer.type", "").lower()):
        return {}
    defaults = dict(_OPTIMIZER_DEFAULTS)
    if kind == "muon":  # Its learning rate is on another scale than that of forerun's Muon.
        defaults = {"weight_decay": defaults["weight_decay"]}
    elif keys.values.get("optimizer.params.torch_adam"):
        defaults["weight_decay"] = "optimizer.params.weight_decay", _TORCH_ADAMW_DECAY
    return {
        name: SourcedValue(keys.values.get(path, value), path)
        for name, (path, value) in defaults.items()
        if not keys.automatic & {path, "optimizer.params"}
        if path not in keys.values or name == "bias_correction"
    }


def _schedule(content: Mapping[str, Any], keys: _OtherKeys) -> dict[str, SourcedValue]:
    """Without a scheduler, DeepSpeed keeps the optimizer's learning rate constant."""
    if content.get("scheduler") in (None, {}):
        has_rate = "optimizer.params.lr" in keys.values or "learning_rate" in _optimizer_defaults(
            keys
        )
        is_constant = has_rate and "optimizer.type" in keys.values
        return {"lr_schedule": SourcedValue("constant", "optimizer.type")} if is_constant else {}
    if content["scheduler"] == "auto":
        return {}
    if not (block := read_scheduler(content["scheduler"])):
        keys.unused.append("scheduler")
        return {}
    keys.unused += block.unused
    settings = {
        "lr_schedule": SourcedValue("deepspeed", "scheduler"),
        "deepspeed_scheduler": SourcedValue(block.to_json(), "scheduler"),
    }
    if key := block.peak_key:
        settings["learning_rate"] = SourcedValue(block.params[key], f"scheduler.params.{key}")
    if block.params.get("cycle_momentum"):
        settings["adam_beta2"] = SourcedValue(_ONE_CYCLE_BETA2, "scheduler.params.cycle_momentum")
    return settings


def _sampling(content: Mapping[str, Any], efficiency: EfficiencyConfig) -> dict[str, SourcedValue]:
    """DeepSpeed's defaults must not replace forerun's, so only keys that are written count."""
    return {
        name: SourcedValue(getattr(efficiency.data_efficiency.data_sampling, key), path)
        for key, name in (("num_epochs", "max_epochs"), ("num_workers", "num_workers"))
        if efficiency.selects_examples and has_key(content, path := f"{SAMPLING_PATH}.{key}")
    }


def _custom_loop_keys(content: Mapping[str, Any], efficiency: EfficiencyConfig) -> tuple[str, ...]:
    """forerun knows its own layers, and page-locks whatever goes to a GPU."""
    paths = [f"{SAMPLING_PATH}.pin_memory"]
    if not efficiency.selects_examples:
        paths += [f"{SAMPLING_PATH}.{key}" for key in ("num_epochs", "num_workers")]
        if efficiency.token_dropping:
            paths.append("data_efficiency.seed")  # `train` drops tokens by --seed.
    if efficiency.token_dropping:
        keys = "model_mask_name", "model_type", "hidden_state_order"
        paths += [f"{DROPPING_PATH}.{key}" for key in keys]
    return tuple(path for path in paths if has_key(content, path))
