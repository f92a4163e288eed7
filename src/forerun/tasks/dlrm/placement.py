"""Sizing a DLRM from its data, and fitting its tables into the memory of the ranks."""

import logging
import socket

import torch

from forerun.console.quantities import format_memory
from forerun.data.clicks.store import ClickStore
from forerun.distributed.context import ParallelContext
from forerun.distributed.placement import Placement, TableSpec, place
from forerun.files.errors import UserError
from forerun.models.dlrm.model import DlrmConfig
from forerun.settings.dlrm import DlrmSettings
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.training.hardware import has_tf32, memory_bytes

logger = logging.getLogger(__name__)

_USABLE_SHARE = 0.8
# Weights, gradients and optimizer state make three, and a checkpoint copies two of them.
_COPIES_OF_DENSE_WEIGHTS = 5


def row_bytes(settings: DlrmSettings) -> int:
    """Row-wise Adagrad adds one float to each row."""
    return 4 * (settings.embedding_dim + (1 if settings.optimizer == "adagrad" else 0))


def table_bytes(config: DlrmConfig, batch_size: int, context: ParallelContext) -> int:
    """Return the least memory that any rank has for tables, so that all ranks place them alike."""
    hosts = context.comm.gather(socket.gethostname())
    host = _USABLE_SHARE * memory_bytes(torch.device("cpu")) / hosts.count(hosts[context.rank])
    widths = sum(config.bottom_widths) + sum(config.top_widths)
    per_sample = 2 * widths + config.vectors * (2 * config.vectors + 6 * config.embedding_dim)
    dense_bytes = 4 * (
        _COPIES_OF_DENSE_WEIGHTS * config.dense_parameters
        + per_sample * batch_size // context.nranks
    )
    on_device = _USABLE_SHARE * memory_bytes(context.device) - dense_bytes
    # A GPU's tables pass through the host when they are saved.
    available = host - dense_bytes if context.device.type == "cpu" else min(on_device, host)
    least = int(min(context.comm.gather(available)))
    if least < 0:
        raise UserError(
            f"the dense layers and a batch need {format_memory(dense_bytes)}, more than a rank "
            "has; lower --top_mlp, --bottom_mlp or --global_batch_size"
        )
    return least


def placed_model(
    settings: DlrmSettings, store: ClickStore, batch_size: int, context: ParallelContext
) -> HybridDlrm:
    """Make this rank's part of the model, with its weights still unset."""
    config = config_of(settings, store)
    available = table_bytes(config, batch_size, context)
    placement = placement_of(settings, store, config, batch_size, context.nranks, available)
    return HybridDlrm(
        config,
        placement,
        context,
        optimizer=settings.optimizer,
        table_rate_factor=settings.table_rate_factor,
        overlap=settings.overlap,
        tf32=settings.precision == "auto" and has_tf32(context.device),
    )


def config_of(settings: DlrmSettings, store: ClickStore) -> DlrmConfig:
    return DlrmConfig(
        dense_features=len(store.features.columns.dense),
        table_rows=store.features.table_rows,
        embedding_dim=settings.embedding_dim,
        bottom_mlp=settings.bottom_mlp,
        top_mlp=settings.top_mlp,
    )


def placement_of(
    settings: DlrmSettings,
    store: ClickStore,
    config: DlrmConfig,
    batch_size: int,
    nranks: int,
    available: int,
) -> Placement:
    """Place the tables in `available` bytes per rank, unless `--table_memory_gb` overrides that."""
    columns = zip(store.features.columns.categorical, config.table_rows, store.lookups, strict=True)
    gigabytes, max_replicated = settings.table_memory_gb, settings.max_replicated_rows
    if gigabytes and gigabytes * 1e9 > available:
        logger.warning(
            "--table_memory_gb is above the %s that a rank seems to have", format_memory(available)
        )
    return place(
        [TableSpec(*column) for column in columns],
        nranks,
        row_bytes=row_bytes(settings),
        rank_bytes=int(gigabytes * 1e9) if gigabytes else available,
        # Up to this size, all-reducing a table's gradient sends less than its two all-to-alls.
        replicate_up_to=batch_size // nranks if max_replicated is None else max_replicated,
    )
