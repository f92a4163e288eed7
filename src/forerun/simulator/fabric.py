"""The network's half of the engine: chunks that queue for links, and the clock that moves them."""

import itertools
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

from forerun.simulator.costs import Link

# At equal times, what a program does comes before the end of a phase.
_CALL, _PHASE_END = 0, 1


class LinkState:
    """A link's queues, and how long it has been busy."""

    def __init__(self, link: Link) -> None:
        self.name = link.name
        self.rotation = itertools.cycle([_Queue(self, link.slots) for _ in range(link.queues)])
        self.busy_ns = 0
        self.busy_until_ns = 0


class _Queue:
    __slots__ = ("free_slots", "link", "waiting")

    def __init__(self, link: LinkState, slots: int) -> None:
        self.link = link
        self.free_slots = slots
        self.waiting: list[tuple[int, int, _Chunk]] = []  # a heap by priority, then arrival


class Traffic(NamedTuple):
    """What the chunks of one collective have in common."""

    priority: int
    on_chunk_end: Callable[[int], None]
    on_phase: Callable[[str, int, int], None] | None  # A timeline takes the link, start and end.


class _Chunk:
    __slots__ = ("phases_left", "traffic")

    def __init__(self, traffic: Traffic, phases_left: list[tuple[_Queue, int]]) -> None:
        self.traffic = traffic
        self.phases_left = phases_left  # the current one last


class Fabric:
    """Nothing is pre-empted, and running phases do not slow each other."""

    def __init__(self) -> None:
        self._events: list[tuple[int, int, int, Any]] = []
        self._order = itertools.count()

    def call_at(self, time_ns: int, action: Callable[[int], None]) -> None:
        heappush(self._events, (time_ns, _CALL, next(self._order), action))

    def inject(self, traffic: Traffic, phases: Sequence[tuple[LinkState, int]], now: int) -> None:
        """Assign each phase of one chunk to a queue, and send the chunk to the first."""
        assigned = [(next(link.rotation), ns) for link, ns in phases]
        assigned.reverse()
        self._start_waiting(self._enqueue(_Chunk(traffic, assigned)), now)

    def run(self) -> None:
        """Process events until none is left."""
        events = self._events
        while events:
            now, event, _, subject = heappop(events)
            if event == _CALL:
                subject(now)
            else:
                self._end_phase(subject, now)

    def _end_phase(self, chunk: _Chunk, now: int) -> None:
        queue, _ = chunk.phases_left.pop()
        queue.free_slots += 1
        if chunk.phases_left:
            next_queue = self._enqueue(chunk)
            self._start_waiting(queue, now)
            self._start_waiting(next_queue, now)
        else:
            self._start_waiting(queue, now)
            chunk.traffic.on_chunk_end(now)

    def _enqueue(self, chunk: _Chunk) -> _Queue:
        queue = chunk.phases_left[-1][0]
        heappush(queue.waiting, (-chunk.traffic.priority, next(self._order), chunk))
        return queue

    def _start_waiting(self, queue: _Queue, now: int) -> None:
        while queue.free_slots and queue.waiting:
            chunk = heappop(queue.waiting)[2]
            queue.free_slots -= 1
            end = now + chunk.phases_left[-1][1]
            heappush(self._events, (end, _PHASE_END, next(self._order), chunk))
            link = queue.link
            if end > link.busy_until_ns:
                link.busy_ns += end - max(now, link.busy_until_ns)
                link.busy_until_ns = end
            if chunk.traffic.on_phase:
                chunk.traffic.on_phase(link.name, now, end)
