"""Compare this checkout with an earlier commit: its losses, its half-finished runs and its speed.

python benchmarks/against_release.py 4bcd8f6 --data DIR
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measuring import judge, machine, rates
from runs import lines_of

ROOT = Path(__file__).resolve().parents[1]
STEPS = 40
# A new run needs these to train as the first release did by default.
FORMER_DEFAULTS = {
    "train": ["--matching_start=false"],
    "finetune": ["--dropout=0.1"],
    "dlrm": ["--min_id_count=1", "--id_dropout=0"],
}
STARTS = {
    "--help": ["--help"],
    "train --help": ["train", "--help"],
    "simulate": [
        "simulate",
        ROOT / "examples/simulator/dlrm.txt",
        "--ranks=16",
        "--bandwidth=200Gbit/s",
        "--latency=2us",
    ],
}
IN_TURN = """
import json, sys
from forerun.cli.main import main
sys.exit(any(main(words) for words in json.loads(sys.argv[1])))
"""


def forerun(source, *words):
    return python(source, "-m", "forerun", *words)


def python(source, *words):
    command = [sys.executable, *map(str, words)]
    variables = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def jobs(corpus, scratch):
    """The fine-tuning starts from the earlier commit's export of the main job. The vocabulary is
    given, since the two commits need not train the same one, and so is the text to evaluate on,
    since they need not hold out the same."""
    text = ["train", f"--input_files={corpus / 'en-eval.txt'}", f"--num_train_steps={STEPS}"]
    text += [f"--vocab_file={corpus / 'vocab.txt'}", f"--eval_files={corpus / 'en-news.txt'}"]
    text.append("--max_eval_steps=1")
    labelled = corpus / "sst2/dev.tsv"
    return {
        "main": text,
        "classic": [
            *text,
            "--recipe=classic",
            "--max_seq_length=128",
            "--dupe_factor=1",
            "--num_warmup_steps=5",
            "--train_batch_size=8",
        ],
        "finetune": [
            "finetune",
            scratch / "main-release/model",
            f"--train_file={labelled}",
            f"--eval_file={labelled}",
            "--max_epochs=1.5",
            "--learning_rate=3e-4",
            "--max_seq_length=128",
        ],
        "dlrm": [
            "dlrm",
            f"--train_files={corpus / 'criteo-sample.tsv'}",
            "--global_batch_size=32",
            f"--num_train_steps={STEPS}",
        ],
    }


def compare_losses(release, current, corpus, scratch, flags):
    def commands(kind, *more):
        return [
            [*words, *flags, "--print_steps=1", f"--output_dir={scratch}/{name}-{kind}", *more]
            for name, words in jobs(corpus, scratch).items()
        ]

    def losses(name, kind):
        return [line["loss"] for line in lines_of(scratch / f"{name}-{kind}/metrics.jsonl")]

    # Each commit has one process for all its runs, since starting takes longer than a run.
    earlier = commands("release") + commands("resumed", f"--stop_after_step={STEPS // 2}")
    fresh_runs = [[*words, *FORMER_DEFAULTS.get(words[0], [])] for words in commands("current")]
    for source, runs in (release, earlier), (current, fresh_runs + commands("resumed")):
        python(source, "-c", IN_TURN, json.dumps(runs, default=str))
    all_equal = True
    for name in jobs(corpus, scratch):
        expected, fresh, resumed = (losses(name, x) for x in ("release", "current", "resumed"))
        for title, found in (("from the start", fresh), ("resumed", resumed)):
            largest = max(abs(a - b) for a, b in zip(found, expected, strict=True))
            print(f"{name}, {title}: {len(found)} losses, the largest difference {largest:g}")
            # An encoder's gradients are summed in another order than in the first release.
            all_equal &= largest <= {"dlrm": 0, "finetune": 1e-6}.get(name, 1e-5)
    return all_equal


def compare_speed(release, current, corpus, scratch, rounds):
    store = f"--data_dir={scratch / 'store'}"
    forerun(release, "prepare", f"--input_files={corpus / 'en-train.txt'}", store)
    speeds = {release: [], current: []}
    for number in range(rounds):
        for source in list(speeds)[:: 1 if number % 2 else -1]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            flags = "--num_train_steps=60", "--print_steps=10", f"--output_dir={folder}"
            former = FORMER_DEFAULTS["train"] if source == current else []
            forerun(source, "train", store, *flags, *former)
            first, *_, last = lines_of(folder / "metrics.jsonl")
            tokens, seconds = (last[key] - first[key] for key in ("tokens", "seconds"))
            speeds[source].append(tokens / seconds)
    print("tokens/s:", json.dumps([[round(each) for each in found] for found in speeds.values()]))
    judge("the main job's tokens/s, over the release's", speeds[current], speeds[release])


def compare_starts(release, current):
    def start(source, words):
        forerun(source, *words)
        return 1

    for title, words in STARTS.items():
        measured = rates({each: partial(start, each, words) for each in (release, current)}, 21)
        judge(f"the time of {title}, over the release's", measured[release], measured[current])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds corpus/")
    parser.add_argument("--ranks", type=int, default=1, help="for the comparison of losses")
    parser.add_argument("--rounds", type=int, default=5, help="of the speed")
    parser.add_argument("--only", choices=["losses", "speed", "starts"])
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch, corpus = Path(name), arguments.data.resolve() / "corpus"
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=scratch, check=True)
        release, current = scratch / "src", ROOT / "src"
        subprocess.run([sys.executable, "-m", "compileall", "-q", release, current], check=True)
        flags = [f"--nproc_per_node={arguments.ranks}"]
        equal = True
        if arguments.only in (None, "losses"):
            equal = compare_losses(release, current, corpus, scratch, flags)
        if arguments.only in (None, "speed"):
            compare_speed(release, current, corpus, scratch, arguments.rounds)
        if arguments.only in (None, "starts"):
            compare_starts(release, current)
    sys.exit(not equal)
