"""Predicted step times of GPT-style models, against those that were measured on A100 clusters.

    python benchmarks/gpu_times.py MEASURED [--fit]

MEASURED holds vTrain's ground_truth_single.csv and ground_truth_multi.csv under vtrain/, and
Calculon's iteration_times.csv, models/ and runs/ under calculon/. The constants in
`forerun.planning.hardware` are fitted to a third of vTrain's rows, picked by a hash of each row's
configuration, and errors are taken on the others. `--fit` fits them again.
"""

import argparse
import csv
import json
import statistics
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forerun.planning.gpt.job import Gpt, GptLayout
from forerun.planning.gpt.pipeline import Pipeline
from forerun.planning.hardware import FITTED, Constants, described
from forerun.planning.link_costs import LinkCosts
from forerun.simulator import run

TARGETS = {"one node": 0.08, "many nodes": 0.12}
_MAX_OPERATIONS_SIMULATED = 1000
_MAX_SHARE = 0.9  # of a peak rate: no real kernel does better for long


class Row(NamedTuple):
    model: Gpt
    layout: GptLayout
    gpu: str
    network: str
    seconds: float

    @property
    def is_fitted(self) -> bool:
        model = self.model
        key = model.layers, model.hidden_size, model.global_batch_size, *self.layout[:4]
        return zlib.crc32(repr(key).encode()) % 3 == 0


def vtrain_rows(path: Path, gpu: str) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            model = Gpt(
                layers=int(row["# layers"]),
                hidden_size=int(row["hidden size"]),
                heads=int(row["attention heads"]),
                length=int(row["sequence length"]),
                global_batch_size=int(row["global batch"]),
            )
            degrees = (int(row[f"{kind} parallelism"]) for kind in ("data", "tensor", "pipeline"))
            layout = GptLayout(*degrees, int(row["micro batch"]))
            yield Row(model, layout, gpu, "800Gbit/s", float(row["iteration time (ms)"]) / 1000)


def calculon_rows(folder: Path) -> Iterator[Row]:
    with (folder / "iteration_times.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            shape = json.loads((folder / f"models/{row['model']}.json").read_text())
            how = json.loads((folder / f"runs/{row['model']}_{row['mode']}.json").read_text())
            model = Gpt(
                layers=shape["num_blocks"],
                hidden_size=shape["hidden"],
                heads=shape["attn_heads"],
                length=shape["seq_size"],
                global_batch_size=how["batch_size"],
            )
            layout = GptLayout(
                *(how[key] for key in ("data_par", "tensor_par", "pipeline_par")),
                micro_batch_size=how["microbatch_size"],
                virtual_stages=how["pipeline_interleaving"],
                recompute="full" if row["mode"] == "full" else "selective",
                sequence_parallel=row["mode"] == "seqsel",
            )
            yield Row(model, layout, "a100", "infiniband-hdr", float(row["iteration_seconds"]))


def published(folder: Path) -> dict[str, list[Row]]:
    return {
        "one node": list(vtrain_rows(folder / "vtrain/ground_truth_single.csv", "a100-40gb")),
        "many nodes": list(vtrain_rows(folder / "vtrain/ground_truth_multi.csv", "a100")),
    }


def pipelines(rows: Sequence[Row], constants: Constants) -> Iterator[tuple[Pipeline, LinkCosts]]:
    profiles = {key: described(key[0], constants, key[1]) for key in {row[2:4] for row in rows}}
    costs = {key: LinkCosts(each, each.ranks_per_node) for key, each in profiles.items()}
    for row in rows:
        rates, links = profiles[row[2:4]].device.rates, costs[row[2:4]]
        yield Pipeline(row.model, row.layout, rates, links, constants), links


def errors(rows: Sequence[Row], constants: Constants = FITTED) -> list[float]:
    pairs = zip(pipelines(rows, constants), rows, strict=True)
    return [abs(each.critical_path().seconds / row.seconds - 1) for (each, _), row in pairs]


def fit(sets: Sequence[Sequence[Row]]) -> Constants:
    """Gauss-Newton on the logarithms, weighted for the least mean error with each set alike."""
    rows = [row for each in sets for row in each]
    shares = np.array([1 / len(each) for each in sets for _ in each])

    def misses(logs: np.ndarray) -> np.ndarray:
        predicted = [each.critical_path().seconds for each, _ in pipelines(rows, at(logs))]
        return np.log(np.divide(predicted, [row.seconds for row in rows]))

    def at(logs: np.ndarray) -> Constants:
        return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))

    logs, unit = np.log(Constants(0.8, 0.8, 0.5, 20e-6, 1.0, 0.02)), np.eye(len(FITTED))
    ceilings = np.log([_MAX_SHARE if "share" in name else np.inf for name in Constants._fields])
    for _ in range(12):
        now = misses(logs)
        slopes = np.stack([(misses(logs + 0.1 * way) - now) / 0.1 for way in unit], axis=1)
        weighted = slopes.T * shares / np.maximum(abs(now), 0.02)
        weighted[(logs >= ceilings) & (weighted @ now < 0)] = 0
        step = np.linalg.solve(weighted @ slopes + 0.02 * unit, weighted @ now)
        logs = np.minimum(logs - step, ceilings)
    return at(logs)


def summary(found: Sequence[float]) -> str:
    ordered = sorted(found)
    return (
        f"{len(found):3} rows: mean {statistics.mean(found):.1%}, median "
        f"{statistics.median(found):.1%}, nine in ten within {ordered[len(found) * 9 // 10]:.1%}, "
        f"worst {ordered[-1]:.1%}"
    )


def simulated_gaps(rows: Sequence[Row], constants: Constants) -> list[float]:
    """How far the critical path is from the whole schedule in the simulator."""
    return [
        abs(each.critical_path().seconds * 1e9 / run(each.workload(), links).total_ns - 1)
        for each, links in pipelines(rows, constants)
        if each.operations <= _MAX_OPERATIONS_SIMULATED
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("measured", type=Path)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    sets = published(arguments.measured)
    fitted = [[row for row in rows if row.is_fitted] for rows in sets.values()]
    constants = fit(fitted) if arguments.fit else FITTED
    print(constants)
    met = True
    for (title, rows), own in zip(sets.items(), fitted, strict=True):
        found = errors([row for row in rows if not row.is_fitted], constants)
        met &= (meets := statistics.mean(found) < TARGETS[title])
        print(f"{title}, fitted   {summary(errors(own, constants))}")
        print(f"{title}, held out {summary(found)}; ", end="")
        print(f"under {TARGETS[title]:.0%}: {'met' if meets else 'MISSED'}")
    if (folder := arguments.measured / "calculon").exists():
        print(f"22B to 1T, held out {summary(errors(list(calculon_rows(folder)), constants))}")
    rows = [row for each in sets.values() for row in each]
    print(f"against the simulated schedule, {summary(simulated_gaps(rows, constants))}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
