"""A model whose gradients are summed over the ranks. Summed, since each loss is a share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from forerun.distributed.context import ParallelContext


class DataParallel(Protocol):
    def __call__(self, *inputs: Any) -> Any:
        """The model's forward pass."""

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        """Around a forward and backward pass. Gradients are exchanged only in a step's last."""


class SingleDevice:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, *inputs: Any) -> Any:
        return self._model(*inputs)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        return nullcontext()


class DDP:
    """DDP. Its buckets go round the rings while the backward pass runs."""

    def __init__(
        self,
        model: nn.Module,
        context: ParallelContext,
        *,
        bucket_megabytes: float,
        sent_as: torch.dtype | None = None,
    ) -> None:
        self._context, self._sent_as = context, sent_as
        self._ddp = DistributedDataParallel(
            _Rehearsable(model),
            process_group=context.get_device_context(0).group,
            bucket_cap_mb=bucket_megabytes,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        self._ddp.register_comm_hook(None, self._exchange)
        # DDP lays its buckets out anew after the first pass, and the layout decides the order of
        # the sums. Getting that pass over with makes a resumed step equal an unbroken run's.
        self._is_rehearsal = True
        self._ddp().backward()
        self._is_rehearsal = False
        model.zero_grad()

    def __call__(self, *inputs: Any) -> Any:
        return self._ddp(*inputs)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        return self._ddp.no_sync() if more_to_come else nullcontext()

    def _exchange(self, state: object, bucket: dist.GradBucket) -> Future[Tensor]:
        gradients, ring = bucket.buffer(), bucket.index() % self._context.nrings
        if self._is_rehearsal:
            unchanged: Future[Tensor] = Future()
            unchanged.set_result(gradients)
            return unchanged
        if self._sent_as is None:
            return self._context.sum_later(gradients, ring)
        summed = self._context.sum_later(gradients.to(self._sent_as), ring)
        return summed.then(lambda done: gradients.copy_(done.value()))


class _Rehearsable(nn.Module):
    """Called with nothing, it touches every parameter in the order of their declaration."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        if inputs:
            return self.model(*inputs)
        return sum((each * 0).sum() for each in self.model.parameters() if each.requires_grad)


class FSDP:
    """FSDP2: each rank keeps some rows of every weight, of its gradient and of its optimizer
    state. A block's weights are gathered on ring 0, and the gradients go round the others."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        context: ParallelContext,
        *,
        sent_as: torch.dtype | None = None,
    ) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        group = context.get_device_context(0).group
        assert group is not None
        mesh = DeviceMesh.from_group(group, context.device.type)
        scatter_rings = range(min(1, context.nrings - 1), context.nrings)
        for index, block in enumerate([*blocks, model]):
            unit: Any = fully_shard(block, mesh=mesh)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_all_gather(_OnRing(context.all_gather, 0))
            ring = scatter_rings[index % len(scatter_rings)]
            unit.set_custom_reduce_scatter(_OnRing(context.reduce_scatter, ring, sent_as))
        self._model = unit

    def __call__(self, *inputs: Any) -> Any:
        return self._model(*inputs)

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        self._model.set_requires_gradient_sync(not more_to_come)
        yield


class _OnRing:
    """One of the context's collectives, in the form that FSDP calls. FSDP picks the stream.
    It could narrow the gradients itself, but would then accumulate them narrowly too."""

    def __init__(
        self,
        collective: Callable[[Tensor, Tensor, int], object],
        ring: int,
        sent_as: torch.dtype | None = None,
    ) -> None:
        self._collective, self._ring, self._sent_as = collective, ring, sent_as

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: object) -> None:
        if self._sent_as is None:
            self._collective(input_tensor, output_tensor, self._ring)
            return
        narrow = torch.empty_like(output_tensor, dtype=self._sent_as)
        self._collective(input_tensor.to(self._sent_as), narrow, self._ring)
        output_tensor.copy_(narrow)


def broadcast_parameters(model: nn.Module, context: ParallelContext) -> None:
    """Every rank gets rank 0's weights."""
    for tensor in model.state_dict().values():
        context.broadcast(tensor)
