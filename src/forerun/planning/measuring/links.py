"""Timing each collective across sizes, alone and beside compute."""

import statistics
from collections.abc import Callable, Sequence
from itertools import count

import torch
import torch.distributed as dist

from forerun.distributed import collectives
from forerun.distributed.collectives import Finish
from forerun.distributed.host_collectives import HostCommunicator
from forerun.planning.link_costs import COMPRESSED, CURVES
from forerun.planning.measuring.device import typical
from forerun.planning.profile import Links, Point
from forerun.training.device_stats import now

_SMALLEST_BYTES, _GROWTH = 1 << 10, 4
_LARGEST_BYTES = {"cpu": 1 << 26, "cuda": 1 << 28}
_SIZES_EXPECTED = 8
_FEWEST_REPEATS, _MOST_REPEATS = 2, 40
_SHORTEST_WINDOW_SECONDS = 4e-3  # a thread that waits for a core gets one within this
_MOST_SLOWDOWN = 4.0

Start = Callable[[], Finish]


class LinkTimer:
    """Every rank of `team` times its own `group`, all at once, and they decide alike."""

    def __init__(
        self, group: dist.ProcessGroup, comm: HostCommunicator, device: torch.device
    ) -> None:
        self._group, self._comm, self._device = group, comm, device
        size = 128 if device.type == "cpu" else 2048
        self._square = torch.ones(size, size, device=device)
        self._tags = count()

    def links(self, seconds: float, show: Callable[[float], None]) -> Links:
        allowed = seconds / len(CURVES) / _SIZES_EXPECTED
        curves = {}
        for kind in CURVES:
            curves[kind] = self._curve(kind, allowed)
            show(len(curves) / len(CURVES))
        return Links(
            source="forerun profile",
            measured=True,
            ranks=self._group.size(),
            curves=curves,
            slowdown=self._slowdown(curves["all_reduce"][-1]),
        )

    def _curve(self, kind: str, allowed: float) -> list[Point]:
        """A size gets `allowed` seconds, and the last is one that would soon need more."""
        points: list[Point] = []
        size = _SMALLEST_BYTES * self._group.size()
        while size <= _LARGEST_BYTES[self._device.type] or not points:
            start = self._collective(kind, size)
            first = self._agreed(min(self._alone(start) for _ in range(2)))
            window = max(1.5 * first, _SHORTEST_WINDOW_SECONDS)
            repeats = min(max(int(allowed / (first + window)), _FEWEST_REPEATS), _MOST_REPEATS)
            seconds = self._agreed(typical([self._alone(start) for _ in range(repeats)]))
            stolen = typical([self._beside_compute(start, window)[0] for _ in range(repeats)])
            held = size // self._group.size() if kind == "all_gather" else size
            points.append(Point(held, seconds, max(0.0, self._agreed(stolen))))
            if 4 * _GROWTH * seconds > allowed and len(points) > 1:
                break
            size *= _GROWTH
        sizes, *times = zip(*points, strict=True)
        return list(map(Point, sizes, *map(_rising, times)))

    def _slowdown(self, point: Point) -> float:
        """From how much of a large all-reduce is left, after compute has run for half its time."""
        start, window = self._collective("all_reduce", point.size_bytes), point.seconds / 2
        left = self._agreed(typical([self._beside_compute(start, window)[1] for _ in range(5)]))
        progress = (point.seconds - left) / window
        return 1 / min(1.0, max(progress, 1 / _MOST_SLOWDOWN))

    def _alone(self, start: Start) -> float:
        started = now(self._device)
        start()()
        return now(self._device) - started

    def _beside_compute(self, start: Start, window: float) -> tuple[float, float]:
        """The time that was lost to compute, and the part of it spent waiting at the end.

        The compute is many short ticks. Most go undisturbed, which tells what all would take.
        """
        self._comm.sum([0])
        started = now(self._device)
        finish = start()
        ticks: list[float] = []
        last = now(self._device)
        while not ticks or last < started + window:
            torch.mm(self._square, self._square)
            ticks.append((at := now(self._device)) - last)
            last = at
        finish()
        ended = now(self._device)
        return ended - started - len(ticks) * statistics.median(ticks), ended - last

    def _agreed(self, value: float) -> float:
        return self._comm.sum([value])[0] / self._comm.size

    def _collective(self, kind: str, size_bytes: int) -> Start:
        """`size_bytes` is that of the larger buffer."""
        group, ranks = self._group, self._group.size()
        dtype = torch.bfloat16 if kind == COMPRESSED else torch.float32
        whole = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device=self._device)
        if kind == "all_to_all":
            parts = whole.chunk(ranks), whole.clone().chunk(ranks)
            return lambda: collectives.all_to_all(*parts, group, next(self._tags))
        piece = whole.chunk(ranks)[0].clone()
        if kind == "all_gather":
            return lambda: collectives.all_gather(piece, whole, group)
        if kind == "reduce_scatter":
            return lambda: collectives.reduce_scatter(whole, piece, group)
        return lambda: collectives.all_reduce(whole, whole, group)


def _rising(values: Sequence[float]) -> list[float]:
    """More bytes never take less time, so a stretch that falls is noise, and is levelled."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and statistics.fmean(pools[-2]) > statistics.fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.fmean(pool) for pool in pools for _ in pool]
