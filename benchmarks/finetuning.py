"""Fine-tune any model on public tasks, with default flags unless others are given.

`--peer` repeats each run with transformers' Trainer at the settings that forerun chose. Results
are kept in the folder, and a run that has one is not made again.
"""

import argparse
import json
import logging
import statistics
import sys
from pathlib import Path

from finetuning_tasks import TASKS, files_of
from measuring import machine

import forerun

TINY, TOLERANCE = "google/bert_uncased_L-2_H-128_A-2", 0.02


def kept(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def own_result(model, task, seed, data, folder, flags):
    """Return the summary of one run. `flags` are those of `finetune`."""
    run, files = folder / f"{task}-{seed}", files_of(task, data, folder)
    values = {"model": model, "seed": seed, "output_dir": run, **files, **flags}
    settings = forerun.FinetuneSettings.from_mapping(values)
    return kept(folder / f"{task}-{seed}.json", lambda: forerun.finetune(settings))


def peer_result(task, seed, folder):
    import finetuning_peer  # It takes seconds to import, and needs the benchmarks' extra.

    settings = json.loads((folder / f"{task}-{seed}/run.json").read_text())["settings"]
    path = folder / f"{task}-{seed}-peer.json"
    return kept(path, lambda: finetuning_peer.finetune(settings, folder / "peer"))


def shown(scores):
    return f"{statistics.mean(scores):.1%} ({', '.join(f'{each:.1%}' for each in scores)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="the folder that finetuning_tasks.py describes")
    parser.add_argument("folder", type=Path, help="one for each model and set of flags")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--peer", action="store_true")
    arguments, words = parser.parse_known_args()  # The others are finetune's, each with a value.
    flags = {name.lstrip("-"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    model, folder, seeds, met = arguments.model, arguments.folder, arguments.seeds, True
    folder.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(level=logging.WARNING)
    print(machine())

    for name in arguments.tasks:
        metric, goals = TASKS[name].metric, {}
        ours = [own_result(model, name, s, arguments.data, folder, flags)[metric] for s in seeds]
        line = f"{name:12}{metric:10}{shown(ours)}"
        if model == TINY and not flags and (reference := TASKS[name].tiny_score):
            goals[f"tuned {reference:.1%}"] = reference
        if arguments.peer and name != "cranfield":  # Trainer has no recipe for plain text.
            theirs = [peer_result(name, seed, folder)[metric] for seed in seeds]
            goals[f"transformers {shown(theirs)}"] = statistics.mean(theirs)
        for title, goal in goals.items():
            is_close = statistics.mean(ours) >= goal - TOLERANCE
            line, met = f"{line}; {title}: {'met' if is_close else 'MISSED'}", met and is_close
        print(line, flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
