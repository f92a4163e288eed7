"""How close to `--max_minutes` does the whole process end?

    python benchmarks/time_limits.py small.txt large.txt results/ [tiny:small:30 base:large:60 ...]

Each run starts from raw text, with no vocabulary. Without cases the whole grid is run, which takes
about 85 minutes. A run passes if it ends within 5% or 10 s of its limit, or if it warned before its
first step that it might not. The table tells the two apart.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from measuring import machine

SIZES, LIMITS = ("tiny", "mini", "small", "medium", "base"), (30, 60, 120, 300)
WARNING = re.compile(r"^warning: (starting and preparing|a step may) take")


def timed_run(size, corpus, limit, folder):
    """Return the summary with the process's seconds, and those at which each warning came."""
    with tempfile.TemporaryDirectory(dir=folder) as run:
        command = [sys.executable, "-m", "forerun", "train", f"--input_files={corpus}", "--json"]
        command += [f"--model_size={size}", f"--max_minutes={limit / 60}", f"--output_dir={run}"]
        started = time.monotonic()
        with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
            lines = [(time.monotonic() - started, line.rstrip()) for line in process.stderr]
            output = process.stdout.read()
        seconds = time.monotonic() - started
    if process.returncode:
        raise SystemExit("\n".join(line for _, line in lines))
    return json.loads(output) | {"wall_seconds": seconds, "messages": lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("small", "large", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="*", help="SIZE:small|large:SECONDS")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    grid = product(SIZES, ("small", "large"), LIMITS)
    print(machine())
    print("| model | corpus | limit | ended | printed | steps | warned at | result |")
    missed = 0
    for size, corpus, limit in [case.split(":") for case in arguments.cases] or grid:
        limit = float(limit)
        result = timed_run(size, getattr(arguments, corpus), limit, arguments.folder)
        (arguments.folder / f"{size}-{corpus}-{limit:g}.json").write_text(json.dumps(result))
        warned = [f"{at:.0f} s" for at, line in result["messages"] if WARNING.match(line)]
        is_on_time = abs(result["wall_seconds"] - limit) <= max(10, 0.05 * limit)
        verdict = "on time" if is_on_time else "off, as warned" if warned else "MISSED"
        missed += verdict == "MISSED"
        print(
            f"| {size} | {corpus} | {limit:g} s | {result['wall_seconds']:.1f} s | "
            f"{result['seconds']:.1f} s | {result['step']} | {', '.join(warned)} | {verdict} |",
            flush=True,
        )
    return missed


if __name__ == "__main__":
    sys.exit(main())
