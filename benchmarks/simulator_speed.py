"""Time forerun against ASTRA-sim 1.0 and SimAI on the same files, and as the job grows.

python benchmarks/simulator_speed.py --astra_sim AnalyticalAstra --simai SimAI_analytical --data D

`D` holds upstream's inputs, in `astra1/{workload,network,system}` and `simai`. Contenders take
turns within each round. Every answer is checked against the other's before its time counts.
"""

import argparse
import compileall
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import forerun
from forerun.commands.simulate import simulate
from forerun.settings.simulation import SimulateSettings

FORERUN = Path(sys.executable).with_name("forerun")


def output_of(command, folder=None):
    words = list(map(str, command))
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stdout


def call(**settings):
    """The Python call, from reading the files to the total."""
    return simulate(SimulateSettings(**settings)).total_ns


def race(rounds, contenders, same_answer=True):
    """Each contender's seconds in every round, after one round to warm the caches."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        totals = []
        for name, contender in contenders.items():
            start = time.perf_counter()
            totals.append(contender())
            seconds[name].append(time.perf_counter() - start)
        if same_answer and max(totals) > 1.001 * min(totals):
            sys.exit(f"the answers differ: {dict(zip(contenders, totals, strict=True))}")
    return {name: times[1:] for name, times in seconds.items()}


def report(title, seconds):
    """Median times, and each as a multiple of the first: the median round, and the range."""
    print(title)
    baseline = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, baseline, strict=True)]
        spread = f"{statistics.median(ratios):6.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        ratio = "" if times is baseline else spread
        print(f"  {name:44}{1000 * statistics.median(times):9.1f} ms  {ratio}", flush=True)


def against_astra_sim(binary, files, folder, rounds):
    # Upstream's own shortcuts: simulate fewer ranks, and write no report for each layer.
    boosted = files["system"].read_text().replace("boost-mode: 0", "boost-mode: 1")
    (folder / "boosted.txt").write_text(boosted)
    (folder / "fastest.txt").write_text(boosted.rstrip() + "\nseprate-log: 0\n")

    def ours(units):
        flags = ["--network", files["network"], "--system", files["system"], "--num_passes", 2]
        command = [FORERUN, "simulate", files["workload"], *flags, "--units_count", *units]
        return json.loads(output_of([*command, "--json"]))["total_ns"]

    def theirs(units, system):
        inputs = files | {"system": system}
        command = [binary, *(f"--{name}-configuration={path}" for name, path in inputs.items())]
        command += ["--num-passes=2", f"--path={folder}/", "--units-count", *units]
        return int(re.search(r"all passes finished at time: (\d+)", output_of(command))[1])

    for side in (4, 8):
        units = [side] * 3
        contenders = {
            "forerun simulate --json": partial(ours, units),
            "ASTRA-sim, the same files": partial(theirs, units, files["system"]),
            "ASTRA-sim, boost-mode 1": partial(theirs, units, folder / "boosted.txt"),
            "ASTRA-sim, boost-mode 1 and seprate-log 0": partial(
                theirs, units, folder / "fastest.txt"
            ),
        }
        report(f"DLRM on {side**3} ranks, whole processes", race(rounds, contenders))


def against_simai(binary, data, folder, rounds):
    workload, busbw = data / "simai/workload_analytical.txt", data / "simai/busbw.yaml"
    (folder / "results").mkdir()

    def theirs():
        flags = ["-w", workload, "-busbw", busbw, "-g", 9216, "-g_p_s", 8, "-r", "run-"]
        output_of([binary, *flags], folder)
        totals = (folder / "results/run-EndToEnd.csv").read_text().split("\n", 2)[1]
        return 1000 * int(totals.rpartition(",")[2])

    ours = partial(call, workload=workload, busbw=busbw, ranks=9216, gpus_per_server=8)
    contenders = {"forerun, the Python call": ours, "SimAI": theirs}
    report("SimAI's example on 9,216 GPUs", race(3 * rounds, contenders))


def as_the_job_grows(files, folder, rounds):
    def grow(title, variants):
        contenders = {name: partial(call, **files | changes) for name, changes in variants.items()}
        report(f"{title}, the Python call", race(rounds, contenders, same_answer=False))

    def with_layers(count):
        rows = (f"l{i} -1 900 NONE 0 900 NONE 0 900 ALLREDUCE {10**6 + i} 10" for i in range(count))
        (folder / f"{count}.txt").write_text("\n".join(["DATA", str(count), *rows]))
        return {"workload": folder / f"{count}.txt"}

    shapes = {"64": (4, 4, 4), "100,000": (40, 50, 50), "100,000 in one ring": (100_000, 1, 1)}
    grow("Ranks", {name: {"units_count": units, "num_passes": 2} for name, units in shapes.items()})
    grow("Passes", {f"{count:,}": {"num_passes": count} for count in (20, 200, 2000)})
    grow("Layers", {f"{count:,}": with_layers(count) for count in (100, 1000, 10_000)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("astra_sim", "simai", "data"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scratch", help="where upstream writes; fastest for it if in memory")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(forerun.__file__).parent, quiet=1)  # as installing it does
    files = {
        "workload": arguments.data / "astra1/workload/DLRM_HybridParallel.txt",
        "network": arguments.data / "astra1/network/sample_Torus3D.json",
        "system": arguments.data / "astra1/system/sample_torus_sys.txt",
    }
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        folder = Path(scratch)
        against_astra_sim(arguments.astra_sim, files, folder, arguments.rounds)
        against_simai(arguments.simai, arguments.data, folder, arguments.rounds)
        as_the_job_grows(files, folder, arguments.rounds)


if __name__ == "__main__":
    main()
