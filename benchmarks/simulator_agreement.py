"""Compare forerun with the real ASTRA-sim 1.0 and SimAI on random workloads and networks.

python benchmarks/simulator_agreement.py --astra_sim AnalyticalAstra --simai SimAI_analytical
"""

import argparse
import json
import logging
import math
import random
import re
import subprocess
import tempfile
from pathlib import Path

from forerun.commands.simulate import simulate
from forerun.settings.simulation import SimulateSettings
from forerun.simulator.schedules import SCHEDULES

COLLECTIVES = ["ALLREDUCE", "ALLGATHER", "REDUCESCATTER", "ALLTOALL"]
IMPLEMENTATIONS = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all"]
LAYER_POLICIES = ["DATA", "MODEL", "HYBRID_DATA_MODEL", "HYBRID_MODEL_DATA"]


def random_row(rng, name, collectives, scale=1):
    fields = [name, -1]
    for choices in collectives:
        kind = rng.choice(choices)
        size = 0 if kind == "NONE" else int(10 ** rng.uniform(3.5, 7)) * scale
        fields += [rng.randint(1, 50_000) * scale, kind, size]
    return " ".join(map(str, [*fields, rng.randint(1, 1000)]))


def random_astra_workload(rng, units):
    policy, count = rng.choice(list(SCHEDULES)), rng.randint(3, 6)
    header = policy
    if "DLRM" in policy:
        header += f" {rng.randint(1, count - 2)}"
    if "TRANSFORMER" in policy:
        last = rng.randrange(len(units))
        part = rng.choice([n for n in range(1, units[last] + 1) if units[last] % n == 0])
        header += f" model_parallel_NPU_group: {math.prod(units[:last]) * part}"
    if "BCKWD" in policy:
        header += f" checkpoints: 1 0 checkpoint_initiates: 1 {count - 1}"
    anything = [*COLLECTIVES, "NONE"]
    rows = []
    for index in range(count):
        collectives = [anything, anything, COLLECTIVES]
        if "DLRM" in policy:
            exchange = ["NONE"] if index else ["ALLTOALL"]
            collectives = [exchange, exchange, anything]
        own_policy = f" {rng.choice(LAYER_POLICIES)}" if policy == "HYBRID_CUSTOMIZED" else ""
        rows.append(random_row(rng, f"layer{index}", collectives) + own_policy)
    return "\n".join([header, str(count), *rows, ""])


def random_network(rng, units):
    def each(*choices):
        return [rng.choice(choices) for _ in units]

    topologies = each("Ring", "FullyConnected", "Switch")
    return {
        "topology-name": "Hierarchical",
        "dimensions-count": len(units),
        "topologies-per-dim": topologies,
        "dimension-type": each("N"),
        "units-count": units,
        "links-count": [
            rng.randint(1, 2) * (n - 1) if topology == "FullyConnected" else rng.randint(2, 4)
            for topology, n in zip(topologies, units, strict=True)
        ],
        "link-latency": each(1, 20, 137.5, 500),
        "link-bandwidth": each(12.5, 25, 50, 200),
        "nic-latency": each(0, 0, 40),
        "router-latency": each(0, 10),
        "hbm-latency": each(500),
        "hbm-bandwidth": each(370),
        "hbm-scale": each(0, 0, 1, 0.5),
    }


def random_system(rng, units, flat):
    def algorithm(key, n):
        choices = ["ring", "direct", f"direct{rng.randint(1, 4)}"]
        if n.bit_count() == 1 and key != "all-to-all":
            choices += ["halvingDoubling", "doubleBinaryTree"][: 2 if key == "all-reduce" else 1]
        return rng.choice(choices)

    def algorithms(key):
        if not flat:
            return "_".join(algorithm(key, n) for n in units)
        name = algorithm(key, math.prod(units)).replace("doubleBinaryTree", "ring")
        return f"one{name[0].upper()}{name[1:]}"

    settings = {
        "scheduling-policy": rng.choice(["LIFO", "FIFO"]),
        "endpoint-delay": rng.choice([1, 10, 100]),
        "active-chunks-per-dimension": rng.randint(1, 3),
        "preferred-dataset-splits": rng.choice([1, 2, 4, 7]),
        "boost-mode": 0,
        **{f"{key}-implementation": algorithms(key) for key in IMPLEMENTATIONS},
        "collective-optimization": rng.choice(["baseline", "localBWAware"]),
        "seprate-log": 1,
    }
    return "".join(f"{key}: {value}\n" for key, value in settings.items())


