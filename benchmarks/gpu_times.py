"""Predicted step times of decoders, against those that others have measured on GPU clusters.

    python benchmarks/gpu_times.py MEASURED [--fit]

MEASURED holds vTrain's ground_truth_single.csv and ground_truth_multi.csv under vtrain/;
Calculon's iteration_times.csv, models/ and runs/ under calculon/; and mosaicml.csv,
megatron-lm.csv and megatron-bridge.md under gpu-clusters/. The constants in
`forerun.planning.hardware` are fitted to a third of vTrain's, MosaicML's and Megatron-Bridge's
rows, and to none of Calculon's or Megatron-LM's. Targets are judged on rows that were not fitted.
`--fit` fits the constants again, and then once more without each source, to predict that one.
"""

import argparse
import math
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from published_runs import (
    Row,
    bridge_rows,
    calculon_rows,
    megatron_rows,
    mosaicml_rows,
    vtrain_rows,
)

from forerun.planning.gpt.job import layouts, memory_bytes
from forerun.planning.gpt.pipeline import Pipeline
from forerun.planning.gpt.validation import Validation, nearest_validation
from forerun.planning.hardware import FITTED, Constants, described
from forerun.planning.link_costs import LinkCosts
from forerun.planning.target import MEMORY_SHARE
from forerun.simulator import run

TARGETS = {  # The first three are a point above the errors of a model fitted to A100s alone.
    "one node": 0.078,
    "many nodes": 0.107,
    "Calculon": 0.046,
    "MosaicML": 0.10,
    "Megatron-LM": 0.10,
    "Megatron-Bridge": 0.20,
}
LEAST_INSIDE_RANGE = 0.85
_MAX_OPERATIONS_SIMULATED = 1000
_START = Constants(0.95, 0.9, 0.8, 0.5, 0.3, 20e-6, 0.02)
# A share of a data sheet's figure stops at 0.9, since no real kernel does better for long.
_CEILINGS = Constants(1, 1, 0.9, 0.9, 1, math.inf, math.inf)


def published(folder: Path, left_out: Counter[str] | None = None) -> dict[str, list[Row]]:
    clusters = folder / "gpu-clusters"
    left_out = Counter() if left_out is None else left_out
    return {
        "one node": list(vtrain_rows(folder / "vtrain/ground_truth_single.csv", "a100-40gb")),
        "many nodes": list(vtrain_rows(folder / "vtrain/ground_truth_multi.csv", "a100")),
        "Calculon": list(calculon_rows(folder / "calculon")),
        "MosaicML": list(mosaicml_rows(clusters / "mosaicml.csv")),
        "Megatron-LM": list(megatron_rows(clusters / "megatron-lm.csv")),
        "Megatron-Bridge": list(bridge_rows(clusters / "megatron-bridge.md", left_out)),
    }


def held_out(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if not row.is_fitted]


def fitted(sets: Mapping[str, Sequence[Row]]) -> dict[str, list[Row]]:
    chosen = {title: [row for row in rows if row.is_fitted] for title, rows in sets.items()}
    return {title: rows for title, rows in chosen.items() if rows}


def source(title: str) -> str:
    return "vTrain" if title in ("one node", "many nodes") else title


def pipelines(rows: Sequence[Row], constants: Constants) -> Iterator[tuple[Pipeline, LinkCosts]]:
    profiles = {key: described(key[0], constants, key[1]) for key in {row[2:4] for row in rows}}
    costs = {key: LinkCosts(each, each.ranks_per_node) for key, each in profiles.items()}
    for row in rows:
        rates, links = profiles[row[2:4]].device.rates, costs[row[2:4]]
        yield Pipeline(row.model, row.layout, rates, links, constants), links


def completed(row: Row, constants: Constants) -> Row:
    """Fill in what a table does not state as `plan gpt` would: with the fastest that fits."""
    if not row.unstated:
        return row
    device = described(row.gpu).device
    room = MEMORY_SHARE * device.memory_bytes - device.resident_bytes
    fixed = {
        name: value for name, value in row.layout._asdict().items() if name not in row.unstated
    }
    options = [
        row._replace(layout=layout, unstated=())
        for layout in layouts(row.model, row.layout.gpus, 8, fixed)
        if memory_bytes(row.model, layout) <= room
    ]
    return options[int(np.argmin(ratios(options, constants)))]


def ratios(rows: Sequence[Row], constants: Constants = FITTED) -> list[float]:
    """Divide each predicted time by the measured one."""
    rows = [completed(row, constants) for row in rows]
    pairs = zip(pipelines(rows, constants), rows, strict=True)
    return [each.critical_path().seconds / row.seconds for (each, _), row in pairs]


def errors(rows: Sequence[Row], constants: Constants = FITTED) -> list[float]:
    return [abs(ratio - 1) for ratio in ratios(rows, constants)]


def fit(sets: Sequence[Sequence[Row]]) -> Constants:
    """Gauss-Newton on the logarithms, for the least mean error. A set counts by the square root of
    its rows, so that neither the largest nor the smallest decides."""
    shares = np.array([len(each) ** -0.5 for each in sets for _ in each])
    shares *= len(sets) / shares.sum()

    def at(logs: np.ndarray) -> Constants:
        return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))

    logs, ceilings, unit = np.log(_START), np.log(_CEILINGS), np.eye(len(FITTED))
    for _ in range(12):
        rows = [completed(row, at(logs)) for each in sets for row in each]
        now = np.log(ratios(rows, at(logs)))
        moved = [np.log(ratios(rows, at(logs + 0.1 * way))) for way in unit]
        slopes = (np.stack(moved, axis=1) - now[:, None]) / 0.1
        weighted = slopes.T * shares / np.maximum(abs(now), 0.02)
        weighted[(logs >= ceilings) & (weighted @ now < 0)] = 0
        step = np.linalg.solve(weighted @ slopes + 0.05 * unit, weighted @ now)
        logs = np.minimum(logs - step, ceilings)
    return at(logs)


