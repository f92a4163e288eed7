"""The `scheduler` block of a DeepSpeed config, with DeepSpeed's keys and defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from forerun.settings.blocks import (
    ConfigKeyError,
    Count,
    Positive,
    as_object,
    read_scalar,
    refuse_misspelling,
)

_Amount = Annotated[float, 0]
_REQUIRED = object()

# Each key has its type and its default. None leaves the value to the run, as "auto" does.
_WARMUP: dict[str, tuple[Any, Any]] = {
    "warmup_num_steps": (Count, 1000),
    "warmup_type": (Literal["log", "linear"], "log"),
}
_KEYS: dict[str, dict[str, tuple[Any, Any]]] = {
    "WarmupLR": {**_WARMUP, "warmup_min_lr": (_Amount, 0.0), "warmup_max_lr": (_Amount, None)},
    "WarmupDecayLR": {
        **_WARMUP,
        "warmup_min_lr": (_Amount, 0.0),
        "warmup_max_lr": (_Amount, 0.001),
        "total_num_steps": (Positive, None),
    },
    "WarmupCosineLR": {
        **_WARMUP,
        "warmup_min_ratio": (_Amount, 0.0),
        "cos_min_ratio": (_Amount, 0.0001),
        "total_num_steps": (Positive, None),
    },
    "OneCycle": {
        "cycle_min_lr": (_Amount, _REQUIRED),
        "cycle_max_lr": (_Amount, _REQUIRED),
        "cycle_first_step_size": (Positive, 2000),
        "cycle_second_step_size": (Count, None),
        "cycle_first_stair_count": (Count, 0),
        "cycle_second_stair_count": (Count, None),
        "decay_step_size": (Count, 0),
        "decay_lr_rate": (_Amount, 0.0),
        "cycle_momentum": (bool, True),
        "cycle_min_mom": (_Amount, 0.8),
        "cycle_max_mom": (_Amount, 0.9),
        "decay_mom_rate": (_Amount, 0.0),
    },
}
_ALL_KEYS = {key for keys in _KEYS.values() for key in keys}
_PEAKS = "warmup_max_lr", "cycle_max_lr"
_CHOSEN_BY_THE_RUN = *_PEAKS, "warmup_num_steps", "total_num_steps"


class SchedulerBlock(NamedTuple):
    type: str
    params: dict[str, Any]
    """Every key of that type, with the defaults filled in."""
    unused: tuple[str, ...]

    @property
    def peak_key(self) -> str | None:
        """The key that gives the highest learning rate. Without one, the optimizer gives it."""
        return next((key for key in _PEAKS if self.params.get(key) is not None), None)

    def to_json(self) -> dict[str, Any]:
        """Reading this gives the same block."""
        params = {key: "auto" if value is None else value for key, value in self.params.items()}
        return {"type": self.type, "params": params}


def read_scheduler(content: object, path: str = "scheduler") -> SchedulerBlock | None:
    """Return None for a type that forerun does not have."""
    block = as_object(content, path)
    for key in block:
        refuse_misspelling(str(key), ("type", "params"), path)
    name = read_scalar(str | None, block.get("type"), f"{path}.type") or ""
    if not (kind := next((each for each in _KEYS if each.lower() == name.lower()), None)):
        return None
    written = as_object(block.get("params") or {}, f"{path}.params")
    for key in written.keys() - _ALL_KEYS:
        refuse_misspelling(str(key), _KEYS[kind], f"{path}.params")
    params = {key: _value(written, key, kind, f"{path}.params.{key}") for key in _KEYS[kind]}
    for key in ("cycle_min_mom", "cycle_max_mom"):
        if params.get(key, 0) >= 1:
            raise ConfigKeyError(f"{path}.params.{key}", f"must be below 1, not {params[key]}")
    for key in _PEAKS:
        if params.get(key) == 0:
            raise ConfigKeyError(f"{path}.params.{key}", "must be above 0")
    unused = [f"{path}.{key}" for key in block if key not in ("type", "params")]
    unused += [f"{path}.params.{key}" for key in written if key not in params]
    return SchedulerBlock(kind, params, tuple(unused))


def _value(written: Mapping[str, Any], key: str, scheduler: str, path: str) -> Any:
    (kind, default), value = _KEYS[scheduler][key], written.get(key)
    is_auto = isinstance(value, str) and value.lower() == "auto"
    if is_auto and key in _CHOSEN_BY_THE_RUN:
        return None
    if value is not None and not is_auto:
        return read_scalar(kind, value, path)
    if default is _REQUIRED:
        raise ConfigKeyError(path, "is required")
    return default
