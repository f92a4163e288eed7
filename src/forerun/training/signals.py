"""Turning Ctrl-C, SIGTERM and Slurm's warning into a request to stop between steps."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from forerun.cluster.machine import STOP_SIGNALS


class Interrupted(KeyboardInterrupt):
    """A run was asked to stop, and has saved a checkpoint."""

    is_repeat = False

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. The same command goes on from there.")
        self.signal_number, self.step = signal_number, step


class StopRequest:
    """A second Ctrl-C stops at once. A second SIGTERM does not: schedulers repeat theirs."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = self.signal_number or number
