"""ASTRA-sim's cost rules: a collective is cut into chunks, which visit the dimensions in turn."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Literal, NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.algorithms import Algorithm, phase_ns, size_after
from forerun.simulator.costs import Chunks, Link, Phase, split
from forerun.simulator.network import (
    MEMORY_BYTES_PER_NS,
    Axis,
    ListedRanks,
    Network,
    Origin,
    PhaseRanks,
)
from forerun.simulator.workload import Collective, Group, Kind

# Neither version has an algorithm for these, so each runs as the collective that moves its bytes.
_STAND_INS: dict[Kind, Kind] = {"broadcast": "all_gather", "reduce": "reduce_scatter"}
_GROUP_ENDPOINT_NS = 10  # In a process group, ASTRA-sim 2 uses this whatever the system says.


class System(NamedTuple):
    """How collectives are carried out.

    `algorithms` has one for each dimension. A kind that it leaves out uses rings, or for an
    all-to-all one direct message at a time, so that no link gives more than its bandwidth.
    """

    algorithms: Mapping[Kind, Sequence[Algorithm]] = MappingProxyType({})
    priority: Literal["LIFO", "FIFO"] = "LIFO"
    endpoint_ns: int = 10
    chunks: int = 1
    active_chunks: int = 1  # Each dimension runs this many chunks at once.
    queues: int = 1  # Each dimension has this many queues.
    hierarchical_all_reduce: bool = True  # Inner dimensions scatter, so outer ones carry less.
    origins: Mapping[Kind, Origin] = MappingProxyType({})
    version: Literal[1, 2] = 1  # ASTRA-sim 2 cuts chunks and deals out queues in its own way.
    memory_bytes_per_ns: float = MEMORY_BYTES_PER_NS
    roofline_flops_per_ns: float | None = None  # With this peak, a trace's compute is worked out.
    replay_only: bool = False  # Every node of a trace then takes its recorded time.


class _PhasePlan(NamedTuple):
    """All that defines one phase of a chunk, except its size."""

    kind: Kind
    algorithm: Algorithm
    peers: PhaseRanks
    link: Link


class NetworkCosts:
    def __init__(self, network: Network, system: System | None = None) -> None:
        network.check()
        self.network = network
        self.system = system = system or System()
        self._plan_cache: dict[tuple[Kind, Group], list[_PhasePlan]] = {}
        if min(system.chunks, system.active_chunks, system.queues) < 1 or system.endpoint_ns < 0:
            raise UserError("a system needs at least one chunk and queue, and no negative delay")

    def route(self, collective: Collective) -> list[Chunks]:
        if collective.kind == "send":
            return self._send(collective)
        kind, size_bytes, group = collective
        kind, size_bytes = _stand_in(kind, size_bytes, group.size)
        if (kind, group) not in self._plan_cache:
            self._plan_cache[kind, group] = self._group_plans(kind, group)
        return self._chunks(kind, size_bytes, self._plan_cache[kind, group])

    def route_across(self, collective: Collective, dimensions: Sequence[int]) -> list[Chunks]:
        """Route a collective over whole dimensions, which need not be adjacent."""
        kind, size_bytes = _stand_in(collective.kind, collective.size_bytes, collective.group.size)
        axes = [axis for axis in self._whole_axes() if axis.number in dimensions and axis.units > 1]
        if axes and self.is_flat(kind):
            plans = [self._flat_plan(kind, axes[0])]
        else:
            plans = self._plans(kind, axes)
        return self._chunks(kind, size_bytes, plans)

    def route_among(self, collective: Collective, ranks: Sequence[int]) -> list[Chunks]:
        """Route a collective over a process group, which ASTRA-sim 2 takes for one dimension."""
        kind, size_bytes = _stand_in(collective.kind, collective.size_bytes, len(ranks))
        if len(ranks) == 1:
            return []
        default = [_default_algorithm(kind)]
        algorithm, *others = self.system.algorithms.get(kind, default)
        plan = self._plan(
            kind,
            Algorithm("ring") if others else algorithm,
            ListedRanks(self.network, ranks, _GROUP_ENDPOINT_NS, self.system.memory_bytes_per_ns),
            self._whole_axes()[self._slowest_dimension(ranks)],
        )
        return self._chunks(kind, size_bytes, [plan])

    def is_flat(self, kind: Kind) -> bool:
        """Whether this kind treats the whole cluster as dimension 0."""
        algorithms = self.system.algorithms.get(_STAND_INS.get(kind, kind), ())
        return any(algorithm.flat for algorithm in algorithms)

    def _chunks(self, kind: Kind, size_bytes: int, plans: list[_PhasePlan]) -> list[Chunks]:
        if not plans:
            return []
        splits = self.system.chunks
        pieces = split(size_bytes, splits)
        if self.system.version == 2:
            if kind != "all_gather" and size_bytes // splits < self.network.ranks:
                pieces = [(splits, self.network.ranks)]  # Every message has at least one byte.
            elif pieces:  # The remainder is rounded up to a whole chunk.
                pieces = [(sum(copies for copies, _ in pieces), pieces[0][1])]
        return [Chunks(copies, _phases(plans, piece_bytes)) for copies, piece_bytes in pieces]

    def _whole_axes(self) -> list[Axis]:
        return [Axis(number, dim, dim.units) for number, dim in enumerate(self.network.dimensions)]

    def _slowest_dimension(self, ranks: Sequence[int]) -> int:
        """Find the outermost dimension that a ring through these ranks is charged for."""
        return max(self.network.crossed_axes(*hop)[0].number for hop in pairwise(ranks))

    def _peers(self, axes: Sequence[Axis]) -> PhaseRanks:
        return PhaseRanks(axes, self.system.endpoint_ns, self.system.memory_bytes_per_ns)

    def _send(self, message: Collective) -> list[Chunks]:
        axis = self.network.axis_between(message.group.stride)
        link = self._link(axis._replace(units=axis.dimension.units, spacing=1))
        handling_ns = 2 * self.system.endpoint_ns
        return [
            Chunks(copies, [Phase(link, handling_ns + round(axis.message_ns(size_bytes, 1)))])
            for copies, size_bytes in split(message.size_bytes, self.system.chunks)
        ]

    def _group_plans(self, kind: Kind, group: Group) -> list[_PhasePlan]:
        axes = self.network.axes(group)
        if axes and self.is_flat(kind):
            return [self._flat_plan(kind, axes[0])] if group.stride == 1 else []
        return self._plans(kind, axes)

    def _plans(self, kind: Kind, axes: list[Axis]) -> list[_PhasePlan]:
        if not axes:
            return []
        algorithms = self._algorithms(kind)
        plans = [
            self._plan(kind, algorithms[axis.number], self._peers([axis]), axis) for axis in axes
        ]
        if kind == "all_gather":
            return plans[::-1]
        if kind == "all_reduce" and self.system.hierarchical_all_reduce:
            outward = inward = plans
            if self.system.version == 2 and (half := self.system.queues // 2):
                # Each direction has its own half of the queues.
                outward = [_with_queues(plan, half, "") for plan in plans]
                inward = [_with_queues(plan, self.system.queues - half, ", back") for plan in plans]
            return [
                *(plan._replace(kind="reduce_scatter") for plan in outward[:-1]),
                outward[-1],
                *(plan._replace(kind="all_gather") for plan in reversed(inward[:-1])),
            ]
        return plans

    def _flat_plan(self, kind: Kind, first: Axis) -> _PhasePlan:
        whole = self._whole_axes()
        algorithm = self.system.algorithms[kind][0]
        peers = self._peers([axis for axis in whole if axis.units > 1])
        return self._plan(kind, algorithm, peers, whole[0] if first.number else first)

    def _algorithms(self, kind: Kind) -> Sequence[Algorithm]:
        dimensions = len(self.network.dimensions)
        algorithms = self.system.algorithms.get(kind, [_default_algorithm(kind)] * dimensions)
        if len(algorithms) != dimensions:
            raise self._fault(
                kind,
                f"needs an algorithm for each of the network's {dimensions} dimension(s), "
                f"but has {len(algorithms)}",
            )
        return algorithms

    def _plan(self, kind: Kind, algorithm: Algorithm, peers: PhaseRanks, queue: Axis) -> _PhasePlan:
        if algorithm.name == "halvingDoubling":
            if kind == "all_to_all":
                raise self._fault(kind, "cannot be done by halving and doubling")
            if peers.count.bit_count() != 1:
                cause = f"by halving and doubling needs a power of two ranks, not {peers.count}"
                raise self._fault(kind, cause)
        return _PhasePlan(kind, algorithm, peers, self._link(queue))

    def _link(self, axis: Axis) -> Link:
        queues = self.system.queues
        return Link(axis.name, queues, slots=-(-self.system.active_chunks // queues))

    def _fault(self, kind: Kind, cause: str) -> UserError:
        origin = self.system.origins.get(kind, Origin())
        return UserError(f"{kind.replace('_', '-')} {cause}", *origin)


def _default_algorithm(kind: Kind) -> Algorithm:
    return Algorithm("direct", window=1) if kind == "all_to_all" else Algorithm("ring")


def _stand_in(kind: Kind, size_bytes: int, ranks: int) -> tuple[Kind, int]:
    """A broadcast's size is that of an all-gather's result."""
    return _STAND_INS.get(kind, kind), -(
        -size_bytes // ranks
    ) if kind == "broadcast" else size_bytes


def _with_queues(plan: _PhasePlan, queues: int, suffix: str) -> _PhasePlan:
    return plan._replace(link=plan.link._replace(name=plan.link.name + suffix, queues=queues))


def _phases(plans: list[_PhasePlan], size_bytes: int) -> list[Phase]:
    phases = []
    for kind, algorithm, peers, link in plans:
        phases.append(Phase(link, phase_ns(algorithm, kind, size_bytes, peers)))
        size_bytes = size_after(algorithm, kind, size_bytes, peers.count)
    return phases