def sources_moved(sets: Mapping[str, Sequence[Row]], constants: Constants) -> dict[str, set[str]]:
    """For each constant, find the sources with a row that halving it moves by over 2%."""
    sets = {title: [completed(row, constants) for row in rows] for title, rows in sets.items()}
    before = {title: ratios(rows, constants) for title, rows in sets.items()}
    moved = {}
    for name, value in constants._asdict().items():
        halved = constants._replace(**{name: value / 2})
        changes = {
            title: np.divide(ratios(rows, halved), before[title]) for title, rows in sets.items()
        }
        moved[name] = {source(key) for key, each in changes.items() if max(abs(each - 1)) > 0.02}
    return moved


def by_validation(rows: Sequence[Row]) -> dict[Validation, list[Row]]:
    """Group the rows by the validation whose range a plan for each would print."""
    groups = defaultdict(list)
    for row in rows:
        groups[nearest_validation(row.model, row.layout)].append(row)
    return groups


def needed_share(rows: Sequence[Row], found: Sequence[float]) -> float:
    """Find the least whole percentage that holds nine in ten of all the rows' errors, and of the
    held-out ones'."""
    unseen = [error for row, error in zip(rows, found, strict=True) if not row.is_fitted]
    return math.ceil(100 * max(nine_in_ten(found), nine_in_ten(unseen))) / 100


def inside_others_range(rows: Sequence[Row], found: Sequence[float]) -> list[bool]:
    """Tell for each held-out row whether it is inside a range that it had no part in setting.

    The printed range holds nine in ten of its own rows by construction, which says nothing of the
    next job. So it is set again without the row and the repeats of its configuration.
    """
    inside = []
    for row, error in zip(rows, found, strict=True):
        if not row.is_fitted:
            others = [pair for pair in zip(rows, found, strict=True) if pair[0][:3] != row[:3]]
            inside.append(error <= needed_share(*zip(*others, strict=True)))
    return inside


def nine_in_ten(found: Sequence[float]) -> float:
    return sorted(found)[math.ceil(0.9 * len(found)) - 1]


def summary(found: Sequence[float]) -> str:
    return (
        f"{len(found):3} rows: mean {statistics.mean(found):.1%}, median "
        f"{statistics.median(found):.1%}, nine in ten within {nine_in_ten(found):.1%}, "
        f"worst {max(found):.1%}"
    )


def simulated_gaps(rows: Sequence[Row], constants: Constants) -> list[float]:
    """How far the critical path is from the whole schedule in the simulator."""
    return [
        abs(each.critical_path().seconds * 1e9 / run(each.workload(), links).total_ns - 1)
        for each, links in pipelines([completed(row, constants) for row in rows], constants)
        if each.operations <= _MAX_OPERATIONS_SIMULATED
    ]


def report_errors(sets: Mapping[str, Sequence[Row]], constants: Constants) -> bool:
    met = True
    for title, rows in fitted(sets).items():
        print(f"{title}, fitted   {summary(errors(rows, constants))}")
    for title, rows in sets.items():
        rows = held_out(rows)
        found = errors(rows, constants)
        shares = [nearest_validation(row.model, row.layout).share for row in rows]
        inside = sum(np.less_equal(found, shares))
        met &= (meets := statistics.mean(found) < TARGETS[title])
        print(
            f"{title}, held out {summary(found)}; {inside} inside the printed range; "
            f"a mean under {TARGETS[title]:.1%}: {'met' if meets else 'MISSED'}"
        )
    return met


def report_ranges(rows: Sequence[Row], constants: Constants) -> bool:
    inside = []
    for validation, own in by_validation(rows).items():
        found = errors(own, constants)
        inside += (theirs := inside_others_range(own, found))
        print(
            f"{validation.runs}: a range of {validation.share:.0%}, and "
            f"{needed_share(own, found):.0%} is needed; {sum(theirs)} of {len(theirs)} held-out "
            "rows are inside the range of the others"
        )
    print(f"{statistics.mean(inside):.1%} of all held-out rows are inside the range of the others")
    return statistics.mean(inside) >= LEAST_INSIDE_RANGE


def report_unseen_sources(sets: Mapping[str, Sequence[Row]]) -> None:
    for name in dict.fromkeys(map(source, fitted(sets))):
        constants = fit([rows for title, rows in fitted(sets).items() if source(title) != name])
        for title in (title for title in sets if source(title) == name):
            print(f"{title}, fitted without {name} {summary(errors(sets[title], constants))}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("measured", type=Path)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    left_out: Counter[str] = Counter()
    sets = published(arguments.measured, left_out)
    constants = fit(list(fitted(sets).values())) if arguments.fit else FITTED
    moved = sources_moved(fitted(sets), constants)
    for name, sources in moved.items():
        print(f"{name} = {getattr(constants, name)}, which moves {', '.join(sorted(sources))}")
    met = all(len(sources) > 1 for sources in moved.values())
    met &= report_errors(sets, constants)
    print(f"Megatron-Bridge's rows that no plan describes: {dict(left_out)}")
    table = arguments.measured / "gpu-clusters/megatron-lm.csv"
    halved = errors(list(megatron_rows(table, counts_masked_scores=False)), constants)
    print(f"Megatron-LM, if masked scores are not counted, {summary(halved)}")
    rows = [row for each in sets.values() for row in each]
    met &= report_ranges(rows, constants)
    print(f"against the simulated schedule, {summary(simulated_gaps(rows, constants))}")
    if arguments.fit:
        report_unseen_sources(sets)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
