"""What a rank of a DLRM holds beside its tables, and so how much is left for them. A run and a
plan both count with this."""

from collections.abc import Sequence

from forerun.models.dlrm.model import DlrmConfig
from forerun.settings.dlrm import DlrmSettings

_USABLE_SHARE = 0.8
_SLACK = 1.3  # The allocator wastes this much on a step's temporary tensors.
_BATCHES_AHEAD, _BYTES_PER_LOOKUP = 3, 32


def row_bytes(settings: DlrmSettings) -> int:
    """Row-wise Adagrad adds one float to each row."""
    return 4 * (settings.embedding_dim + (1 if settings.optimizer == "adagrad" else 0))


def replica_bytes(settings: DlrmSettings) -> int:
    """A replicated row also has a gradient, an index, and a copy while it is updated."""
    return 8 * settings.embedding_dim + 8


def checkpoint_bytes(config: DlrmConfig) -> int:
    """A checkpoint copies the dense weights and their optimizer's state."""
    return 8 * config.dense_parameters


def step_bytes(
    config: DlrmConfig, samples: int, *, bags: float, distinct: float, lookups: float
) -> int:
    """Count the dense layers with their gradients and state, and the tensors of a step in which
    the rank has `samples` of its own, and pools `bags` from `distinct` rows of its shards."""
    per_sample = 2 * (sum(config.bottom_widths) + sum(config.top_widths))
    per_sample += 4 * config.vectors * config.embedding_dim
    if config.cross_layers:  # Each keeps its output, its gate and their gradients.
        per_sample += config.cross_layers * (4 * config.cross_width + 2 * config.cross_rank)
    else:
        per_sample += 2 * config.vectors**2
    floats = samples * per_sample + 3 * config.embedding_dim * (bags + distinct)
    ids = _BYTES_PER_LOOKUP * _BATCHES_AHEAD * lookups
    return round(12 * config.dense_parameters + _SLACK * (4 * floats + ids))


def reserved_bytes(
    config: DlrmConfig, lookups: Sequence[float], batch_size: int, nranks: int
) -> int:
    """Count all but the tables, before they are placed: as if each rank had an equal share of
    them, and no id came twice in a batch."""
    bags, ids = batch_size * -(-len(lookups) // nranks), batch_size * sum(lookups) / nranks
    samples = -(-batch_size // nranks)
    step = step_bytes(config, samples, bags=bags, distinct=ids, lookups=ids)
    return step + checkpoint_bytes(config)


def room_for_tables(memory_bytes: float, reserved: int = 0) -> int:
    return int(_USABLE_SHARE * memory_bytes) - reserved
