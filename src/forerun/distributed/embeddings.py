"""A rank's rows of the embedding tables, and the all-to-alls that join them to the dense layers.

A rank pools its shards for the whole batch and sends every other rank that rank's samples. The
pieces of a table that is split by rows arrive as partial sums, which the receiver adds.
"""

from collections.abc import Iterator, Sequence
from math import isqrt
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from forerun.data.clicks.bags import Bags, Shard
from forerun.data.clicks.batches import rank_slices
from forerun.distributed.context import ParallelContext
from forerun.distributed.placement import Placement
from forerun.distributed.rings import Handle


class DeviceBags(NamedTuple):
    """`Bags` on a device: row indices `[lookups]`, and each bag's start `[bags + 1]`."""

    members: Tensor
    offsets: Tensor

    @classmethod
    def from_bags(cls, bags: Bags, device: torch.device) -> Self:
        return cls(*(torch.from_numpy(array).to(device) for array in bags))

    def sums(self, vectors: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.members, vectors, self.offsets, mode="sum", include_last_offset=True
        )

    def member_gradients(self, grad_bags: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sorted members `[lookups]`, and the whole gradient of each `[lookups, dim]`.

        This is `Bags.transposed` for a GPU. Repeated members stay, with equal gradients, since
        dropping them would make the host wait for their count. A GPU sums a bag serially, so the
        run of a hot id is summed in pieces first. Nothing is atomic, and the result repeats.
        """
        members, order = self.members.sort(stable=True)
        if not (lookups := len(members)):
            return members, grad_bags[:0]
        bags = torch.searchsorted(self.offsets, order, right=True) - 1
        runs = (members.diff(prepend=members[:1]) != 0).cumsum(0)
        positions = torch.arange(lookups + 1, device=members.device)
        # There are as many runs as lookups, and those past the last real one are empty.
        run_starts = torch.searchsorted(runs, positions)
        piece = isqrt(lookups)
        piece_starts = torch.cat([run_starts, positions[:lookups:piece]]).sort().values
        pieces = DeviceBags(bags, piece_starts).sums(grad_bags)
        first_pieces = positions + (run_starts + piece - 1) // piece
        in_order = torch.arange(len(pieces), device=members.device)
        return members, DeviceBags(in_order, first_pieces).sums(pieces).index_select(0, runs)


class FusedTables:
    """Shards that lie end to end, so that one look-up and one update serve them all."""

    def __init__(self, shards: Sequence[Shard], dim: int, device: torch.device) -> None:
        self.shards = shards
        self.weight = torch.empty(sum(shard.rows for shard in shards), dim, device=device)

    def pool(self, bags: DeviceBags, samples: int) -> Tensor:
        """Sum each bag's rows, giving `[samples, shards, dim]`."""
        return bags.sums(self.weight).view(samples, len(self.shards), self.weight.shape[1])

    def by_shard(self, stacked: Tensor) -> Iterator[tuple[Shard, Tensor]]:
        """Yield views of the weight, or of anything else with an entry for each row."""
        return zip(self.shards, stacked.split([shard.rows for shard in self.shards]), strict=True)


class EmbeddingExchange:
    """Turns `[all samples, local shards, dim]` into `[local samples, all tables, dim]` and back."""

    def __init__(self, placement: Placement, context: ParallelContext, ring: int) -> None:
        self._context, self._ring = context, ring
        self._tables_of = [table_numbers(shards, context.device) for shards in placement.shards]

    def send_pooled(self, pooled: Tensor) -> Handle:
        self._shape = samples, _, dim = pooled.shape
        self._shares = rank_slices(samples, self._context.nranks)
        sources = [pooled[share] for share in self._shares]
        count = len(sources[self._context.rank])
        self._received = [pooled.new_empty(count, len(tables), dim) for tables in self._tables_of]
        return self._start(sources, self._received)

    def add_received(self, pooled: Tensor) -> None:
        """Add what arrived into `[local samples, all tables, dim]`, once `send_pooled` is done."""
        for tables, part in zip(self._tables_of, self._received, strict=True):
            pooled.index_add_(1, tables, part)

    def send_gradient(self, gradient: Tensor) -> tuple[Handle, Tensor]:
        """Return the handle, and the `[all samples, local shards, dim]` tensor that it fills."""
        result = gradient.new_empty(self._shape)
        sources = [gradient.index_select(1, tables) for tables in self._tables_of]
        return self._start(sources, [result[share] for share in self._shares]), result

    def _start(self, sources: list[Tensor], destinations: list[Tensor]) -> Handle:
        self._context.wait_compute(self._ring)
        return self._context.all_to_all(sources, destinations, self._ring, use_calc_stream=False)


def table_numbers(shards: Sequence[Shard], device: torch.device) -> Tensor:
    return torch.tensor([shard.table for shard in shards], dtype=torch.int64, device=device)
