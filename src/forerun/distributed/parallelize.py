"""Data parallelism for a plain module: nothing, DDP or FSDP2.

Gradients are summed over the ranks and not averaged, since each loss is already divided by the
global number of targets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from forerun.distributed.context import ParallelContext
from forerun.distributed.shards import full_tensor, local_rows, to_local
from forerun.settings.training import ExchangeSettings


def parallelize(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    settings: ExchangeSettings,
    context: ParallelContext,
    precision: str = "fp32",
) -> "DataParallel":
    """Move the model to the device, give every rank the weights of rank 0, and wrap the model.
    FSDP shards each of `blocks`, and so never has more than one of them whole on the device."""
    sent_as = torch.bfloat16 if settings.gradient_compression == "bf16" else None
    if context.nranks > 1 and settings.sharding == "fsdp":
        gathered_as = torch.bfloat16 if precision == "bf16" else None
        return FSDP(model, blocks, context, sent_as=sent_as, gathered_as=gathered_as)
    model.to(context.device)
    if context.nranks == 1:
        return DataParallel(model)
    for tensor in model.state_dict().values():
        context.broadcast(tensor)
    return DDP(model, context, bucket_megabytes=settings.bucket_megabytes, sent_as=sent_as)


class DataParallel:
    """How a task and its updater run a model. This base class is the single-device case."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model

    def __call__(self, *inputs: Any) -> Any:
        return self._model(*inputs)

    def accumulating(self, no_sync: bool) -> AbstractContextManager[object]:
        """Wrap one micro-batch. Gradients are exchanged only in the last one of a step."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def full_model(self) -> Any:
        """Return the model with all of its weights, to evaluate. Every rank must call this."""
        return self._model


class DDP(DataParallel):
    """The gradient buckets are all-reduced, on the rings in turn, while the backward pass runs."""

    def __init__(
        self,
        model: nn.Module,
        context: ParallelContext,
        *,
        bucket_megabytes: float,
        sent_as: torch.dtype | None = None,
    ) -> None:
        super().__init__(model)
        self._context, self._sent_as = context, sent_as
        self._ddp = DistributedDataParallel(
            _DryRunnable(model),
            process_group=context.get_device_context(0).group,
            bucket_cap_mb=bucket_megabytes,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        self._ddp.register_comm_hook(None, self._exchange)
        # DDP lays its buckets out anew after the first pass, and the layout decides the order of
        # the sums. Getting that pass over with makes a resumed step equal an unbroken run's.
        self._is_dry_run = True
        self._ddp().backward()
        self._is_dry_run = False
        model.zero_grad()

    def __call__(self, *inputs: Any) -> Any:
        return self._ddp(*inputs)

    def accumulating(self, no_sync: bool) -> AbstractContextManager[object]:
        return self._ddp.no_sync() if no_sync else nullcontext()

    def backward(self, loss: Tensor) -> None:
        # DDP waits for its buckets in a callback at the end of the backward pass. One that is
        # queued at the start of the pass runs just before that, and begins the "exchange" span.
        start_span = partial(self._context.timer.enter, "exchange")
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(start_span))
        loss.backward()

    def _exchange(self, state: object, bucket: dist.GradBucket) -> Future[Tensor]:
        gradients, ring = bucket.buffer(), bucket.index() % self._context.nrings
        if self._is_dry_run:
            unchanged: Future[Tensor] = Future()
            unchanged.set_result(gradients)
            return unchanged
        if self._sent_as is None:
            return self._context.sum_later(gradients, ring)
        summed = self._context.sum_later(gradients.to(self._sent_as), ring)
        return summed.then(lambda done: gradients.copy_(done.value()))


class _DryRunnable(nn.Module):
    """Called with nothing, it touches every parameter in the order of their declaration."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        if inputs:
            return self.model(*inputs)
        return sum((each * 0).sum() for each in self.model.parameters() if each.requires_grad)


class FSDP(DataParallel):
    """FSDP2: each rank keeps some rows of every weight, of its gradient and of its optimizer
    state. A block's weights are gathered on ring 0, and its gradients are reduced on another.
    The weights travel as `gathered_as` and the gradients as `sent_as`, or else both in fp32."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        context: ParallelContext,
        *,
        sent_as: torch.dtype | None = None,
        gathered_as: torch.dtype | None = None,
    ) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        # A copy without storage, which `full_model` fills with the gathered weights.
        on_meta = {id(each): nn.Parameter(each.to("meta")) for each in model.parameters()}
        self._skeleton = deepcopy(model, on_meta)
        initial = model.state_dict() if context.rank == 0 else {}
        group = context.get_device_context(0).group
        assert group is not None
        mesh = DeviceMesh.from_group(group, context.device.type)
        scatter_rings = range(min(1, context.nrings - 1), context.nrings)
        for index, block in enumerate([*blocks, model]):
            unit: Any = fully_shard(block, mesh=mesh)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_all_gather(_OnRing(context.all_gather, 0, gathered_as))
            ring = scatter_rings[index % len(scatter_rings)]
            unit.set_custom_reduce_scatter(_OnRing(context.reduce_scatter, ring, sent_as))
        _scatter_from_rank0(initial, model, context)
        super().__init__(model)

    @contextmanager
    def accumulating(self, no_sync: bool) -> Iterator[None]:
        self._model.set_requires_gradient_sync(not no_sync)
        yield

    def full_model(self) -> Any:
        copy = deepcopy(self._skeleton)
        weights = {name: full_tensor(each) for name, each in self._model.state_dict().items()}
        copy.load_state_dict(weights, assign=True)
        return copy


def _scatter_from_rank0(
    weights: dict[str, Tensor], model: nn.Module, context: ParallelContext
) -> None:
    """Fill a sharded model from the `weights` that rank 0 has on the host, a tensor at a time."""
    for name, sharded in model.state_dict().items():
        whole = torch.empty(sharded.shape, dtype=sharded.dtype, device=context.device)
        if context.rank == 0:
            whole.copy_(weights.pop(name))
        context.broadcast(whole)
        to_local(sharded).copy_(local_rows(whole, sharded))


class _OnRing:
    """One of the context's collectives, in the form that FSDP calls. FSDP picks the stream.
    Its own mixed precision would also accumulate the gradients and the residual stream in bf16,
    whereas narrowing only what is sent leaves the arithmetic to autocast, as on one rank."""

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
