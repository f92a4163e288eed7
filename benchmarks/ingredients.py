"""What each ingredient of the `fast` recipe buys: the loss and the tasks' scores with that one
changed, in equal time.

Each run has one core, and as many go at once as there are cores. The recipe itself runs first, in
the middle and last, with three seeds, so that its spread shows both chance and the machine's drift.
The tasks are the quick ones of downstream.py, which never touch a test file. A loss under another
vocabulary is not comparable, but the scores are. Results are kept in the folder.
"""

import argparse
from pathlib import Path
from statistics import fmean

from downstream import FLAGS, quick_flags
from finetuning_tasks import TASKS, files_of
from measuring import machine
from runs import side_by_side

import forerun

CHANGES = {
    "recipe-1": "",
    "no-neighbour-start": "--neighbour_start false --model_size modernbert-tiny",
    "no-matching-start": "--matching_start false --model_size modernbert-tiny",
    "no-matching-loss": "--matching_loss_weight 0",
    "no-context-start": "--context_start false",
    "whole-softmax": "--sampled_words 0",
    "adamw": "--optimizer adamw",
    "recipe-2": "--seed 2",
    "bert": "--architecture bert",
    "no-unigram-bias": "--unigram_bias false",
    "masks-15": "--masked_lm_prob 0.15",
    "late-decay": "--decay_share 0.3",
    "batch-64": "--global_batch_size 64",
    "own-vocabulary": "--data_dir {folder}/own",
    "recipe-3": "--seed 3",
}
QUICK_TASKS = [task for task in FLAGS if task != "cranfield"]


def pretraining(name, arguments):
    flags = [word.format(folder=arguments.folder) for word in CHANGES[name].split()]
    flags += [] if "--data_dir" in flags else ["--data_dir", arguments.folder / "given"]
    flags += ["--eval_files", arguments.held_out, "--max_minutes", arguments.seconds / 60]
    return ["train", *flags, "--eval_steps", 0]


def finetuning(name, task, arguments):
    flags = files_of(task, arguments.data, arguments.folder) | quick_flags(task) | {"seed": 1}
    words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    return ["finetune", arguments.folder / name, *words]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("held_out")
    parser.add_argument("vocab_file")
    parser.add_argument("data", type=Path, help="the folder that finetuning_tasks.py describes")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--tasks", nargs="*", choices=QUICK_TASKS, default=QUICK_TASKS)
    arguments = parser.parse_args()
    folder, names, tasks = arguments.folder, arguments.only, arguments.tasks
    print(machine())

    for name, vocabulary in (("given", {"vocab_file": arguments.vocab_file}), ("own", {})):
        corpus = {"input_files": arguments.corpus, "data_dir": folder / name}
        forerun.prepare(forerun.PrepareSettings(**corpus, **vocabulary))
    trained = side_by_side({name: pretraining(name, arguments) for name in names}, folder)
    commands = {f"{n}-{task}": finetuning(n, task, arguments) for n in names for task in tasks}
    tuned = side_by_side(commands, folder)

    print(f"| | thousands of tokens | {' | '.join(['loss', *tasks, 'mean'])} |")
    for name, each in trained.items():
        scores = [100 * tuned[f"{name}-{task}"][TASKS[task].metric] for task in tasks]
        shown = "".join(f" {score:.1f} |" for score in scores and [*scores, fmean(scores)])
        print(f"| {name} | {each['tokens'] / 1000:,.0f} | {each['masked_lm_loss']:.2f} |{shown}")


if __name__ == "__main__":
    main()
