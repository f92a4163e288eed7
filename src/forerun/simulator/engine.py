"""Runs a workload: one simulated rank for each class, so the cost does not grow with the cluster.

A rank runs ahead on its own clock, leaving an event for each collective that it issues, until it
needs one whose end is not known yet. The fabric then moves chunks until that one ends, and the
rank goes on.
"""

import gc
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from heapq import heappop, heappush
from typing import Any, NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.costs import CostModel, Link
from forerun.simulator.results import Result, Span, Timeline, TimeRecorder
from forerun.simulator.workload import (
    Collective,
    Compute,
    Idle,
    Issue,
    Priority,
    RankClass,
    Receive,
    Send,
    Stage,
    Wait,
    Workload,
)

MAX_EVENTS = 50_000_000  # about a minute
MAX_TIMELINE_EVENTS = 2_000_000  # a trace of some 300 MB
_HIGHEST_PRIORITY = 10**8
# At equal times, what a program does comes before the end of a phase.
_CALL, _PHASE_END = 0, 1


class DeadlockError(UserError):
    """The workload can never finish. The message says what waits on what."""


def run(workload: Workload, costs: CostModel, *, timeline: bool = False) -> Result:
    """Simulate `workload` on the network that `costs` describes."""
    workload.check()
    with paused_collector():
        return _Engine(workload, costs, timeline).run()


@contextmanager
def paused_collector() -> Iterator[None]:
    """Events make no cyclic garbage, and looking for it grows faster than the workload does."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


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
    """Moves chunks through the links. Nothing is pre-empted, and phases do not slow each other."""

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


_Route = list[tuple[int, list[tuple[LinkState, int]]]]  # copies of a chunk, and its phases


class _Transfer:
    """One collective or message, from when a rank first mentions it until it is done."""

    __slots__ = ("absent", "chunks_left", "delay_ns", "done_ns", "parts", "start_ns", "waiters")

    def __init__(self, issuers: set[str]) -> None:
        self.absent = issuers  # the classes that have yet to issue it
        self.parts: list[
            tuple[_Rank, Issue | Send, int, int]
        ] = []  # The ints are priority and time.
        self.start_ns = self.delay_ns = self.chunks_left = 0
        self.done_ns: int | None = None
        self.waiters: list[_Rank] = []

    def end_chunk(self, now: int) -> None:
        self.chunks_left -= 1
        if not self.chunks_left:
            self.finish(now + self.delay_ns)

    def finish(self, done_ns: int) -> None:
        self.done_ns = done_ns
        for rank, op, _, issued_ns in self.parts:
            rank.recorder.add_collective(op.layer, op.stage, op.collective, issued_ns, done_ns)
        self.parts.clear()
        for rank in self.waiters:
            rank.resume()


class _Rank:
    def __init__(self, engine: "_Engine", rank_class: RankClass) -> None:
        self.name = rank_class.name
        self.recorder = TimeRecorder(rank_class, engine.workload.layers, engine.spans)
        self.links: dict[Link, LinkState] = {}
        self.routes: dict[Collective, _Route] = {}
        self.mentions: Counter[object] = Counter()
        self.blocked_on: tuple[_Transfer, int, Stage] | None = None
        self._engine = engine
        self._clock = 0
        self._priority_counter = 0
        self._outstanding: defaultdict[tuple[int, Stage], list[_Transfer]] = defaultdict(list)
        self._execution = self._execute(rank_class, engine.workload.passes)

    def resume(self) -> None:
        next(self._execution, None)

    def _execute(self, rank_class: RankClass, passes: int) -> Iterator[None]:
        """Run the rank's program for every pass, and yield whenever it is blocked."""
        recorder = self.recorder
        for _ in range(passes):
            last_activity_ns = self._clock
            for op in rank_class.program:
                if isinstance(op, Idle):
                    recorder.idle_ns += op.ns
                    self._clock += op.ns
                    continue
                if isinstance(op, Compute):
                    recorder.add_compute(op.layer, op.stage, self._clock, self._clock + op.ns)
                    self._clock += op.ns
                elif isinstance(op, Wait):
                    for transfer in self._outstanding.pop((op.layer, op.stage), ()):
                        yield from self._wait(transfer, op.layer, op.stage)
                elif isinstance(op, Receive):
                    yield from self._wait(self._engine.find_transfer(self, op), op.layer, op.stage)
                else:
                    self._issue(op)
                last_activity_ns = self._clock
            recorder.pass_end_ns.append(last_activity_ns)

        unfinished = []
        for (layer, stage), transfers in self._outstanding.items():
            for transfer in transfers:
                yield from self._block(transfer, layer, stage)
                unfinished.append((transfer.done_ns or 0, layer, stage))
        recorder.drain(self._clock, unfinished)

    def _issue(self, op: Issue | Send) -> None:
        transfer = self._engine.find_transfer(self, op)
        self._outstanding[op.layer, op.stage].append(transfer)
        transfer.parts.append((self, op, self._take_priority(op.priority), self._clock))
        transfer.start_ns = max(transfer.start_ns, self._clock)
        if isinstance(op, Issue):
            transfer.delay_ns = max(transfer.delay_ns, op.delay_ns)
        transfer.absent.remove(self.name)
        if not transfer.absent:
            self._engine.launch(transfer)

    def _take_priority(self, priority: Priority) -> int:
        if priority == "highest":
            return _HIGHEST_PRIORITY
        value = self._priority_counter
        self._priority_counter += 1 if priority == "LIFO" else -1
        return value

    def _wait(self, transfer: _Transfer, layer: int, stage: Stage) -> Iterator[None]:
        yield from self._block(transfer, layer, stage)
        if transfer.done_ns and transfer.done_ns > self._clock:
            self.recorder.add_wait(layer, stage, self._clock, transfer.done_ns)
            self._clock = transfer.done_ns

    def _block(self, transfer: _Transfer, layer: int, stage: Stage) -> Iterator[None]:
        if transfer.done_ns is None:
            transfer.waiters.append(self)
            self.blocked_on = transfer, layer, stage
            yield
            self.blocked_on = None


