"""The part of a global batch of clicks that one rank needs, as tensors on its device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.data.batching.ragged import Ints
from forerun.data.clicks.bags import Shard, gather_bags
from forerun.data.clicks.batches import rank_slices
from forerun.data.clicks.store import ClickStore
from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import DeviceBags
from forerun.distributed.placement import Placement


class TableInputs(NamedTuple):
    pooling: DeviceBags
    rows: Tensor
    """The distinct table rows that `pooling` reads."""
    row_gradients: DeviceBags
    """The bags that contain each of those rows, whose gradients add up to the row's."""


class ClickBatch(NamedTuple):
    size: int
    """The size of the global batch. `sharded` covers it all, and the rest this rank's samples."""
    sharded: TableInputs
    replicated: TableInputs
    dense: Tensor  # [local samples, dense features]
    labels: Tensor  # [local samples]


def collate(
    store: ClickStore, indices: Ints, placement: Placement, context: ParallelContext
) -> ClickBatch:
    device = context.device

    def table_inputs(samples: Ints, shards: Sequence[Shard]) -> TableInputs:
        bags = gather_bags(store, samples, shards)
        rows, transposed = bags.transposed()
        on_device = torch.from_numpy(rows).to(device)
        return TableInputs(
            DeviceBags.from_bags(bags, device), on_device, DeviceBags.from_bags(transposed, device)
        )

    local = indices[rank_slices(len(indices), context.nranks)[context.rank]]
    return ClickBatch(
        size=len(indices),
        sharded=table_inputs(indices, placement.shards[context.rank]),
        replicated=table_inputs(local, placement.replicated),
        dense=torch.from_numpy(store.dense.take(local, axis=0)).to(device),
        labels=torch.from_numpy(store.labels[local].astype(np.float32)).to(device),
    )