def astra_case(rng, folder, binary):
    """The family of the case, its settings, and upstream's total, compute and exposed time."""
    units = [rng.choice([2, 3, 4, 4, 6, 8]) for _ in range(rng.randint(1, 3))]
    while math.prod(units) > 64:
        units.pop()
    workload = random_astra_workload(rng, units)
    flat = rng.random() < 0.15 and "TRANSFORMER" not in workload
    system = random_system(rng, units, flat)
    files = {name: folder / name for name in ("workload", "network", "system")}
    files["workload"].write_text(workload)
    files["network"].write_text(json.dumps(random_network(rng, units)))
    files["system"].write_text(system)
    flags = {
        "num_passes": rng.randint(1, 3),
        "num_queues_per_dim": rng.choice([1, 1, 2]),
        "comm_scale": rng.choice([1, 1, 0.7]),
    }
    command = [binary, f"--path={folder}/", "--run-name=run"]
    command += [f"--{name}-configuration={path}" for name, path in files.items()]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    subprocess.run(command, capture_output=True, check=True, timeout=60)
    cells = (folder / "EndToEnd.csv").read_text().splitlines()[1].split(",")
    family = "one… algorithms" if flat else "an algorithm for each dimension"
    return f"ASTRA-sim, {family}", files | flags, [float(cell) * 1000 for cell in cells[11:14]]


def simai_case(rng, folder, binary):
    tp, ep, pp = rng.choice([1, 2, 8]), rng.choice([1, 4]), rng.choice([1, 2, 6])
    gpus = tp * ep * pp * rng.choice([16, 64])
    activations = [*COLLECTIVES, "NONE", "ALLTOALL_EP", "ALLREDUCE_EP"]
    weights = [*COLLECTIVES, "NONE", *(f"{kind}_DP_EP" for kind in COLLECTIVES)]
    names = rng.choices(["embedding_layer", "attention", "mlp"], k=rng.randint(5, 40))
    rows = [random_row(rng, name, [activations, activations, weights], 100) for name in names]
    header = (
        f"HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: {tp} ep: {ep} pp: {pp} "
        f"vpp: {rng.randint(1, 8)} ga: {rng.randint(1, 8)} all_gpus: {gpus} checkpoints: 0 "
        f"checkpoint_initiates: 0 pp_comm: {50_000_000 if pp > 1 else 0}"
    )
    table = ["random"]
    for section in ("TP", "DP", "EP"):
        reduce, gather, exchange = (rng.randint(20, 400) for _ in range(3))
        table += [f"{section}:", f"allreduce,: {reduce}", f"alltoall,: {exchange}"]
        table += [f"allgather,: {gather}", f"reducescatter,: {gather}"]
    files = {"workload": folder / "workload", "busbw": folder / "busbw"}
    files["workload"].write_text("\n".join([header, str(len(rows)), *rows]))
    files["busbw"].write_text("\n".join([*table, "PP:", "busbw: 40"]))
    overlaps = {group: rng.choice([0, 0.3, 0.9]) for group in ("dp", "tp", "ep", "pp")}
    command = [binary, "-w", "workload", "-busbw", "busbw", "-g", gpus, "-g_p_s", 8, "-r", "run-"]
    command += [word for group, share in overlaps.items() for word in (f"-{group}_o", share)]
    (folder / "results").mkdir()
    subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, check=True, timeout=60)
    cells = (folder / "results/run-EndToEnd.csv").read_text().splitlines()[1].split(",")
    flags = {"ranks": gpus, **{f"{group}_overlap": share for group, share in overlaps.items()}}
    return "SimAI", files | flags, [int(re.search(r"\d+", cells[i])[0]) * 1000 for i in (9, 7, 8)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--astra_sim", type=Path, required=True)
    parser.add_argument("--simai", type=Path, required=True)
    parser.add_argument("--cases", type=int, default=300, help="for each tool")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    errors, failures = {}, 0
    for make_case, binary in ((astra_case, arguments.astra_sim), (simai_case, arguments.simai)):
        for seed in range(arguments.cases):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    case = make_case(random.Random(seed), Path(folder), binary.resolve())
                except (subprocess.SubprocessError, ValueError):
                    failures += 1
                    continue
                family, settings, expected = case
                result = simulate(SimulateSettings(**settings))
            found = result.total_ns, result.compute_ns, result.exposed_comm_ns
            error = max(abs(a - b) / max(b, 1) for a, b in zip(found, expected, strict=True))
            errors.setdefault(family, []).append((error, seed))

    print(f"Upstream gave no result in {failures} cases.")
    for family, cases in errors.items():
        exact, close = (sum(error <= bound for error, _ in cases) for bound in (1e-12, 1e-3))
        worst, seed = max(cases)
        print(
            f"{family}: {len(cases)} cases, {exact} exact, {close} within 0.1%, "
            f"worst {worst:.4%} (seed {seed})"
        )


if __name__ == "__main__":
    main()
