"""A profile: what is known of a cluster's devices and links. docs/formats.md has its JSON."""

import dataclasses
import json
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from forerun.files.atomic import write_text
from forerun.files.errors import UserError
from forerun.files.structured import check_version, read_json
from forerun.planning.kernels import KERNELS
from forerun.settings.values import convert, without_none

COMPRESSED = "all_reduce_bf16"
CURVES = ("all_reduce", COMPRESSED, "all_gather", "reduce_scatter", "all_to_all")
FORMAT_VERSION = 1
LIMIT_CHARACTERS = 4 << 20
STEADY_DRIFT = 0.1  # Up to this drift, the machine's speed counts as steady.
_ADDED_LATER = ("drift", "peak_flops_per_second", "fp8")  # Older profiles lack these keys.
_LARGEST = 1e18
_REMEDY = "`forerun profile` makes one"


class Rates(NamedTuple):
    """What a device achieves, which is less than its data sheet's peak."""

    flops_per_second: float
    fp32_flops_per_second: float
    bytes_per_second: float
    call_seconds: float
    """The host's time to start one operation."""


class KernelSample(NamedTuple):
    """One kernel's time at one shape. Without a backward pass, all of it counts as forward."""

    shape: tuple[float, ...]
    forward_seconds: float
    backward_seconds: float


@dataclass(frozen=True)
class Timings:
    threads: int
    kernels: Mapping[str, Sequence[KernelSample]]
    lag: float = 0.0
    """The share by which the slowest rank trailed the mean."""
    drift: float = 0.0
    """The share by which the slowest stretch of the measuring took longer than the fastest."""


@dataclass(frozen=True, kw_only=True)
class Device:
    kind: Literal["cpu", "cuda", "mps"]
    name: str
    precision: Literal["fp32", "bf16", "fp16"]
    memory_bytes: int
    """The memory of a GPU, or of a CPU node, whose ranks share it."""
    resident_bytes: int
    """What a process holds before it has a model."""
    timings: Sequence[Timings] = ()
    """The first has all ranks at work. On a CPU, a second has one rank alone on the machine."""
    rates: Rates | None = None
    """The data sheet's figures stand in where nothing was timed."""
    peak_flops_per_second: float | None = None
    """The data sheet's own rate at this precision."""
    fp8: bool = False


class Point(NamedTuple):
    size_bytes: int
    """The size is that of one rank's input."""
    seconds: float
    stolen_seconds: float = 0.0
    """The time that compute loses if it runs during the collective."""


@dataclass(frozen=True, kw_only=True)
class Links:
    """The times of collectives among `ranks` ranks, by kind and in order of size."""

    source: str
    measured: bool
    ranks: int
    curves: Mapping[str, Sequence[Point]]
    slowdown: float = 1.0
    """How many times as long a collective takes while compute runs."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    device: Device
    nodes: int
    ranks_per_node: int
    within: Links | None = None
    between: Links | None = None

    def memory_per_rank(self, ranks_per_node: int) -> int:
        return self.device.memory_bytes // (ranks_per_node if self.device.kind == "cpu" else 1)


def write_profile(path: Path, profile: Profile) -> None:
    write_text(path, json.dumps(to_json(profile)) + "\n")


def to_json(profile: Profile) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(profile)}


def read_profile(path: Path) -> Profile:
    return from_json(read_json(path, limit=LIMIT_CHARACTERS), path)


def from_json(content: Mapping[str, Any], path: Path | None = None) -> Profile:
    if has_version := isinstance(content.get("format_version"), int):
        check_version(content, FORMAT_VERSION, path)
    if not has_version or "device" not in content:
        raise UserError(f"is not a profile; {_REMEDY}", path)
    try:
        profile: Profile = _load(Profile, content, "")
        _check(profile)
    except ValueError as error:
        raise UserError(f"is damaged: {error}; {_REMEDY}", path) from None
    return profile


def _load(kind: Any, value: object, place: str) -> Any:
    """Convert JSON to the type that the profile's classes declare. `place` is for messages."""
    if value is None and without_none(kind) is not kind:
        return None
    kind = without_none(kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        given, types = _expect(dict, value, place), typing.get_type_hints(kind)
        given = {name: getattr(kind, name) for name in _ADDED_LATER if name in types} | given
        places = {name: f"{place}.{name}".lstrip(".") for name in types}
        if missing := [places[name] for name in types if name not in given]:
            raise ValueError(f"{missing[0]} is missing")
        members = {name: _load(types[name], given[name], places[name]) for name in types}
        return typing.cast(Any, kind)(**members)
    if origin is Mapping:
        items = _expect(dict, value, place).items()
        return {name: _load(arguments[1], item, f"{place}.{name}") for name, item in items}
    if origin in (Sequence, tuple):
        items = enumerate(_expect(list, value, place))
        return tuple(_load(arguments[0], item, f"{place}[{index}]") for index, item in items)
    if hasattr(kind, "_fields"):
        items, types = _expect(list, value, place), typing.get_type_hints(kind)
        if len(items) != len(types):
            raise ValueError(f"{place} must hold {', '.join(types)}")
        return kind(*map(_load, types.values(), items, [place] * len(items)))
    try:
        loaded = convert(value, kind)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    if kind in (int, float) and not 0 <= loaded <= _LARGEST:
        raise ValueError(f"{place}: {loaded} is out of range")
    return loaded


def _expect(kind: type, value: object, place: str) -> Any:
    if not isinstance(value, (list, tuple) if kind is list else kind):
        raise ValueError(f"{place} must be {'a list' if kind is list else 'an object'}")
    return value


def _check(profile: Profile) -> None:
    device = profile.device
    if not (profile.nodes and profile.ranks_per_node and device.memory_bytes):
        raise ValueError("it has no nodes, ranks or memory")
    if not (device.timings or device.rates) or (device.rates and min(device.rates) < 1e-9):
        raise ValueError("the device has neither timings nor rates above 0")
    for timings in device.timings:
        if not timings.threads:
            raise ValueError("timings were made with no threads")
        for name, kernel in KERNELS.items():
            samples = timings.kernels.get(name)
            if not samples or any(
                len(shape) != kernel.dimensions or min(shape) < 1 or forward < 1e-9
                for shape, forward, _ in samples
            ):
                raise ValueError(f"the timings of {name} are missing or malformed")
    for links in filter(None, (profile.within, profile.between)):
        _check_links(links)


def _check_links(links: Links) -> None:
    if links.ranks < 2 or not links.curves:
        raise ValueError("links need two or more ranks, and the times of a collective")
    for name, points in links.curves.items():
        sizes = [point.size_bytes for point in points]
        if name not in CURVES or not sizes or sizes != sorted(set(sizes) - {0}):
            raise ValueError(f"{name} must be a collective, with times in order of size")
