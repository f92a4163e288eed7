"""What the ranks tell each other on the host: a few numbers, JSON or bytes. Never a pickle."""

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
        self, group: Group = None, peers: HeartbeatMonitor | None = None, name: str = ""
    ) -> None:
        """Only the main thread's has no name. Its collectives tell how far a rank has come."""
        self._group, self._peers, self._name, self._waits = group, peers, name, 0
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """The function that it returns waits for the sums."""
        if self._peers and not self._name:
            self._peers.count_collective()
        tensor = torch.tensor(values, dtype=torch.float64)
        finish = collectives.all_reduce(tensor, tensor, self._group)
        return lambda: (finish(), tensor.tolist())[1]

    def sum(self, values: Sequence[float]) -> list[float]:
        return self.start_sum(values)()

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, as JSON gives it back."""
        encoded = json.dumps(value, default=os.fspath).encode()
        sizes = self.sum([len(encoded) * (rank == self.rank) for rank in range(self.size)])
        padded, texts = (
            _as_tensor(encoded.ljust(int(max(sizes)))),
            torch.empty(0, dtype=torch.uint8),
        )
        collectives.all_gather(padded, texts, self._group)()
        return [json.loads(text.numpy().tobytes()) for text in texts.view(self.size, -1)]

    def run_and_sync(self, work: Callable[[], T], *, here: bool = True) -> T | None:
        """Each rank with `here` does its `work`, which may take any time, and gets its own result.
        A user's error on any rank is raised on all."""
        workers = (
            [rank for rank, works in enumerate(self.gather(here)) if works] if self._peers else []
        )
        result, failure = _attempt(work) if here else (None, None)
        if self._peers and workers:
            self._waits += 1
            self._peers.wait_for(workers, f"{self._name}/{self._waits}")
        self._raise_first(failure)
        return result

    def on_rank0(self, work: Callable[[], T]) -> T | None:
        """Rank 0 alone works."""
        return self.run_and_sync(work, here=self.rank == 0)

    def broadcast_from_rank0(self, work: Callable[[], object]) -> Any:
        """As `by_one`, but every rank gets the result, as JSON gives it back."""
        return self.gather(self.on_rank0(work))[0]

    def send(self, data: bytes | memoryview, rank: int) -> None:
        dist.send(torch.tensor([len(data)]), rank, self._group)
        if len(data):
            dist.send(_as_tensor(data), rank, self._group)

    def break_off(self, rank: int) -> None:
        """In place of a `send` that `rank` waits for."""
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

    def _raise_first(self, failure: UserError | None) -> None:
        reports = self.gather(failure and [failure.cause, failure.path, failure.line])
        if failure:
            raise failure
        for report in filter(None, reports):
            raise UserError(*report)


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
