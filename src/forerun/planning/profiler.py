"""Measures a profile: every kernel at a spread of shapes, and every collective across sizes."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from forerun.cluster import machine
from forerun.cluster.discovery import discover
from forerun.console.progress import ShowProgress, progress
from forerun.distributed import collectives
from forerun.distributed.collectives import Finish
from forerun.distributed.context import ParallelContext
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.errors import UserError
from forerun.planning.device_costs import from_rates
from forerun.planning.kernels import KERNELS
from forerun.planning.probes import Probe, ProbeRun, Probes
from forerun.planning.profile import (
    COMPRESSED,
    CURVES,
    STEADY_DRIFT,
    Device,
    KernelSample,
    Links,
    Point,
    Profile,
    Rates,
    Timings,
)
from forerun.settings.planning import ProfileSettings
from forerun.training import hardware
from forerun.training.hardware import DTYPES, device_name, now, release_free_memory, resident_bytes

logger = logging.getLogger(__name__)

_LINKS_SHARE = 0.3  # The links get this share of the time.
_SHAPES, _MIN_SHAPES = 12, 3
_SPAN = 100  # A kernel's longest sample takes this many times as long as its shortest.
# A kernel's longest sample, as a share of the budget. A step is mostly the first few.
_SHARES = {"mixer": 1 / 120, "vocabulary": 1 / 120, "linear": 1 / 500, "muon": 1 / 400}
_SHARES |= {"attention": 1 / 800, "attention_with_dropout": 1 / 1000, "click_batch": 1 / 8000}
_DEFAULT_SHARE = 1 / 2000
_WINDOW_SECONDS = 0.2
Round = list[tuple[float, float]]
_SMALLEST_BYTES, _GROWTH = 1 << 10, 4
_LARGEST_BYTES = {"cpu": 1 << 26, "cuda": 1 << 28}
_SIZES_EXPECTED = 8
_MIN_REPEATS, _MAX_REPEATS = 2, 40
_SHORTEST_WINDOW_SECONDS = 4e-3  # a thread that waits for a core gets one within this
_MAX_SLOWDOWN = 4.0
_LAYER_BYTES, _LAYER_MULTIPLIES = 8 << 20, 32  # The bytes exceed a core's own caches.
Start = Callable[[], Finish]


def measure_profile(settings: ProfileSettings, context: ParallelContext) -> Profile:
    """Time the kernels and the links. Every rank must call this."""
    device, comm = context.device, context.comm
    cluster = discover(settings)
    nodes = comm.gather(cluster.node_rank or 0)
    if len(sizes := set(Counter(nodes).values())) > 1:
        raise UserError(f"the nodes run {min(sizes)} to {max(sizes)} ranks; give each as many")
    hardware.tune_process(device)
    precision: Any = hardware.choose_precision(settings.precision, device)
    link_seconds = _LINKS_SHARE * settings.seconds if comm.size > 1 else 0
    kernels = _KernelRounds(context, precision, settings.seconds - link_seconds)
    # A machine's speed drifts, so the kernels are timed at both ends.
    kernels.run_half("first")
    within, between = _time_links(context, nodes, link_seconds)
    kernels.run_half("second")
    kernels.repeat_if_drifting()
    timings = kernels.timings()
    del kernels
    release_free_memory(device)  # What stays resident is code and the libraries' buffers.
    kind: Any = device.type
    described = Device(
        kind=kind,
        name=device_name(device),
        precision=precision,
        memory_bytes=min(comm.gather(hardware.memory_bytes(device))),
        resident_bytes=max(comm.gather(resident_bytes(device))),
        timings=timings,
    )
    return Profile(
        device=described,
        nodes=len(set(nodes)),
        ranks_per_node=sizes.pop(),
        within=within,
        between=between,
    )


class _KernelRounds:
    """All ranks take each round at once, as they do a step. A CPU's rank has more threads when it
    has the machine to itself, so rank 0 then takes the round again, alone."""

    def __init__(self, context: ParallelContext, precision: str, seconds: float) -> None:
        self._comm, self._seconds = context.comm, seconds
        self._has_solo = context.device.type == "cpu" and context.nranks > 1
        budget = seconds / 2 if self._has_solo else seconds
        self._timer = KernelTimer(context.device, precision, context.comm, budget)
        self._threads = torch.get_num_threads(), machine.usable_cores()
        self._together: list[Round] = []
        self._alone: list[Round] = []
        self._halves: list[tuple[int, float]] = []  # Each has its rounds and a round's seconds.

    def run_half(self, which: str) -> None:
        started, done, first = time.monotonic(), 0.0, len(self._together)
        logger.info("Timing: kernels, %s half.", which)
        with progress(f"Kernels, {which} half") as show:
            while done < 1:
                self._together.append(self._timer.round())
                self._comm.sum([0])
                if self._has_solo and self._comm.rank == 0:
                    torch.set_num_threads(self._threads[1])
                    self._alone.append(self._timer.round())
                    torch.set_num_threads(self._threads[0])
                elapsed = (time.monotonic() - started) / (self._seconds / 2)
                (done,) = self._comm.sum([elapsed if self._comm.rank == 0 else 0])
                show(min(done, 1), "")
        rounds = self._together[first:]
        seconds = trimmed_mean([sum(map(sum, each)) for each in rounds])
        self._halves.append((len(rounds), self._comm.sum([seconds])[0]))

    def repeat_if_drifting(self) -> None:
        """The times are sums over the ranks, so all ranks take the same decisions."""
        if (drift := _drift(self._halves)) <= STEADY_DRIFT:
            return
        logger.info("The machine's speed changed by %.0f%%, so it is timed again.", 100 * drift)
        self.run_half("extra")
        if _drift(self._halves[1:]) <= STEADY_DRIFT:  # The first half was a passing state.
            rounds, _ = self._halves.pop(0)
            del self._together[:rounds], self._alone[:rounds]
        elif self._comm.rank == 0:
            logger.warning(
                "the machine's speed drifted by %.0f%% while it was measured, so plans from this "
                "profile give a wider range; measure again when it is otherwise idle",
                100 * _drift(self._halves),
            )

    def timings(self) -> list[Timings]:
        together = self._timer.timings(self._threads[0], self._comm.gather(self._together))
        together = replace(together, drift=_drift(self._halves))
        alone = [self._timer.timings(self._threads[1], [self._alone])] if self._alone else []
        return [together, *alone]


def _drift(halves: Sequence[tuple[int, float]]) -> float:
    seconds = [each for _, each in halves]
    return max(seconds) / min(seconds) - 1


def _time_links(
    context: ParallelContext, nodes: list[int], seconds: float
) -> tuple[Links | None, Links | None]:
    """Time the links within each node, and those of all ranks if they span several nodes."""
    members = [[rank for rank, at in enumerate(nodes) if at == node] for node in sorted({*nodes})]
    world, spans_nodes = context.get_device_context().group, len(members) > 1
    groups = {"within a node": None, "between nodes": world if spans_nodes else None}
    if len(members[0]) > 1:
        local = dist.new_subgroups_by_enumeration(members)[0] if spans_nodes else world
        groups["within a node"] = local
    seconds /= max(1, sum(group is not None for group in groups.values()))
    found: list[Links | None] = []
    for place, group in groups.items():
        if group is None:
            found.append(None)
            continue
        logger.info("Timing: links %s.", place)
        with progress(f"Links {place}") as show:
            found.append(LinkTimer(group, context.comm, context.device).links(seconds, show))
    return found[0], found[1]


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
            for probe in _choose_shapes(name, offered, rates, precision, seconds)
        ]
        self._runs = [probe.make() for _, probe in self._chosen]
        for run in self._runs:  # A warm-up pays for what is done only once.
            _time(run, device)

    def round(self) -> Round:
        return [_time(run, self._device) for run in self._runs]

    def timings(self, threads: int, rounds_by_rank: Sequence[Sequence[Round]]) -> Timings:
        seconds = np.array(rounds_by_rank)  # [ranks, rounds, probes, forward or backward]
        kernels: dict[str, list[KernelSample]] = {name: [] for name in KERNELS}
        for index, (name, probe) in enumerate(self._chosen):
            passes = seconds[:, :, index].reshape(-1, 2).T.tolist()
            kernels[name].append(KernelSample(probe.shape, *map(trimmed_mean, passes)))
        return Timings(threads, kernels, _lag(seconds.sum(axis=3)))


def _lag(seconds: NDArray[np.float64]) -> float:
    """Find how far the slowest rank trails the mean, over windows about as long as a step."""
    ends = seconds.mean(axis=(0, 1)).cumsum()
    firsts = np.flatnonzero(np.diff(ends // _WINDOW_SECONDS, prepend=-1))
    windows = np.add.reduceat(seconds, firsts, axis=2)
    return max(0.0, float(windows.max(axis=0).sum() / windows.mean(axis=0).sum() - 1))


def trimmed_mean(values: Sequence[float]) -> float:
    """The mean without the extremes. Delays that are common belong to the machine."""
    cut = (len(values) + 3) // 8
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _choose_shapes(
    name: str, offered: Sequence[Probe], rates: Rates, precision: str, budget: float
) -> list[Probe]:
    """Pick varied shapes whose estimated times lie evenly on a logarithmic scale."""
    kernel, fp32 = KERNELS[name], precision == "fp32"
    guesses = np.log([from_rates(kernel, each.shape, rates, fp32=fp32).both for each in offered])
    longest = np.log(budget * _SHARES.get(name, _DEFAULT_SHARE))
    fitting = max(_MIN_SHAPES, int((guesses <= longest).sum()))
    left = np.argsort(guesses, kind="stable")[:fitting].tolist()
    last, random, chosen = guesses[left[-1]], np.random.default_rng(0), []
    for target in np.linspace(last, last - np.log(_SPAN), min(_SHAPES, len(left))):
        misses = abs(guesses[left] - target) + random.uniform(0, 0.5, len(left))
        chosen.append(offered[left.pop(int(misses.argmin()))])
    return chosen


def _rough_rates(device: torch.device, precision: str) -> Rates:
    def seconds(work: Callable[[], object]) -> float:
        return min(_time(ProbeRun(work), device)[0] for _ in range(3))

    size = 384 if device.type == "cpu" else 4096
    square, small = torch.ones(size, size, device=device), torch.ones(1, device=device)
    low, large = square.to(DTYPES[precision]), torch.ones(16 * size**2, device=device)
    return Rates(
        2 * size**3 / seconds(lambda: low @ low),
        2 * size**3 / seconds(lambda: square @ square),
        large.nbytes / seconds(large.neg_) / 2,
        seconds(small.neg_),
    )


def _time(run: ProbeRun, device: torch.device) -> tuple[float, float]:
    started = now(device)
    result = run.forward()
    between = now(device)
    if run.backward is None:
        return between - started, 0.0
    run.backward(result)
    return between - started, now(device) - between


class LinkTimer:
    """All ranks time their own `group` at once, and agree on every decision through `comm`."""

    def __init__(
        self, group: dist.ProcessGroup, comm: HostCommunicator, device: torch.device
    ) -> None:
        self._group, self._comm, self._device = group, comm, device
        size = 128 if device.type == "cpu" else 2048
        self._square = torch.ones(size, size, device=device)
        self._activations = torch.ones(_LAYER_BYTES // 4) if device.type == "cpu" else None
        self._tags = count()

    def links(self, seconds: float, show: ShowProgress) -> Links:
        allowed = seconds / len(CURVES) / _SIZES_EXPECTED
        curves = {}
        for kind in CURVES:
            curves[kind] = self._curve(kind, allowed)
            show(len(curves) / len(CURVES), "")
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
            began = now(self._device)
            first = self._rank_mean(min(self._alone(start) for _ in range(2)))
            turn = self._rank_mean(now(self._device) - began) / 2
            window = max(1.5 * first, _SHORTEST_WINDOW_SECONDS)
            both_timings = turn + (turn - first + window)
            repeats = min(max(int(allowed / both_timings), _MIN_REPEATS), _MAX_REPEATS)
            seconds = self._rank_mean(trimmed_mean([self._alone(start) for _ in range(repeats)]))
            stolen = trimmed_mean([self._beside_compute(start, window)[0] for _ in range(repeats)])
            held = size // self._group.size() if kind == "all_gather" else size
            points.append(Point(held, seconds, max(0.0, self._rank_mean(stolen))))
            if 4 * _GROWTH * seconds > allowed and len(points) > 1:
                break
            size *= _GROWTH
        sizes, *times = zip(*points, strict=True)
        return list(map(Point, sizes, *map(_isotonic, times)))

    def _slowdown(self, point: Point) -> float:
        """Infer the slowdown from what is left of an all-reduce after computing for half of it."""
        start, window = self._collective("all_reduce", point.size_bytes), point.seconds / 2
        left = self._rank_mean(
            trimmed_mean([self._beside_compute(start, window)[1] for _ in range(5)])
        )
        progress = (point.seconds - left) / window
        return 1 / min(1.0, max(progress, 1 / _MAX_SLOWDOWN))

    def _compute_a_layer(self) -> None:
        """In a step, a collective follows compute: its threads sleep, its code has left the caches
        and the ranks arrive apart. On CPUs that adds about a millisecond to what a tight loop of
        collectives would show, and a DLRM's step has eight or more."""
        if self._activations is not None:
            self._activations.neg_()
            for _ in range(_LAYER_MULTIPLIES):
                torch.mm(self._square, self._square)

    def _alone(self, start: Start) -> float:
        self._compute_a_layer()
        started = now(self._device)
        start()()
        return now(self._device) - started

    def _beside_compute(self, start: Start, window: float) -> tuple[float, float]:
        """Return the time that compute lost, and the part of it spent waiting at the end.

        The compute is many short ticks. Most go undisturbed, which tells what all would take.
        """
        self._comm.sum([0])
        self._compute_a_layer()
        started = now(self._device)
        finish = start()
        ticks: list[float] = []
        last = now(self._device)
        while not ticks or last < started + window:
            torch.mm(self._square, self._square)
            previous, last = last, now(self._device)
            ticks.append(last - previous)
        finish()
        ended = now(self._device)
        return ended - started - len(ticks) * statistics.median(ticks), ended - last

    def _rank_mean(self, value: float) -> float:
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


def _isotonic(values: Sequence[float]) -> list[float]:
    """More bytes never take less time, so a run of values that falls is noise, and is levelled."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and statistics.fmean(pools[-2]) > statistics.fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.fmean(pool) for pool in pools for _ in pool]
