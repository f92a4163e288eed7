"""The result of `forerun schedule`, as JSON and as a table for a terminal."""

from dataclasses import dataclass
from typing import Any

from forerun.console.quantities import table

_COLUMNS = {
    "random_ltd": ("kept tokens", ",d"),
    "batch_size": ("examples", ",d"),
    "batch_tokens": ("tokens", ",d"),
    "learning_rate": ("learning rate", ".2e"),
    "rate_share": ("LR / peak", ".3f"),
    "compute_saved": ("compute saved", ".1%"),
}


@dataclass(frozen=True)
class Preview:
    rows: list[dict[str, Any]]
    """Each step has a row, with the keys of a line of `metrics.jsonl`."""
    total_steps: int
    compute_saved: float
    """This share is over the whole run."""
    assumptions: list[str]
    config: dict[str, Any]
    """This is the `data_efficiency` block as it was understood."""

    def columns(self) -> dict[str, Any]:
        """Return a list for each key, and under `curriculum` one for each metric."""
        first = self.rows[0]
        columns: dict[str, Any] = {key: [row[key] for row in self.rows] for key in first}
        columns["curriculum"] = {
            name: [row["curriculum"][name] for row in self.rows]
            for name in first.get("curriculum", ())
        }
        return columns

    def to_json(self) -> dict[str, Any]:
        columns = self.columns()
        return {
            "steps": columns.pop("step"),
            "random_ltd": [],
            **columns,
            "total_steps": self.total_steps,
            "total_compute_saved": self.compute_saved,
            "assumptions": self.assumptions,
            "data_efficiency": self.config,
        }


def describe(preview: Preview) -> str:
    values = preview.columns()
    if "learning_rate" in values:
        del values["rate_share"]
    columns = [
        ("step", ",d", values["step"]),
        *((name, ",d", column) for name, column in values["curriculum"].items()),
        *((*heading, values[key]) for key, heading in _COLUMNS.items() if key in values),
    ]
    cells = [[title, *(format(value, form) for value in column)] for title, form, column in columns]
    lines = [table(list(zip(*cells, strict=True)), ">" * len(cells)), ""]
    lines.append(f"Compute saved over {preview.total_steps:,} steps: {preview.compute_saved:.1%}.")
    if preview.assumptions:
        lines.append(f"Assumed: {' '.join(preview.assumptions)}")
    return "\n".join(lines)
