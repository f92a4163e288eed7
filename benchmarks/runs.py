"""Whole forerun commands, as a user would time them. A finished one is not run again."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any


def run(command: list[object], folder: Path, *, core: int | None = None, **variables: str) -> dict:
    """The command's summary, with `wall_seconds` from the start of Python to its end."""
    result = folder.with_name(f"{folder.name}.json")
    if not result.exists():
        if folder.exists():
            raise SystemExit(f"{folder} holds a run that was cut short, and cannot be timed")
        words = [sys.executable, "-m", "forerun", *command, "--output_dir", folder, "--json"]
        if core is not None:
            words, threads = pinned(words, core)
            variables |= threads
        started = time.monotonic()
        done = subprocess.run(
            list(map(str, words)), env=os.environ | variables, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stderr)
        summary = json.loads(done.stdout) | {"wall_seconds": time.monotonic() - started}
        result.write_text(json.dumps(summary))
    return json.loads(result.read_text())


def pinned(words: list[object], core: int) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that keep it to one core."""
    return list(map(str, ["taskset", "-c", core, *words])), {"OMP_NUM_THREADS": "1"}


def on_free_cores(work: Callable[[Any, int], Any], items: Iterable[Any]) -> list[Any]:
    """Call `work` with each item and a core, as many at once as there are cores."""
    cores = SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def on_a_free_core(item):
        core = cores.get()
        try:
            return work(item, core)
        finally:
            cores.put(core)

    with ThreadPoolExecutor(cores.qsize()) as pool:
        return list(pool.map(on_a_free_core, items))


def side_by_side(commands: dict[str, list[object]], folder: Path) -> dict[str, dict]:
    """Run each on one core."""
    done = on_free_cores(lambda name, core: run(commands[name], folder / name, core=core), commands)
    return dict(zip(commands, done, strict=True))


def lines_of(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]
