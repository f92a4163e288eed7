"""A simulation or a sweep, for a terminal."""

from collections import defaultdict

from forerun.console.messages import printable
from forerun.console.quantities import format_message_size, format_time, table
from forerun.simulator.results import Result, StageTimes
from forerun.simulator.sweep import Sweep

SWEEP_NOTE = "Each rank does the file's work, so more ranks mean a larger global batch."
_MAX_COLLECTIVES = 8
_BAR_WIDTH = 30
_NAME_WIDTH = 40
_GROUP_TITLES = {
    "all": "embedding exchange",
    "dp": "data parallel",
    "dp_ep": "experts' data parallel",
    "tp": "tensor parallel",
    "ep": "expert parallel",
    "host": "waiting for the host",
}


def describe(result: Result | Sweep) -> str:
    sections = _sweep(result) if isinstance(result, Sweep) else _summary(result)
    return printable("\n\n".join(filter(None, sections)))


def _summary(result: Result) -> list[str]:
    blamed = blame_rows(result), "<<>>>" if result.is_trace else "<<<>>>"
    tables = (total_rows(result), "<>>"), blamed, (link_rows(result), "<>>")
    return [result.setup, *(table(rows, alignment) for rows, alignment in tables)]


def total_rows(result: Result) -> list[list[str]]:
    def row(name: str, ns: int) -> list[str]:
        return [name, format_time(ns), share(ns, result.total_ns)]

    totals = [
        ["total", format_time(result.total_ns), ""],
        row("compute", result.compute_ns),
        row("exposed communication", result.exposed_comm_ns),
    ]
    by_group = {name: ns for name, ns in result.slowest.exposed_by_group.items() if ns}
    if len(by_group) > 1 or "host" in by_group:
        totals += [row(f"  {_GROUP_TITLES.get(name, name)}", ns) for name, ns in by_group.items()]
    if result.pipeline_comm_ns:
        totals.append(row("between pipeline stages", result.pipeline_comm_ns))
    if result.bubble_ns:
        totals.append(row("pipeline bubble", result.bubble_ns))
    return totals


def link_rows(result: Result) -> list[list[str]]:
    busy = sorted(result.slowest.link_busy_ns.items())
    rows = [[name, format_time(ns), share(ns, result.total_ns)] for name, ns in busy]
    return [["link", "busy", "of total"], *rows] if rows else []


def blame_rows(result: Result) -> list[list[str]]:
    """The collectives that cost most. Rows of a file that are alike count as one."""
    alike: defaultdict[tuple[str, ...], list[StageTimes]] = defaultdict(list)
    for layer in result.layers:
        for stage, times in layer.stages.items():
            if times.exposed_comm_ns and times.collective:
                kind, size_bytes, group = times.collective
                what = f"{kind.replace('_', '-')} on {group.size:,}"
                alike[layer.name, stage, what, format_message_size(size_bytes)].append(times)
    exposed = {key: sum(each.exposed_comm_ns for each in times) for key, times in alike.items()}
    worst = sorted(exposed, key=lambda key: -exposed[key])
    if not worst:
        return []

    rows = [["layer to blame", "stage", "collective", "size", "exposed", "of total"]]
    for key in worst[:_MAX_COLLECTIVES]:
        name, *details = key
        name = printable(name[:_NAME_WIDTH]) + (f" ×{len(alike[key])}" if alike[key][1:] else "")
        rows.append(
            [name, *details, format_time(exposed[key]), share(exposed[key], result.total_ns)]
        )
    if rest := sum(exposed[key] for key in worst[_MAX_COLLECTIVES:]):
        others = f"{len(worst) - _MAX_COLLECTIVES:,} more"
        rows.append([others, "", "", "", format_time(rest), share(rest, result.total_ns)])
    if result.is_trace:  # Nodes have no stages.
        rows[0][0] = "node to blame"
        return [[name, *details] for name, _, *details in rows]
    return rows


def _sweep(sweep: Sweep) -> list[str]:
    longest = max(point.total_ns for point in sweep.points) or 1
    has_pipeline = any(point.pipeline_ns for point in sweep.points)
    parts = ["compute", "exposed", "pipeline"][: 3 if has_pipeline else 2]
    marks = "#=."
    legend = "  ".join(f"{mark} {part}" for mark, part in zip(marks, parts, strict=False))
    rows = [[*sweep.settings, "total", *parts, legend]]
    for point in sweep.points:
        times = [point.compute_ns, point.exposed_comm_ns, point.pipeline_ns][: len(parts)]
        bar = "".join(
            mark * round(_BAR_WIDTH * ns / longest) for mark, ns in zip(marks, times, strict=False)
        )
        rows.append([*point.values, *map(format_time, [point.total_ns, *times]), bar])
    note = SWEEP_NOTE if "ranks" in sweep.settings else ""
    return [table(rows, ">" * (len(rows[0]) - 1) + "<"), note]


def share(ns: int, total_ns: int) -> str:
    return f"{ns / total_ns:.1%}" if total_ns else ""
