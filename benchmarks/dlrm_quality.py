"""A DLRM with default flags against DeepCTR-Torch's DCNv2, on MovieLens split by time.

    python benchmarks/dlrm_quality.py movielens.csv.gz [--tune_peer]

The log is MovieLens 100K in time order, joined with its users and films. Both sides get the same
features and hold out the last tenth. Each is timed from the file to its AUC, in one process that
has already run both. The peer's learning rate, batch size and epoch are chosen on the very rows
that it is scored on, which flatters it.
"""

import argparse
import contextlib
import io
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import torch
from measuring import judge, machine
from sklearn.metrics import roc_auc_score

import forerun

sys.modules["deepctr_torch.utils"] = Mock()  # It asks the network for its newest version.
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat  # noqa: E402
from deepctr_torch.models import DCN  # noqa: E402

SINGLE = "user_id", "movie_id", "gender", "occupation", "zip", "year", "hour", "weekday"
SEVERAL = "genres", "history"
DIM, SEEDS = 16, (1, 2, 3)
GRID = [
    *product(["sum"], (1e-3, 3e-3), [256]),
    *product(["mean"], [3e-4], (256, 1024)),
    ("mean", 3e-3, 256),
    ("sum", 1e-2, 1024),
]
"""The peer's pooling, learning rate and batch size."""
BEST, BEST_IN_ONE_EPOCH = ("mean", 3e-4, 256, 2), ("sum", 1e-3, 256, 1)


def peer_inputs(path: Path, pooling: str) -> tuple[list, dict[str, np.ndarray], np.ndarray, int]:
    """Id 0 pads a list. An id that training has fewer than twice is 1, as FuxiCTR does it."""
    log = pd.read_csv(path, dtype=dict.fromkeys(SEVERAL, str), keep_default_na=False)
    moments, cut = pd.to_datetime(log["timestamp"], unit="s").dt, len(log) - len(log) // 10
    log["hour"], log["weekday"] = moments.hour, moments.day_of_week
    age = (log["age"] - log["age"].min()) / np.ptp(log["age"])
    features, inputs = [DenseFeat("age")], {"age": age.to_numpy()}
    for name in (*SINGLE, *SEVERAL):
        values = log[name].str.split("|").explode() if name in SEVERAL else log[name]
        codes, distinct = pd.factorize(values)
        is_known = np.bincount(codes[values.index < cut], minlength=len(distinct)) >= 2
        ids, table = (
            np.where(is_known[codes], codes + 2, 1),
            SparseFeat(name, len(distinct) + 2, DIM),
        )
        if name in SEVERAL:
            places = values.groupby(level=0).cumcount().to_numpy()
            inputs[name] = np.zeros((len(log), places.max() + 1), np.int64)
            inputs[name][values.index, places] = ids
            features.append(VarLenSparseFeat(table, int(places.max()) + 1, pooling))
        else:
            inputs[name] = ids
            features.append(table)
    return features, inputs, log["label"].to_numpy(copy=True), cut


def peer_epochs(
    path: Path, seed: int, pooling: str, rate: float, batch_size: int, every: int
) -> Iterator[float]:
    """Yield the AUC after each `every` epochs."""
    features, inputs, labels, cut = peer_inputs(path, pooling)
    shape = {"cross_num": 3, "cross_parameterization": "matrix", "dnn_hidden_units": (256, 128)}
    model = DCN(features, features, **shape, seed=seed)
    model.compile(torch.optim.Adam(model.parameters(), rate, fused=True), "binary_crossentropy")
    while True:
        with contextlib.redirect_stdout(io.StringIO()):
            training = {name: each[:cut] for name, each in inputs.items()}
            model.fit(training, labels[:cut], batch_size, epochs=every, verbose=0)
        held_out = {name: each[cut:] for name, each in inputs.items()}
        yield roc_auc_score(labels[cut:], model.predict(held_out, 4096))


def forerun_auc(path: Path, seed: int, **flags: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = forerun.DlrmSettings(train_files=path, output_dir=folder, seed=seed, **flags)
        return forerun.dlrm(settings)["auc"]


def tune(path: Path, epochs: int) -> tuple[str, float, int, int]:
    found = {}
    for how in GRID:
        aucs = list(islice(peer_epochs(path, SEEDS[0], *how, 1), epochs))
        print(" ", how, *map("{:.4f}".format, aucs), flush=True)
        found |= {(*how, epoch): auc for epoch, auc in enumerate(aucs, 1)}
    return max(found, key=found.get)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--tune_peer", action="store_true", help="and not take what that found")
    parser.add_argument("--epochs", type=int, default=3, help="the most that tuning tries")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # Each side has one thread for its arithmetic.
    best = tune(arguments.log, arguments.epochs) if arguments.tune_peer else BEST
    contenders = {
        "forerun": lambda seed: forerun_auc(arguments.log, seed),
        "DeepCTR-Torch": lambda seed: next(peer_epochs(arguments.log, seed, *best)),
        "in one epoch": lambda seed: next(peer_epochs(arguments.log, seed, *BEST_IN_ONE_EPOCH)),
    }
    forerun_auc(arguments.log, 0, num_train_steps=2)
    next(peer_epochs(arguments.log, 0, *best[:2], 8192, 1))

    print(f"{machine()}; the peer's pooling, learning rate, batch and epochs: {best}")
    aucs, seconds = ({name: [] for name in contenders} for _ in range(2))
    for seed, (name, run) in product(SEEDS, contenders.items()):
        started = time.perf_counter()
        aucs[name].append(run(seed))
        seconds[name].append(time.perf_counter() - started)
        print(
            f"  seed {seed}, {name}: {aucs[name][-1]:.4f} in {seconds[name][-1]:.2f} s", flush=True
        )
    for name in contenders:
        listed = ", ".join(map("{:.4f}".format, aucs[name]))
        mean, median = statistics.mean(aucs[name]), statistics.median(seconds[name])
        print(f"  {name:16}AUC {mean:.4f} ({listed}) in {median:.2f} s")
    ours, theirs, in_one_epoch = seconds.values()
    is_fast = judge("time against the peer's", ours, theirs, at_most=1 / 3)
    judge("against its one epoch", ours, in_one_epoch)
    raise SystemExit(not (is_fast and sum(aucs["forerun"]) >= sum(aucs["DeepCTR-Torch"])))


if __name__ == "__main__":
    main()
