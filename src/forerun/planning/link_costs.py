"""The simulator's cost model for a profile's links.

A collective's time is a latency, which grows with the number of ranks, and a time on the wire,
which follows from the bytes that each rank sends. So one curve serves any number of ranks.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

from forerun.planning.profile import COMPRESSED, CURVES, Links, Point, Profile
from forerun.simulator.costs import Chunks, Link, Phase
from forerun.simulator.workload import Collective

_COLLECTIVES_AT_ONCE = {"cpu": 2}  # A gloo group runs two at once, and NCCL one.
_SLICES = 4  # Another ring's collective may take the wire between two slices.


class Cost(NamedTuple):
    latency_seconds: float = 0.0
    wire_seconds: float = 0.0
    stolen_seconds: float = 0.0
    slowdown: float = 1.0

    @property
    def seconds(self) -> float:
        return self.latency_seconds + self.wire_seconds


def wire_bytes(kind: str, size_bytes: float, ranks: int) -> float:
    """Count the bytes that each rank sends in a collective."""
    if kind == "send":
        return size_bytes
    if kind == "all_gather":
        return size_bytes * (ranks - 1)
    return size_bytes * (ranks - 1) / ranks * (2 if kind.startswith("all_reduce") else 1)


class LinkCosts:
    def __init__(
        self, profile: Profile, ranks_per_node: int, *, rings: int = 1, compressed: bool = False
    ) -> None:
        self._profile, self.ranks_per_node = profile, ranks_per_node
        self._rings, self._compressed, self._hidden_share = rings, compressed, 0.0
        self._cache: dict[Collective, Cost] = {}

    def beside_compute(self, share: float) -> Self:
        """Return the costs for when compute runs during, and slows, this share of the traffic."""
        slowed = copy(self)
        slowed._hidden_share = share
        return slowed

    @cached_property
    def on_one_node(self) -> "LinkCosts":
        """The costs that collectives would have if one node held all their ranks."""
        return LinkCosts(self._profile, sys.maxsize)

    def route(self, collective: Collective) -> Sequence[Chunks]:
        """Collectives overlap their latencies, but share one wire."""
        if collective.group.size == 1:
            return []
        cost = self.cost(collective)
        scale = 1e9 * (1 + self._hidden_share * (cost.slowdown - 1))
        latency, wire = round(scale * cost.latency_seconds), round(scale * cost.wire_seconds)
        link = Link(f"{collective.group.name} link")
        lanes = self._rings * _COLLECTIVES_AT_ONCE.get(self._profile.device.kind, 1)
        if lanes == 1:
            return [Chunks(1, [Phase(link, latency + wire)])]
        slices = _SLICES if self._rings > 1 else 1
        start = Phase(Link("latency", slots=lanes * slices), latency)
        return [Chunks(slices, [start, Phase(link, wire // slices)])]

    def cost(self, collective: Collective) -> Cost:
        if collective not in self._cache:
            self._cache[collective] = self._estimate(collective)
        return self._cache[collective]

    def _estimate(self, collective: Collective) -> Cost:
        kind, size_bytes, (_, ranks, stride) = collective
        curve = COMPRESSED if kind == "all_reduce" and self._compressed else kind
        on_node = min(ranks, max(1, self.ranks_per_node // stride))
        sent = wire_bytes(kind, size_bytes, ranks)
        within = between = Cost()
        if on_node > 1:
            within = self._cost_on(self._profile.within, curve, sent, on_node)
        if on_node < ranks:
            # A ring leaves a node once, and the node's groups share its network. In an
            # all-to-all, every rank on the node sends to the others by itself.
            crossing = sent * self.ranks_per_node / on_node
            between = self._cost_on(self._profile.between, curve, crossing, ranks)
            if kind == "all_to_all":
                factor = self._crowding(ranks, on_node) / self._measured_crowding()
                between = between._replace(wire_seconds=between.wire_seconds * factor)
        return Cost(*map(max, within, between))

    @staticmethod
    def _crowding(ranks: int, on_node: int) -> float:
        return on_node * (ranks - on_node) / (ranks - 1)

    def _measured_crowding(self) -> float:
        links, on_node = self._profile.between, self._profile.ranks_per_node
        if links and "all_to_all" in links.curves and links.ranks > on_node:
            return self._crowding(links.ranks, on_node)
        return 1.0

    def _cost_on(self, links: Links | None, kind: str, sent: float, ranks: int) -> Cost:
        assert links, "hardware.with_assumed_links fills in the links that a layout needs"
        # A kind that was not timed takes what another takes to send as much.
        name = next(curve for curve in (kind, *CURVES) if curve in links.curves)
        points = links.curves[name]
        latency = _latency_floor(points)
        size = sent / wire_bytes(name, 1, links.ranks)
        seconds, stolen = _interpolate(points, size, latency)
        steps = self._steps(ranks) / self._steps(links.ranks)
        return Cost(latency * steps, max(0.0, seconds - latency), stolen, links.slowdown)

    def _steps(self, ranks: int) -> float:
        """gloo goes round a ring, where NCCL takes a tree when latency matters."""
        return ranks - 1 if self._profile.device.kind == "cpu" else math.log2(ranks)


def _latency_floor(points: Sequence[Point]) -> float:
    """The time of a collective of no size, however large the smallest one that was timed."""
    first, last = points[0], points[-1]
    if first is last:
        return 0.0
    slope = max(0.0, last.seconds - first.seconds) / (last.size_bytes - first.size_bytes)
    least = min(point.seconds for point in points)
    return max(0.0, min(least, first.seconds - slope * first.size_bytes))


def _interpolate(points: Sequence[Point], size: float, latency: float) -> tuple[float, float]:
    """Return the seconds and stolen seconds at `size`. Past the last point, bandwidth is flat."""
    after = bisect_left(points, size, key=lambda point: point.size_bytes)
    if after == len(points):
        last = points[-1]
        times = size / last.size_bytes
        return latency + (last.seconds - latency) * times, last.stolen_seconds * times
    high = points[after]
    low = points[after - 1] if after else Point(0, latency, high.stolen_seconds)
    share = (size - low.size_bytes) / (high.size_bytes - low.size_bytes)
    return (
        low.seconds + share * (high.seconds - low.seconds),
        low.stolen_seconds + share * (high.stolen_seconds - low.stolen_seconds),
    )
