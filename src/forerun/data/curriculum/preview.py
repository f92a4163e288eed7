"""The schedules at some steps of a run that is only imagined."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preview:
    rows: list[dict[str, Any]]
    """One for each step, with the keys of a line of `metrics.jsonl`."""
    total_steps: int
    compute_saved: float
    """Over the whole run."""
    assumptions: list[str]
    config: dict[str, Any]
    """The `data_efficiency` block as it was understood."""

    def columns(self) -> dict[str, Any]:
        """A list for each key, and under `curriculum` one for each metric."""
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
