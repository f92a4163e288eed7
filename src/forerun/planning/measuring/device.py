"""Timing every kernel at a spread of shapes, within a budget of time."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.distributed.host_collectives import HostCommunicator
from forerun.planning.device_costs import from_rates
from forerun.planning.kernels import KERNELS
from forerun.planning.measuring.probes import Probe, Probes, Run
from forerun.planning.profile import Rates, Sample, Timings
from forerun.training.device_stats import now
from forerun.training.hardware import DTYPES

_SHAPES, _FEWEST_SHAPES = 12, 3
_SPAN = 100  # from a kernel's shortest sample to its longest
# A kernel's longest sample, as a share of the budget. A step is mostly the first few.
_LONGEST = {"mixer": 1 / 120, "vocabulary": 1 / 120, "linear": 1 / 500, "muon": 1 / 400}
_LONGEST |= {"attention": 1 / 800, "attention_with_dropout": 1 / 1000, "click_batch": 1 / 8000}
_LONGEST_OTHERWISE = 1 / 2000
_STRETCH_SECONDS = 0.2

Round = list[tuple[float, float]]


class KernelTimer:
    """The kernels take turns, so that a change in the machine's speed falls on all of them, and
    none finds the caches as it left them. `seconds` is what all the rounds will have."""

    def __init__(
        self, device: torch.device, precision: str, comm: HostCommunicator, seconds: float
    ) -> None:
        rates = Rates(*comm.gather(_rough_rates(device, precision))[0])
        self._device = device
        self._chosen = [
            (name, probe)
            for name, offered in Probes(device, precision).offered().items()
            for probe in _spread(name, offered, rates, precision, seconds)
        ]
        self._runs = [probe.make() for _, probe in self._chosen]
        for run in self._runs:  # to pay for what is done only once
            _time(run, device)

    def round(self) -> Round:
        return [_time(run, self._device) for run in self._runs]

    def timings(self, threads: int, rounds_by_rank: Sequence[Sequence[Round]]) -> Timings:
        seconds = np.array(rounds_by_rank)  # [rank, round, probe, pass]
        kernels: dict[str, list[Sample]] = {name: [] for name in KERNELS}
        for index, (name, probe) in enumerate(self._chosen):
            passes = seconds[:, :, index].reshape(-1, 2).T.tolist()
            kernels[name].append(Sample(probe.shape, *map(typical, passes)))
        return Timings(threads, kernels, _lag(seconds.sum(axis=3)))


def _lag(seconds: NDArray[np.float64]) -> float:
    """By how much the slowest rank trails the mean, over stretches about as long as a step."""
    ends = seconds.mean(axis=(0, 1)).cumsum()
    firsts = np.flatnonzero(np.diff(ends // _STRETCH_SECONDS, prepend=-1))
    stretches = np.add.reduceat(seconds, firsts, axis=2)
    return max(0.0, float(stretches.max(axis=0).sum() / stretches.mean(axis=0).sum() - 1))


def typical(values: Sequence[float]) -> float:
    """The mean without the extremes. Delays that are common belong to the machine."""
    cut = (len(values) + 3) // 8
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _spread(
    name: str, offered: Sequence[Probe], rates: Rates, precision: str, budget: float
) -> list[Probe]:
    """Shapes whose times should lie evenly on a logarithmic scale, and which differ otherwise."""
    kernel, fp32 = KERNELS[name], precision == "fp32"
    guesses = np.log([from_rates(kernel, each.shape, rates, fp32=fp32).both for each in offered])
    longest = np.log(budget * _LONGEST.get(name, _LONGEST_OTHERWISE))
    fitting = max(_FEWEST_SHAPES, int((guesses <= longest).sum()))
    left = np.argsort(guesses, kind="stable")[:fitting].tolist()
    last, random, chosen = guesses[left[-1]], np.random.default_rng(0), []
    for target in np.linspace(last, last - np.log(_SPAN), min(_SHAPES, len(left))):
        misses = abs(guesses[left] - target) + random.uniform(0, 0.5, len(left))
        chosen.append(offered[left.pop(int(misses.argmin()))])
    return chosen


def _rough_rates(device: torch.device, precision: str) -> Rates:
    def seconds(work: Callable[[], object]) -> float:
        return min(_time(Run(work), device)[0] for _ in range(3))

    size = 384 if device.type == "cpu" else 4096
    square, small = torch.ones(size, size, device=device), torch.ones(1, device=device)
    low, large = square.to(DTYPES[precision]), torch.ones(16 * size**2, device=device)
    return Rates(
        2 * size**3 / seconds(lambda: low @ low),
        2 * size**3 / seconds(lambda: square @ square),
        large.nbytes / seconds(large.neg_) / 2,
        seconds(small.neg_),
    )


def _time(run: Run, device: torch.device) -> tuple[float, float]:
    started = now(device)
    result = run.forward()
    between = now(device)
    if run.backward is None:
        return between - started, 0.0
    run.backward(result)
    return between - started, now(device) - between
