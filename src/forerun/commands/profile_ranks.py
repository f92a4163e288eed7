"""What each rank does to measure a profile."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import forerun.commands.train  # noqa: F401  A run holds all this, so its memory is counted.
from forerun.cluster import machine
from forerun.cluster.discovery import discover
from forerun.commands.joining import on_every_rank
from forerun.commands.profile import check_output, finish
from forerun.console.progress import progress
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.planning.measuring.device import KernelTimer, Round
from forerun.planning.measuring.links import LinkTimer
from forerun.planning.profile import Device, Links, Profile, Timings
from forerun.settings.planning import ProfileSettings
from forerun.training import hardware
from forerun.training.device_stats import device_name, release_free_memory, resident_bytes

logger = logging.getLogger(__name__)

_LINKS_SHARE = 0.3  # of the time


def measure(settings: ProfileSettings) -> dict[str, Any]:
    def work(context: ParallelContext) -> dict[str, Any]:
        context.comm.on_rank0(partial(check_output, settings))
        found = _measure(settings, context)
        return dict(context.comm.broadcast_from_rank0(partial(finish, found, settings)))

    way = "lower --seconds, which sets how large the shapes get"
    return on_every_rank("profile", settings, work, for_less_memory=way)


def _measure(settings: ProfileSettings, context: ParallelContext) -> Profile:
    device, comm = context.device, context.comm
    cluster = discover(settings)
    nodes = comm.gather(cluster.node_rank or 0)
    if len(sizes := set(Counter(nodes).values())) > 1:
        raise UserError(f"the nodes run {min(sizes)} to {max(sizes)} ranks; give each as many")
    hardware.tune_process(device)
    precision: Any = hardware.choose_precision(settings.precision, device)
    for_links = _LINKS_SHARE * settings.seconds * (comm.size > 1)
    kernels = _Kernels(context, precision, settings.seconds - for_links)
    # A machine's speed drifts, so the kernels are timed at both ends.
    kernels.take_half("first")
    within, between = _links(context, nodes, for_links)
    kernels.take_half("second")
    timings = kernels.timings()
    del kernels
    release_free_memory(device)  # which leaves the code, and the libraries' own buffers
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


class _Kernels:
    """All ranks take each round at once, as they do a step. A CPU's rank has more threads when it
    has the machine to itself, so rank 0 then takes the round again, alone."""

    def __init__(self, context: ParallelContext, precision: str, seconds: float) -> None:
        self._comm, self._seconds = context.comm, seconds
        self._has_solo = context.device.type == "cpu" and context.nranks > 1
        each = seconds / (1 + self._has_solo)
        self._timer = KernelTimer(context.device, precision, context.comm, each)
        self._threads = torch.get_num_threads(), machine.usable_cores()
        self._together: list[Round] = []
        self._alone: list[Round] = []

    def take_half(self, which: str) -> None:
        started, done = time.monotonic(), 0.0
        with _progress(f"Kernels, {which} half") as show:
            while done < 1:
                self._together.append(self._timer.round())
                self._comm.sum([0])
                if self._has_solo and self._comm.rank == 0:
                    torch.set_num_threads(self._threads[1])
                    self._alone.append(self._timer.round())
                    torch.set_num_threads(self._threads[0])
                own = (time.monotonic() - started) / (self._seconds / 2)
                (done,) = self._comm.sum([own * (self._comm.rank == 0)])
                show(min(done, 1))

    def timings(self) -> list[Timings]:
        together = self._timer.timings(self._threads[0], self._comm.gather(self._together))
        alone = [self._timer.timings(self._threads[1], [self._alone])] if self._alone else []
        return [together, *alone]


def _links(
    context: ParallelContext, nodes: list[int], seconds: float
) -> tuple[Links | None, Links | None]:
    """Those within each node, and those of all the ranks if they are on several."""
    members = [[rank for rank, at in enumerate(nodes) if at == node] for node in sorted({*nodes})]
    world, spans_nodes = context.get_device_context().group, len(members) > 1
    groups = {"within a node": None, "between nodes": world if spans_nodes else None}
    if len(members[0]) > 1:
        groups["within a node"] = (
            dist.new_subgroups_by_enumeration(members)[0] if spans_nodes else world
        )
    seconds /= max(1, sum(group is not None for group in groups.values()))
    found: list[Links | None] = []
    for place, group in groups.items():
        if group is None:
            found.append(None)
            continue
        with _progress(f"Links {place}") as show:
            found.append(LinkTimer(group, context.comm, context.device).links(seconds, show))
    return found[0], found[1]


@contextmanager
def _progress(title: str) -> Iterator[Callable[[float], None]]:
    logger.info("Timing: %s.", title.lower())
    with progress(title) as show:
        yield lambda done: show(done, "")
