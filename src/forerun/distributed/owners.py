"""Work that needs a whole matrix, shared among the ranks: each matrix has one owner.

Under DDP the owner has its matrix already, and one all-gather spreads the results. Under FSDP one
all-to-all brings it the other ranks' rows, and a second takes the results' rows back.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from forerun.distributed.context import ParallelContext
from forerun.distributed.shards import is_sharded, row_counts, to_local

_MAX_PADDING_FACTOR = 2


def assign_owners(sizes: Sequence[int], nranks: int, *, sharded: bool) -> list[list[int]] | None:
    """List the indices that each rank owns. The largest go first, each to the least loaded rank.

    An all-gather pads every share to the largest. With far more ranks than matrices it would send
    mostly padding, and then None says that every rank should do all the work.
    """
    shares: list[list[int]] = [[] for _ in range(nranks)]
    loads = [0] * nranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += sizes[index]
    is_wasteful = not sharded and nranks * max(loads) > _MAX_PADDING_FACTOR * sum(sizes)
    return None if nranks == 1 or is_wasteful else shares


class MatrixOwners:
    """Moves tensors that are shaped and sharded like `matrices`, as `dtype`. Every rank must call
    `collect` and then `distribute`."""

    def __init__(
        self, matrices: Sequence[Tensor], dtype: torch.dtype, context: ParallelContext
    ) -> None:
        self._dtype, self._context, self._is_sharded = dtype, context, is_sharded(matrices[0])
        self._shapes = [matrix.shape for matrix in matrices]
        self._local_shapes = [to_local(matrix).shape for matrix in matrices]
        sizes = [matrix.numel() for matrix in matrices]
        self._shares = assign_owners(sizes, context.nranks, sharded=self._is_sharded)
        self.owned = self._shares[context.rank] if self._shares else list(range(len(matrices)))
        """The indices of the matrices that this rank works on."""

    def collect(self, local: Sequence[Tensor]) -> list[Tensor]:
        """Return the whole of each owned matrix, given this rank's rows of all the matrices."""
        if not (self._shares and self._is_sharded):
            return [local[index] for index in self.owned]
        sent = [[local[index] for index in share] for share in self._shares]
        shapes = [
            [(row_counts(rows, len(sent))[rank], columns) for rows, columns in self._owned_shapes()]
            for rank in range(len(sent))
        ]
        return [torch.cat(pieces) for pieces in zip(*self._all_to_all(sent, shapes), strict=True)]

    def distribute(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Return this rank's rows of every matrix's result, given the results that it owns."""
        if not self._shares:
            return list(results)
        nranks = len(self._shares)
        shapes = [[self._local_shapes[index] for index in share] for share in self._shares]
        if self._is_sharded:
            pieces = [result.split(row_counts(len(result), nranks)) for result in results]
            sent = [[each[rank] for each in pieces] for rank in range(nranks)]
            received = self._all_to_all(sent, shapes)
        else:
            received = self._all_gather(results, shapes)
        by_index = {
            index: tensor
            for share, tensors in zip(self._shares, received, strict=True)
            for index, tensor in zip(share, tensors, strict=True)
        }
        return [by_index[index] for index in range(len(by_index))]

    def _owned_shapes(self) -> list[torch.Size]:
        return [self._shapes[index] for index in self.owned]

    def _all_to_all(
        self, sent: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[Tensor]]:
        """Send `sent[r]` to rank r, and return the tensors of `shapes[r]` that it sends here."""
        sources = [self._packed(each, sum(map(Tensor.numel, each))) for each in sent]
        destinations = [self._buffer(sum(map(prod, each))) for each in shapes]
        self._context.all_to_all(sources, destinations)
        return list(map(_views, destinations, shapes))

    def _all_gather(
        self, sent: Sequence[Tensor], shapes: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[Tensor]]:
        longest = max(sum(map(prod, each)) for each in shapes)
        gathered = self._buffer(len(shapes) * longest)
        self._context.all_gather(self._packed(sent, longest), gathered)
        return list(map(_views, gathered.split(longest), shapes))

    def _packed(self, tensors: Sequence[Tensor], size: int) -> Tensor:
        buffer = self._buffer(size)
        if tensors:
            torch._foreach_copy_(_views(buffer, [each.shape for each in tensors]), list(tensors))
        return buffer

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self._dtype, device=self._context.device)


def _views(buffer: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Cut the start of a flat buffer into tensors of these shapes."""
    sizes = list(map(prod, shapes))
    pieces = buffer.split([*sizes, len(buffer) - sum(sizes)])
    return [piece.view(*shape) for piece, shape in zip(pieces, shapes, strict=False)]
