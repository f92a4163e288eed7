"""ASTRA-sim's cost rules: a collective is cut into chunks, which visit the dimensions in turn."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.algorithms import Algorithm, phase_ns, size_after
from forerun.simulator.costs import Chunks, Link, Phase, split
from forerun.simulator.network import Axis, Network, Origin, PhaseRanks
from forerun.simulator.workload import Collective, Group, Kind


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
        if (kind, group) not in self._plan_cache:
            self._plan_cache[kind, group] = self._plans(kind, group)
        plans = self._plan_cache[kind, group]
        pieces = split(size_bytes, self.system.chunks) if plans else []
        return [Chunks(copies, _phases(plans, piece_bytes)) for copies, piece_bytes in pieces]

    def is_flat(self, kind: Kind) -> bool:
        """Whether this kind treats the whole cluster as dimension 0."""
        return any(algorithm.flat for algorithm in self.system.algorithms.get(kind, ()))

    def _send(self, message: Collective) -> list[Chunks]:
        axis = self.network.axis_between(message.group.stride)
        link = self._link(axis._replace(units=axis.dimension.units, spacing=1))
        handling_ns = 2 * self.system.endpoint_ns
        return [
            Chunks(copies, [Phase(link, handling_ns + round(axis.message_ns(size_bytes, 1)))])
            for copies, size_bytes in split(message.size_bytes, self.system.chunks)
        ]

    def _plans(self, kind: Kind, group: Group) -> list[_PhasePlan]:
        axes = self.network.axes(group)
        if not axes:
            return []
        if self.is_flat(kind):
            return [self._flat_plan(kind, axes[0])] if group.stride == 1 else []
        algorithms = self._algorithms(kind)
        plans = [self._plan(kind, algorithms[axis.number], [axis], axis) for axis in axes]
        if kind == "all_gather":
            return plans[::-1]
        if kind == "all_reduce" and self.system.hierarchical_all_reduce:
            *inner, outermost = plans
            return [
                *(plan._replace(kind="reduce_scatter") for plan in inner),
                outermost,
                *(plan._replace(kind="all_gather") for plan in reversed(inner)),
            ]
        return plans

    def _flat_plan(self, kind: Kind, first: Axis) -> _PhasePlan:
        whole = [Axis(number, dim, dim.units) for number, dim in enumerate(self.network.dimensions)]
        algorithm = self.system.algorithms[kind][0]
        axes = [axis for axis in whole if axis.units > 1]
        return self._plan(kind, algorithm, axes, whole[0] if first.number else first)

    def _algorithms(self, kind: Kind) -> Sequence[Algorithm]:
        dimensions = len(self.network.dimensions)
        default = Algorithm("direct", window=1) if kind == "all_to_all" else Algorithm("ring")
        algorithms = self.system.algorithms.get(kind, [default] * dimensions)
        if len(algorithms) != dimensions:
            raise self._fault(
                kind,
                f"needs an algorithm for each of the network's {dimensions} dimension(s), "
                f"but has {len(algorithms)}",
            )
        return algorithms

    def _plan(self, kind: Kind, algorithm: Algorithm, axes: list[Axis], queue: Axis) -> _PhasePlan:
        peers = PhaseRanks(axes, self.system.endpoint_ns)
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


def _phases(plans: list[_PhasePlan], size_bytes: int) -> list[Phase]:
    phases = []
    for kind, algorithm, peers, link in plans:
        phases.append(Phase(link, phase_ns(algorithm, kind, size_bytes, peers)))
        size_bytes = size_after(algorithm, kind, size_bytes, peers.count)
    return phases
