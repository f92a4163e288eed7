"""Collectives on the host, for a few numbers, JSON or bytes. No pickle is ever sent."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from forerun.distributed import collectives
from forerun.distributed.collectives import Group
from forerun.distributed.health import HeartbeatMonitor
from forerun.files.errors import PeerFailure, UserError, from_os_error

T = TypeVar("T")


class TransferAborted(UserError):
    """The sender could not go on."""


class HostCommunicator:
    """A gloo group, for one thread. Without one it is a world of one."""

    def __init__(
        self, group: Group = None, monitor: HeartbeatMonitor | None = None, name: str = ""
    ) -> None:
        """The main thread's communicator has no name. Only its collectives count as progress."""
        self._group, self._monitor, self._name, self._waits = group, monitor, name, 0
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Start an all-reduce of `values`, and return a function that waits for the sums."""
        if self._monitor and not self._name:
            self._monitor.count_collective()
        tensor = torch.tensor(values, dtype=torch.float64)
        finish = collectives.all_reduce(tensor, tensor, self._group)

        def wait() -> list[float]:
            finish()
            return tensor.tolist()

        return wait

    def sum(self, values: Sequence[float]) -> list[float]:
        return self.start_sum(values)()

    def gather(self, value: object) -> list[Any]:
        """Return every rank's value, after a round trip through JSON."""
        encoded = json.dumps(value, default=os.fspath).encode()
        sizes = self.sum([len(encoded) if rank == self.rank else 0 for rank in range(self.size)])
        padded = _as_tensor(encoded.ljust(int(max(sizes))))
        texts = torch.empty(0, dtype=torch.uint8)
        collectives.all_gather(padded, texts, self._group)()
        return [json.loads(text.numpy().tobytes()) for text in texts.view(self.size, -1)]

    def run_and_sync(self, work: Callable[[], T], *, here: bool = True) -> T | None:
        """Each rank with `here` does its `work`, which may take any time, and gets its own result.
        A user's error on any rank is raised on all."""
        working = self.gather(here) if self._monitor else []
        workers = [rank for rank, is_working in enumerate(working) if is_working]
        result, failure = _attempt(work) if here else (None, None)
        if self._monitor and workers:
            self._waits += 1
            self._monitor.wait_for(workers, f"{self._name}/{self._waits}")
        reports = self.gather(failure and [failure.cause, failure.path, failure.line])
        if report := next(filter(None, reports), None):
            raise failure or UserError(*report)
        return result

    def on_rank0(self, work: Callable[[], T]) -> T | None:
        """Run `work` on rank 0 while the others wait. They get None."""
        return self.run_and_sync(work, here=self.rank == 0)

    def broadcast_from_rank0(self, work: Callable[[], object]) -> Any:
        """Run `work` on rank 0, and give every rank the result, which travels as JSON."""
        return self.gather(self.on_rank0(work))[0]

    def send(self, data: bytes | memoryview, rank: int) -> None:
        dist.send(torch.tensor([len(data)]), rank, self._group)
        if len(data):
            dist.send(_as_tensor(data), rank, self._group)

    def abort_transfer(self, rank: int) -> None:
        """Make the `receive` that `rank` waits in raise `TransferAborted`."""
        dist.send(torch.tensor([-1]), rank, self._group)

    def receive(self, rank: int) -> memoryview:
        size = torch.tensor([0])
        dist.recv(size, rank, self._group)
        if size < 0:
            raise TransferAborted("the files could not be read on the node that has them")
        data = torch.empty(int(size), dtype=torch.uint8)
        if len(data):
            dist.recv(data, rank, self._group)
        return data.numpy().data


def _attempt(work: Callable[[], T]) -> tuple[T | None, UserError | None]:
    try:
        return work(), None
    except PeerFailure:
        raise
    except UserError as error:
        return None, error
    except OSError as error:
        return None, from_os_error(error)


def _as_tensor(data: bytes | memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
