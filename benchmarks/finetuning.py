"""What pre-training is worth on SST-2: a model of your own, the same from random weights, and
Google's released tiny BERT, each fine-tuned with three seeds. Results are kept in the folder."""

import argparse
import statistics
import sys
from pathlib import Path

from measuring import machine
from runs import side_by_side
from time_to_quality import PUBLIC

SEEDS, PUBLIC_TARGET = (1, 2, 3), 0.78


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sst2", type=Path, help="a folder with train.tsv and dev.tsv")
    parser.add_argument("folder", type=Path)
    arguments, flags = parser.parse_known_args()  # the others are finetune's
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(machine())

    flags += ["--train_file", arguments.sst2 / "train.tsv"]
    flags += ["--eval_file", arguments.sst2 / "dev.tsv"]
    starts = {
        "own": [arguments.model],
        "random": [arguments.model, "--random_weights"],
        "public": [PUBLIC],
    }
    commands = {
        f"{name}-{seed}": ["finetune", *start, *flags, "--seed", seed]
        for seed in SEEDS
        for name, start in starts.items()
    }
    results = side_by_side(commands, arguments.folder)
    found = {name: [results[f"{name}-{seed}"]["accuracy"] for seed in SEEDS] for name in starts}
    for name, each in found.items():
        print(f"{name:8}{statistics.mean(each):.1%} ({min(each):.1%} to {max(each):.1%})")
    return int(min(found["public"]) < PUBLIC_TARGET)


if __name__ == "__main__":
    sys.exit(main())
