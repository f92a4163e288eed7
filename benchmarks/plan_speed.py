"""Ranking every layout of a large decoder, as a whole process on one core.

python benchmarks/plan_speed.py
"""

import json
import os
import statistics
import subprocess
import sys
import time

from measuring import machine

JOBS = {
    "175B on 4,096": "--gpus 4096 --layers 96 --hidden_size 12288 --attention_heads 96 "
    "--global_batch_size 24576",
    "Llama-3-8B on 512": "--model_config llama-3-8b --gpus 512 --train_tokens 1T --node_mtbf 180d",
    "Mixtral-8x7B on 256": "--model_config mixtral-8x7b --gpus 256 --train_tokens 100B",
}
ROUNDS, MIN_CANDIDATES, MAX_SECONDS = 3, 1000, 10


def is_quick(title, flags):
    command = [sys.executable, "-m", "forerun", "plan", "gpt", "--profile=h100", "--json"]
    seconds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        output = subprocess.check_output([*command, *flags.split()], stderr=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - started)
    count, median = len(json.loads(output)), statistics.median(seconds)
    met = count >= MIN_CANDIDATES and median < MAX_SECONDS
    print(
        f"{title}: {count:,} candidates in {median:.2f} s ({min(seconds):.2f} to "
        f"{max(seconds):.2f}); {MIN_CANDIDATES:,} in under {MAX_SECONDS} s: "
        f"{'met' if met else 'MISSED'}"
    )
    return met


def main():
    print(machine())
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    verdicts = [is_quick(title, flags) for title, flags in JOBS.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
