"""Simulates a workload at every combination of the values of one or two settings."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from forerun.files.errors import UserError, suggestion
from forerun.settings.simulation import SimulateSettings
from forerun.simulator.scenario import open_scenario
from forerun.simulator.units import parse_bandwidth, parse_latency, scaled

MAX_SWEEP_POINTS = 1000
_SWEEPABLE = ("ranks", "bandwidth", "latency", "scheduling_policy", "chunks")
_ALIASES = {"gpus": "ranks", "policy": "scheduling_policy"}


class SweepPoint(NamedTuple):
    """The headline figures of one run of a sweep."""

    values: tuple[str, ...]
    ranks: int
    total_ns: int
    compute_ns: int
    exposed_comm_ns: int
    pipeline_ns: int


class Sweep(NamedTuple):
    settings: tuple[str, ...]  # These name each point's `values`.
    points: Sequence[SweepPoint]

    def to_json(self) -> list[dict[str, Any]]:
        rows = []
        for point in self.points:
            figures = point._asdict()
            values = [int(text) if text.isdecimal() else text for text in figures.pop("values")]
            rows.append(dict(zip(self.settings, values, strict=True)) | figures)
        return rows


def run_sweep(settings: SimulateSettings, axes: dict[str, list[str]]) -> Sweep:
    variants = {
        values: _variant(settings, dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    }
    scenario = open_scenario(settings)
    points = []
    for values, variant in variants.items():
        try:
            result = scenario.run(variant)
        except UserError as error:
            point = " ".join(map("=".join, zip(axes, values, strict=True)))
            raise UserError(f"{error.cause} (at {point})", error.path, error.line) from None
        times = result.total_ns, result.compute_ns, result.exposed_comm_ns
        pipeline_ns = result.pipeline_comm_ns + result.bubble_ns
        points.append(SweepPoint(values, result.ranks, *times, pipeline_ns))
    return Sweep(tuple(axes), points)


def _variant(settings: SimulateSettings, point: dict[str, str]) -> SimulateSettings:
    """A factor multiplies what the run would have had: a flag's value, if there is one."""
    changes: dict[str, object] = dict(point)
    for name, parse in (("bandwidth", parse_bandwidth), ("latency", parse_latency)):
        if name in point and (given := getattr(settings, name)):
            factor, is_relative = parse(point[name])
            if is_relative:
                changes[name] = [scaled(text, factor) for text in given]
    return settings.replace(**changes)


def parse_axes(settings: SimulateSettings) -> dict[str, list[str]]:
    """Parse `--sweep ranks=8,16 policy=LIFO,FIFO`, which arrives split at the commas and spaces."""
    usage = "--sweep takes one or two settings with their values, as in ranks=8,64,512"
    axes: dict[str, list[str]] = {}
    values = None
    for word in " ".join(settings.sweep).split():
        name, equals, value = word.rpartition("=")
        if equals:
            name = name.lower().replace("-", "_")
            name = _ALIASES.get(name, name)
            if name not in _SWEEPABLE:
                hint = suggestion(name, _SWEEPABLE) or f", only {', '.join(_SWEEPABLE)}"
                raise UserError(f"--sweep cannot vary {name!r}{hint}")
            values = axes.setdefault(name, [])
        if values is None or not value:
            raise UserError(usage)
        values.append(value)
    if len(axes) not in (1, 2):
        raise UserError(usage)
    if (count := math.prod(map(len, axes.values()))) > MAX_SWEEP_POINTS:
        raise UserError(f"--sweep has {count:,} points, and the limit is {MAX_SWEEP_POINTS:,}")
    for name, given in axes.items():
        multiplies = name in ("bandwidth", "latency") and any(v[-1] in "xX" for v in given)
        if getattr(settings, name) and not multiplies:
            raise UserError(f"--{name} and --sweep {name}= both set it; give one")
    return axes
