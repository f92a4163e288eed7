"""A network of nested dimensions, and the time of one message on it."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Literal, NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.workload import Group

MAX_RANKS = 2**31
MEMORY_BYTES_PER_NS = 500_000  # ASTRA-sim 1.0 reduces at this fixed rate.
Topology = Literal["Ring", "FullyConnected", "Switch"]


class Origin(NamedTuple):
    """Where a value was read, for faults that show only once it is used."""

    path: Path | None = None
    line: int | None = None


class Dimension(NamedTuple):
    topology: Topology
    units: int
    bytes_per_ns: float  # This is one link's bandwidth, and the same number in GB/s.
    latency_ns: float = 0.0  # This is one hop's latency.
    links: int = 1  # Each unit has this many links.
    nic_latency_ns: float = 0.0
    router_latency_ns: float = 0.0
    hbm_latency_ns: float = 0.0
    hbm_bytes_per_ns: float = math.inf
    hbm_scale: float = 0.0
    version: Literal[1, 2] = 1  # ASTRA-sim 2 has only a bandwidth and a latency, and rounds once.

    @property
    def links_per_message(self) -> int:
        if self.version == 2:
            return 1
        if self.topology == "Ring":
            return max(1, self.links - self.links % 2)
        if self.topology == "FullyConnected":
            return self.links // max(1, self.units - 1)
        return self.links

    def message_ns(self, size_bytes: int, distance: int) -> float:
        """Time a message to a unit `distance` away. Upstream rounds down all but the HBM bound."""
        if self.topology == "Ring":
            hops = min(distance, self.units - distance)
        else:
            hops = 2 if self.topology == "Switch" else 1
        if self.version == 2:
            return int(hops * self.latency_ns + size_bytes / self.bytes_per_ns)
        wire_ns = (
            int(hops * self.latency_ns)
            + int(size_bytes / (self.bytes_per_ns * self.links_per_message))
            + int(2 * self.nic_latency_ns)
            + (int(self.router_latency_ns) if self.topology == "Switch" else 0)
        )
        memory_ns = (self.hbm_latency_ns + size_bytes / self.hbm_bytes_per_ns) * self.hbm_scale
        return max(wire_ns, memory_ns)


class Axis(NamedTuple):
    """The part of one dimension that a group spans: `units` of its units, `spacing` apart."""

    number: int  # This is the dimension's index in the network.
    dimension: Dimension
    units: int
    spacing: int = 1

    @property
    def name(self) -> str:
        if self.units == self.dimension.units:
            return f"dimension {self.number}"
        apart = " adjacent" if self.spacing == 1 else f", {self.spacing} apart"
        return f"dimension {self.number} ({self.units}{apart})"

    @property
    def wraps(self) -> bool:
        """Whether the axis reaches all the way round its dimension."""
        return self.units * self.spacing == self.dimension.units

    def message_ns(self, size_bytes: int, distance: int) -> float:
        return self.dimension.message_ns(size_bytes, distance * self.spacing)


class PhaseRanks:
    """The ranks that take part in one phase, numbered along one axis or several."""

    def __init__(
        self,
        axes: Sequence[Axis],
        endpoint_ns: int,
        memory_bytes_per_ns: float = MEMORY_BYTES_PER_NS,
    ) -> None:
        self.axes = axes
        self.endpoint_ns = endpoint_ns
        self._memory_bytes_per_ns = memory_bytes_per_ns
        *self.strides, self.count = accumulate((axis.units for axis in axes), mul, initial=1)

    def step_ns(self, size_bytes: int, source: int, target: int) -> float:
        """Time one message and its handling. A message pays for the highest axis it crosses."""
        for axis, stride in zip(reversed(self.axes), reversed(self.strides), strict=True):
            if distance := abs(source // stride - target // stride):
                return axis.message_ns(size_bytes, distance) + self.endpoint_ns
        raise ValueError("a rank sends nothing to itself")

    def reduce_ns(self, size_bytes: int) -> int:
        """A reduction is two reads and a write."""
        return 3 * int(size_bytes / self._memory_bytes_per_ns)


class ListedRanks(PhaseRanks):
    """Any ranks of a network, in the order of a process group's list. They lie along no axis."""

    def __init__(
        self, network: "Network", ranks: Sequence[int], endpoint_ns: int, memory_bytes_per_ns: float
    ) -> None:
        super().__init__((), endpoint_ns, memory_bytes_per_ns)
        self.count = len(ranks)
        self._network, self._ranks = network, ranks

    def step_ns(self, size_bytes: int, source: int, target: int) -> float:
        axis = self._network.crossed_axes(self._ranks[source], self._ranks[target])[0]
        return axis.message_ns(size_bytes, 1) + self.endpoint_ns


