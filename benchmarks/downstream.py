"""What an encoder is worth: its scores on nine tasks after `finetune`, with nothing tuned.

    python benchmarks/downstream.py data/ results/ ours=runs/mine google=NAME random=random:NAME

`random:` keeps only a model's shape. With `--against`, the first model must reach that one's mean,
and be at most 5 points behind on any task. Results are kept in the folder, by name.

`--quick` is for tuning. It scores a held-out tenth of each training file instead of the test file,
and shortens the larger tasks. Cranfield has no queries but those of its test, and is left out.

`--transformers` fine-tunes with its `Trainer` instead: three epochs of 32 examples a step, with the
model's own dropout, at `--learning_rate` or else its default. It has no recipe for Cranfield.
"""

import argparse
import logging
import sys
from pathlib import Path
from statistics import fmean

from finetuning import kept, own_result
from finetuning_tasks import TASKS, files_of
from measuring import machine

FLAGS = {
    "trec": {},
    "sst2": {"max_epochs": 1},
    "stsb": {},
    "snli": {},
    "wnut": {},
    "ncbi": {},
    "pos": {},
    "qa": {},
    "cranfield": {"max_epochs": 10},
}
QUICK_EPOCHS = {"sst2": 0.25, "snli": 2, "ncbi": 2, "pos": 3, "qa": 0.5}
TRAINER = {"max_epochs": 3, "global_batch_size": 32, "weight_decay": 0.01, "dropout": None}
TRAINER_LEARNING_RATE = 5e-5
MOST_BEHIND = 5


def quick_flags(task):
    return {"eval_file": None, "max_epochs": QUICK_EPOCHS.get(task), "eval_steps": 0}


def transformers_result(model, task, seed, data, folder, flags):
    import finetuning_peer  # It takes seconds to import, and needs the benchmarks' extra.

    settings = TRAINER | {"model": model, "seed": seed, "problem": TASKS[task].problem}
    settings |= files_of(task, data, folder) | {"max_seq_length": 384 if task == "qa" else 128}
    settings["learning_rate"] = flags.get("learning_rate", TRAINER_LEARNING_RATE)
    return kept(folder / f"{task}-{seed}.json", lambda: finetuning_peer.finetune(settings, folder))


def scores_of(name, model, arguments):
    """Return each task's score for each seed, in points."""
    rate, result = arguments.learning_rate, own_result
    if arguments.transformers:
        name, result = f"{name}-transformers", transformers_result
    folder = arguments.folder / (name + "-quick" * arguments.quick + (f"-{rate:g}" if rate else ""))
    folder.mkdir(parents=True, exist_ok=True)
    model, is_random = model.removeprefix("random:"), model.startswith("random:")
    scores = {}
    for task in arguments.tasks:
        flags = FLAGS[task] | {"random_weights": is_random, "eval_steps": 0}
        if arguments.quick:
            flags |= quick_flags(task)
        if rate:
            flags["learning_rate"] = rate
        runs = (result(model, task, s, arguments.data, folder, flags) for s in arguments.seeds)
        scores[task] = [100 * summary[TASKS[task].metric] for summary in runs]
    return scores


def shown(scores):
    spread = f" ({min(scores):.1f}–{max(scores):.1f})" if scores[1:] else ""
    return f"{fmean(scores):.1f}{spread}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that finetuning_tasks.py describes")
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", metavar="NAME=MODEL")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--quick", action="store_true")
    form.add_argument("--transformers", action="store_true")
    parser.add_argument("--tasks", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--against", metavar="NAME")
    arguments = parser.parse_args()
    arguments.seeds = arguments.seeds or ([1] if arguments.quick else [1, 2, 3])
    if arguments.quick or arguments.transformers:
        arguments.tasks = [task for task in arguments.tasks if task != "cranfield"]
    if not all("=" in each for each in arguments.models):
        parser.error("give each model as NAME=MODEL")
    models = dict(each.split("=", 1) for each in arguments.models)
    if arguments.against not in (None, *models):
        parser.error("--against must name one of the models")
    if not arguments.tasks:
        parser.error("--quick and --transformers have no cranfield")
    if arguments.transformers and any(each.startswith("random:") for each in models.values()):
        parser.error("--transformers needs a model's own weights")
    logging.basicConfig(level=logging.ERROR)
    print(machine())

    print(f"| | {' | '.join(arguments.tasks)} | mean |", flush=True)
    means = {}
    for name, model in models.items():
        scores = scores_of(name, model, arguments).values()
        means[name] = list(map(fmean, scores))
        print(
            f"| {name} | {' | '.join(map(shown, scores))} | {fmean(means[name]):.1f} |", flush=True
        )
    if not arguments.against:
        return 0
    leads = [
        a - b for a, b in zip(next(iter(means.values())), means[arguments.against], strict=True)
    ]
    is_met = fmean(leads) >= 0 and min(leads) >= -MOST_BEHIND
    verdict = "met" if is_met else "MISSED"
    print(f"{fmean(leads):+.1f} on average, {min(leads):+.1f} at worst: {verdict}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
