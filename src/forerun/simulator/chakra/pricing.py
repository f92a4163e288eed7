"""How long each node of a trace takes, and with whom, under ASTRA-sim 2's rules."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.chakra.reader import Node, Operation, ProcessGroups
from forerun.simulator.costs import Chunks, Link
from forerun.simulator.engine import MAX_EVENTS, Fabric, LinkState, Traffic
from forerun.simulator.network_costs import NetworkCosts
from forerun.simulator.workload import KINDS, Collective, Group, Kind

_KINDS: dict[str, Kind] = {kind: kind for kind in KINDS} | {
    "gather": "all_gather",
    "scatter": "reduce_scatter",
    "reduce_scatter_block": "reduce_scatter",
    "barrier": "all_reduce",
}


class Team:
    """The ranks of one process group, or one slice of the network's dimensions."""

    def __init__(self, name: str, ranks: Sequence[int], dimensions: tuple[int, ...] | None) -> None:
        self.group = Group(name, len(ranks))
        self.ranks = ranks
        self.members = ranks if isinstance(ranks, range) else frozenset(ranks)
        self.dimensions = dimensions  # A group that is smaller than the cluster has none.


class Price(NamedTuple):
    collective: Collective
    ns: int
    link_busy_ns: tuple[tuple[str, int], ...] = ()


class Prices:
    def __init__(
        self,
        costs: NetworkCosts,
        compute_scale: float,
        comm_scale: float,
        warn: Callable[[str], None],
    ) -> None:
        self.ranks = costs.network.ranks
        self.replay_only = costs.system.replay_only
        self._costs, self._warn = costs, warn
        self._compute_scale, self._comm_scale = compute_scale, comm_scale
        self._teams: dict[Hashable, Team] = {}
        self._prices: dict[Hashable, Price] = {}
        self._phases_left = MAX_EVENTS

    def recorded_ns(self, node: Node) -> int:
        """Upstream gives a node with no duration one nanosecond."""
        return node.micros * 1000 or 1

    def replayed(self, node: Node, group: Group) -> Price:
        """Price communication at its recorded time."""
        kind = _KINDS[node.operation.collective or "send"]
        return Price(Collective(kind, node.operation.size_bytes, group), self.recorded_ns(node))

    def compute_ns(self, node: Node) -> int:
        system, operation = self._costs.system, node.operation
        if system.roofline_flops_per_ns and operation.kind == "compute" and not self.replay_only:
            if operation.flops is None:
                raise UserError("has no num_ops, which the system's roofline-enabled needs")
            memory_ns = operation.size_bytes / system.memory_bytes_per_ns
            ns = int(max(operation.flops / system.roofline_flops_per_ns, memory_ns))
        else:
            ns = self.recorded_ns(node)
        return ns if self._compute_scale == 1 else int(ns * self._compute_scale)

    def team(self, rank: int, operation: Operation, *known: ProcessGroups) -> Team:
        """Find who takes part in a collective. The first of `known` to list its group counts."""
        if not operation.group:
            return self._slice(rank, operation.dimensions)
        name = operation.group
        ranks = next((groups[name] for groups in known if name in groups), None)
        if ranks is None:
            raise UserError(
                f"is in process group {reprlib.repr(name)}, whose ranks are not known; "
                "list them in a file for --comm_groups"
            )
        if (name, ranks) not in self._teams:
            if max(ranks, default=0) >= self.ranks:
                raise UserError(
                    f"is in process group {reprlib.repr(name)}, which lists rank {max(ranks):,} "
                    f"of a cluster of {self.ranks:,}"
                )
            whole = len(ranks) in (0, self.ranks)
            dimensions = tuple(range(len(self._costs.network.units))) if whole else None
            self._teams[name, ranks] = Team(f"group {name}", ranks or range(self.ranks), dimensions)
        team = self._teams[name, ranks]
        if rank not in team.members:
            raise UserError(f"is in process group {reprlib.repr(name)}, which lacks rank {rank}")
        return team

    def collective(self, team: Team, name: str, size_bytes: int) -> Price:
        """Price a collective that has the network to itself, as a rank runs one at a time."""
        key = team.dimensions or team, team.group, name, size_bytes
        if key not in self._prices:
            size_bytes = 1 if name == "barrier" else int(size_bytes * self._comm_scale)
            collective = Collective(_KINDS[name], size_bytes, team.group)
            if team.dimensions is None:
                self._check_hops([*team.ranks, team.ranks[0]])
                route = self._costs.route_among(collective, team.ranks)
            else:
                route = self._costs.route_across(collective, team.dimensions)
            self._prices[key] = Price(collective, *self._run_alone(route))
        return self._prices[key]

    def message(self, source: int, target: int, size_bytes: int) -> Price:
        if source == target or max(source, target) >= self.ranks:
            raise UserError(f"joins ranks {source:,} and {target:,} of a cluster of {self.ranks:,}")
        self._check_hops((source, target))
        axis = self._costs.network.crossed_axes(source, target)[0]
        size_bytes = int(size_bytes * self._comm_scale)
        ns = round(axis.message_ns(size_bytes, 1))
        collective = Collective("send", size_bytes, Group("point to point", 2))
        return Price(collective, ns, ((f"dimension {axis.number}", ns),))

    def _slice(self, rank: int, involved: tuple[bool, ...] | None) -> Team:
        units = self._costs.network.units
        if involved is None or (involved and all(involved)):
            involved = (True,) * len(units)
        if len(involved) < len(units):
            raise UserError(f"has an involved_dim for {len(involved)} of {len(units)} dimensions")
        dimensions = tuple(number for number in range(len(units)) if involved[number])
        strides = [math.prod(units[:number]) for number in range(len(units))]
        first = rank - sum(rank // strides[at] % units[at] * strides[at] for at in dimensions)
        if (dimensions, first) not in self._teams:
            ranks: Sequence[int] = range(self.ranks)
            name = "every rank"
            if len(dimensions) < len(units):
                name, ranks = f"dimension {', '.join(map(str, dimensions)) or 'none'}", [first]
                for at in dimensions:
                    ranks = [
                        each + step * strides[at] for step in range(units[at]) for each in ranks
                    ]
            self._teams[dimensions, first] = Team(name, ranks, dimensions)
        return self._teams[dimensions, first]

    def _check_hops(self, path: Sequence[int]) -> None:
        if any(len(self._costs.network.crossed_axes(*hop)) > 1 for hop in pairwise(path)):
            self._warn(
                "some messages cross several dimensions; as in ASTRA-sim 2 they pay for the "
                "innermost only, so the time may be too short"
            )

    def _run_alone(self, route: Sequence[Chunks]) -> tuple[int, tuple[tuple[str, int], ...]]:
        self._phases_left -= sum(copies * len(phases) for copies, phases in route)
        if self._phases_left < 0:
            raise UserError(
                f"takes the run past the limit of {MAX_EVENTS:,} events; use fewer chunks"
            )
        fabric, ends = Fabric(), [0]
        traffic = Traffic(0, ends.append, None)
        links: dict[Link, LinkState] = {}
        for copies, phases in route:
            steps = [(links.setdefault(link, LinkState(link)), ns) for link, ns in phases]
            for _ in range(copies):
                fabric.inject(traffic, steps, 0)
        fabric.run()
        busy: Counter[str] = Counter()
        for link in links.values():
            busy[link.name] += link.busy_ns
        return ends[-1], tuple(busy.items())
