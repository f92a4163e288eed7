"""Simulate a workload file once, or over a range of settings."""

import itertools
import math
from collections.abc import Sequence

from forerun.files.errors import UserError, suggestion
from forerun.files.outputs import check_outputs
from forerun.settings.simulation import SimulateSettings
from forerun.simulator.results import Result, Sweep, SweepPoint
from forerun.simulator.scenario import Scenario
from forerun.simulator.units import parse_bandwidth, parse_latency, scaled

MAX_SWEEP_POINTS = 1000
_SWEEPABLE = ("ranks", "bandwidth", "latency", "scheduling_policy", "chunks")
_ALIASES = {"gpus": "ranks", "policy": "scheduling_policy"}


def simulate(settings: SimulateSettings) -> Result:
    """One run, with its CSV, trace and page if the settings ask for them."""
    if settings.sweep:
        raise UserError("these settings hold a sweep: call `sweep` and not `simulate`")
    _check_outputs(settings)
    scenario = Scenario(settings)
    result = scenario.run(settings)
    if settings.csv:
        from forerun.reporting.simulation_csv import write_astra_csv, write_simai_csv

        if scenario.uses_bus:
            write_simai_csv(settings.csv, result, settings.workload.stem, settings.num_passes)
        else:
            write_astra_csv(settings.csv, result, settings.workload.stem)
    if settings.timeline:
        from forerun.reporting.trace import write_trace

        write_trace(settings.timeline, result.timeline)
    if settings.report:
        from forerun.reporting.pages.render import write_page
        from forerun.reporting.simulation_page import simulation_page

        write_page(settings.report, simulation_page(result, settings.workload.name))
    return result


def sweep(settings: SimulateSettings) -> Sweep:
    """A run for each combination of the values in `settings.sweep`."""
    axes = _parse_axes(settings.sweep)
    _refuse_overridden_flags(settings, axes)
    _check_outputs(settings)
    variants = {
        values: _variant(settings, dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    }
    scenario = Scenario(settings)
    points = []
    for values, variant in variants.items():
        try:
            points.append(SweepPoint.of(values, scenario.run(variant)))
        except UserError as error:
            point = " ".join(map("=".join, zip(axes, values, strict=True)))
            raise UserError(f"{error.cause} (at {point})", error.path, error.line) from None
    result = Sweep(tuple(axes), points)
    if settings.csv:
        from forerun.reporting.simulation_csv import write_sweep_csv

        write_sweep_csv(settings.csv, result)
    if settings.plot:
        from forerun.reporting.sweep_plot import write_sweep_plot

        write_sweep_plot(settings.plot, result, settings.workload.name)
    if settings.report:
        from forerun.reporting.pages.render import write_page
        from forerun.reporting.simulation_page import sweep_page

        write_page(settings.report, sweep_page(result, settings.workload.name))
    return result


def _refuse_overridden_flags(settings: SimulateSettings, axes: dict[str, list[str]]) -> None:
    for name, values in axes.items():
        multiplies = name in ("bandwidth", "latency") and any(v[-1] in "xX" for v in values)
        if getattr(settings, name) and not multiplies:
            raise UserError(f"--{name} and --sweep {name}= both set it; give one")


def _variant(settings: SimulateSettings, point: dict[str, str]) -> SimulateSettings:
    """A factor multiplies what the run would have had: a flag's value, if there is one."""
    changes: dict[str, object] = dict(point)
    for name, parse in (("bandwidth", parse_bandwidth), ("latency", parse_latency)):
        if name in point and (given := getattr(settings, name)):
            factor, is_relative = parse(point[name])
            if is_relative:
                changes[name] = [scaled(text, factor) for text in given]
    return settings.replace(**changes)


def _parse_axes(words: Sequence[str]) -> dict[str, list[str]]:
    """`ranks=8,16 policy=LIFO,FIFO`, which arrives split at the commas and spaces."""
    usage = "--sweep takes one or two settings with their values, as in ranks=8,64,512"
    axes: dict[str, list[str]] = {}
    values = None
    for word in " ".join(words).split():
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
    return axes


def _check_outputs(settings: SimulateSettings) -> None:
    inputs = (settings.workload, settings.network, settings.system, settings.busbw)
    check_outputs(settings.outputs, overwrite=settings.overwrite, inputs=inputs)
