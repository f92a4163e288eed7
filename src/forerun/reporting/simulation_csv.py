"""`EndToEnd.csv` as ASTRA-sim and SimAI lay it out, and a sweep's table."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from forerun.data.tabular import spreadsheet_cell
from forerun.files.atomic import write_text
from forerun.simulator.bus_costs import bus_bytes
from forerun.simulator.results import LayerTimes, Result, StageTimes
from forerun.simulator.sweep import Sweep
from forerun.simulator.units import file_bandwidth

_ORDER = ("fwd", "wg", "ig")
_COMPUTE_AND_EXPOSED = [
    f"{stage} {what}" for what in ("compute", "exposed comm") for stage in _ORDER
]


def write_astra_csv(path: Path, result: Result, run_name: str) -> None:
    """Write microseconds. Upstream counts only layer 0's next weight gradient as final drain."""
    comm = [f"{stage} total comm" for stage in _ORDER]
    totals = ["workload finished at", "total comp", "total exposed comm"]
    rows = [["", "", *_COMPUTE_AND_EXPOSED, *comm, *totals]]
    for index, layer in enumerate(result.layers):
        first = index == 0
        times = [
            *(stage.compute_ns for stage in _stages(layer)),
            layer.fwd.wait_ns,
            layer.wg.wait_ns + (layer.wg.overhang_ns if first else 0),
            layer.ig.wait_ns,
            *(stage.comm_ns for stage in _stages(layer)),
            result.total_ns,
        ]
        cells = [f"{ns / 1000:.6f}" for ns in times]
        cells += [
            f"{ns / 1000:.6f}" if first else ""
            for ns in (result.compute_ns, result.exposed_comm_ns)
        ]
        rows.append([spreadsheet_cell(layer.name), spreadsheet_cell(run_name), *cells])
    _write(path, rows)


def write_simai_csv(path: Path, result: Result, run_name: str, passes: int) -> None:
    """Write whole microseconds, with two lines of totals above the layers."""
    exposed = result.slowest.exposed_by_group
    terms = {
        "Expose DP comm": exposed.get("dp", 0) + exposed.get("all", 0),
        "Expose DP_EP comm": exposed.get("dp_ep", 0),
        "Expose TP comm": exposed.get("tp", 0),
        "Expose_EP_comm": exposed.get("ep", 0),
        "Expose_PP_comm": result.pipeline_comm_ns,
        "bubble time": result.bubble_ns,
        "total comp": result.compute_ns,
        "total exposed comm": result.exposed_comm_ns,
    }
    total_ns = result.total_ns
    shares = [f" {ns / 1000:.0f} ({ns / (total_ns or 1):.2%})" for ns in terms.values()]
    comm = [title for stage in _ORDER for title in (f"{stage} total comm", "algbw", "busbw")]
    rows = [
        ["File name", *(f" {title}" for title in terms), " Total time"],
        [spreadsheet_cell(run_name), *shares, f" {total_ns / 1000:.0f}"],
        ["layer_name", spreadsheet_cell(run_name), *_COMPUTE_AND_EXPOSED, *comm],
    ]
    for layer in result.layers:
        stages = _stages(layer)
        cells = [f"{stage.compute_ns / 1000:.0f}" for stage in stages]
        cells += [f"{stage.exposed_comm_ns / 1000:.0f}" for stage in stages]
        for stage in stages:
            cells += [f"{stage.comm_ns / 1000:.0f}", *_bandwidths(stage, passes)]
        rows.append([spreadsheet_cell(layer.name), spreadsheet_cell(run_name), *cells])
    _write(path, rows)


def write_ranks_csv(path: Path, result: Result) -> None:
    """Write what ASTRA-sim 2 prints for each rank of a trace. It has no CSV of its own."""
    ranks = result.to_json()["by_rank"]
    rows = ([str(number), *map(str, times.values())] for number, times in enumerate(ranks))
    _write(path, [["rank", *ranks[0]], *rows])


def write_sweep_csv(path: Path, sweep: Sweep) -> None:
    points = sweep.to_json()
    _write(
        path,
        [list(points[0]), *([spreadsheet_cell(str(v)) for v in each.values()] for each in points)],
    )


def _stages(layer: LayerTimes) -> tuple[StageTimes, ...]:
    return layer.fwd, layer.wg, layer.ig


def _bandwidths(stage: StageTimes, passes: int) -> list[str]:
    if not stage.collective or not stage.comm_ns:
        return ["0.00", "0.00"]
    per_byte = passes / stage.comm_ns / file_bandwidth(1)
    sizes = stage.collective.size_bytes, bus_bytes(stage.collective)
    return [f"{size * per_byte:.2f}" for size in sizes]


def _write(path: Path, rows: Iterable[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_text(path, text.getvalue())
