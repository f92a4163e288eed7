"""Sizing a DLRM from its data, and fitting its tables into the memory of the ranks."""

import logging
import socket
from collections.abc import Sequence

import torch

from forerun.cluster.discovery import discover
from forerun.console.quantities import format_memory
from forerun.data.clicks.schema import Columns
from forerun.data.clicks.store import ClickStore
from forerun.distributed.context import ParallelContext
from forerun.distributed.placement import Placement, TableSpec, place
from forerun.files.errors import UserError
from forerun.models.dlrm.model import DlrmConfig
from forerun.settings.dlrm import DlrmSettings
from forerun.tasks.dlrm import memory
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.training.hardware import has_tf32, memory_bytes

logger = logging.getLogger(__name__)

_MAX_CROSS_RANK = 512  # MLPerf's, for a width of 3,456


def config_of(settings: DlrmSettings, columns: Columns, table_rows: Sequence[int]) -> DlrmConfig:
    is_dcn, width = settings.interaction == "dcn", (1 + len(table_rows)) * settings.embedding_dim
    rank = settings.cross_rank or min(-(-width // 4), _MAX_CROSS_RANK)
    return DlrmConfig(
        dense_features=columns.dense_width,
        table_rows=tuple(table_rows),
        embedding_dim=settings.embedding_dim,
        bottom_mlp=settings.bottom_mlp,
        top_mlp=settings.top_mlp,
        cross_layers=settings.cross_layers if is_dcn else 0,
        cross_rank=rank if is_dcn else 0,
    )


def table_specs(store: ClickStore) -> list[TableSpec]:
    features = store.features
    return list(map(TableSpec, features.columns.tables, features.table_rows, store.lookups))


def placed_model(
    settings: DlrmSettings, store: ClickStore, batch_size: int, context: ParallelContext
) -> HybridDlrm:
    """Make this rank's part of the model, with its weights still unset."""
    config = config_of(settings, store.features.columns, store.features.table_rows)
    reserved = memory.reserved_bytes(config, store.lookups, batch_size, context.nranks)
    hosts = context.comm.gather(socket.gethostname())
    own = _room(reserved, context.device, hosts.count(hosts[context.rank]))
    room = min(context.comm.gather(own))  # so that all ranks place the tables alike
    _require_room(room, reserved)
    if (settings.table_memory_gb or 0) * 1e9 > room:
        logger.warning(
            "--table_memory_gb is above the %s that a rank seems to have", format_memory(room)
        )
    return HybridDlrm(
        config,
        placement_of(settings, table_specs(store), batch_size, context.nranks, room),
        context,
        optimizer=settings.optimizer,
        table_rate_factor=settings.table_rate_factor,
        overlap=settings.overlap,
        tf32=settings.precision == "auto" and has_tf32(context.device),
    )


def check_fit(
    settings: DlrmSettings, columns: Columns, least_rows: Sequence[int], context: ParallelContext
) -> None:
    """On rank 0, before the logs are read, refuse a model that cannot fit whatever they hold."""
    config, size = config_of(settings, columns, least_rows), settings.global_batch_size or 1
    tables = [TableSpec(*table, 1) for table in zip(columns.tables, least_rows, strict=True)]
    reserved = memory.reserved_bytes(config, [1] * len(tables), size, context.nranks)
    room = _room(reserved, context.device, len(discover(settings).global_ranks_on_this_node or [0]))
    _require_room(room, reserved)
    placement_of(settings, tables, size, context.nranks, room)


def placement_of(
    settings: DlrmSettings, tables: Sequence[TableSpec], batch_size: int, nranks: int, room: int
) -> Placement:
    """Place the tables in `room` bytes per rank, unless `--table_memory_gb` overrides that."""
    gigabytes, max_replicated = settings.table_memory_gb, settings.max_replicated_rows
    return place(
        tables,
        nranks,
        row_bytes=memory.row_bytes(settings),
        replica_bytes=memory.replica_bytes(settings),
        rank_bytes=int(gigabytes * 1e9) if gigabytes else room,
        # Up to this size, all-reducing a table's gradient sends less than its two all-to-alls.
        replicate_up_to=batch_size // nranks if max_replicated is None else max_replicated,
    )


def _room(reserved: int, device: torch.device, ranks_on_host: int) -> int:
    host_bytes = memory_bytes(torch.device("cpu")) / ranks_on_host
    if device.type == "cpu":
        return memory.room_for_tables(host_bytes, reserved)
    # A GPU's tables pass through the host when they are saved.
    on_device = memory.room_for_tables(memory_bytes(device), reserved)
    return min(on_device, memory.room_for_tables(host_bytes))


def _require_room(room: int, reserved: int) -> None:
    if room < 0:
        raise UserError(
            f"the dense layers and a batch need {format_memory(reserved)}, more than a rank "
            "has; lower --top_mlp, --bottom_mlp or --global_batch_size"
        )
