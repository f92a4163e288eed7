"""How many shapes a compiled step on CUDA meets in 1,000 real micro-batches of each recipe.

    python benchmarks/compiled_shapes.py en-train.txt vocab.txt sst2/train.tsv sst2/dev.tsv

Each run is built as its command would build it, with the batch that a GPU gets by default. Where
no micro-batch size is given it is the CPU's. Batches are laid out as on CUDA. No step is taken.
"""

import argparse
import dataclasses
import logging
import sys
import tempfile
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch

import forerun
from forerun.data.batching.sampling import Cursor
from forerun.models.attention import VariableLengthLayout
from forerun.training.trainer import Trainer

MICRO_BATCHES = 1000
MODERNBERT = {"architecture": "modernbert", "global_batch_size": 256}
LONG = MODERNBERT | {"max_seq_length": 1024, "global_batch_size": 32}
# These are each run's flags, and the most shapes that it may have.
RUNS = {
    "fast": (MODERNBERT | {"micro_batch_size": 256}, 4),
    "fast, length 1,024": (LONG | {"micro_batch_size": 32}, 4),
    "fast, four micro-batches a step": (MODERNBERT | {"micro_batch_size": 64}, 4),
    "fast, eight micro-batches a step": (MODERNBERT | {"micro_batch_size": 32}, 4),
    "fast, length 1,024, micro-batches of four": (LONG | {"micro_batch_size": 4}, 4),
    "classic": ({"recipe": "classic"}, 8),
    "google": ({"recipe": "google"}, 8),
    "albert": ({"recipe": "albert", "micro_batch_size": 64}, 8),
}
FINETUNE_LIMIT = 8


class Built(Exception):
    pass


def task_of(command, *arguments):
    """Call a training command, and return its task in place of training it."""

    def stop(trainer, loop, config):
        raise Built(loop.task)

    try:
        with patch.object(Trainer, "_train", stop):
            command(*arguments)
    except Built as built:
        return built.args[0]
    raise AssertionError("the command ended before it had built a task")


def signature(value):
    """Return all that a compiled graph is specialized on: the shapes and the plain numbers."""
    if isinstance(value, torch.Tensor):
        assert value.ndim == 1, "a compiled step's inputs hold no dense mask"
        return value.shape, value.dtype
    if isinstance(value, dict):
        return tuple((key, signature(each)) for key, each in value.items())
    if isinstance(value, tuple):
        return tuple(map(signature, value))
    return signature(vars(value)) if hasattr(value, "__dict__") else value


def count_shapes(task):
    """Return the number of distinct shapes, and the share of all tokens that are padding."""
    task.execution = dataclasses.replace(task.execution, compile=True, prefetch=0)
    shapes, micro_batches, real, padded = set(), 0, 0, 0
    with patch.object(VariableLengthLayout, "works", return_value=True):
        for step in islice(task.batches(Cursor()), MICRO_BATCHES):
            shapes |= {signature(each[:2]) for each in step.micro_batches}
            real += step.tokens
            padded += sum(len(each[0].input_ids) for each in step.micro_batches)
            if (micro_batches := micro_batches + len(step.micro_batches)) >= MICRO_BATCHES:
                break
    return len(shapes), 1 - real / padded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("vocab_file")
    parser.add_argument("train_file", help="to fine-tune on")
    parser.add_argument("eval_file")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)

    def report(name, task, limit):
        shapes, padding = count_shapes(task)
        verdict = "met" if shapes <= limit else "MISSED"
        print(f"{name}: {shapes} shapes, {padding:.1%} padding; at most {limit}: {verdict}")
        return shapes <= limit

    with tempfile.TemporaryDirectory() as name:
        folder, met = Path(name), True
        common = {"input_files": arguments.corpus, "vocab_file": arguments.vocab_file}
        common |= {"model_size": "tiny", "device": "cpu", "context_start": False}
        for index, (title, (flags, limit)) in enumerate(RUNS.items()):
            settings = forerun.TrainSettings(**common | flags, output_dir=folder / str(index))
            met &= report(title, task_of(forerun.train, settings), limit)
        base = forerun.TrainSettings(**common, output_dir=folder / "base", num_train_steps=1)
        settings = forerun.FinetuneSettings(
            model=forerun.train(base)["model"],
            train_file=arguments.train_file,
            eval_file=arguments.eval_file,
            output_dir=folder / "tuned",
            device="cpu",
        )
        met &= report("finetune", task_of(forerun.finetune, settings), FINETUNE_LIMIT)
    return not met


if __name__ == "__main__":
    sys.exit(main())
