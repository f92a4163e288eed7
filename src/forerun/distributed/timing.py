"""Where a rank's time goes."""

import time
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Self

import torch

Phase = Literal[
    "data", "forward", "backward", "exchange", "update", "evaluation", "saving", "other"
]


class _HostMark:
    """A moment on the host's clock, with the interface of a CUDA event."""

    def __init__(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Self) -> float:
        return 1000 * (end_event._at - self._at)


class PhaseTimer:
    """While it runs, a rank is in exactly one phase, so the phases add up to the whole.

    A GPU works behind the host's back. There each change of phase is an event in the compute
    stream, which is read once the GPU has passed it, so that timing never makes the host wait.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._marks: deque[tuple[Phase, Any]] = deque()
        self._seconds: MutableMapping[str, float] = {}

    @property
    def phase(self) -> Phase | None:
        return self._marks[-1][0] if self._marks else None

    @contextmanager
    def running(self, seconds: MutableMapping[str, float]) -> Iterator[None]:
        """Add each phase's time to `seconds`."""
        self._seconds = seconds
        self._marks.append(("other", self._mark()))
        try:
            yield
            self._marks.append(("other", last := self._mark()))
            last.synchronize()
            self._book()
        finally:
            self._marks.clear()

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer = self.phase
        self.enter(phase)
        yield
        self.enter(outer or "other")

    def exchange(self) -> AbstractContextManager[None]:
        """Book a wait for other ranks as "exchange", if it is part of a training step."""
        is_in_a_step = self.phase in ("forward", "backward", "update")
        return self.during("exchange") if is_in_a_step else nullcontext()

    def enter(self, phase: Phase) -> None:
        """Start a phase that lasts until the innermost `during` ends."""
        if self._marks:
            self._marks.append((phase, self._mark()))
            self._book()

    def _mark(self) -> Any:
        if self._stream is None:
            return _HostMark()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def _book(self) -> None:
        marks, seconds = self._marks, self._seconds
        while len(marks) > 1 and marks[1][1].query():
            phase, start = marks.popleft()
            seconds[phase] = seconds.get(phase, 0.0) + start.elapsed_time(marks[0][1]) / 1000
