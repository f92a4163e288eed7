"""How a model is run, which changes its results only by rounding and by dropout's draws."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from forerun.data.batching.sequences import PackedBatch
from forerun.models.attention import VariableLengthLayout
from forerun.models.encoder import Encoder
from forerun.models.inputs import Collator, FixedCollator, PackedCollator
from forerun.training import hardware, xla

_COMPILED_SIZES_PER_DOUBLING = 8
_MAX_COMPILED_SIZES = 128
BatchT = TypeVar("BatchT", bound=PackedBatch)


@dataclass(frozen=True, kw_only=True)
class Execution:
    device: torch.device
    precision: str
    micro_batch_size: int
    compile: bool = False
    prefetch: int = 2

    def place(self, model: Encoder) -> None:
        model.to(self.device)
        if self.compile:
            # Every layer shares one compiled function for each padded size.
            torch._dynamo.config.recompile_limit = _MAX_COMPILED_SIZES
            for layer in model.layers:
                layer.get_submodule("mixer").compile(dynamic=False)

    def autocast(self) -> AbstractContextManager[object]:
        return hardware.autocast(self.device, self.precision)

    def seed(self, value: int) -> None:
        torch.manual_seed(value)

    @contextmanager
    def evaluating(self, model: torch.nn.Module) -> Iterator[None]:
        """Switch dropout off, and compiling too: evaluation has other shapes and few batches."""
        was_training = model.training
        model.eval()
        try:
            with self.autocast(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            model.train(was_training)

    def micro_batch_count(self, batch_size: int) -> int:
        return math.ceil(batch_size / self.micro_batch_size)

    def split(self, batch: BatchT, batch_size: int) -> list[BatchT]:
        """Split a batch of nominally `batch_size` sequences into micro-batches of equal tokens."""
        return batch.split(self.micro_batch_count(batch_size))

    def collator(self, model: Encoder, *, training: bool) -> Collator:
        config, dtype = model.config, hardware.DTYPES[self.precision]
        dropout = config.attention_probs_dropout_prob if training else 0.0
        variable_length = VariableLengthLayout.works(self.device, dtype, config.head_size, dropout)
        if self.compile and training:
            return PackedCollator(
                self.device, variable_length, _COMPILED_SIZES_PER_DOUBLING, config.rotary_window
            )
        return PackedCollator(self.device, variable_length, rotary_window=config.rotary_window)


@dataclass(frozen=True, kw_only=True)
class XlaExecution(Execution):
    cores: int
    length: int
    prediction_slots: int

    def seed(self, value: int) -> None:
        xla.seed(value)

    def split(self, batch: BatchT, batch_size: int) -> list[BatchT]:
        firsts = range(0, len(batch), self.micro_batch_size)
        return [batch.slice(first, min(first + firsts.step, len(batch))) for first in firsts]

    def collator(self, model: Encoder, *, training: bool) -> Collator:
        sequences = math.ceil(self.micro_batch_size / self.cores) * self.cores
        shard = partial(xla.shard, cores=self.cores)
        return FixedCollator(self.device, sequences, self.length, self.prediction_slots, shard)
