"""A sweep as a picture: stacked bars for one setting, a line for each value of a second."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forerun.console.messages import printable
from forerun.files.atomic import atomic_file
from forerun.simulator.sweep import Sweep

_MAX_LABELS = 16
_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (0, "ns"))


def write_sweep_plot(path: Path, sweep: Sweep, title: str) -> None:
    longest = max(point.total_ns for point in sweep.points)
    unit_ns, unit = next((size or 1, name) for size, name in _UNITS if longest >= size)
    labels = list(dict.fromkeys(point.values[0] for point in sweep.points))
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 4.8), dpi=150, layout="constrained")
        axes = figure.subplots()
        (_draw_bars if len(sweep.settings) == 1 else _draw_lines)(axes, sweep, unit_ns)
        every = -(-len(labels) // _MAX_LABELS)
        axes.set_xticks(
            range(0, len(labels), every), labels[::every], rotation=45 if len(labels) > 8 else 0
        )
        axes.set(
            title=printable(title),
            xlabel=sweep.settings[0].replace("_", " "),
            ylabel=f"total time ({unit})",
            ylim=(0, 1.08 * longest / unit_ns or 1),
            axisbelow=True,
        )
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        with atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())


def _draw_bars(axes: Axes, sweep: Sweep, unit_ns: float) -> None:
    points = sweep.points
    parts = {
        "compute": [point.compute_ns for point in points],
        "exposed communication": [point.exposed_comm_ns for point in points],
        "pipeline": [point.pipeline_ns for point in points],
    }
    tops = [0.0] * len(points)
    for colour, (name, times) in enumerate(parts.items()):
        if any(times):
            heights = [ns / unit_ns for ns in times]
            axes.bar(range(len(points)), heights, 0.7, tops, label=name, color=f"C{colour}")
            tops = [top + height for top, height in zip(tops, heights, strict=True)]
    if len(points) <= _MAX_LABELS:
        for place, top in enumerate(tops):
            axes.annotate(
                f"{top:.4g}", (place, top), (0, 3), textcoords="offset points", ha="center"
            )


def _draw_lines(axes: Axes, sweep: Sweep, unit_ns: float) -> None:
    lines: dict[str, list[float]] = {}
    for point in sweep.points:
        lines.setdefault(point.values[1], []).append(point.total_ns / unit_ns)
    for index, (value, totals) in enumerate(lines.items()):
        label = f"{sweep.settings[1].replace('_', ' ')} {value}"
        axes.plot(totals, marker="osD^v"[index % 5], fillstyle="none", label=label)
    compute = [point.compute_ns / unit_ns for point in sweep.points[:: len(lines)]]
    axes.plot(compute, color="gray", linestyle="--", label="compute alone")
