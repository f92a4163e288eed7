"""Joining the other ranks of a command, each on its own device."""

import logging
import os
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from forerun.cluster.description import Cluster
from forerun.cluster.discovery import discover
from forerun.cluster.machine import has_launcher
from forerun.distributed.context import ParallelContext
from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.strategy import ParallelStrategy, launcher_hosts_store
from forerun.files.errors import PeerFailure, UserError
from forerun.settings.base import declarations
from forerun.settings.cluster import ClusterSettings
from forerun.settings.commands import TrainSettings
from forerun.settings.training import DeviceSettings
from forerun.training import hardware, xla
from forerun.training.signals import Interrupted


@contextmanager
def join_ranks(settings: Any, out_of_memory_hint: str) -> Iterator[ParallelContext]:
    """Discover the cluster, open this rank's device and meet the other ranks, if there are any.

    `settings` are those of a command with the cluster and device flags. Within the block only
    rank 0 logs, and the caller's random state is left as it was.
    """
    cluster = discover(settings)
    nrings = getattr(settings, "nrings", 1)
    strategy = ParallelStrategy.from_cluster(cluster, nrings, settings.peer_timeout_seconds)
    device = open_device(settings, (cluster.local_rank or 0) if strategy.nranks > 1 else None)
    if cluster.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", cluster.interface)
    logger = logging.getLogger("forerun")
    level = logger.level
    logger.setLevel(logging.ERROR if strategy.local_rank else level)
    try:
        with (
            ParallelContext(strategy, device) as context,
            _errors_deduplicated(context, cluster),
            torch.random.fork_rng(devices=[]),
            hardware.failures_explained(out_of_memory_hint),
        ):
            hardware.check_address_space()
            _check_same_flags(settings, context.comm)
            yield context
    finally:
        logger.setLevel(level)


@contextmanager
def _errors_deduplicated(context: ParallelContext, cluster: Cluster) -> Iterator[None]:
    """torchrun merges the output of a node's ranks, and most errors are raised on all of them.
    Its store outlives them, and so can tell who was first."""
    try:
        yield
    except (UserError, Interrupted) as error:
        if launcher_hosts_store() and not has_launcher() and not isinstance(error, PeerFailure):
            with suppress(RuntimeError):  # Without a store, every rank prints it.
                error.is_repeat = not context.is_first_with(f"{cluster.node_rank}/{error}")
        raise


def _check_same_flags(settings: ClusterSettings, comm: HostCommunicator) -> None:
    """Compare the numbers and choices across the ranks. Paths may differ from node to node."""
    declared = declarations(type(settings))
    compared = {
        name: value
        for name, value in settings.given.items()
        if isinstance(value, int | float)
        or typing.get_origin(declared[name].type) is typing.Literal
        if not declared[name].per_node
    }
    first, *others = comm.gather(compared)
    for rank, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            expected, found = first.get(name, "not given"), other.get(name, "not given")
            if expected != found:
                raise UserError(f"--{name} is {expected} on rank 0, but {found} on rank {rank}")


def open_device(settings: DeviceSettings, local_rank: int | None = None) -> torch.device:
    """`local_rank` is None in a world of one."""
    if not (isinstance(settings, TrainSettings) and settings.use_tpu):
        return hardware.choose_device(
            settings.device, _device_ids(settings, local_rank is not None), local_rank
        )
    if settings.precision == "fp16":
        raise UserError("--precision fp16 is not for a TPU; use bf16")
    if local_rank is not None:
        raise UserError("--use_tpu drives all the cores from one process, but several were started")
    return xla.open_device(settings)


def gpus_for_workers(settings: DeviceSettings) -> Sequence[int]:
    ids = _device_ids(settings, several=(settings.given.get("nproc_per_node") or 1) > 1)
    return () if settings.given.get("use_tpu") else hardware.gpus_to_use(settings.device, ids)


def _device_ids(settings: DeviceSettings, several: bool) -> tuple[int, ...] | None:
    """The classic recipes' default of GPU 0 cannot be meant for several ranks."""
    return None if several and "device_ids" not in settings.given else settings.device_ids


def describe_ranks(context: ParallelContext, sharding: str = "none") -> str:
    if context.nranks == 1:
        return context.device.type
    strategy = " with FSDP" if sharding == "fsdp" else ""
    return f"{context.nranks} ranks{strategy} of {context.device.type}"
