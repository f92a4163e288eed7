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


def forerun(source, *words):
    command = [sys.executable, "-m", "forerun", *map(str, words)]
    variables = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def jobs(corpus, scratch):
    """The fine-tuning starts from the earlier commit's export of the main job."""
    text = ["train", f"--input_files={corpus / 'en-eval.txt'}", f"--num_train_steps={STEPS}"]
    labelled = corpus / "sst2/dev.tsv"
    return {
        "main": text,
        "classic": [
            *text,
            "--recipe=classic",
            f"--vocab_file={corpus / 'vocab.txt'}",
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
        ],
        "dlrm": [
            "dlrm",
            f"--train_files={corpus / 'criteo-sample.tsv'}",
            f"--num_train_steps={STEPS}",
        ],
    }


def compare_losses(release, current, corpus, scratch, flags):
    def losses(source, words, folder, *more):
        forerun(source, *words, *flags, "--print_steps=1", f"--output_dir={folder}", *more)
        return [line["loss"] for line in lines_of(folder / "metrics.jsonl")]

    all_equal = True
    for name, words in jobs(corpus, scratch).items():
        expected = losses(release, words, scratch / f"{name}-release")
        fresh = losses(current, words, scratch / f"{name}-current")
        losses(release, words, scratch / f"{name}-resumed", f"--stop_after_step={STEPS // 2}")
        resumed = losses(current, words, scratch / f"{name}-resumed")
        for title, found in (("from the start", fresh), ("resumed", resumed)):
            largest = max(abs(a - b) for a, b in zip(found, expected, strict=True))
            print(f"{name}, {title}: {len(found)} losses, the largest difference {largest:g}")
            all_equal &= largest == 0
    return all_equal


def compare_speed(release, current, corpus, scratch, rounds):
    store = f"--data_dir={scratch / 'store'}"
    forerun(release, "prepare", f"--input_files={corpus / 'en-train.txt'}", store)
    speeds = {release: [], current: []}
    for number in range(rounds):
        for source in list(speeds)[:: 1 if number % 2 else -1]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            flags = "--num_train_steps=60", "--print_steps=10", f"--output_dir={folder}"
            forerun(source, "train", store, *flags)
            first, *_, last = lines_of(folder / "metrics.jsonl")
            tokens, seconds = (last[key] - first[key] for key in ("tokens", "seconds"))
            speeds[source].append(tokens / seconds)
    print("tokens/s:", json.dumps([[round(each) for each in found] for found in speeds.values()]))
    judge("the main job's tokens/s, over the release's", speeds[current], speeds[release])

    def start(source, words):
        forerun(source, *words)
        return 1

    for title, words in STARTS.items():
        measured = rates({source: partial(start, source, words) for source in speeds}, 21)
        judge(f"the time of {title}, over the release's", measured[release], measured[current])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds corpus/")
    parser.add_argument("--ranks", type=int, default=1, help="for the comparison of losses")
    parser.add_argument("--rounds", type=int, default=5, help="of the speed")
    parser.add_argument("--only", choices=["losses", "speed"])
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch, corpus = Path(name), arguments.data.resolve() / "corpus"
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=scratch, check=True)
        release, current = scratch / "src", ROOT / "src"
        subprocess.run([sys.executable, "-m", "compileall", "-q", release, current], check=True)
        flags = [f"--nproc_per_node={arguments.ranks}"]
        equal = arguments.only == "speed" or compare_losses(
            release, current, corpus, scratch, flags
        )
        if arguments.only != "losses":
            compare_speed(release, current, corpus, scratch, arguments.rounds)
    sys.exit(not equal)
