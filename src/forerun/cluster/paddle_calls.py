"""The calls with which Paddle's own scripts read PaddleCloud's variables."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.cluster import paddlecloud
from forerun.cluster.description import Cluster
from forerun.cluster.discovery import ask, show_warnings
from forerun.cluster.inputs import DEFAULT_PORT, DiscoveryInputs, Variables, ranks_of
from forerun.files.errors import UserError
from forerun.settings.cluster import DiscoverySettings

Device = int | str


@dataclass(frozen=True)
class Trainer:
    rank: int
    endpoint: str
    accelerators: tuple[Device, ...]


@dataclass(frozen=True)
class Pod:
    """One node's part of a cluster."""

    rank: int
    addr: str
    device_mode: object
    trainers: tuple[Trainer, ...]


def use_paddlecloud() -> bool:
    """Whether all four variables of a PaddleCloud job are set."""
    variables = Variables(os.environ)
    return all(name in variables for name in paddlecloud.REQUIRED)


def get_trainers_num() -> int:
    """PADDLE_TRAINERS_NUM, or 1. It has no bearing on the world size."""
    variables = Variables(os.environ)
    return variables.integer("PADDLE_TRAINERS_NUM") if "PADDLE_TRAINERS_NUM" in variables else 1


def get_cloud_cluster(
    node_ips: str | Sequence[str] | None,
    device_mode: object,
    devices_per_proc: Sequence[Device | Sequence[Device]],
    port: int | None = DEFAULT_PORT,
) -> tuple[Cluster, Pod]:
    """The PaddleCloud job, and this node's part of it.

    Each node runs a process for each entry of `devices_per_proc`: a device or a list of them.
    `device_mode` is passed on to the pod. The environment wins over `node_ips`, with a warning.
    """
    if not devices_per_proc:
        raise UserError("devices_per_proc is empty; give an entry for each process of a node")
    flags = DiscoverySettings.from_mapping(
        {"ips": node_ips or (), "nproc_per_node": len(devices_per_proc), "started_port": port}
    )
    cluster = ask(paddlecloud.paddlecloud, DiscoveryInputs(Variables(os.environ), flags, 1))
    show_warnings(cluster)
    assert cluster.hosts and cluster.endpoints and cluster.node_rank is not None
    ranks = ranks_of(cluster.node_rank, cluster.processes)
    trainers = tuple(
        Trainer(rank, cluster.endpoints[rank], _as_tuple(devices))
        for rank, devices in zip(ranks, devices_per_proc, strict=True)
    )
    return cluster, Pod(cluster.node_rank, cluster.hosts[cluster.node_rank], device_mode, trainers)


def _as_tuple(devices: Device | Sequence[Device]) -> tuple[Device, ...]:
    return (devices,) if isinstance(devices, int | str) else tuple(devices)
