"""Taking this process's place among the ranks of a command."""

import logging
import os
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from forerun.cluster.description import Cluster
from forerun.cluster.discovery import discover
from forerun.cluster.machine import has_launcher
from forerun.commands.devices import gpus_for_workers, open_device
from forerun.commands.launch import run_in_workers
from forerun.console.messages import show_messages
from forerun.distributed.context import ParallelContext
from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.strategy import ParallelStrategy, launcher_hosts_store
from forerun.files.errors import PeerFailure, UserError
from forerun.settings.base import declarations
from forerun.settings.cluster import ClusterSettings
from forerun.settings.training import DeviceSettings
from forerun.training.hardware import failures_explained
from forerun.training.signals import Interrupted

_MAY_DIFFER = {"device", "device_ids", "prepare_workers", *declarations(ClusterSettings)}


def on_every_rank(
    command: str,
    settings: ClusterSettings,
    work: Callable[[ParallelContext], Mapping[str, Any]],
    *,
    for_less_memory: str,
    nrings: int = 1,
) -> dict[str, Any]:
    """Start workers that run `command`, if this process is to. Otherwise join the ranks, if there
    are others, and do the `work`."""
    show_messages()
    assert isinstance(settings, DeviceSettings)
    gpus = gpus_for_workers(settings)
    if result := run_in_workers(command, settings, len(gpus) or 1, gpus):
        return result
    with (
        _joined(settings, nrings) as context,
        torch.random.fork_rng(devices=[]),
        failures_explained(for_less_memory),
    ):
        return dict(work(context))


@contextmanager
def _joined(settings: ClusterSettings, nrings: int) -> Iterator[ParallelContext]:
    """Only rank 0 shows messages."""
    assert isinstance(settings, DeviceSettings)
    cluster = discover(settings)
    strategy = ParallelStrategy.from_cluster(cluster, nrings, settings.peer_timeout_seconds)
    device = open_device(settings, (cluster.local_rank or 0) if strategy.nranks > 1 else None)
    if cluster.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", cluster.interface)
    logger = logging.getLogger("forerun")
    level = logger.level
    logger.setLevel(logging.ERROR if strategy.local_rank else level)
    try:
        with ParallelContext(strategy, device) as context, _told_once(context, cluster):
            _check_same_flags(settings, context.comm)
            yield context
    finally:
        logger.setLevel(level)


@contextmanager
def _told_once(context: ParallelContext, cluster: Cluster) -> Iterator[None]:
    """torchrun merges the output of a node's ranks, and most errors are raised on all of them.
    Its store outlives them, and so can tell who was first."""
    try:
        yield
    except (UserError, Interrupted) as error:
        if launcher_hosts_store() and not has_launcher() and not isinstance(error, PeerFailure):
            with suppress(RuntimeError):  # without a store, every rank speaks
                error.is_repeat = not context.is_first_with(f"{cluster.node_rank}/{error}")
        raise


def _check_same_flags(settings: ClusterSettings, comm: HostCommunicator) -> None:
    """Numbers and choices. Paths may differ from node to node."""
    declared = declarations(type(settings))
    own = {
        name: value
        for name, value in settings.given.items()
        if isinstance(value, int | float)
        or typing.get_origin(declared[name].type) is typing.Literal
        if name not in _MAY_DIFFER
    }
    first, *others = comm.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name in sorted(first.keys() | theirs.keys()):
            values = [each.get(name, "not given") for each in (first, theirs)]
            if values[0] != values[1]:
                raise UserError(
                    f"--{name} is {values[0]} on rank 0, but {values[1]} on rank {rank}"
                )
