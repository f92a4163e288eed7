"""Choosing the source that describes this job."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

from forerun.cluster import network, node_sources, process_sources
from forerun.cluster.description import Cluster, Notice
from forerun.cluster.inputs import DiscoveryInputs, Variables
from forerun.cluster.paddlecloud import paddlecloud
from forerun.settings.cluster import LOOPBACK, DiscoverySettings

logger = logging.getLogger(__name__)

Source = Callable[[DiscoveryInputs], Cluster]

# Each source with the variables that, all set, select it. The innermost launcher comes first,
# since the outer ones leave their variables behind.
_SOURCES: tuple[tuple[Source, tuple[str, ...]], ...] = (
    (process_sources.torchrun, ("RANK", "LOCAL_RANK")),
    (process_sources.openmpi, ("OMPI_COMM_WORLD_RANK",)),
    (process_sources.mpich, ("MPI_LOCALNRANKS",)),  # not PMI_RANK, which srun may set too
    (process_sources.slurm, ("SLURM_STEP_NODELIST",)),
    (paddlecloud, ("PADDLE_TRAINERS",)),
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
    source, trigger = _choose(Variables(environ), flags)
    cluster = ask(source, DiscoveryInputs(Variables(environ, trigger), flags, default_processes))
    if cluster.source == "local" and _is_sweep(Variables(environ)):
        cause = "JOB_COMPLETION_INDEX and MASTER_ADDR are set, but not NNODES"
        return replace(cluster, remark=f"{cause}, so this pod runs alone, as one of a sweep")
    return cluster


def ask(source: Source, request: DiscoveryInputs) -> Cluster:
    cluster = source(request)
    if _names_nodes(request.flags) and request.flags.ips != cluster.hosts:
        notice = Notice("node_ips_ignored", f"--ips is ignored: {cluster.source} gives the nodes")
        return replace(cluster, warnings=(notice, *cluster.warnings))
    return cluster


def show_warnings(cluster: Cluster) -> None:
    for notice in cluster.warnings:
        logger.warning("%s", notice.message)
    if cluster.remark:
        logger.warning("%s", cluster.remark)


def _choose(variables: Variables, flags: DiscoverySettings) -> tuple[Source, str | None]:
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
