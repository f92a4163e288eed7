"""Compare forerun with ASTRA-sim 2 on generated Chakra traces: each one's result, then speed.

    python benchmarks/chakra_agreement.py AstraSim_Analytical_Congestion_Unaware [--cases 40]

A case's error is that of the last rank's end. `--rounds` times both as whole processes, in turn.
"""

import argparse
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import forerun
from forerun.simulator.chakra import messages

FAMILIES = "alike", "ranks differ", "process groups", "pipeline"
TYPES = {"all-reduce": 0, "all-gather": 2, "all-to-all": 6, "reduce-scatter": 7}


def node(number, kind, after, micros=0, **attributes):
    encoded = messages.encode_attributes(is_cpu_op=False, **attributes)
    fields = {"id": number, "type": kind, "data_deps": after, "duration_micros": micros}
    return messages.framed(messages.Node(**fields, name=b"op%d" % number, attr=encoded))


def write_cluster(folder, units, draw):
    def each(values):
        return [draw.choice(values) for _ in units]

    network = {
        "topology": each(["Ring", "Switch", "FullyConnected"]),
        "npus_count": units,
        "bandwidth": each([12.5, 50, 400]),
        "latency": each([0, 500, 936.25]),
    }
    system = {
        "scheduling-policy": "LIFO",
        "endpoint-delay": draw.choice([1, 10, 200]),
        "active-chunks-per-dimension": draw.choice([1, 2]),
        "preferred-dataset-splits": draw.choice([1, 2, 4]),
        "collective-optimization": draw.choice(["baseline", "localBWAware"]),
        "local-mem-bw": draw.choice([50, 1600]),
    }
    for name in TYPES:
        algorithms = ["ring", "direct", "halvingDoubling"][: 2 if name == "all-to-all" else 3]
        system[f"{name}-implementation"] = each(algorithms)
    (folder / "network.yml").write_text("".join(f"{k}: {v}\n" for k, v in network.items()))
    (folder / "system.json").write_text(json.dumps(system))
    (folder / "memory.json").write_text('{"memory-type": "NO_MEMORY_EXPANSION"}')


def write_trace(folder, family, ranks, layers, draw):
    """Each layer computes and then communicates, and some layers wait for the one before."""
    half = ranks // 2
    sets = [range(half), range(half, ranks), range(0, ranks, 2), range(1, ranks, 2)]
    groups = {str(number): list(members) for number, members in enumerate(sets, 1)}
    (folder / "t.groups.json").write_text(json.dumps(groups))
    files = [[messages.framed(messages.Metadata(version=b"0.0.4"))] for _ in range(ranks)]
    for layer in range(layers):
        work, transfer = 2 * layer, 2 * layer + 1
        micros, size = draw.randint(1, 300), draw.randint(1, 10 ** draw.randint(3, 7))
        kind, blocks, split = draw.choice([*TYPES.values()]), draw.random() < 0.5, draw.randrange(3)
        for rank, nodes in enumerate(files):
            own = micros if family == "alike" else round(micros * draw.uniform(1, 1.3))
            after = [work - 2, work - 1][: 1 + blocks] if layer else []
            nodes.append(node(work, messages.COMPUTE, after, own))
            after = [work, transfer - 2][: 1 + bool(layer)]
            if family == "pipeline" and split:
                sends, peer = (rank < half) == (split == 1), (rank + half) % ranks
                ends = {"comm_src": rank if sends else peer, "comm_dst": peer if sends else rank}
                role = messages.SEND if sends else messages.RECEIVE
                nodes.append(node(transfer, role, after, comm_size=size, comm_tag=layer, **ends))
                continue
            attributes = {"comm_type": kind, "comm_size": max(size, 8)}
            if family == "process groups" and split:
                attributes["pg_name"] = str(1 + rank // half if split == 1 else 3 + rank % 2)
            nodes.append(node(transfer, messages.COLLECTIVE, after, **attributes))
    for rank, nodes in enumerate(files):
        (folder / f"t.{rank}.et").write_bytes(b"".join(nodes))


def upstream(program, folder, ranks):
    """Return when the last rank ended, or None if one never did."""
    files = {
        "workload": "t",
        "system": "system.json",
        "network": "network.yml",
        "remote-memory": "memory.json",
        "comm-group": "t.groups.json",
    }
    command = [program, *(f"--{name}-configuration={file}" for name, file in files.items())]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout
    ends = list(map(int, re.findall(r"finished, (\d+) cycles", output)))
    return max(ends) if len(ends) == ranks else None


def agreement(program, folder, family, cases):
    errors = []
    for case in range(cases):
        draw = random.Random(f"{family} {case}")
        units = draw.choice([[4], [8], [16], [2, 4], [4, 4], [2, 2, 4]])
        (place := folder / f"{family} {case}").mkdir()
        write_cluster(place, units, draw)
        write_trace(place, family, math.prod(units), 12, draw)
        if theirs := upstream(program, place, math.prod(units)):
            files = {"network": place / "network.yml", "system": place / "system.json"}
            ours = forerun.simulate(forerun.SimulateSettings(workload=place / "t", **files))
            errors.append(abs(ours.total_ns / theirs - 1))
    print(
        f"{family}: {len(errors)} of {cases} ran upstream, {errors.count(0)} exact, "
        f"{sum(error <= 0.01 for error in errors)} within 1%, mean {statistics.mean(errors):.2%}, "
        f"worst {max(errors):.2%} (case {errors.index(max(errors))})"
    )


def speed(program, folder, family, units, layers, rounds):
    (place := folder / f"speed {family} {units}").mkdir()
    draw, ranks = random.Random(0), math.prod(units)
    write_cluster(place, units, draw)
    write_trace(place, family, ranks, layers, draw)
    command = [sys.executable, "-m", "forerun", "simulate", "t", "--json"]
    command += ["--network=network.yml", "--system=system.json"]
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        theirs = upstream(program, place, ranks)
        between = time.perf_counter()
        ours = json.loads(subprocess.check_output(command, cwd=place))["total_ns"]
        seconds.append((between - started, time.perf_counter() - between))
    ratios = sorted(a / b for a, b in seconds)
    slow, fast = map(statistics.median, zip(*seconds, strict=True))
    print(
        f"{family}, {ranks} ranks of {2 * layers} nodes: {slow:.2f} s against {fast:.2f} s, "
        f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f}); "
        f"the results differ by {ours / theirs - 1:+.2%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("program", type=lambda text: Path(text).resolve())
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for family in FAMILIES if arguments.cases else ():
            agreement(arguments.program, Path(scratch), family, arguments.cases)
        sizes = ("alike", [8], 10), ("alike", [8, 8], 200), ("ranks differ", [8, 8], 200)
        for size in sizes if arguments.rounds else ():
            speed(arguments.program, Path(scratch), *size, arguments.rounds)


if __name__ == "__main__":
    main()
