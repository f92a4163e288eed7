"""How much of the tables a rank can hold."""

import socket

import torch

from forerun.console.quantities import format_memory
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.dlrm.model import DlrmConfig
from forerun.settings.dlrm import DlrmSettings
from forerun.training.hardware import memory_bytes

_USABLE_SHARE = 0.8
_COPIES_OF_DENSE_WEIGHTS = 5  # weights, gradients, state, and a checkpoint's copy of two of them


def row_bytes(settings: DlrmSettings) -> int:
    """With Adagrad's one number for the row."""
    return 4 * (settings.embedding_dim + (settings.optimizer == "adagrad"))


def table_bytes(config: DlrmConfig, batch_size: int, context: ParallelContext) -> int:
    """The least of all ranks, so that they all make the same placement."""
    hosts = context.comm.gather(socket.gethostname())
    host = _USABLE_SHARE * memory_bytes(torch.device("cpu")) / hosts.count(hosts[context.rank])
    widths = sum(config.bottom_widths) + sum(config.top_widths)
    per_sample = 2 * widths + config.vectors * (2 * config.vectors + 6 * config.embedding_dim)
    rest = 4 * (
        _COPIES_OF_DENSE_WEIGHTS * config.dense_parameters
        + per_sample * batch_size // context.nranks
    )
    on_device = _USABLE_SHARE * memory_bytes(context.device) - rest
    # A GPU's tables pass through the host when they are saved.
    room = host - rest if context.device.type == "cpu" else min(on_device, host)
    least = int(min(context.comm.gather(room)))
    if least < 0:
        raise UserError(
            f"the dense layers and a batch need {format_memory(rest)}, more than a rank has; "
            "lower --top_mlp, --bottom_mlp or --global_batch_size"
        )
    return least
