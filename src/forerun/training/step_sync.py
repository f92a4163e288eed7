"""What every rank must see alike after a step: the loss, the clock, and whether to stop."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from forerun.cluster.machine import STOP_SIGNALS
from forerun.distributed.host_collectives import HostCommunicator
from forerun.training.signals import StopRequest


class SharedClock(NamedTuple):
    step_seconds: float
    seconds: float
    signal_number: int | None


class StepSync:
    """Rank 0's clock and any rank's signal hold for all ranks. They are all-reduced with the loss
    and read a step late, so that no step waits for them."""

    def __init__(self, comm: HostCommunicator, stop: StopRequest, seconds: float) -> None:
        self._comm, self._stop = comm, stop
        self._started_at = time.monotonic() - seconds
        self._earlier: Callable[[], list[float]] | None = None
        self._latest = SharedClock(0.0, 0.0, None)

    @property
    def lag(self) -> int:
        """How many steps must pass until a loss can be read without waiting."""
        return int(self._comm.size > 1)

    def after_step(
        self, local_loss: Tensor, step_seconds: float
    ) -> tuple[Callable[[], float], SharedClock]:
        """Return a function that reads the global loss, and the clock as all ranks see it."""
        if not self.lag:
            return local_loss.item, SharedClock(
                step_seconds, self._seconds(), self._stop.signal_number
            )
        sums = self._start_all_reduce(local_loss.item(), step_seconds)
        earlier, self._earlier = self._earlier, sums
        return lambda: sums()[0], self._read(earlier or sums, steps_ago=int(bool(earlier)))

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
