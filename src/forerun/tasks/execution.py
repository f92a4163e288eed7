"""How an encoder runs on a device: its precision, compiling, and the micro-batches that fit."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

import torch
from torch import nn

from forerun.console.quantities import format_memory
from forerun.data.batching.sequences import PackedBatch
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.attention import VariableLengthLayout
from forerun.models.config import EncoderConfig
from forerun.models.encoder import Encoder
from forerun.models.inputs import (
    Buckets,
    Collator,
    FixedCollator,
    PackedCollator,
    VariableLengthCollator,
)
from forerun.settings.commands import TrainSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import ExchangeSettings
from forerun.training import hardware, xla

_COMPILED_SIZES_PER_DOUBLING = 8
_MAX_COMPILED_SIZES = 128
_COMPILE_BACKEND = "inductor"
# A compiled layer is guessed to launch 40 kernels, and a CUDA graph pays until twice that time.
LAUNCH_BOUND_LAYER_SECONDS = 2 * 40 * hardware.LAUNCH_SECONDS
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
    fused_attention: bool = True
    """Whether to use FlashAttention's variable-length kernel where it works."""
    cuda_graphs: bool = False
    """Whether a model that is compiled as one graph is also replayed as a CUDA graph."""
    largest_graph: Literal["model", "layer", "mixer"] = "model"
    """The most that one compiled graph may hold. Without fused attention it is always a mixer."""
    length: int = 512
    """The most tokens in a sequence."""
    pack_tokens: int | None = None
    """Under dynamic batching, batch sizes count packs of this many tokens."""
    ranks: int = 1
    global_batch_size: int | None = None
    """By default, a rank's step is one micro-batch."""
    given: frozenset[str] = frozenset()
    """The fields that the user has set, and that no fallback may change."""

    def for_run(
        self,
        config: EncoderConfig,
        settings: TrainSettings | FinetuneSettings,
        ranks: int,
        global_batch_size: int,
    ) -> Self:
        """Add what compiling depends on: the size of a step, and what must happen within it."""
        batching, accumulation = None, None
        if isinstance(settings, TrainSettings):
            batching = settings.efficiency.dynamic_batching
            accumulation = settings.gradient_accumulation_steps
        given = {
            "compile": settings.compile,
            "micro_batch_size": settings.micro_batch_size or accumulation,
        }
        run = replace(
            self,
            length=_length(settings),
            pack_tokens=batching.max_tokens if batching else None,
            ranks=ranks,
            global_batch_size=global_batch_size,
            given=frozenset(name for name, value in given.items() if value),
        )
        if settings.trace:  # A trace times each layer through hooks.
            return replace(run, largest_graph="mixer")
        is_launch_bound = run._is_launch_bound(config)
        if ranks > 1 and (settings.sharding == "fsdp" or not is_launch_bound):
            # FSDP gathers between layers, and DDP sends a layer's gradients as soon as it has them.
            return replace(run, largest_graph="layer")
        return replace(run, cuda_graphs=is_launch_bound)

    def plain(self) -> Self:
        """Return the same without any fast path."""
        return replace(self, compile=False, fused_attention=False, cuda_graphs=False)

    def fuses_attention(self, config: EncoderConfig) -> bool:
        dtype = hardware.DTYPES[self.precision]
        works = config.is_native and VariableLengthLayout.works(
            self.device, dtype, config.head_size
        )
        return self.fused_attention and works

    def replays_graphs(self, config: EncoderConfig) -> bool:
        """A replay overwrites the gradients of the last one, so it cannot accumulate them."""
        is_whole = self._graph(config) == "model"
        return self.cuda_graphs and is_whole and self._micro_batches == 1

    def place(self, model: nn.Module) -> None:
        self.compile_model(model.to(self.device))

    def compile_model(self, model: nn.Module) -> None:
        """Compile an encoder, or a model around one, or else undo an earlier compiling."""
        for module in model.modules():
            module._compiled_call_impl = None
        encoder = encoder_of(model)
        if not (graph := self._graph(encoder.config)):
            return
        # Every layer shares one compiled function for each padded size.
        torch._dynamo.config.recompile_limit = _MAX_COMPILED_SIZES
        # DDP would cut the graphs at its buckets, except those compiled ahead of the first step.
        torch._dynamo.config.optimize_ddp = False
        options: dict[str, Any] = {"backend": _COMPILE_BACKEND, "dynamic": False}
        if graph == "model":
            mode = "reduce-overhead" if self.replays_graphs(encoder.config) else None
            # With `fullgraph`, a shape past the limit would end the run, where now it runs eagerly.
            model.compile(mode=mode, **options)
            return
        for layer in encoder.layers:
            (layer if graph == "layer" else layer.get_submodule("mixer")).compile(**options)

    def autocast(self) -> AbstractContextManager[object]:
        return hardware.autocast(self.device, self.precision)

    def start_micro_batch(self, seed: int) -> None:
        """Seed dropout, and let a CUDA graph reuse the memory of its last replay."""
        torch.manual_seed(seed)
        if self.cuda_graphs and self.compile:
            torch.compiler.cudagraph_mark_step_begin()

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
        window, is_compiled = model.config.rotary_window, self.compile and training
        if self.fuses_attention(model.config):
            buckets = Buckets(self._micro_batch_tokens, self.length) if is_compiled else None
            return VariableLengthCollator(self.device, rotary_window=window, buckets=buckets)
        if is_compiled:
            return PackedCollator(self.device, _COMPILED_SIZES_PER_DOUBLING, window)
        return PackedCollator(self.device, rotary_window=window)

    @property
    def local_batch_size(self) -> int:
        size = self.global_batch_size
        return math.ceil(size / self.ranks) if size else self.micro_batch_size

    @property
    def _micro_batches(self) -> int:
        return self.micro_batch_count(self.local_batch_size)

    @property
    def _micro_batch_tokens(self) -> int:
        """A step is cut between sequences, so a part may exceed its share by about one of them."""
        step = (self.global_batch_size or self.micro_batch_size) * (self.pack_tokens or self.length)
        parts = self.ranks * self._micro_batches
        return step if parts == 1 else math.ceil(step / parts) + self.length

    def _graph(self, config: EncoderConfig) -> str | None:
        """The plain layout has other shapes in every batch, so it stays outside the graphs."""
        if not self.compile:
            return None
        return self.largest_graph if self.fuses_attention(config) else "mixer"

    def _is_launch_bound(self, config: EncoderConfig) -> bool:
        if self.device.type != "cuda":
            return False
        layer_flops = 6 * config.layer_parameters * self._micro_batch_tokens
        seconds = layer_flops / hardware.rough_flops_per_second(self.device)
        return seconds < LAUNCH_BOUND_LAYER_SECONDS


def encoder_of(model: nn.Module) -> Encoder:
    return next(module for module in model.modules() if isinstance(module, Encoder))


@dataclass(frozen=True, kw_only=True)
class XlaExecution(Execution):
    cores: int
    prediction_slots: int

    def start_micro_batch(self, seed: int) -> None:
        xla.seed(seed)

    def for_run(self, *_: Any) -> Self:
        """XLA's shapes are fixed already, and it has no other path to fall back to."""
        return replace(self, given=frozenset({"micro_batch_size"}))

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
    length, recompute = _length(settings), settings.gradient_checkpointing
    shards = _shards(settings, context)
    return max_micro_batch_size(config, length, context.device, recompute=recompute, shards=shards)


def _length(settings: TrainSettings | FinetuneSettings) -> int:
    assert settings.max_seq_length, "a job fills in the length before it builds its task"
    return settings.max_seq_length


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
