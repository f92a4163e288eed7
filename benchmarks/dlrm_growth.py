"""Two days of training with tables that grow, against the same with every id known from the start.

    python benchmarks/dlrm_growth.py movielens.csv.gz

The log is in time order. Its first 60% are day one and the next 30% day two, of which every fifth
row is kept back. Both models are scored on those rows, whose new ids day two has taught, and on the
last tenth of the log. A third model's tables may not grow.
"""

import argparse
import gzip
import logging
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

import forerun
from forerun.data.clicks import build
from forerun.data.clicks.columns import infer_columns
from forerun.data.corpus.sources import find_sources


def two_days(folder: Path, way: str, seed: int) -> list[float]:
    days = [folder / "one.csv", folder / "two.csv"]
    flags = {"held_out_share": 0, "seed": seed, "data_dir": folder / "stores"}
    first = forerun.DlrmSettings(**flags, train_files=days[0], output_dir=folder / f"{way}{seed}")
    tables = nullcontext()
    if way == "known from the start":
        columns, sources = infer_columns(days, first)[0], find_sources(list(map(str, days)))
        both = build.training_store(first.data_dir, sources, columns, first).features

        def with_all_ids(parent, sources, *_):
            return build.store_with_features(parent, sources, both)

        tables = patch.object(build, "training_store", with_all_ids)
    with tables:
        forerun.dlrm(first)
    second = {"resume_from": first.output_dir, "output_dir": f"{first.output_dir}-next"}
    second |= {"min_id_count": 10**9} if way == "not growing" else {}
    model = forerun.dlrm(forerun.DlrmSettings(**flags, **second, train_files=days[1]))["model"]
    scored = (forerun.ScoreSettings(model=model, input_files=folder / n) for n in ("kept", "last"))
    return [forerun.score(each)["auc"] for each in scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a CSV file, which may be gzipped")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with (gzip.open if arguments.log.suffix == ".gz" else open)(arguments.log, "rt") as file:
        header, *lines = file
    tenth = len(lines) // 10
    second = lines[6 * tenth : 9 * tenth]
    parts = {"one.csv": lines[: 6 * tenth], "kept": second[::5], "last": lines[9 * tenth :]}
    parts["two.csv"] = [line for number, line in enumerate(second) if number % 5]
    with tempfile.TemporaryDirectory() as scratch:
        for name, some in parts.items():
            Path(scratch, name).write_text("".join([header, *some]))
        print("AUC on day two's kept-back rows, and on the last tenth")
        for way in ("growing", "known from the start", "not growing"):
            aucs = np.array([two_days(Path(scratch), way, seed) for seed in range(arguments.seeds)])
            shown = (f"{each.mean():.4f} ({each.min():.4f} to {each.max():.4f})" for each in aucs.T)
            print(f"  {way:22}", *shown, flush=True)


if __name__ == "__main__":
    main()
