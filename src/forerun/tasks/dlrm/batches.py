"""What one rank needs of a global batch of clicks."""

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
    """The distinct rows that `pooling` reads."""
    row_gradients: DeviceBags
    """For each of them, the bags that hold it."""


class ClickBatch(NamedTuple):
    size: int
    """Of the global batch, which `sharded` covers. The rest is for this rank's share of it."""
    sharded: TableInputs
    replicated: TableInputs
    dense: Tensor
    labels: Tensor


def collate(
    store: ClickStore, numbers: Ints, placement: Placement, context: ParallelContext
) -> ClickBatch:
    device = context.device

    def table_inputs(samples: Ints, shards: Sequence[Shard]) -> TableInputs:
        bags = gather_bags(store, samples, shards)
        rows, transposed = bags.transposed()
        on_device = torch.from_numpy(rows).to(device)
        return TableInputs(
            DeviceBags.from_bags(bags, device), on_device, DeviceBags.from_bags(transposed, device)
        )

    own = numbers[rank_slices(len(numbers), context.nranks)[context.rank]]
    return ClickBatch(
        size=len(numbers),
        sharded=table_inputs(numbers, placement.shards[context.rank]),
        replicated=table_inputs(own, placement.replicated),
        dense=torch.from_numpy(store.dense.take(own, axis=0)).to(device),
        labels=torch.from_numpy(store.labels[own].astype(np.float32)).to(device),
    )
