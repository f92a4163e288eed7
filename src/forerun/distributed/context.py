"""A process's place in a job, and its rings of collectives."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Literal, Self, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from forerun.cluster.network import interface_towards
from forerun.distributed import collectives
from forerun.distributed.collectives import Finish, Group
from forerun.distributed.health import HeartbeatMonitor
from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.rings import CudaRing, Handle, HostRing, LaunchOrder, Ring
from forerun.distributed.store import join_store, wait_for_ranks
from forerun.distributed.strategy import ParallelStrategy
from forerun.distributed.timing import PhaseTimer
from forerun.files.errors import UserError

Operation = Callable[[Group], Finish]
Reduction = Literal["sum", "mean", "max", "min"]

_DIAGNOSIS_SECONDS = 15  # NCCL waits this much longer before it aborts the process.


class ParallelContext:
    """Collectives on `nrings` rings: gloo for the CPU and NCCL for CUDA.

    Every rank must start its collectives in the same order, across all rings. With
    `use_calc_stream` a collective is in line with the computation. Without, it runs beside it:
    call `wait_compute` before it, and `wait_comm` or its handle's `wait` before using its result.

    As a context manager it calls `init` and `close`, and names the rank when a peer fails.
    """

    def __init__(
        self, strategy: ParallelStrategy | None = None, device: torch.device | str = "cpu"
    ) -> None:
        self.strategy = strategy or ParallelStrategy()
        self.device = torch.device(device)
        self.comm = HostCommunicator()
        self.timer = PhaseTimer(torch.device("cpu"))
        """While it runs, it books a step's waits for collectives. `init` moves it to the GPU."""
        self._rings: list[Ring] = []
        self._groups: list[dist.ProcessGroup] = []
        self._monitor: HeartbeatMonitor | None = None
        self._owns_the_world = False
        self._exchanges = 0

    @property
    def nranks(self) -> int:
        return self.strategy.nranks

    @property
    def rank(self) -> int:
        return self.strategy.local_rank

    @property
    def nrings(self) -> int:
        return self.strategy.nrings

    def init(self) -> Self:
        """Join the other ranks. If torch.distributed is already set up, its world is used."""
        if self._rings:
            return self
        self.strategy.validate()
        on_cuda = self.device.type == "cuda"
        if on_cuda:
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device() or _gpu_by_rank())
            torch.cuda.set_device(self.device)
            self.timer = PhaseTimer(self.device)
        order = LaunchOrder() if on_cuda and self.nranks > 1 else None
        if self.nranks > 1:
            self._rendezvous(on_cuda)
        with self.failures_named():
            self.comm = HostCommunicator(self._new_group("gloo"), self._monitor)
            if len(counts := set(self.comm.gather(self.nrings))) > 1:
                raise UserError(f"the ranks disagree on nrings: {min(counts)} and {max(counts)}")
            self._rings = [
                CudaRing(self.device, self._new_group("nccl"), order)
                if order
                else HostRing(self.device, self._new_group("gloo"), self.failures_named)
                for _ in range(self.nrings)
            ]
        return self

    def close(self) -> None:
        """Wait for what is pending and for the other ranks, and leave the job."""
        try:
            with self.failures_named():
                for ring in self._rings:
                    ring.wait_comm()
                if self._monitor:
                    self._monitor.stop()
                self.comm.sum([0])
        finally:
            self._leave()

    def __enter__(self) -> Self:
        return self.init()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            return self.close()
        try:
            with self.failures_named():
                raise error
        finally:
            self._leave(at_once=self.device.type == "cuda")

    def all_reduce_by_stream(
        self,
        src: Tensor,
        dst: Tensor,
        ring_id: int = 0,
        use_calc_stream: bool = True,
        *,
        op: Reduction = "sum",
    ) -> Handle:
        """Reduce every rank's `src` into `dst`, which is resized and may be `src`.
        Both are dense or, for a sum or a mean, both sparse COO."""
        if src.layout != dst.layout or src.dtype != dst.dtype:
            cause = f"src is {src.layout} {src.dtype}, but dst is {dst.layout} {dst.dtype}"
            raise ValueError(cause)
        if op not in (allowed := ("sum", "mean") if src.is_sparse else get_args(Reduction)):
            raise ValueError(f"op must be one of {', '.join(allowed)} for this tensor, not {op!r}")
        if op == "mean" and not (src.is_floating_point() or src.is_complex()):
            raise ValueError(f"a mean does not fit in {src.dtype}; convert src to floating point")

        def operation(group: Group) -> Finish:
            if src.is_sparse:
                finish = collectives.sparse_all_reduce(src, dst, group)
            else:
                finish = collectives.all_reduce(src, dst, group, "sum" if op == "mean" else op)
            return collectives.averaged(finish, dst, group) if op == "mean" else finish

        return self._run_timed(operation, [src, dst], ring_id, use_calc_stream)

    def barrier(self) -> None:
        """Return once every rank has called this, and has completed all that it started before."""
        self.get_device_context()  # This refuses a context that has not joined yet.
        with self.failures_named():
            for ring in self._rings:
                ring.wait_comm()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self.comm.sum([0])

    def broadcast(
        self, tensor: Tensor, root: int = 0, ring_id: int = 0, use_calc_stream: bool = True
    ) -> Handle:
        if not 0 <= root < self.nranks:
            raise ValueError(f"root must be from 0 to {self.nranks - 1}, not {root}")
        operation = partial(collectives.broadcast, tensor, root)
        return self._run(operation, [tensor], ring_id, use_calc_stream)

    def all_gather(
        self, src: Tensor, dst: Tensor, ring_id: int = 0, use_calc_stream: bool = True
    ) -> Handle:
        """Concatenate every rank's `src`, all of one shape, into `dst`, which is resized."""
        operation = partial(collectives.all_gather, src, dst)
        return self._run_timed(operation, [src, dst], ring_id, use_calc_stream)

    def reduce_scatter(
        self, src: Tensor, dst: Tensor, ring_id: int = 0, use_calc_stream: bool = True
    ) -> Handle:
        """The sum of every rank's `src` is cut into equal parts, and this rank's goes to `dst`."""
        if len(src) % self.nranks:
            raise ValueError(f"{len(src)} rows cannot be shared evenly among {self.nranks} ranks")
        operation = partial(collectives.reduce_scatter, src, dst)
        return self._run_timed(operation, [src, dst], ring_id, use_calc_stream)

    def all_to_all(
        self,
        sources: Sequence[Tensor],
        destinations: Sequence[Tensor],
        ring_id: int = 0,
        use_calc_stream: bool = True,
    ) -> Handle:
        """`sources[r]` goes to rank `r`, and `destinations[r]` has the size of what it sends."""
        if not len(sources) == len(destinations) == self.nranks:
            raise ValueError(f"all_to_all needs {self.nranks} sources and as many destinations")
        self._exchanges += 1
        tag = self._exchanges % 2**31
        operation = partial(collectives.all_to_all, sources, destinations, tag=tag)
        return self._run_timed(operation, [*sources, *destinations], ring_id, use_calc_stream)

    def get_device_context(self, ring_id: int = 0) -> Ring:
        """Return the ring, with its `device`, `group` and `stream`."""
        if not self._rings:
            raise RuntimeError("call init() first")
        if not 0 <= ring_id < self.nrings:
            raise ValueError(f"ring_id must be from 0 to {self.nrings - 1}, not {ring_id}")
        return self._rings[ring_id]

    def wait_compute(self, ring_id: int = 0) -> None:
        """What the ring does next comes after all that has been computed so far."""
        self.get_device_context(ring_id).wait_compute()

    def wait_comm(self, ring_id: int = 0) -> None:
        """What is computed next comes after all that the ring has been given."""
        self.get_device_context(ring_id).wait_comm()

    def failures_named(self) -> AbstractContextManager[object]:
        """Turn a failure of any collective within into a `PeerFailure` that names the rank."""
        return self._monitor.diagnosing_failures() if self._monitor else nullcontext()

    def is_first_with(self, news: str) -> bool:
        """Return whether this rank is the first to report `news`. It waits for no other rank."""
        return not self._monitor or self._monitor.is_first_with(news)

    def sum_later(self, tensor: Tensor, ring_id: int) -> Future[Tensor]:
        """All-reduce in place, in the form that a DDP communication hook returns."""
        self._count_collective()
        return self.get_device_context(ring_id).sum_later(tensor)

    def new_comm(self) -> HostCommunicator:
        """Make a host communicator for another thread to use."""
        return HostCommunicator(self._new_group("gloo"), self._monitor, name=str(len(self._groups)))

    # The first release had these under other names.
    new_team = new_comm
    team = property(lambda self: self.comm)

    def _run(
        self, operation: Operation, tensors: Sequence[Tensor], ring_id: int, inline: bool
    ) -> Handle:
        ring = self.get_device_context(ring_id)
        self._count_collective()
        with torch.no_grad():
            return ring.run(lambda: operation(ring.group), tensors, inline)

    def _run_timed(
        self, operation: Operation, tensors: Sequence[Tensor], ring_id: int, inline: bool
    ) -> Handle:
        """The start and the wait count as "exchange"; what overlaps with computation does not."""
        if self.nranks == 1:
            return self._run(operation, tensors, ring_id, inline)
        with self.timer.exchange():
            return _TimedHandle(self._run(operation, tensors, ring_id, inline), self.timer)

    def _count_collective(self) -> None:
        if self._monitor:
            self._monitor.count_collective()

    def _rendezvous(self, on_cuda: bool) -> None:
        rank, nranks, seconds = self.rank, self.nranks, self.strategy.timeout_seconds
        if dist.is_initialized():
            torch_rank, world_size = dist.get_rank(), dist.get_world_size()
            if (torch_rank, world_size) != (rank, nranks):
                cause = f"torch.distributed has this as rank {torch_rank} of {world_size}"
                raise ValueError(f"{cause}, but the strategy as rank {rank} of {nranks}")
            store = wait_for_ranks(
                dist.distributed_c10d._get_default_store(), rank, nranks, seconds
            )
        else:
            host, port = self.strategy.master_address
            store = join_store(host, port, rank, nranks, seconds)
            if interface := interface_towards(host):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # Heartbeats get their own connection, since a wait for a key blocks all who share one.
        connection = store.clone()  # type: ignore[attr-defined]
        self._monitor = HeartbeatMonitor(
            dist.PrefixStore("peers", connection), rank, nranks, seconds
        )
        self._monitor.start(log_stalls=on_cuda)
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if on_cuda else "gloo"
            with self.failures_named():
                dist.init_process_group(
                    backend, None, timedelta(seconds=seconds), nranks, rank, store
                )
            self._owns_the_world = True

    def _new_group(self, backend: str) -> Group:
        if self.nranks == 1:
            return None
        seconds = self.strategy.timeout_seconds
        if backend == "nccl":
            seconds += _DIAGNOSIS_SECONDS
        self._groups.append(dist.new_group(timeout=timedelta(seconds=seconds), backend=backend))
        return self._groups[-1]

    def _leave(self, *, at_once: bool = False) -> None:
        """NCCL's orderly end waits for the peers, who may be waiting for this rank."""
        if self._monitor:
            self._monitor.stop()
        end = dist.distributed_c10d._abort_process_group if at_once else dist.destroy_process_group
        for group in [None] if self._owns_the_world else self._groups:
            end(group)
        self.comm, self._rings, self._groups = HostCommunicator(), [], []
        self._monitor, self._owns_the_world = None, False


class _TimedHandle:
    def __init__(self, handle: Handle, timer: PhaseTimer) -> None:
        self._handle, self._timer = handle, timer

    def wait(self) -> None:
        with self._timer.exchange():
            self._handle.wait()


def _gpu_by_rank() -> int:
    """Choose a GPU for a script that has chosen none."""
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    return local_rank if local_rank < torch.cuda.device_count() else 0
