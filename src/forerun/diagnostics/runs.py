"""The checks that are whole runs of the trainer, on all the ranks together."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.diagnostics.kernels import Comparison, largest_error
from forerun.diagnostics.synthetic import write_corpus
from forerun.distributed.context import ParallelContext
from forerun.models.pretrained import Pretrained
from forerun.planning.bert.memory_check import warn_if_it_cannot_fit
from forerun.reporting.monitor import RunMonitor
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.job import PretrainingJob
from forerun.training.run_folder import RunFolder
from forerun.training.trainer import Trainer

_LENGTH, _VOCAB_SIZE, _DOCUMENTS = 128, 8192, 1000
_STEPS, _STOP_AFTER = 6, 3
# Kernels with atomic sums never repeat to the bit. Losing the optimizer's state costs far more.
_ROUNDING_OF_A_RUN = 0.1
_TIMED = {"cpu": ("tiny", 32, 16), "mps": ("mini", 64, 30), "cuda": ("medium", 256, 30)}
"""The model's size, each rank's sequences in a step, and the steps."""


class TrainingRuns:
    """Each rank has a folder of its own, as nodes without a shared disk do."""

    def __init__(self, folder: Path, precision: str, context: ParallelContext) -> None:
        self._folder, self._context = folder, context
        lengths = np.random.default_rng(0).integers(8, 2 * _LENGTH, _DOCUMENTS)
        self._common: dict[str, Any] = write_corpus(folder, lengths, _VOCAB_SIZE) | {
            "data_dir": folder / "store",
            "architecture": "modernbert",
            "model_size": "tiny",
            "max_seq_length": _LENGTH,
            "global_batch_size": 4 * context.nranks,
            "num_train_steps": _STEPS,
            "save_checkpoints_steps": _STOP_AFTER,
            "precision": precision,
            "compile": False,
        }

    def resume(self) -> Comparison:
        """On a CPU a resumed run must repeat an unbroken one to the bit."""
        self._train("resumed", stop_after_step=_STOP_AFTER)
        error = self._distance_from_unbroken("resumed")
        return Comparison(error, 0.0 if self._context.device.type == "cpu" else _ROUNDING_OF_A_RUN)

    def fsdp(self) -> Comparison:
        """Resume a DDP run under FSDP, which in bf16 also rounds the weights that it gathers."""
        self._train("sharded", stop_after_step=_STOP_AFTER)
        with _quiet(logging.ERROR):  # The change of sharding is meant, and needs no warning.
            error = self._distance_from_unbroken("sharded", sharding="fsdp")
        return Comparison(error, 2 * _ROUNDING_OF_A_RUN)

    def speed(self) -> dict[str, Any]:
        size, sequences, steps = _TIMED[self._context.device.type]
        summary = self._train(
            "timed",
            model_size=size,
            global_batch_size=sequences * self._context.nranks,
            num_train_steps=steps,
            save_checkpoints_steps=steps,
        )
        keys = "tokens_per_second", "mfu", "peak_flops_per_second", "peak_source"
        timed = f"a {size} ModernBERT, not compiled, {sequences * _LENGTH:,} tokens a step and rank"
        return {**{key: summary[key] for key in keys}, "timed": timed}

    def _distance_from_unbroken(self, name: str, **flags: Any) -> float:
        """Finish a stopped run, and compare how the steps since the stop have moved the weights."""
        self._train(name, **flags)
        self._train("unbroken")

        def compare() -> float:
            start = self._weights("unbroken", _STOP_AFTER)
            found, expected = (self._weights(run, _STEPS) - start for run in (name, "unbroken"))
            return largest_error([found], [expected])

        return float(self._context.comm.broadcast_from_rank0(compare))

    def _weights(self, name: str, step: int) -> Tensor:
        model = Pretrained(RunFolder(self._folder / name).checkpoint(step)).load()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    def _train(self, name: str, **flags: Any) -> dict[str, Any]:
        given: dict[str, Any] = self._common | flags
        settings = TrainSettings(**given, output_dir=self._folder / name)
        job = PretrainingJob(check_memory=warn_if_it_cannot_fit)
        with _quiet():
            return Trainer(job, settings, RunMonitor(settings)).run_in(self._context)


@contextmanager
def training_runs(precision: str, context: ParallelContext) -> Iterator[TrainingRuns]:
    with tempfile.TemporaryDirectory(prefix="forerun-doctor-") as folder:
        yield TrainingRuns(Path(folder), precision, context)


@contextmanager
def _quiet(shown: int = logging.WARNING) -> Iterator[None]:
    """Hide a run's progress, but by default not its warnings, which belong in a bug report."""
    logger = logging.getLogger("forerun")
    level = logger.level
    logger.setLevel(max(level, shown))
    try:
        yield
    finally:
        logger.setLevel(level)
