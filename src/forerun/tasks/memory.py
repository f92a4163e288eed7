"""What training an encoder takes of a device's memory."""

import torch

from forerun.console.quantities import format_memory
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.commands import TrainSettings
from forerun.training import hardware

# Past these a larger pass is no faster, and on a CPU it falls out of the cache.
_MOST_TOKENS_AT_ONCE = {"cpu": 4096, "mps": 16384, "cuda": 131072, "xla": 131072}


def micro_batch_rows(
    config: EncoderConfig, length: int, device: torch.device, *, recompute: bool, shards: int = 1
) -> int:
    """The most rows, as a power of two, whose activations fit beside the weights."""
    layer = config.layer_activations(length)
    layers = config.num_hidden_layers
    floats = layers * config.hidden_size + 2 * layer if recompute else (layers + 1) * layer
    spare = 0.7 * hardware.memory_bytes(device) - training_bytes(config, shards)
    rows = min(spare / (4 * floats), _MOST_TOKENS_AT_ONCE[device.type]) // length
    return 1 << max(int(rows), 1).bit_length() - 1


def training_bytes(config: EncoderConfig, shards: int = 1) -> int:
    """Weights, gradients, two optimizer slots and room for an update, in fp32. Sharded, that room
    also takes the gradients while they accumulate, and a whole copy to evaluate."""
    return 4 * config.parameter_count * (4 + shards) // shards


def shards_of(settings: TrainSettings, context: ParallelContext) -> int:
    return context.nranks if settings.sharding == "fsdp" else 1


def check_model_fits(
    config: EncoderConfig, settings: TrainSettings, context: ParallelContext
) -> None:
    device, shards = context.device, shards_of(settings, context)
    needed, present = training_bytes(config, shards), hardware.memory_bytes(device)
    if needed > present:
        raise UserError(
            f"a model of {config.parameter_count:,} weights needs {format_memory(needed)} "
            f"to train, and the {device.type} device has {format_memory(present)}"
        )
