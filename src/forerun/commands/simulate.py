"""Simulate a workload file once, or over a range of settings."""

from forerun.files.atomic import check_outputs
from forerun.files.errors import UserError
from forerun.settings.simulation import SimulateSettings
from forerun.simulator.chakra.files import files_behind
from forerun.simulator.results import Result
from forerun.simulator.scenario import open_scenario
from forerun.simulator.sweep import Sweep, parse_axes, run_sweep


def simulate(settings: SimulateSettings) -> Result:
    """Simulate one run, and write its CSV, trace and page if the settings ask for them."""
    if settings.sweep:
        raise UserError("these settings hold a sweep: call `sweep` and not `simulate`")
    _check_outputs(settings)
    scenario = open_scenario(settings)
    result = scenario.run(settings)
    if settings.csv:
        from forerun.reporting.simulation_csv import (
            write_astra_csv,
            write_ranks_csv,
            write_simai_csv,
        )

        if result.is_trace:
            write_ranks_csv(settings.csv, result)
        elif scenario.uses_bus:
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
    """Simulate a run for each combination of the values in `settings.sweep`."""
    axes = parse_axes(settings)
    _check_outputs(settings)
    result = run_sweep(settings, axes)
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


def _check_outputs(settings: SimulateSettings) -> None:
    inputs = (
        settings.workload,
        settings.network,
        settings.system,
        settings.busbw,
        settings.comm_groups,
    )
    outputs = [settings.csv, *files_behind(settings.timeline), settings.plot, settings.report]
    check_outputs(outputs, overwrite=settings.overwrite, inputs=inputs)
