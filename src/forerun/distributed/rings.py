"""A ring: a process group whose collectives do not queue behind those of another."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from forerun.distributed import collectives
from forerun.distributed.collectives import Finish, Group

Guard = Callable[[], AbstractContextManager[object]]


class Handle(Protocol):
    def wait(self) -> None:
        """After this, whatever is computed sees the collective's result."""


class HostRing:
    """A ring on gloo, whose own threads do the work while the caller goes on."""

    stream = None

    def __init__(self, device: torch.device, group: Group, guard: Guard) -> None:
        self.device, self.group, self.guard = device, group, guard
        self.pending: list[_HostHandle] = []

    def run(self, start: Callable[[], Finish], tensors: Sequence[Tensor], inline: bool) -> Handle:
        """Start a collective that reads or writes `tensors`, and wait for it if `inline`."""
        # A stream keeps its order, but gloo runs two collectives at once.
        for earlier in [handle for handle in self.pending if handle.touches(tensors)]:
            earlier.wait()
        with self.guard():
            handle = _HostHandle(self, start(), tensors)
        self.pending.append(handle)
        if inline:
            handle.wait()
        return handle

    def sum_later(self, tensor: Tensor) -> Future[Tensor]:
        """All-reduce in place, after what has been computed so far."""
        work = dist.all_reduce(tensor, group=self.group, async_op=True)
        future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def wait_compute(self) -> None:
        """On the host, whatever was called has been computed."""

    def wait_comm(self) -> None:
        while self.pending:
            self.pending[0].wait()


class _HostHandle:
    def __init__(self, ring: HostRing, finish: Finish, tensors: Sequence[Tensor]) -> None:
        self._ring, self._finish, self._tensors = ring, finish, tensors
        self._extents = [_extent(tensor) for tensor in tensors]

    def touches(self, tensors: Sequence[Tensor]) -> bool:
        return any(
            start < other_end and other_start < end
            for start, end in map(_extent, tensors)
            for other_start, other_end in self._extents
        )

    def wait(self) -> None:
        if self in self._ring.pending:
            self._ring.pending.remove(self)
            with self._ring.guard(), torch.no_grad():
                self._finish()


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Return the addresses that a tensor spans. A sparse one gets new memory, so its id is used."""
    if tensor.is_sparse:
        return id(tensor), id(tensor) + 1
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class LaunchOrder:
    """Two NCCL communicators deadlock if one GPU runs A first and another B. From 2.26 NCCL can
    keep the host's order by itself; otherwise each launch waits for the one before."""

    def __init__(self) -> None:
        can_keep_order = tuple(torch.cuda.nccl.version()) >= (2, 26)
        if can_keep_order and not dist.is_initialized():  # NCCL reads it once, at its start.
            os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        self._is_kept = can_keep_order and os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"
        self._last: torch.cuda.Event | None = None

    def launch(self, stream: torch.cuda.Stream, start: Callable[[], Finish]) -> torch.cuda.Event:
        if self._last is not None and not self._is_kept:
            stream.wait_event(self._last)
        with torch.cuda.stream(stream):
            start()()  # On CUDA, completing makes the stream wait and not the host.
        self._last = done = stream.record_event()
        return done  # type: ignore[no-any-return]


class CudaRing:
    """A ring on NCCL, with a stream of its own."""

    def __init__(self, device: torch.device, group: Group, order: LaunchOrder) -> None:
        self.device, self.group, self._order = device, group, order
        self.stream = torch.cuda.Stream(device, priority=-1)

    def run(self, start: Callable[[], Finish], tensors: Sequence[Tensor], inline: bool) -> Handle:
        compute = torch.cuda.current_stream(self.device)
        done = self._order.launch(compute if inline else self.stream, start)
        for tensor in () if inline else tensors:
            # Its memory may come from either stream, and must not be reused while the other works.
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                part.record_stream(self.stream)
                part.record_stream(compute)
        return _CudaHandle(self.device, done)

    def sum_later(self, tensor: Tensor) -> Future[Tensor]:
        self.wait_compute()
        self.run(lambda: collectives.all_reduce(tensor, tensor, self.group), [tensor], False)
        future: Future[Tensor] = Future(devices=[self.device])
        with torch.cuda.stream(self.stream):
            future.set_result(tensor)  # Whoever takes it will wait for this stream.
        return future

    def wait_compute(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))

    def wait_comm(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(self.stream)


Ring = HostRing | CudaRing


class _CudaHandle:
    def __init__(self, device: torch.device, done: torch.cuda.Event) -> None:
        self._device, self._done = device, done

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._done)
