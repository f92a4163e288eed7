"""The part of a global batch of clicks that one rank needs, as tensors on its device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from forerun.data.batching.ragged import Flags, Ints
from forerun.data.clicks.bags import Bags, IdDropout, Shard, gather_bags
from forerun.data.clicks.batches import rank_slices
from forerun.data.clicks.store import ClickStore
from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import DeviceBags
from forerun.distributed.placement import Placement
from forerun.models.attention import to_device


class TableInputs(NamedTuple):
    pooling: DeviceBags
    transposed: tuple[Tensor, DeviceBags] | None
    """The distinct table rows that `pooling` reads, and the bags that contain each. A GPU works
    this out for itself, which spares the batch thread a sort."""

    @classmethod
    def from_bags(cls, bags: Bags, device: torch.device) -> Self:
        def moved(arrays: Bags) -> DeviceBags:
            return DeviceBags(*(to_device(array, device) for array in arrays))

        if not transposes_on_host(device):
            return cls(moved(bags), None)
        rows, row_bags = bags.transposed()
        return cls(moved(bags), (to_device(rows, device), moved(row_bags)))

    def row_gradients(self, grad_bags: Tensor) -> tuple[Tensor, Tensor]:
        """Map the `[bags, dim]` gradient to table rows `[n]` and their gradients `[n, dim]`.
        A row that is listed more than once has its whole gradient each time."""
        if self.transposed is None:
            return self.pooling.member_gradients(grad_bags)
        rows, row_bags = self.transposed
        return rows, row_bags.sums(grad_bags)


def transposes_on_host(device: torch.device) -> bool:
    return device.type != "cuda"


class ClickBatch(NamedTuple):
    size: int
    """The size of the global batch. `sharded` covers it all, and the rest this rank's samples."""
    sharded: TableInputs
    replicated: TableInputs
    dense: Tensor  # [local samples, dense features]
    labels: Tensor  # [local samples]
    weights: Tensor | None  # [local samples]
    scales: Tensor | None  # [local samples, tables, 1], which make means of the sums


def collate(
    store: ClickStore,
    indices: Ints,
    placement: Placement,
    context: ParallelContext,
    mean_pooled: Flags | None = None,
    dropout: IdDropout | None = None,
) -> ClickBatch:
    device = context.device

    def table_inputs(samples: Ints, shards: Sequence[Shard]) -> TableInputs:
        bags = gather_bags(store, samples, shards, dropout)
        return TableInputs.from_bags(bags, device)

    local = indices[rank_slices(len(indices), context.nranks)[context.rank]]
    scales = None
    if mean_pooled is not None:
        counts = np.where(mean_pooled, store.counts.take(local, axis=0), 1)
        scales = to_device(1 / counts[:, :, None].astype(np.float32), device)
    return ClickBatch(
        size=len(indices),
        sharded=table_inputs(indices, placement.shards[context.rank]),
        replicated=table_inputs(local, placement.replicated),
        dense=to_device(store.dense.take(local, axis=0), device),
        labels=to_device(store.labels[local].astype(np.float32), device),
        weights=None if store.weights is None else to_device(store.weights[local], device),
        scales=scales,
    )
