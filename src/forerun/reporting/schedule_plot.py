"""A preview of the schedules as a picture: a panel for each quantity, over the same steps."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from forerun.console.messages import printable
from forerun.files.atomic import atomic_file
from forerun.reporting.schedule_preview import Preview
from forerun.settings.data_efficiency import LENGTH_METRICS

_SAVED = "compute saved"


def write_schedule_plot(path: Path, preview: Preview) -> None:
    values = preview.columns()
    panels = _panels(values)
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 0.8 + 1.5 * len(panels)), dpi=150, layout="constrained")
        column = figure.subplots(len(panels), sharex=True)
        for axes, (title, lines) in zip(column, panels.items(), strict=True):
            drawn = [axes.plot(values["step"], line)[0] for line in lines.values()]
            if any(lines):
                axes.legend(drawn, [printable(name[:40]) for name in lines], frameon=False)
            low = min(0, *map(min, lines.values()))
            high = max(0, *map(max, lines.values()))
            axes.set(ylabel=title, ylim=(low, 1.08 * high or 1))
            axes.yaxis.set_major_formatter(
                PercentFormatter(1, 0) if title == _SAVED else StrMethodFormatter("{x:,g}")
            )
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        column[-1].set_xlabel("step")
        column[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        figure.align_ylabels()
        figure.suptitle(f"{preview.compute_saved:.1%} of the compute is saved")
        with atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())


def _panels(values: dict[str, Any]) -> dict[str, dict[str, list[float]]]:
    curriculum = values["curriculum"]
    lengths = {name: line for name, line in curriculum.items() if name in LENGTH_METRICS}
    kept = {"kept in dropping layers": values["random_ltd"]} if "random_ltd" in values else {}
    key = "learning_rate" if "learning_rate" in values else "rate_share"
    panels = {
        "difficulty": {name: line for name, line in curriculum.items() if name not in lengths},
        "tokens a sequence": lengths | kept,
        "examples a step": {"": values["batch_size"]},
        "learning rate" if key == "learning_rate" else "LR / peak": {"": values[key]},
        _SAVED: {"": values["compute_saved"]},
    }
    return {title: lines for title, lines in panels.items() if lines}
