"""Ranking every layout of a 175-billion-weight GPT on 4,096 GPUs, as a whole process on one core.

python benchmarks/plan_speed.py
"""

import json
import os
import statistics
import subprocess
import sys
import time

from measuring import machine

FLAGS = (
    "plan gpt --profile h100 --gpus 4096 --layers 96 --hidden_size 12288 --attention_heads 96 "
    "--global_batch_size 24576 --json"
)
ROUNDS, MIN_CANDIDATES, MAX_SECONDS = 3, 1000, 10


def main():
    print(machine())
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    seconds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "forerun", *FLAGS.split()])
        seconds.append(time.perf_counter() - started)
    count, median = len(json.loads(output)), statistics.median(seconds)
    met = count >= MIN_CANDIDATES and median < MAX_SECONDS
    print(
        f"{count:,} candidates in {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}); "
        f"{MIN_CANDIDATES:,} in under {MAX_SECONDS} s: {'met' if met else 'MISSED'}"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
