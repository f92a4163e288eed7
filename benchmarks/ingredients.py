"""What each ingredient of the `fast` recipe buys: the loss with that one changed, in equal time.

Each run has one core, and as many go at once as there are cores. The recipe itself runs first, in
the middle and last, with three seeds, so that its spread shows both chance and the machine's drift.
A loss under another vocabulary is not comparable. Results are kept in the folder.
"""

import argparse
import json
from pathlib import Path

from measuring import machine
from runs import side_by_side

import forerun

LENGTH_CURRICULUM = {
    "curriculum_learning": {
        "enabled": True,
        "curriculum_type": "seqlen",
        "min_difficulty": 32,
        "max_difficulty": 128,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 300, "difficulty_step": 8},
    }
}
CHANGES = {
    "recipe-1": "",
    "no-neighbour-start": "--neighbour_start false",
    "no-matching-start": "--matching_start false",
    "no-matching-loss": "--matching_loss_weight 0",
    "no-context-start": "--context_start false",
    "whole-softmax": "--sampled_words 0",
    "adamw": "--optimizer adamw",
    "bert": "--architecture bert",
    "no-unigram-bias": "--unigram_bias false",
    "recipe-2": "--seed 2",
    "masks-15": "--masked_lm_prob 0.15",
    "masks-45": "--masked_lm_prob 0.45",
    "late-decay": "--decay_share 0.3",
    "batch-64": "--global_batch_size 64",
    "length-curriculum": "--deepspeed_config {folder}/curriculum.json",
    "mini": "--model_size mini --architecture modernbert",
    "own-vocabulary": "--data_dir {folder}/own",
    "recipe-3": "--seed 3",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("held_out")
    parser.add_argument("vocab_file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=80)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=list(CHANGES))
    arguments = parser.parse_args()
    folder = arguments.folder
    print(machine())

    for name, vocabulary in (("given", {"vocab_file": arguments.vocab_file}), ("own", {})):
        corpus = {"input_files": arguments.corpus, "data_dir": folder / name}
        forerun.prepare(forerun.PrepareSettings(**corpus, **vocabulary))
    (folder / "curriculum.json").write_text(json.dumps(LENGTH_CURRICULUM))

    def command(name):
        flags = [word.format(folder=folder) for word in CHANGES[name].split()]
        flags += [] if "--data_dir" in flags else ["--data_dir", folder / "given"]
        flags += ["--eval_files", arguments.held_out, "--max_minutes", arguments.seconds / 60]
        return ["train", *flags, "--eval_steps", 0]

    results = side_by_side({name: command(name) for name in arguments.only}, folder)
    for name, each in results.items():
        figures = "loss {masked_lm_loss:.3f}, unigram {unigram_loss:.3f}, {tokens:9,} tokens"
        print(f"{name:20}{figures.format(**each)} in {each['wall_seconds']:.0f} s")


if __name__ == "__main__":
    main()
