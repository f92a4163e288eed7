"""Fine-tuning's steps against those of transformers' Trainer with length grouping, in turn.

Both take one epoch over the same examples with the same settings. The clock runs from the start
of the first step to the end of the last, so it counts neither tokenizing, evaluating nor saving.
"""

import argparse
import json
import logging
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import finetuning_peer
from finetuning_tasks import files_of
from measuring import judge, machine

import forerun
from forerun.training import loop

TINY, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
CASES = f"{TINY}:trec:1600", f"{TINY}:stsb:1600", f"{TINY}:ncbi:1600", f"{MINILM}:trec:1600"
TARGET = 1.5


def sample(path, count, target):
    """Write examples from all over a file with one on each line, or in each block of lines."""
    text = path.read_text()
    separator = "\n\n" if re.search(r"\n\n\S", text) else "\n"
    first, *rest = text.strip().split(separator)
    target.write_text(separator.join([first, *rest[:: len(rest) // count][:count]]) + "\n")
    return target


def own_seconds(settings):
    times, train_step = [], loop.train_step

    def timed(*arguments):
        times.append(time.perf_counter())
        result = train_step(*arguments)
        times.append(time.perf_counter())
        return result

    with patch.object(loop, "train_step", timed):
        forerun.finetune(settings)
    return times[-1] - times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", default=CASES, help="each MODEL:TASK:EXAMPLES")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, met = parser.parse_args(), True
    logging.basicConfig(level=logging.ERROR)
    print(machine())
    for case in arguments.cases:
        model, task, count = case.split(":")
        with tempfile.TemporaryDirectory() as name:
            folder, ours, theirs = Path(name), [], []
            source = files_of(task, arguments.data, folder)["train_file"]
            train_file = sample(source, int(count), folder / f"train{source.suffix}")
            flags = {"model": model, "train_file": train_file, "max_epochs": 1, "device": "cpu"}
            flags |= {"eval_file": sample(train_file, 16, folder / f"eval{source.suffix}")}
            for turn in range(arguments.rounds):
                run = folder / str(turn)
                settings = forerun.FinetuneSettings(**flags, precision="fp32", output_dir=run)
                ours.append(int(count) / own_seconds(settings))
                recorded = json.loads((run / "run.json").read_text())["settings"]
                theirs.append(int(count) / finetuning_peer.finetune(recorded, folder)["seconds"])
        title = f"{case}, {max(ours):.0f} and {max(theirs):.0f} examples/s at best"
        met &= judge(title, ours, theirs, at_least=TARGET)
        sys.stdout.flush()
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
