"""Results go to standard output: as one JSON value, or as lines for people."""

import json
import os
from collections.abc import Mapping
from typing import Any

from forerun.console.messages import printable
from forerun.console.quantities import duration, format_memory, format_seconds


def print_result(result: object, as_json: bool, *lines: str) -> None:
    print(json.dumps(result, default=os.fspath) if as_json else printable("\n".join(lines)))


def run_lines(summary: Mapping[str, Any], unit: str, scores: list[str]) -> list[str]:
    done = f"{summary['step']:,} steps, {summary[unit]:,} {unit}, {duration(summary['seconds'])}"
    watched = _watched_lines(summary)
    if not summary["finished"]:
        return [f"Stopped: {done}. Without --stop_after_step, the same command goes on.", *watched]
    return [f"Finished: {done}.", *scores, *watched, f"The model is in {summary['model']}"]


def _watched_lines(summary: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, title, shown in (
        ("step_seconds", "A step", format_seconds),
        ("memory_bytes", "Peak memory", format_memory),
    ):
        if predicted := summary.get("predicted", {}).get(key):
            measured = summary["measured"][key]
            lines.append(
                f"{title}: predicted {shown(predicted)}, measured {shown(measured)} "
                f"({predicted / measured - 1:+.1%})."
            )
    if "trace" in summary:
        lines.append(
            f"The timeline is in {summary['trace']}, the workload in {summary['workload']}"
        )
    return lines
