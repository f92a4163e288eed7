"""Runs a trace as ASTRA-sim 2 does.

A rank has a host, a compute stream and a communication stream. Each runs one node at a time, and
of the nodes that are ready it takes the one with the lowest id. A receive needs no stream.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush
from pathlib import Path

from forerun.files.errors import UserError
from forerun.simulator.chakra.pricing import Price, Prices, Team
from forerun.simulator.chakra.reader import Graph, Node, Operation, Trace
from forerun.simulator.engine import (
    MAX_EVENTS,
    MAX_TIMELINE_EVENTS,
    DeadlockError,
    paused_collector,
)
from forerun.simulator.network_costs import NetworkCosts
from forerun.simulator.results import ClassTimes, LayerTimes, Result, Span, StageTimes
from forerun.simulator.workload import Collective

_HOST, _COMPUTE, _COMMUNICATION, _NO_STREAM = range(4)
_STREAMS = {"host": _HOST, "compute": _COMPUTE, "receive": _NO_STREAM, "nothing": _NO_STREAM}
_Channel = tuple[int, int, int, int]  # A message is matched by source, target, tag and size.


def run_trace(
    trace: Trace,
    costs: NetworkCosts,
    *,
    compute_scale: float = 1.0,
    comm_scale: float = 1.0,
    timeline: bool = False,
    warn: Callable[[str], None] = lambda _: None,
) -> Result:
    """Simulate `trace`. The result has a class for each rank, or one if all ranks are alike."""
    ranks, files = costs.network.ranks, len(trace.graphs)
    if files != ranks and not trace.stands_for_all:
        hint = "; name the file itself to run it on every rank" if files == 1 else ""
        cause = f"the trace has files for {files:,} rank(s), but the network has {ranks:,}{hint}"
        raise UserError(cause, trace.paths[0])
    if dropped := max(graph.dropped_control_edges for graph in trace.graphs):
        warn(f"{dropped:,} control dependencies are PyTorch's call stack, and are left out")
    with paused_collector():
        return _Engine(trace, Prices(costs, compute_scale, comm_scale, warn), timeline, warn).run()


class _Rank:
    def __init__(self, number: int, graph: Graph, path: Path, name: str) -> None:
        self.number, self.graph, self.path, self.name = number, graph, path, name
        self.waiting = list(graph.parent_counts)
        self.ready: list[list[int]] = [[] for _ in range(_NO_STREAM + 1)]  # These are heaps.
        self.busy = [False] * (_NO_STREAM + 1)
        self.teams: dict[tuple[str, tuple[bool, ...] | None], Team] = {}
        self.nodes_left = len(graph.nodes)
        self.end_ns = self.compute_ns = self.compute_until_ns = 0
        # Communication under way has its start, and the time without compute up to then.
        self.under_way: dict[int, tuple[int, int]] = {}
        self.blamed_ns = 0  # This much of the time without compute has been dealt with.
        self.transfers: defaultdict[tuple[str, Price], list[int]] = defaultdict(lambda: [0, 0, 0])

    def stalled_ns(self, now: int) -> int:
        """Count the time up to `now` in which the compute stream stood still."""
        return now - self.compute_ns + max(0, self.compute_until_ns - now)

    def book(self, position: int, price: Price, now: int) -> int:
        """Blame a transfer for the stall that no earlier one explains, and return its start."""
        start_ns, stalled_before = self.under_way.pop(position)
        stalled = self.stalled_ns(now)
        totals = self.transfers[self.graph.nodes[position].name, price]
        totals[0] += 1
        totals[1] += stalled - max(stalled_before, self.blamed_ns)
        totals[2] += now - start_ns
        self.blamed_ns = stalled
        return start_ns


class _Engine:
    def __init__(
        self, trace: Trace, prices: Prices, timeline: bool, warn: Callable[[str], None]
    ) -> None:
        self._trace, self._prices, self._warn = trace, prices, warn
        self._spans: list[Span] | None = [] if timeline else None
        self._events: list[tuple[int, int, _Rank, int, int, Price | None]] = []
        self._order = itertools.count()
        self._arrived: defaultdict[Team, list[tuple[_Rank, int]]] = defaultdict(list)
        self._sent: defaultdict[_Channel, deque[int]] = defaultdict(deque)
        self._expected: defaultdict[_Channel, deque[tuple[_Rank, int]]] = defaultdict(deque)
        self._messages: dict[_Channel, Price] = {}

        first = trace.graphs[0]
        paired = next((node for node in first.nodes if _tells_ranks_apart(node.operation)), None)
        if paired and trace.stands_for_all and prices.ranks > 1:
            cause = f"{paired} involves particular ranks, so this one file cannot stand for all"
            raise UserError(cause, trace.paths[0])
        self._alike = not paired and all(graph is first for graph in trace.graphs)
        graphs = trace.graphs[:1] if self._alike else trace.graphs
        nodes = sum(len(graph.nodes) for graph in graphs)
        if nodes > (limit := MAX_TIMELINE_EVENTS if timeline else MAX_EVENTS):
            cause = f"the ranks have {nodes:,} nodes, and the limit is {limit:,}"
            raise UserError(cause + " with a timeline" * timeline, trace.paths[0])
        self._ranks = [
            _Rank(number, graph, path, "every rank" if self._alike else f"rank {number}")
            for number, (graph, path) in enumerate(zip(graphs, trace.paths, strict=False))
        ]
        self._streams = {
            id(graph): [_STREAMS.get(node.operation.kind, _COMMUNICATION) for node in graph.nodes]
            for graph in {id(graph): graph for graph in graphs}.values()
        }

    def run(self) -> Result:
        for rank in self._ranks:
            streams = self._streams[id(rank.graph)]
            for position, count in enumerate(rank.waiting):
                if not count:
                    rank.ready[streams[position]].append(position)
            self._dispatch(rank, 0)
        events = self._events
        while events:
            now, _, rank, position, stream, price = heappop(events)
            if price:
                self._record_transfer(rank, position, price, now)
            rank.busy[stream] = False
            self._finish(rank, position, now)
            self._dispatch(rank, now)
        self._refuse_deadlock()
        if unread := sum(map(len, self._sent.values())):
            self._warn(f"{unread:,} message(s) are sent and never received")
        slowest = max(self._ranks, key=lambda rank: rank.end_ns)
        classes = [self._times(rank, detailed=rank is slowest) for rank in self._ranks]
        return Result(classes, self._spans or (), is_trace=True)

    def _finish(self, rank: _Rank, position: int, now: int) -> None:
        rank.end_ns = now
        rank.nodes_left -= 1
        waiting, streams = rank.waiting, self._streams[id(rank.graph)]
        for child in rank.graph.children[position]:
            waiting[child] -= 1
            if not waiting[child]:
                heappush(rank.ready[streams[child]], child)

    def _dispatch(self, rank: _Rank, now: int) -> None:
        ready, busy = rank.ready, rank.busy
        while ready[_NO_STREAM]:
            self._start(rank, heappop(ready[_NO_STREAM]), _NO_STREAM, now)
        for stream in (_HOST, _COMPUTE, _COMMUNICATION):
            if ready[stream] and not busy[stream]:
                busy[stream] = True
                self._start(rank, heappop(ready[stream]), stream, now)

    def _start(self, rank: _Rank, position: int, stream: int, now: int) -> None:
        node = rank.graph.nodes[position]
        try:
            if stream <= _COMPUTE:
                ns = self._prices.compute_ns(node)
                if stream == _COMPUTE:
                    rank.compute_ns += ns
                    rank.compute_until_ns = now + ns
                self._end_at(now + ns, rank, position, stream)
                if self._spans is not None:
                    span = Span(rank.name, "compute", node.name, now, now + ns)
                    on_host = span._replace(activity="phase", link="host")
                    self._spans.append(span if stream == _COMPUTE else on_host)
            elif node.operation.kind == "nothing":
                self._finish(rank, position, now)
            else:
                rank.under_way[position] = now, rank.stalled_ns(now)
                self._communicate(rank, position, stream, now)
        except UserError as error:
            if error.path:  # The fault is then in another file, such as the system's.
                raise
            raise UserError(f"{node} {error.cause}", rank.path) from None

    def _end_at(
        self, time_ns: int, rank: _Rank, position: int, stream: int, price: Price | None = None
    ) -> None:
        heappush(self._events, (time_ns, next(self._order), rank, position, stream, price))

    def _communicate(self, rank: _Rank, position: int, stream: int, now: int) -> None:
        node = rank.graph.nodes[position]
        operation = node.operation
        if operation.kind == "memory":
            if not self._prices.replay_only:
                raise UserError("loads or stores remote memory, which is not simulated")
            del rank.under_way[position]
            self._end_at(now + self._prices.recorded_ns(node), rank, position, stream)
        elif operation.kind == "collective":
            self._join(rank, position, now)
        else:
            self._exchange(rank, position, stream, now)

    def _join(self, rank: _Rank, position: int, now: int) -> None:
        """Enter a collective, which starts when its last rank does and ends for all together."""
        node, prices = rank.graph.nodes[position], self._prices
        operation = node.operation
        key = operation.group, operation.dimensions
        if (team := rank.teams.get(key)) is None:
            known = rank.graph.groups, self._trace.groups
            team = rank.teams[key] = prices.team(rank.number, operation, *known)
        if prices.replay_only or (operation.collective == "broadcast" and node.micros):
            price = prices.replayed(node, team.group)
            self._end_at(now + price.ns, rank, position, _COMMUNICATION, price)
            return
        arrived = self._arrived[team]
        if arrived:
            _check_match(operation, *arrived[0])
        arrived.append((rank, position))
        if self._alike or len(arrived) == team.group.size:
            del self._arrived[team]
            sizes = {member.graph.nodes[at].operation.size_bytes for member, at in arrived}
            if len(sizes) > 1:
                self._warn("ranks give one collective different sizes; the largest is used")
            price = prices.collective(team, operation.collective, max(sizes))
            for member, at in arrived:
                self._end_at(now + price.ns, member, at, _COMMUNICATION, price)

    def _exchange(self, rank: _Rank, position: int, stream: int, now: int) -> None:
        """Send or receive. A send does not wait for its receive."""
        node = rank.graph.nodes[position]
        operation = node.operation
        source = rank.number if operation.source is None else operation.source
        target = rank.number if operation.target is None else operation.target
        if (source if operation.kind == "send" else target) != rank.number:
            raise UserError(f"goes from rank {source:,} to {target:,}, but is rank {rank.number}'s")
        channel = source, target, operation.tag, operation.size_bytes
        if (price := self._messages.get(channel)) is None:
            price = self._prices.message(source, target, operation.size_bytes)
            self._messages[channel] = price
        if self._prices.replay_only:
            price = self._prices.replayed(node, price.collective.group)
            self._end_at(now + price.ns, rank, position, stream, price)
        elif operation.kind == "send":
            self._end_at(now + price.ns, rank, position, stream, price)
            if self._expected.get(channel):
                self._end_at(now + price.ns, *self._expected[channel].popleft(), _NO_STREAM, price)
            else:
                self._sent[channel].append(now + price.ns)
        elif self._sent.get(channel):
            self._end_at(max(now, self._sent[channel].popleft()), rank, position, stream, price)
        else:
            self._expected[channel].append((rank, position))

    def _record_transfer(self, rank: _Rank, position: int, price: Price, now: int) -> None:
        node = rank.graph.nodes[position]
        if node.operation.kind == "receive":  # The link's time is the sender's.
            price = Price(price.collective, price.ns)
        start_ns = rank.book(position, price, now)
        if self._spans is not None:
            self._spans.append(Span(rank.name, "collective", node.name, start_ns, now))

    def _refuse_deadlock(self) -> None:
        stuck = [rank for rank in self._ranks if rank.nodes_left]
        if not stuck:
            return
        waits = [self._describe_wait(rank) for rank in stuck[:3]]
        others = f"; and {len(stuck) - 3:,} more ranks wait" if stuck[3:] else ""
        cause = f"the trace can never finish: {'; '.join(waits)}{others}"
        raise DeadlockError(cause, stuck[0].path)

    def _describe_wait(self, rank: _Rank) -> str:
        for team, arrived in self._arrived.items():
            present = {member.number: at for member, at in arrived}
            if rank.number in present:
                absent = next(number for number in team.ranks if number not in present)
                node = rank.graph.nodes[present[rank.number]]
                return f"rank {rank.number} waits in {node} for rank {absent}"
        node = rank.graph.nodes[min(rank.under_way)]
        receive = node.operation
        return (
            f"rank {rank.number} waits in {node} for {receive.size_bytes:,} bytes with tag "
            f"{receive.tag} from rank {receive.source}"
        )

    def _times(self, rank: _Rank, *, detailed: bool) -> ClassTimes:
        """Sum a rank up. Only the slowest is shown node by node, and alike names count as one."""
        layers = []
        by_group: Counter[str] = Counter()
        links: Counter[str] = Counter()
        for (name, price), (count, exposed_ns, comm_ns) in rank.transfers.items():
            by_group[price.collective.group.name] += exposed_ns
            for link, busy_ns in price.link_busy_ns:
                links[link] += count * busy_ns
            if detailed:
                layers.append(_layer(name, 0, exposed_ns, comm_ns, price.collective))
        computed: Counter[str] = Counter()
        for node in rank.graph.nodes if detailed else ():
            if node.operation.kind == "compute":
                computed[node.name] += self._prices.compute_ns(node)
        layers += [_layer(name, ns, 0, 0, None) for name, ns in computed.items()]
        if idle_ns := rank.end_ns - rank.compute_ns - by_group.total():
            by_group["host"] = idle_ns
        return ClassTimes(
            name=rank.name,
            ranks=self._prices.ranks if self._alike else 1,
            end_ns=rank.end_ns,
            compute_ns=rank.compute_ns,
            idle_ns=idle_ns,
            layers=layers,
            exposed_by_group=dict(by_group),
            pass_end_ns=[rank.end_ns],
            link_busy_ns=dict(links),
        )


def _tells_ranks_apart(operation: Operation) -> bool:
    return bool(operation.group) or operation.kind in ("send", "receive")


def _check_match(ours: Operation, rank: _Rank, position: int) -> None:
    """Ranks must enter a group's collectives in one order. Only a reduction needs equal sizes."""
    node: Node = rank.graph.nodes[position]
    theirs = node.operation
    sizes_clash = ours.size_bytes != theirs.size_bytes and "reduce" in ours.collective
    if ours.collective != theirs.collective or sizes_clash:
        raise UserError(
            f"({ours.collective}, {ours.size_bytes:,} bytes) meets rank {rank.number}'s {node} "
            f"({theirs.collective}, {theirs.size_bytes:,} bytes); "
            "a group's ranks must reach the same collectives in the same order"
        )


def _layer(
    name: str, compute_ns: int, exposed_ns: int, comm_ns: int, collective: Collective | None
) -> LayerTimes:
    times = StageTimes(compute_ns, exposed_ns, comm_ns=comm_ns, collective=collective)
    return LayerTimes(name, times, StageTimes(), StageTimes())
