"""Functions on tensors that are sharded by rows. They take FSDP's and plain ones alike."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RowShard:
    """This rank's rows of a tensor that has `total` rows, from row `first` on."""

    tensor: Tensor
    first: int
    total: int

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.tensor))


def to_local(tensor: Any) -> Tensor:
    """Return a view of this rank's rows."""
    result: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return result


def full_tensor(tensor: Any) -> Tensor:
    """Gather all the rows. This is a collective if the tensor is sharded."""
    result: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return result


def sum_over_shards(partial: Tensor, like: Any) -> Tensor:
    """Sum over the ranks that share `like`. This is a collective if `like` is sharded."""
    if is_sharded(like):
        dist.all_reduce(partial, group=like.device_mesh.get_group())
    return partial


def local_rows(full: Tensor, like: Tensor) -> Tensor:
    """Return the rows of `full` that match `to_local(like)`."""
    held = local_shard(like)
    return full[held.span] if isinstance(held, RowShard) else full


def local_shard(tensor: Any) -> Tensor | RowShard:
    if not is_sharded(tensor):
        return to_local(tensor)
    mesh, total = tensor.device_mesh, len(tensor)
    first = sum(row_counts(total, mesh.size())[: mesh.get_local_rank()])
    return RowShard(to_local(tensor), first, total)


def row_counts(total: int, nranks: int) -> list[int]:
    """Count each rank's rows as FSDP cuts them, by `torch.chunk`. The last may have none."""
    most = ceil(total / nranks)
    return [min(most, max(0, total - rank * most)) for rank in range(nranks)]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing DTensor would slow every start.
