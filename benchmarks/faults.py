"""SIGKILL a two-rank run at random moments, and compare it with an undisturbed one.

A worker is killed in a step, in the writing of a checkpoint, in an upload, or in the start-up after
the last kill. Or the launcher is killed, and the command is given again. A recovery lasts from
a worker's kill until the new workers have finished their first step.
"""

import argparse
import json
import os
import random
import secrets
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import machine

MOMENTS = {
    "step": 35,
    "save": 25,
    "upload": 20,
    "start-up": 12,
    "launcher": 8,
}  # These are weights.
MARK = "FORERUN_FAULTS_RUN"  # inherited by every process of the run, orphans too


def is_worker(process):
    """The launcher's other child is its fork server."""
    return "RANK" in process.environ() or process.name().startswith("forerun:")


class Run:
    def __init__(self, flags, folder):
        self.folder, self.mark = folder, secrets.token_hex(8)
        self.command = [sys.executable, "-m", "forerun", "train", *flags, f"--output_dir={folder}"]
        self.messages = folder.with_suffix(".txt")
        self.upload = folder.with_suffix(".upload")
        self.start()

    def start(self):
        with self.messages.open("a") as messages:
            self.launcher = psutil.Popen(
                self.command, env=os.environ | {MARK: self.mark}, stdout=messages, stderr=messages
            )

    def kill_launcher(self):
        """Kill it, and return how many of its processes are still there ten seconds later."""
        self.launcher.kill()
        self.launcher.wait()
        deadline = time.monotonic() + 10
        while (left := self.survivors()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return len(left)

    def wait_until(self, condition):
        while not (result := condition()):
            if self.launcher.poll() is not None:
                raise SystemExit(f"the run ended too soon:\n{self.messages.read_text()}")
            time.sleep(0.005)
        return result

    def finish(self):
        """Its final weights."""
        if self.launcher.wait():
            raise SystemExit(f"the run failed:\n{self.messages.read_text()}")
        return (self.folder / "model" / "model.safetensors").read_bytes()

    def workers(self, other_than=()):
        """Both, once they have started."""
        time.sleep(0.02)  # listing processes is not cheap
        with suppress(psutil.Error):
            children = [each for each in self.launcher.children() if each not in other_than]
            workers = [each for each in children if is_worker(each)]
            return workers if len(workers) == 2 else None

    def step(self):
        metrics = self.folder / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def await_new_step(self):
        """A resumed run first drops the lines after its checkpoint."""
        lowest = self.step()

        def has_risen():
            nonlocal lowest
            lowest = min(lowest, step := self.step())
            return step > lowest

        self.wait_until(has_risen)

    def unfinished_saves(self):
        return set((self.folder / "checkpoints").glob(".*.partial"))

    def is_uploading(self):
        with suppress(OSError, ValueError):
            return json.loads((self.upload / "upload.json").read_text()).get("uploading")

    def survivors(self):
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get(MARK) == self.mark]


def disturb(run, moments, steps, rng):
    """Return the seconds of each recovery that no further kill cut short, and how many processes
    outlived a killed launcher."""
    earliest_steps = sorted(rng.randrange(1, int(0.5 * steps)) for _ in moments)
    recoveries, torn_saves, left = [], 0, 0
    workers = run.wait_until(run.workers)
    for moment, following, earliest in zip(
        moments, [*moments[1:], None], earliest_steps, strict=True
    ):
        if moment == "start-up":
            time.sleep(rng.uniform(0, min(recoveries, default=2)))
        else:
            run.wait_until(lambda earliest=earliest: run.step() >= earliest)
            time.sleep(rng.uniform(0, 0.1))
        if moment in ("save", "upload"):
            run.wait_until(run.unfinished_saves if moment == "save" else run.is_uploading)
        killed_at = time.monotonic()
        if moment == "launcher":
            left += run.kill_launcher()
            run.start()
        else:
            rng.choice(workers).kill()
        workers = run.wait_until(lambda old=workers: run.workers(other_than=old))
        torn_saves += moment != "start-up" and bool(run.unfinished_saves())
        if following != "start-up":
            run.await_new_step()
            if moment != "launcher":
                recoveries.append(time.monotonic() - killed_at)
    counts = ", ".join(f"{moment} {count}" for moment, count in Counter(moments).items())
    print(f"kills: {counts}; {torn_saves} left a half-written checkpoint")
    return recoveries, left


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("vocab_file")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--sharding", default="none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--moments", nargs="+", choices=MOMENTS, default=list(MOMENTS))
    options = parser.parse_args()
    rng = random.Random(options.seed)
    weights = [MOMENTS[moment] for moment in options.moments]
    moments = ["step", *rng.choices(options.moments, weights, k=options.kills - 1)]
    flags = [
        *(f"--input_files={options.corpus}", f"--vocab_file={options.vocab_file}"),
        *(f"--num_train_steps={options.steps}", f"--sharding={options.sharding}"),
        *("--model_size=tiny", "--max_seq_length=64", "--global_batch_size=8", "--device=cpu"),
        *("--print_steps=1", "--save_checkpoints_steps=5", "--max_eval_steps=1"),
        *("--nproc_per_node=2", f"--max_restarts={options.kills}"),
    ]
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        upload = [f"--upload_to={Path(folder, 'disturbed.upload')}"] if "upload" in moments else []
        run = Run([*flags, *upload], Path(folder, "disturbed"))
        try:
            recoveries, left = disturb(run, moments, options.steps, rng)
            print(
                f"seconds to recover: {statistics.median(recoveries):.2f} "
                f"({min(recoveries):.2f} to {max(recoveries):.2f}, of {len(recoveries)})"
            )
            weights = run.finish()
        finally:
            with suppress(psutil.NoSuchProcess):
                run.launcher.kill()
        restarts = run.messages.read_text().count("; restart ") + moments.count("launcher")
        left += len(run.survivors())
        is_same = weights == Run(flags, Path(folder, "undisturbed")).finish()

    print(f"recoveries: {restarts} of {options.kills}; processes left: {left}")
    print(f"final weights: {'the same, bit for bit' if is_same else 'DIFFERENT'}")
    return 0 if is_same and restarts == options.kills and not left else 1


if __name__ == "__main__":
    sys.exit(main())
