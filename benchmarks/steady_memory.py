"""Whether a process's memory stays flat over a long run, with logging, saving and evaluation on.

The model is as small as can be, so that whatever each step leaves behind is what shows. The first
quarter of the run is left for allocators and caches to fill.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import machine

MAX_BYTES_A_STEP = 200  # 200 MB in a million steps
WORDS = [f"w{index}" for index in range(50)]
SHAPE = {
    "vocab_size": len(WORDS) + 5,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "max_position_embeddings": 16,
}


def write_job(command, folder):
    """Its flags."""
    rng = random.Random(0)
    if command == "dlrm":
        rows = (f"{rng.randrange(2)},{rng.random()},{rng.choice(WORDS)}\n" for _ in range(5000))
        (folder / "log.csv").write_text("label,price,item\n" + "".join(rows))
        return {"train_files": folder / "log.csv", "global_batch_size": 8}
    lines = (" ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for _ in range(2000))
    (folder / "text.txt").write_text("\n\n".join(lines))
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n" + "\n".join(WORDS))
    (folder / "config.json").write_text(json.dumps(SHAPE))
    files = {
        "input_files": "text.txt",
        "vocab_file": "vocab.txt",
        "bert_config_file": "config.json",
    }
    flags = {flag: folder / name for flag, name in files.items()}
    return flags | {"max_seq_length": 16, "global_batch_size": 2, "precision": "fp32"}


def watch(command, steps, folder):
    """By step: the bytes that the process holds, files' pages aside, and its threads and files."""
    flags = write_job(command, folder) | {"output_dir": folder / "run", "device": "cpu"}
    flags |= {"num_train_steps": steps, "print_steps": (every := 10), "quiet": True}
    flags |= {"save_checkpoints_steps": steps // 40, "eval_steps": steps // 40}
    words = [f"--{name}={value}" for name, value in flags.items()]
    process = psutil.Popen(
        [sys.executable, "-m", "forerun", command, *words], stdout=subprocess.DEVNULL
    )
    readings = {}
    while process.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            memory, handles = process.memory_info(), process.num_threads() + process.num_fds()
            step = every * (folder / "run/metrics.jsonl").read_bytes().count(b"\n")
            readings[step] = memory.rss - memory.shared, handles
        time.sleep(0.25)
    if process.wait():
        raise SystemExit(f"forerun {command} failed")
    return readings


def is_flat(command, steps):
    with tempfile.TemporaryDirectory() as folder:
        readings = watch(command, steps, Path(folder))

    def quarter(number):
        part = (each for step, each in readings.items() if 4 * step // steps == number - 1)
        return map(statistics.median, zip(*part, strict=True))

    (early, early_handles), (late, late_handles) = quarter(2), quarter(4)
    growth = (late - early) / (steps / 2)
    met = growth <= MAX_BYTES_A_STEP and late_handles <= early_handles + 2  # a save takes two
    print(
        f"{command}: {early / 1e6:.1f} MB in the second quarter, {late / 1e6:.1f} in the last: "
        f"{growth:+.0f} bytes a step; threads and open files {early_handles:g} and "
        f"{late_handles:g}; at most {MAX_BYTES_A_STEP} bytes: {'met' if met else 'MISSED'}"
    )
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--commands", nargs="+", default=["train", "dlrm"])
    arguments = parser.parse_args()
    print(machine())
    verdicts = [is_flat(command, arguments.steps) for command in arguments.commands]
    sys.exit(not all(verdicts))
