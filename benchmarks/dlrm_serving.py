"""The latency of a served DLRM, from raw values to probabilities, and its agreement with `score`.

python benchmarks/dlrm_serving.py movielens.csv.gz
"""

import argparse
import csv
import gzip
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from measuring import machine

import forerun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a CSV file, which may be gzipped")
    parser.add_argument("--interaction", choices=["dot", "dcn"], default="dot")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with (gzip.open if arguments.log.suffix == ".gz" else open)(arguments.log, "rt") as file:
        rows = list(csv.DictReader(file))[-1000:]
    with tempfile.TemporaryDirectory() as scratch:
        run, served = Path(scratch, "run"), Path(scratch, "served")
        flags = {"train_files": arguments.log, "interaction": arguments.interaction}
        forerun.dlrm(forerun.DlrmSettings(**flags, output_dir=run))
        scored = forerun.score(forerun.ScoreSettings(model=run, input_files=arguments.log))
        forerun.export(forerun.ExportSettings(checkpoint=run, dir=served, format="onnx"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(served / "model.onnx", options)
        model, encode = forerun.load_dlrm(run), forerun.ClickEncoder(served)
        ways = {
            "load_dlrm": model.predict,
            "onnxruntime": lambda rows: session.run(None, encode(rows))[0],
            "encoding alone": encode,
        }
        print(f"{machine()}; one thread")
        for name in list(ways)[:2]:
            error = np.abs(ways[name](rows) - scored["probabilities"][-len(rows) :]).max()
            print(f"  {name}: at most {error:.1e} from score")
        for size, calls in ((1, 300), (len(rows), 30)):
            seconds = {name: [] for name in ways}
            for call in range(calls):
                for name, way in ways.items():
                    some, started = rows[call * size % len(rows) :][:size], time.perf_counter()
                    way(some)
                    seconds[name].append(time.perf_counter() - started)
            for name, each in seconds.items():
                median, slow = 1e3 * np.percentile(each, [50, 95])
                print(f"  {size:5} rows, {name:16}{median:7.2f} ms; 95% within {slow:.2f}")


if __name__ == "__main__":
    main()
