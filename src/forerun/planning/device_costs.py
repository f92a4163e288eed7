"""The time of a kernel at a shape that the profile never saw."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from forerun.planning.kernels import KERNELS, Kernel, Work
from forerun.planning.profile import KernelSample, Profile, Rates

Floats = NDArray[np.float64]

_CORRECTION_RADIUS = 1.0  # A sample corrects the shapes this close to it, in log space.
_PRIOR_SAMPLES = 0.5  # A correction counts in full only where more samples than this agree.
_MAX_EXTRAPOLATION = 2.0  # A time this many times the longest sample's counts as extrapolated.


class Seconds(NamedTuple):
    forward: float = 0.0
    backward: float = 0.0

    @property
    def both(self) -> float:
        return self.forward + self.backward

    @classmethod
    def total(cls, *parts: "Seconds") -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))


class _Fit:
    """A linear fit of a kernel's time to its `Work`. Caches bend those lines, so the samples
    near a shape then correct its time by as much as the fit misses theirs."""

    def __init__(self, kernel: Kernel, samples: Sequence[KernelSample]) -> None:
        work = np.array([kernel.work(*sample.shape) for sample in samples], np.float64)
        seconds = np.array([each.forward_seconds + each.backward_seconds for each in samples])
        self.longest = float(seconds.max())
        self._unit_costs = _non_negative_fit(work / seconds[:, None])
        self._log_work = np.log1p(work)
        self._log_errors = np.log(seconds / (work @ self._unit_costs))
        self._backward_shares = np.array([each.backward_seconds for each in samples]) / seconds

    def __call__(self, work: Sequence[float]) -> Seconds:
        squares = np.square(self._log_work - np.log1p(work)).mean(axis=1)
        # Far from every sample, the nearest still say more than the linear fit alone.
        closeness = np.exp((squares.min() - squares) / _CORRECTION_RADIUS**2)
        correction = np.exp(closeness @ self._log_errors / (closeness.sum() + _PRIOR_SAMPLES))
        seconds = float(self._unit_costs @ work * correction)
        share = float(closeness @ self._backward_shares / closeness.sum())
        return Seconds(seconds * (1 - share), seconds * share)


def _non_negative_fit(rows: Floats) -> Floats:
    """Find the unit costs, none below 0, that bring every row of `[samples, kinds of work]`
    nearest to a total of 1. There are so few kinds that each subset can be tried."""
    scales = rows.max(axis=0)
    used = np.flatnonzero(scales).tolist()
    best, least = np.zeros(rows.shape[1]), np.inf
    for count in range(1, len(used) + 1):
        for subset in map(list, combinations(used, count)):
            unit_costs = np.zeros(rows.shape[1])
            solution = np.linalg.lstsq(rows[:, subset] / scales[subset], np.ones(len(rows)))[0]
            unit_costs[subset] = solution / scales[subset]
            if solution.min() > 0 and (error := np.square(rows @ unit_costs - 1).sum()) < least:
                best, least = unit_costs, error
    return best


def from_rates(kernel: Kernel, shape: Sequence[float], rates: Rates, *, fp32: bool) -> Seconds:
    """Time a kernel from a data sheet."""
    return _work_seconds(kernel, kernel.work(*shape), rates, fp32=fp32)


def _work_seconds(kernel: Kernel, work: Work, rates: Rates, *, fp32: bool) -> Seconds:
    """The device works while the host starts the next call."""
    calls, flops, activation_bytes, weight_bytes = work
    fp32 = fp32 or kernel.is_fp32
    arithmetic = flops / (rates.fp32_flops_per_second if fp32 else rates.flops_per_second)
    traffic = (activation_bytes / (1 if fp32 else 2) + weight_bytes) / rates.bytes_per_second
    seconds = max(calls * rates.call_seconds, arithmetic + traffic)
    return Seconds(seconds * (1 - kernel.backward_share), seconds * kernel.backward_share)


class DeviceCosts:
    """Kernel times on one rank of a job with `ranks_per_node` ranks on each of `nodes` nodes."""

    def __init__(self, profile: Profile, nodes: int, ranks_per_node: int, precision: str) -> None:
        self.profile, self.nodes, self.ranks_per_node = profile, nodes, ranks_per_node
        self._device, self._fp32 = profile.device, precision == "fp32"
        self._fits: dict[str, _Fit] = {}
        self._cache: dict[tuple[str, tuple[float, ...], float], Seconds] = {}
        self._scale = 1.0
        self.beyond: set[str] = set()
        """The kernels that were asked about at shapes far larger than any that was timed."""
        self.other_threads: tuple[int, int] | None = None
        """The threads that a rank will have and the threads that were timed, if they differ."""
        if not (timings := profile.device.timings):
            return
        self._timings = timings[0]
        if profile.device.kind == "cpu":
            threads = max(1, timings[0].threads * profile.ranks_per_node // ranks_per_node)
            threads = timings[-1].threads if nodes * ranks_per_node == 1 else threads
            self._timings = min(timings, key=lambda each: abs(np.log(each.threads / threads)))
            self._scale = self._timings.threads / threads
            self.other_threads = (threads, self._timings.threads) if self._scale != 1 else None
        if (timed := profile.nodes * profile.ranks_per_node) > 1:
            # All wait for the slowest, and the slowest of n lies about √(log n) out.
            self._scale *= 1 + timings[0].lag * math.log(nodes * ranks_per_node, timed) ** 0.5

    def __call__(self, name: str, *shape: float, launches: float = 1.0) -> Seconds:
        """`launches` is the share of the host's calls that are left once the code is compiled."""
        if (key := (name, shape, launches)) not in self._cache:
            work = KERNELS[name].work(*shape)
            self._cache[key] = self._estimate(name, work._replace(calls=launches * work.calls))
        return self._cache[key]

    def stream(self, size_bytes: float) -> float:
        """The time to read and write so many bytes in one operation."""
        return self("stream", size_bytes).forward

    def calls(self, count: float) -> float:
        """The host's time for so many operations on next to nothing."""
        return count * self("dense_update", 1).forward / KERNELS["dense_update"].work(1).calls

    def rates(self) -> Rates:
        """Summarize the device as a data sheet would, for models with kernels of their own."""
        if self._device.rates:
            return self._device.rates
        size, large = 4096, 1 << 30
        flops = [6 * size**3 / self(name, size, size, size).both for name in ("linear", "dense")]
        return Rates(flops[0], flops[1], large / self.stream(large), self.calls(1))

    def _estimate(self, name: str, work: Work) -> Seconds:
        kernel = KERNELS[name]
        if not self._device.timings:
            assert self._device.rates
            return _work_seconds(kernel, work, self._device.rates, fp32=self._fp32)
        if name not in self._fits:
            self._fits[name] = _Fit(kernel, self._timings.kernels[name])
        seconds = self._fits[name](work)
        if seconds.both > _MAX_EXTRAPOLATION * self._fits[name].longest:
            self.beyond.add(name)
        return Seconds(seconds.forward * self._scale, seconds.backward * self._scale)