class Network(NamedTuple):
    """Dimension 0 varies fastest in a rank's number."""

    dimensions: Sequence[Dimension]
    links_origin: Origin = Origin()

    @property
    def units(self) -> tuple[int, ...]:
        return tuple(dimension.units for dimension in self.dimensions)

    @property
    def ranks(self) -> int:
        return math.prod(self.units)

    def axes(self, group: Group) -> list[Axis]:
        """List the axes of `group`, innermost first. It may begin or end inside a dimension."""
        axes, inner_ranks = [], 1
        for number, dimension in enumerate(self.dimensions):
            low = max(group.stride, inner_ranks)
            high = min(group.stride * group.size, inner_ranks * dimension.units)
            if low < high:
                if low % inner_ranks or high % low or inner_ranks * dimension.units % high:
                    break
                axes.append(Axis(number, dimension, high // low, low // inner_ranks))
            inner_ranks *= dimension.units
        if math.prod(axis.units for axis in axes) != group.size:
            apart = "" if group.stride == 1 else f", {group.stride} apart,"
            raise UserError(
                f"the {group.name} group of {group.size} ranks{apart} does not fit evenly into "
                f"dimensions of {' × '.join(map(str, self.units))}"
            )
        return axes

    def axis_between(self, distance: int) -> Axis:
        """The highest dimension in which rank 0 and rank `distance` differ."""
        for number, dimension in enumerate(self.dimensions):
            if distance < dimension.units:
                return Axis(number, dimension, 2, distance)
            distance //= dimension.units
        raise UserError(f"a message goes further than the network's {self.ranks:,} ranks")

    def crossed_axes(self, source: int, target: int) -> list[Axis]:
        """List the dimensions in which two ranks differ. ASTRA-sim 2 charges for the first."""
        axes = []
        for number, dimension in enumerate(self.dimensions):
            if distance := abs(source % dimension.units - target % dimension.units):
                axes.append(Axis(number, dimension, 2, distance))
            source, target = source // dimension.units, target // dimension.units
        return axes

    def check(self) -> None:
        if not self.dimensions:
            raise UserError("a network needs at least one dimension")
        if self.ranks > MAX_RANKS:
            raise UserError(f"the network has more ranks than the limit of {MAX_RANKS:,}")
        for number, each in enumerate(self.dimensions):
            if each.topology not in ("Ring", "FullyConnected", "Switch"):
                raise UserError(f"dimension {number} has the unknown topology {each.topology!r}")
            if not min(each.units, each.links, each.bytes_per_ns, each.hbm_bytes_per_ns) > 0:
                raise UserError(f"dimension {number} needs units, links and bandwidths above 0")
            if min(each.latency_ns, each.nic_latency_ns, each.router_latency_ns) < 0:
                raise UserError(f"dimension {number} has a negative latency")
            if not each.links_per_message:
                cause = (
                    f"dimension {number} connects {each.units} units fully, which takes "
                    f"{each.units - 1} links a unit, but links-count is {each.links}"
                )
                raise UserError(cause, *self.links_origin)
