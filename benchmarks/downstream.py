"""What an encoder is worth: its scores on nine tasks after `finetune`, with nothing tuned.

    python benchmarks/downstream.py data/ results/ ours=runs/mine google=NAME random=random:NAME

`random:` keeps only a model's shape. With `--against`, the first model must reach that one's mean,
and be at most 5 points behind on any task. Results are kept in the folder, by name.

`--quick` is for tuning. It scores a held-out tenth of each training file instead of the test file,
and shortens the larger tasks. Cranfield has no queries but those of its test, and is left out.
"""

import argparse
import logging
import sys
from pathlib import Path
from statistics import fmean

from finetuning import own_result
from finetuning_tasks import TASKS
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
MOST_BEHIND = 5


def scores_of(name, model, arguments):
    """Return each task's score for each seed, in points."""
    folder = arguments.folder / (f"{name}-quick" if arguments.quick else name)
    folder.mkdir(parents=True, exist_ok=True)
    model, is_random = model.removeprefix("random:"), model.startswith("random:")
    scores = {}
    for task in arguments.tasks:
        flags = FLAGS[task] | {"random_weights": is_random, "eval_steps": 0}
        if arguments.quick:
            flags |= {"eval_file": None, "max_epochs": QUICK_EPOCHS.get(task)}
        if arguments.learning_rate:
            flags["learning_rate"] = arguments.learning_rate
        runs = (own_result(model, task, s, arguments.data, folder, flags) for s in arguments.seeds)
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
    parser.add_argument("folder", type=Path, help="one for each learning rate")
    parser.add_argument("models", nargs="+", metavar="NAME=MODEL")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--tasks", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--against", metavar="NAME")
    arguments = parser.parse_args()
    arguments.seeds = arguments.seeds or ([1] if arguments.quick else [1, 2, 3])
    if arguments.quick:
        arguments.tasks = [task for task in arguments.tasks if task != "cranfield"]
    if not all("=" in each for each in arguments.models):
        parser.error("give each model as NAME=MODEL")
    models = dict(each.split("=", 1) for each in arguments.models)
    if arguments.against not in (None, *models) or not arguments.tasks:
        parser.error("--against must name one of the models, and --quick has no cranfield")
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
