"""A simulation or a sweep, as a page."""

from collections.abc import Iterator

from forerun.console.quantities import format_time
from forerun.reporting.pages.parts import Bar, Bars, Figure, Page, Part, Section, Table, Tiles
from forerun.reporting.pages.timeline import timeline_part
from forerun.reporting.simulation_text import (
    SWEEP_NOTE,
    blame_rows,
    link_rows,
    share,
    total_rows,
)
from forerun.simulator.results import Result
from forerun.simulator.sweep import Sweep

_COLOURS = {"compute": 0, "exposed communication": 1, "pipeline": 7}
_MAX_LAYERS = 40


def simulation_page(result: Result, title: str) -> Page:
    rows = ((name.replace("  ", "exposed: "), *more) for name, *more in total_rows(result))
    tiles = Tiles([Figure(name.capitalize(), time, part) for name, time, part in rows])
    timeline = timeline_part("Timeline", result.timeline)
    sections = [Section("", [tiles, *timeline]), Section("Where it goes", list(_causes(result)))]
    return Page(title, result.setup.replace("\n", " · "), sections)


def sweep_page(sweep: Sweep, title: str) -> Page:
    best = min(sweep.points, key=lambda point: point.total_ns)
    names = [name.replace("_", " ") for name in sweep.settings]
    kinds = [*_COLOURS][: 3 if any(point.pipeline_ns for point in sweep.points) else 2]
    bars, rows = [], []
    for point in sweep.points:
        times = [point.compute_ns, point.exposed_comm_ns, point.pipeline_ns][: len(kinds)]
        amounts = dict(zip(kinds, times, strict=True))
        bars.append(Bar(", ".join(point.values), amounts, format_time(point.total_ns)))
        exposed = share(point.exposed_comm_ns, point.total_ns)
        rows.append([*point.values, *map(format_time, [point.total_ns, *times]), exposed])
    at = ", ".join(map(" ".join, zip(names, best.values, strict=True)))
    colours = {kind: _COLOURS[kind] for kind in kinds}
    note = SWEEP_NOTE if "ranks" in names else ""
    parts: list[Part] = [
        Tiles([Figure("Shortest", format_time(best.total_ns), at)]),
        Bars(f"Total time by {' and '.join(names)}", colours, bars, note),
        Table("", [*names, "total", *kinds, "exposed share"], rows, ">"),
    ]
    return Page(title, f"A sweep of {len(sweep.points):,} simulations", [Section("", parts)])


def _causes(result: Result) -> Iterator[Part]:
    if blamed := blame_rows(result):
        yield Table(
            "The collectives that cost most",
            blamed[0],
            blamed[1:],
            "<<>" if result.is_trace else "<<<>",
        )
    times = [(layer.name, layer.compute_ns, layer.exposed_comm_ns) for layer in result.layers]
    longest = sorted(range(len(times)), key=lambda index: -sum(times[index][1:]))[:_MAX_LAYERS]
    kinds = [*_COLOURS][:2]
    bars = [
        Bar(name, dict(zip(kinds, layer_ns, strict=True)), format_time(sum(layer_ns)))
        for name, *layer_ns in (times[index] for index in sorted(longest))
    ]
    noun = "kinds of node" if result.is_trace else "layers"
    title = (
        noun.capitalize() if len(bars) == len(times) else f"The longest of {len(times):,} {noun}"
    )
    yield Bars(title, {kind: _COLOURS[kind] for kind in kinds}, bars)
    if links := link_rows(result):
        yield Table("Links", links[0], links[1:], "<>")
