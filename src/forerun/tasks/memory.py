"""What training an encoder takes of a device's memory."""

import torch

from forerun.console.quantities import format_memory
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.commands import TrainSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import ExchangeSettings
from forerun.training import hardware

# Past these a larger micro-batch is no faster, and on a CPU it falls out of the cache.
_MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 16384, "cuda": 131072, "xla": 131072}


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