class _Engine:
    def __init__(self, workload: Workload, costs: CostModel, timeline: bool) -> None:
        self.workload = workload
        self.spans = Timeline(workload) if timeline else None
        self._costs = costs
        self._fabric = Fabric()
        self._shared_links: dict[Link, LinkState] = {}
        self._open_transfers: dict[object, tuple[_Transfer, set[str]]] = {}
        self._ranks = [_Rank(self, rank_class) for rank_class in workload.classes]

    def run(self) -> Result:
        self._plan_routes()
        for rank in self._ranks:
            rank.resume()
        self._fabric.run()
        self._refuse_deadlock()
        classes = [
            rank.recorder.close({state.name: state.busy_ns for state in rank.links.values()})
            for rank in self._ranks
        ]
        return Result(classes, self.spans or ())

    def find_transfer(self, rank: _Rank, op: Issue | Send | Receive) -> _Transfer:
        """Find the transfer that `op` is part of. Each class's nth mention is of the same one."""
        ends: tuple[str, str] | frozenset[str]
        if isinstance(op, Send):
            ends, issuers = (rank.name, op.to), {rank.name}
        elif isinstance(op, Receive):
            ends, issuers = (op.source, rank.name), {op.source}
        elif op.partners:
            issuers = {rank.name, *op.partners}
            ends = frozenset(issuers)
        else:
            return _Transfer({rank.name})
        channel = ends, op.layer, op.stage
        rank.mentions[channel] += 1
        key = channel, rank.mentions[channel]
        transfer, expected = self._open_transfers.setdefault(key, (_Transfer(issuers), set(ends)))
        expected.remove(rank.name)
        if not expected:
            del self._open_transfers[key]
        return transfer

    def launch(self, transfer: _Transfer) -> None:
        self._fabric.call_at(transfer.start_ns, lambda now: self._inject(transfer, now))

    def _inject(self, transfer: _Transfer, now: int) -> None:
        for rank, op, priority, _ in transfer.parts:
            traffic = Traffic(priority, transfer.end_chunk, self._phase_recorder(rank, op))
            for copies, phases in rank.routes[op.collective]:
                transfer.chunks_left += copies
                for _ in range(copies):
                    self._fabric.inject(traffic, phases, now)
        if not transfer.chunks_left:
            transfer.finish(now)

    def _phase_recorder(
        self, rank: _Rank, op: Issue | Send
    ) -> Callable[[str, int, int], None] | None:
        if (spans := self.spans) is None:
            return None
        name = rank.recorder.label(op.layer, op.stage)
        phase = partial(Span, rank.name, "phase", name)
        return lambda link, start, end: spans.append(phase(start, end, link))

    def _plan_routes(self) -> None:
        """Cost every distinct collective once, and refuse a run that would seem to hang."""
        events = 0
        for rank, rank_class in zip(self._ranks, self.workload.classes, strict=True):
            events += len(rank_class.program) + 1
            uses = Counter(
                op.collective for op in rank_class.program if isinstance(op, Issue | Send)
            )
            for collective, count in uses.items():
                route = rank.routes[collective] = self._route(rank, collective)
                events += count * sum(copies * len(phases) for copies, phases in route)
        events *= self.workload.passes
        limit = MAX_EVENTS if self.spans is None else MAX_TIMELINE_EVENTS
        if events > limit:
            raise UserError(
                f"this run has {events:,} events, and the limit is {limit:,}"
                f"{'' if self.spans is None else ' with a timeline'}; use fewer passes or chunks"
            )

    def _route(self, rank: _Rank, collective: Collective) -> _Route:
        route: _Route = []
        for copies, phases in self._costs.route(collective):
            if copies < 0 or any(ns < 0 or min(link.queues, link.slots) < 1 for link, ns in phases):
                raise UserError(f"{collective} was given a negative cost, or a link with no room")
            if phases:
                route.append((copies, [(self._link(rank, link), ns) for link, ns in phases]))
        return route

    def _link(self, rank: _Rank, link: Link) -> LinkState:
        states = self._shared_links if link.shared else rank.links
        if link not in states:
            states[link] = LinkState(link)
        rank.links[link] = states[link]
        return states[link]

    def _refuse_deadlock(self) -> None:
        blocked = {rank.name: rank.blocked_on for rank in self._ranks if rank.blocked_on}
        waits = []
        for name, (transfer, layer, stage) in blocked.items():
            culprits = " and ".join(
                f"{other!r}, which {'is waiting too' if other in blocked else 'has finished'}"
                for other in sorted(transfer.absent)
            )
            waits.append(
                f"{name!r} waits for {self.workload.describe(layer, stage)} from {culprits}"
            )
        if waits:
            raise DeadlockError("the workload can never finish: " + "; ".join(waits))
