"""`discover`, which picks the source that describes this job, and Paddle's calls for the same."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from forerun.cluster import network, node_sources, process_sources
from forerun.cluster.description import Cluster, Notice
from forerun.cluster.inputs import DEFAULT_PORT, DiscoveryInputs, Variables, ranks_of
from forerun.files.errors import UserError
from forerun.settings.cluster import LOOPBACK, DiscoverySettings

logger = logging.getLogger(__name__)

Source = Callable[[DiscoveryInputs], Cluster]
Device = int | str

# A source is chosen if all of its variables are set. The innermost launcher comes first,
# since the outer ones leave their variables behind.
_SOURCES: tuple[tuple[Source, tuple[str, ...]], ...] = (
    (process_sources.torchrun, ("RANK", "LOCAL_RANK")),
    (process_sources.openmpi, ("OMPI_COMM_WORLD_RANK",)),
    (process_sources.mpich, ("MPI_LOCALNRANKS",)),  # srun may set PMI_RANK too.
    (process_sources.slurm, ("SLURM_STEP_NODELIST",)),
    (node_sources.paddlecloud, ("PADDLE_TRAINERS",)),
    (node_sources.kubeflow, ("PET_NNODES",)),
    (node_sources.sagemaker, ("SM_HOSTS",)),
    (node_sources.kubernetes, ("JOB_COMPLETION_INDEX", "NNODES")),
    (node_sources.kubernetes, ("JOB_COMPLETION_INDEX", "MASTER_ADDR")),
    (process_sources.env, ("RANK",)),
    (process_sources.env, ("WORLD_SIZE",)),
)


def discover(
    settings: DiscoverySettings | None = None,
    environ: Mapping[str, str] = os.environ,
    default_processes: int = 1,
) -> Cluster:
    """Describe the job that this process is part of, connecting to nothing.

    Raises `ClusterError` if the chosen source is incomplete; no other is tried in its place.
    """
    flags = settings or DiscoverySettings()
    source, trigger = _choose_source(Variables(environ), flags)
    cluster = _read_source(
        source, DiscoveryInputs(Variables(environ, trigger), flags, default_processes)
    )
    if cluster.source == "local" and _is_sweep(Variables(environ)):
        cause = "JOB_COMPLETION_INDEX and MASTER_ADDR are set, but not NNODES"
        return replace(cluster, remark=f"{cause}, so this pod runs alone, as one of a sweep")
    return cluster


def _read_source(source: Source, inputs: DiscoveryInputs) -> Cluster:
    cluster = source(inputs)
    if _names_nodes(inputs.flags) and inputs.flags.ips != cluster.hosts:
        notice = Notice("node_ips_ignored", f"--ips is ignored: {cluster.source} gives the nodes")
        return replace(cluster, warnings=(notice, *cluster.warnings))
    return cluster


def show_warnings(cluster: Cluster) -> None:
    for notice in cluster.warnings:
        logger.warning("%s", notice.message)
    if cluster.remark:
        logger.warning("%s", cluster.remark)


def _choose_source(variables: Variables, flags: DiscoverySettings) -> tuple[Source, str | None]:
    for source, triggers in _SOURCES:
        if source is node_sources.kubernetes and _is_sweep(variables):
            continue
        if all(name in variables for name in triggers):
            return source, triggers[0]
    return node_sources.ips if _names_nodes(flags) else node_sources.local, None


def _is_sweep(variables: Variables) -> bool:
    """A manifest names its first pod, whose address is not yet known. So a numeric MASTER_ADDR
    without NNODES is taken for a stray one, with a warning."""
    is_numeric = network.is_address(variables.get("MASTER_ADDR") or "")
    return is_numeric and "JOB_COMPLETION_INDEX" in variables and "NNODES" not in variables


def _names_nodes(flags: DiscoverySettings) -> bool:
    return flags.ips not in ((), (LOOPBACK,))


@dataclass(frozen=True)
class PodTrainer:
    rank: int
    endpoint: str
    accelerators: tuple[Device, ...]


@dataclass(frozen=True)
class Pod:
    """One node's part of a cluster."""

    rank: int
    addr: str
    device_mode: object
    trainers: tuple[PodTrainer, ...]


def use_paddlecloud() -> bool:
    """Return whether all four variables of a PaddleCloud job are set."""
    variables = Variables(os.environ)
    return all(name in variables for name in node_sources.PADDLECLOUD_VARIABLES)


def get_trainers_num() -> int:
    """Return PADDLE_TRAINERS_NUM, or 1. It has no bearing on the world size."""
    variables = Variables(os.environ)
    return variables.integer("PADDLE_TRAINERS_NUM") if "PADDLE_TRAINERS_NUM" in variables else 1


def get_cloud_cluster(
    node_ips: str | Sequence[str] | None,
    device_mode: object,
    devices_per_proc: Sequence[Device | Sequence[Device]],
    port: int | None = DEFAULT_PORT,
) -> tuple[Cluster, Pod]:
    """Return the PaddleCloud job, and this node's part of it.

    Each node runs a process for each entry of `devices_per_proc`: a device or a list of them.
    `device_mode` is passed on to the pod. The environment wins over `node_ips`, with a warning.
    """
    if not devices_per_proc:
        raise UserError("devices_per_proc is empty; give an entry for each process of a node")
    flags = DiscoverySettings.from_mapping(
        {"ips": node_ips or (), "nproc_per_node": len(devices_per_proc), "started_port": port}
    )
    cluster = _read_source(
        node_sources.paddlecloud, DiscoveryInputs(Variables(os.environ), flags, 1)
    )
    show_warnings(cluster)
    assert cluster.hosts and cluster.endpoints and cluster.node_rank is not None
    device_lists = [[entry] if isinstance(entry, Device) else entry for entry in devices_per_proc]
    ranks = ranks_of(cluster.node_rank, cluster.processes)
    trainers = tuple(
        PodTrainer(rank, cluster.endpoints[rank], tuple(devices))
        for rank, devices in zip(ranks, device_lists, strict=True)
    )
    return cluster, Pod(cluster.node_rank, cluster.hosts[cluster.node_rank], device_mode, trainers)
