"""The signals that ask a process to stop: a launcher passes them on, and a command obeys them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from forerun.cluster.machine import STOP_SIGNALS


@dataclass
class ReceivedSignals:
    received: list[int] = field(default_factory=list)
    _taken: int = 0

    def take(self) -> list[int]:
        """Those that have come since the last call."""
        new = self.received[self._taken :]
        self._taken += len(new)
        return new


@contextmanager
def collected_signals() -> Iterator[ReceivedSignals]:
    signals = ReceivedSignals()
    with _handled_by(signals.received.append):
        yield signals


@contextmanager
def interrupting_signals() -> Iterator[ReceivedSignals]:
    """Each acts as Ctrl-C does, so that helper processes end and staged files are cleared away."""
    signals = ReceivedSignals()

    def interrupt(number: int) -> None:
        signals.received.append(number)
        raise KeyboardInterrupt(f"Stopped by {signal.Signals(number).name}.")

    with _handled_by(interrupt):
        yield signals


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                previous = signal.signal(number, lambda number, _: handler(number))
                restore.callback(signal.signal, number, previous)
        yield
