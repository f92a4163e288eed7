"""Tensors of which each rank holds some rows. These take FSDP's and plain ones alike."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RowShard:
    """This rank's part of a taller tensor."""

    tensor: Tensor
    first: int
    total: int

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.tensor))


def to_local(tensor: Any) -> Tensor:
    """The rows held here, sharing their memory."""
    result: Tensor = tensor.to_local() if _is_sharded(tensor) else tensor
    return result


def full_tensor(tensor: Any) -> Tensor:
    """A collective, if the tensor is sharded."""
    result: Tensor = tensor.full_tensor() if _is_sharded(tensor) else tensor
    return result


def sum_over_shards(partial: Tensor, like: Any) -> Tensor:
    """Over the ranks that share `like`: a collective, if it is sharded."""
    if _is_sharded(like):
        dist.all_reduce(partial, group=like.device_mesh.get_group())
    return partial


def local_rows(full: Tensor, like: Tensor) -> Tensor:
    """The part of `full` that matches `local(like)`."""
    held = local_shard(like)
    return full[held.span] if isinstance(held, RowShard) else full


def local_shard(tensor: Any) -> Tensor | RowShard:
    if not _is_sharded(tensor):
        return to_local(tensor)
    mesh, total = tensor.device_mesh, len(tensor)
    first = min(mesh.get_local_rank() * -(-total // mesh.size()), total)  # as torch.chunk cuts
    return RowShard(to_local(tensor), first, total)


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor would slow every start
