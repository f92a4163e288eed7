"""The sources that describe nodes, whose processes are still to be started."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import replace

from forerun.cluster import network
from forerun.cluster.description import Cluster, ClusterError, Notice, exactly
from forerun.cluster.inputs import (
    DiscoveryInputs,
    consecutive_endpoints,
    parse_count,
    parse_endpoint,
    ranks_of,
)
from forerun.settings.cluster import LOOPBACK

_TORCH_RENDEZVOUS_PORT = 29400


def kubeflow(request: DiscoveryInputs) -> Cluster:
    """A PyTorchJob's RANK and WORLD_SIZE do not count processes, and are not read."""
    variables = request.variables
    if ":" in variables.text("PET_NNODES"):
        return _elastic_kubeflow(request)
    nnodes = variables.count("PET_NNODES")
    node = variables.index("PET_NODE_RANK", nnodes, "PET_NNODES")
    master = variables.get("PET_MASTER_ADDR") or variables.get("MASTER_ADDR")
    master = master or variables.text("PET_MASTER_ADDR")
    port = request.first_port("PET_MASTER_PORT", "MASTER_PORT")
    return equal_nodes("kubeflow", nnodes, node, request.processes_per_node(), master, port.number)


def sagemaker(request: DiscoveryInputs) -> Cluster:
    variables = request.variables
    hosts, current = _json_names(variables.text("SM_HOSTS")), variables.text("SM_CURRENT_HOST")
    if current not in hosts:
        raise ClusterError(
            "conflict", f"SM_CURRENT_HOST is {current}, which SM_HOSTS does not list"
        )
    cluster = _listed_nodes(request, "sagemaker", hosts, hosts.index(current), "SM_HOSTS")
    return replace(cluster, interface=variables.get("SM_NETWORK_INTERFACE_NAME"))


def kubernetes(request: DiscoveryInputs) -> Cluster:
    variables = request.variables
    nnodes, master = variables.count("NNODES"), variables.text("MASTER_ADDR")
    node = variables.index("JOB_COMPLETION_INDEX", nnodes, "NNODES")
    port = request.first_port("MASTER_PORT").number
    return equal_nodes("kubernetes", nnodes, node, request.processes_per_node(), master, port)


def ips(request: DiscoveryInputs) -> Cluster:
    hosts = request.flags.ips
    if "NODE_RANK" in request.variables:
        node = request.variables.index("NODE_RANK", len(hosts), "--ips")
    elif len(own := set(filter(network.is_this_machine, hosts))) == 1:
        node = hosts.index(own.pop())
    else:
        raise ClusterError(
            "missing_variable",
            f"NODE_RANK is not set, and {'more than one' if own else 'none'} of --ips is this "
            "machine; set it to this node's place in the list, from 0",
        )
    return _listed_nodes(request, "ips", hosts, node, "--ips")


def local(request: DiscoveryInputs) -> Cluster:
    variables = request.variables
    cluster = _listed_nodes(request, "local", [LOOPBACK], 0, "--nproc_per_node")
    if cluster.processes == 1:
        cluster = replace(cluster, rank=0, local_rank=0)
    for name in ("SLURM_JOB_NUM_NODES", "SLURM_NTASKS"):
        if name in variables and variables.integer(name) > 1:
            message = (
                f"{name} is {variables.text(name)}, but srun did not start this process, so it "
                "runs alone; put srun before the command"
            )
            return replace(cluster, warnings=(Notice("slurm_without_srun", message),))
    return cluster


def equal_nodes(
    source: str, nnodes: int, node: int, processes: int, master_host: str, master_port: int
) -> Cluster:
    return Cluster(
        source=source,
        master_host=master_host,
        master_port=master_port,
        world_size=nnodes * processes,
        nnodes=nnodes,
        node_rank=node,
        global_ranks_on_this_node=ranks_of(node, processes),
        processes=processes,
        launcher_rank=node,
        launchers=exactly(nnodes),
    )


def _listed_nodes(
    request: DiscoveryInputs, source: str, hosts: Sequence[str], node: int, listed_by: str
) -> Cluster:
    processes, port = request.processes_per_node(), request.first_port("MASTER_PORT")
    endpoints = consecutive_endpoints(hosts, [processes] * len(hosts), port, listed_by)
    cluster = equal_nodes(source, len(hosts), node, processes, hosts[0], port.number)
    return replace(cluster, hosts=tuple(hosts), endpoints=endpoints)


def _elastic_kubeflow(request: DiscoveryInputs) -> Cluster:
    variables = request.variables
    bounds = variables.text("PET_NNODES").split(":", 1)
    least, most = (parse_count(bound, "PET_NNODES", at_least=1) for bound in bounds)
    if least > most:
        raise ClusterError("conflict", f"PET_NNODES asks for at least {least} and at most {most}")
    name = "PET_RDZV_ENDPOINT"
    host, port = parse_endpoint(variables.text(name), name, _TORCH_RENDEZVOUS_PORT)
    return Cluster(
        source="kubeflow",
        master_host=host,
        master_port=request.first_port(default=port).number,
        processes=request.processes_per_node(),
        launcher_rank=None,
        launchers=range(least, most + 1),
    )


def _json_names(text: str) -> list[str]:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        names = None
    if names and isinstance(names, list) and all(each and isinstance(each, str) for each in names):
        return names
    raise ClusterError(
        "bad_list", f"SM_HOSTS: expected a JSON list of names, got {reprlib.repr(text)}"
    )
