"""The collectives, each as a function that starts it and returns a function that completes it.

A group of None is a world of one.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

Finish = Callable[[], object]
Group = dist.ProcessGroup | None

# The list forms would copy through a flat buffer on NCCL. torch 2.13 renamed the tensor forms.
_all_gather_tensor = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_tensor = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_reduce(source: Tensor, destination: Tensor, group: Group, op: str = "sum") -> Finish:
    """`op` is "sum", "max" or "min"."""
    if destination is not source:
        destination.resize_(source.shape).copy_(source)
    reduce = partial(dist.all_reduce, op=getattr(dist.ReduceOp, op.upper()))
    return _in_place(destination, group, reduce)


def averaged(finish_sum: Finish, total: Tensor, group: Group) -> Finish:
    """Turn a sum that is under way into a mean, which gloo does not have."""

    def finish() -> None:
        finish_sum()
        total.div_(group.size() if group else 1)

    return finish


def broadcast(tensor: Tensor, root: int, group: Group) -> Finish:
    return _in_place(
        tensor, group, lambda buffer, **options: dist.broadcast(buffer, root, **options)
    )


def all_gather(source: Tensor, destination: Tensor, group: Group) -> Finish:
    nranks = group.size() if group else 1
    piece = torch.atleast_1d(source).contiguous()
    piece = piece.clone() if destination is source else piece
    destination.resize_(nranks * len(piece), *piece.shape[1:])
    if group is None:
        destination.copy_(piece)
    return _in_place(destination, group, partial(_all_gather_tensor, input_tensor=piece))


def reduce_scatter(source: Tensor, destination: Tensor, group: Group) -> Finish:
    whole = source.clone() if destination is source else source.contiguous()
    destination.resize_(len(whole) // (group.size() if group else 1), *whole.shape[1:])
    if group is None:
        destination.copy_(source)
    return _in_place(destination, group, partial(_reduce_scatter_tensor, input=whole))


def sparse_all_reduce(source: Tensor, destination: Tensor, group: Group) -> Finish:
    """Join all ranks' entries in rank order, with duplicates. The host waits for the counts."""
    indices, values = source._indices().T, source._values()
    counts = indices.new_empty(0)
    all_gather(indices.new_tensor([len(indices)]), counts, group)()
    sizes = counts.tolist()
    longest = max(1, *sizes)

    def start_gather(entries: Tensor) -> Callable[[], Tensor]:
        padded, gathered = entries.new_zeros(longest, *entries.shape[1:]), entries.new_empty(0)
        padded[: len(entries)] = entries
        wait = all_gather(padded, gathered, group)

        def unpadded() -> Tensor:
            wait()
            parts = zip(gathered.split(longest), sizes, strict=True)
            return torch.cat([part[:size] for part, size in parts])

        return unpadded

    all_indices, all_values = start_gather(indices), start_gather(values)

    def finish() -> None:
        total = torch.sparse_coo_tensor(
            all_indices().T, all_values(), source.shape, check_invariants=False
        )
        destination.sparse_resize_and_clear_(total.shape, total.sparse_dim(), total.dense_dim())
        destination.copy_(total)

    return finish


def all_to_all(
    sources: Sequence[Tensor], destinations: Sequence[Tensor], group: Group, tag: int
) -> Finish:
    """`tag` tells this exchange from others that are under way in the group."""
    if group is None:
        destinations[0].copy_(sources[0])
        return lambda: None
    outgoing = [tensor.contiguous() for tensor in sources]
    incoming = [tensor.contiguous() for tensor in destinations]
    if sources[0].is_cuda:
        wait = dist.all_to_all(incoming, outgoing, group=group, async_op=True).wait
    else:
        wait = _exchange_on_gloo(outgoing, incoming, group, tag)

    def finish() -> None:
        wait()
        for destination, buffer in zip(destinations, incoming, strict=True):
            if buffer is not destination:
                destination.copy_(buffer)

    return finish


def _exchange_on_gloo(
    outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: dist.ProcessGroup, tag: int
) -> Finish:
    """gloo sends only once the receiver says that it is ready, and in gloo's own all-to-all that
    notice can queue behind the receiver's data, so the two directions take turns. Here every
    receive is posted before anyone sends."""
    rank, nranks = group.rank(), group.size()
    others = [(rank + step) % nranks for step in range(1, nranks)]
    works = [group.recv([incoming[peer]], peer, tag) for peer in others if incoming[peer].numel()]

    def send(barrier: torch.futures.Future[object]) -> None:
        barrier.wait()
        works.extend(
            group.send([outgoing[peer]], peer, tag) for peer in others if outgoing[peer].numel()
        )

    sent = dist.barrier(group, async_op=True).get_future().then(send)
    incoming[rank].copy_(outgoing[rank])

    def finish() -> None:
        sent.wait()
        for work in works:
            work.wait()

    return finish


def _in_place(tensor: Tensor, group: Group, operation: Callable[..., dist.Work]) -> Finish:
    if group is None:
        return lambda: None
    buffer = tensor.contiguous()
    work = operation(buffer, group=group, async_op=True)

    def finish() -> None:
        work.wait()
        if buffer is not tensor:
            tensor.copy_(buffer)

    return finish
