"""How an encoder runs on a device: its precision, compiling, and the micro-batches that fit."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from forerun.console.quantities import format_memory
from forerun.data.batching.sequences import PackedBatch
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.attention import VariableLengthLayout
from forerun.models.config import EncoderConfig
from forerun.models.encoder import Encoder
from forerun.models.inputs import Collator, FixedCollator, PackedCollator
from forerun.settings.commands import TrainSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import ExchangeSettings
from forerun.training import hardware, xla

_COMPILED_SIZES_PER_DOUBLING = 8
_MAX_COMPILED_SIZES = 128
# Past these a larger micro-batch is no faster, and on a CPU it falls out of the cache.
_MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 16384, "cuda": 131072, "xla": 131072}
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


def max_micro_batch_size(
    config: EncoderConfig, length: int, device: torch.device, *, recompute: bool, shards: int = 1
) -> int:
    """Return the most sequences, as a power of two, whose activations fit beside the weights."""
    layer = config.layer_activations(length)
    layers = config.num_hidden_layers
    floats = layers * config.hidden_size + 2 * layer if recompute else (layers + 1) * layer
    spare = 0.7 * hardware.memory_bytes(device) - training_bytes(config, shards)
    sequences = min(spare / (4 * floats), _MAX_MICRO_BATCH_TOKENS[device.type]) // length
    return 1 << max(int(sequences), 1).bit_length() - 1


def fitting_micro_batch_size(
    config: EncoderConfig, settings: TrainSettings | FinetuneSettings, context: ParallelContext
) -> int:
    length, recompute = settings.max_seq_length, settings.gradient_checkpointing
    shards = _shards(settings, context)
    return max_micro_batch_size(config, length, context.device, recompute=recompute, shards=shards)


def training_bytes(config: EncoderConfig, shards: int = 1) -> int:
    """Count weights, gradients, two optimizer slots and room for an update, in fp32. Under FSDP
    that room also takes the accumulating gradients, and a full copy to evaluate."""
    return 4 * config.parameter_count * (4 + shards) // shards


def _shards(settings: ExchangeSettings, context: ParallelContext) -> int:
    return context.nranks if settings.sharding == "fsdp" else 1


def check_model_fits(
    config: EncoderConfig, settings: TrainSettings, context: ParallelContext
) -> None:
    device, shards = context.device, _shards(settings, context)
    needed, present = training_bytes(config, shards), hardware.memory_bytes(device)
    if needed > present:
        raise UserError(
            f"a model of {config.parameter_count:,} parameters needs {format_memory(needed)} "
            f"to train, and the {device.type} device has {format_memory(present)}"
        )
