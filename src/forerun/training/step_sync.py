"""What every rank must see alike after a step: the loss, the clock, and whether to stop."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from forerun.cluster.machine import STOP_SIGNALS
from forerun.distributed.host_collectives import HostCommunicator
from forerun.training import hardware
from forerun.training.signals import StopRequest


class SharedClock(NamedTuple):
    step_seconds: float
    seconds: float
    signal_number: int | None


class StepSync:
    """Rank 0's clock and any rank's signal hold for all ranks. They are all-reduced with the loss
    and read a step late, so that no step waits for them. With `reads_late`, a rank's own loss is
    read a step late too, so that its device always has the next step queued."""

    def __init__(
        self, comm: HostCommunicator, stop: StopRequest, seconds: float, *, reads_late: bool
    ) -> None:
        self._comm, self._stop, self._reads_late = comm, stop, reads_late
        self._started_at = time.monotonic() - seconds
        self._earlier: Callable[[], list[float]] | None = None
        self._start_last_loss: Callable[[], object] = lambda: None
        self._latest = SharedClock(0.0, 0.0, None)

    @property
    def lag(self) -> int:
        """How many steps must pass until a loss can be read without waiting."""
        return self._reads_late + (self._comm.size > 1)

    def after_step(
        self, local_loss: Tensor, started_at: float
    ) -> tuple[Callable[[], float], SharedClock]:
        """Return a function that reads the global loss, and the clock as all ranks see it."""
        read_loss = self._sum_late(local_loss) if self._reads_late else None
        step_seconds = time.monotonic() - started_at
        if self._comm.size == 1:
            clock = SharedClock(step_seconds, self._seconds(), self._stop.signal_number)
            return read_loss or local_loss.item, clock
        sums = self._start_all_reduce(0.0 if read_loss else local_loss.item(), step_seconds)
        earlier, self._earlier = self._earlier, sums
        clock = self._read(earlier or sums, steps_ago=int(bool(earlier)))
        return read_loss or (lambda: sums()[0]), clock

    def _sum_late(self, local_loss: Tensor) -> Callable[[], float]:
        """Wait for the step before this one, and start to sum its loss. That wait keeps the host
        one step ahead and no more, so the time that it takes for a step is the device's."""
        read_local = hardware.read_later(local_loss)
        start = cache(lambda: cache(self._comm.start_sum([read_local()])))
        self._start_last_loss()
        self._start_last_loss = start
        return lambda: start()()[0]

    def now(self) -> SharedClock:
        """Read the clock and the signals at once, which waits for the other ranks."""
        return self._read(self._start_all_reduce(0.0, 0.0), steps_ago=0)

    def _start_all_reduce(self, loss: float, step_seconds: float) -> Callable[[], list[float]]:
        clock = [step_seconds, self._seconds()] if self._comm.rank == 0 else [0.0, 0.0]
        signals = [self._stop.signal_number == number for number in STOP_SIGNALS]
        return cache(self._comm.start_sum([loss, *clock, *signals]))

    def _read(self, sums: Callable[[], list[float]], *, steps_ago: int) -> SharedClock:
        _, step_seconds, seconds, *counts = sums()
        received = (number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count)
        # The shorter of two steps stands for the unread one, since the other may have compiled.
        since = steps_ago * min(step_seconds, self._latest.step_seconds)
        seconds = max(seconds + since, self._latest.seconds)
        self._latest = SharedClock(step_seconds, seconds, next(received, None))
        return self._latest

    def _seconds(self) -> float:
        return time.monotonic() - self._started_at
