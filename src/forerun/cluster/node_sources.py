"""The sources that describe nodes, whose processes are still to be started."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import replace

from forerun.cluster import network
from forerun.cluster.description import Cluster, ClusterError, Notice, exactly
from forerun.cluster.inputs import (
    DiscoveryInputs,
    FirstPort,
    Variables,
    consecutive_endpoints,
    distinct,
    endpoint,
    parse_count,
    parse_endpoint,
    ranks_of,
    split_list,
)
from forerun.settings.cluster import LOOPBACK

_TORCH_RENDEZVOUS_PORT = 29400
PADDLECLOUD_VARIABLES = "PADDLE_TRAINERS", "POD_IP", "PADDLE_TRAINER_ID", "TRAINER_PORTS_NUM"
_ENDPOINTS = "DISTRIBUTED_TRAINER_ENDPOINTS"


def kubeflow(inputs: DiscoveryInputs) -> Cluster:
    """A PyTorchJob's RANK and WORLD_SIZE do not count processes, and are not read."""
    variables = inputs.variables
    if ":" in variables.text("PET_NNODES"):
        return _elastic_kubeflow(inputs)
    nnodes = variables.count("PET_NNODES")
    node = variables.index("PET_NODE_RANK", nnodes, "PET_NNODES")
    master = variables.get("PET_MASTER_ADDR") or variables.get("MASTER_ADDR")
    master = master or variables.text("PET_MASTER_ADDR")
    port = inputs.first_port("PET_MASTER_PORT", "MASTER_PORT")
    return _equal_nodes("kubeflow", nnodes, node, inputs.processes_per_node(), master, port.number)


def sagemaker(inputs: DiscoveryInputs) -> Cluster:
    variables = inputs.variables
    hosts, current = _json_names(variables.text("SM_HOSTS")), variables.text("SM_CURRENT_HOST")
    if current not in hosts:
        cause = f"SM_CURRENT_HOST is {current}, which SM_HOSTS does not list"
        raise ClusterError("conflict", cause)
    cluster = _listed_nodes(inputs, "sagemaker", hosts, hosts.index(current), "SM_HOSTS")
    return replace(cluster, interface=variables.get("SM_NETWORK_INTERFACE_NAME"))


def kubernetes(inputs: DiscoveryInputs) -> Cluster:
    variables = inputs.variables
    nnodes, master = variables.count("NNODES"), variables.text("MASTER_ADDR")
    node = variables.index("JOB_COMPLETION_INDEX", nnodes, "NNODES")
    port = inputs.first_port("MASTER_PORT").number
    return _equal_nodes("kubernetes", nnodes, node, inputs.processes_per_node(), master, port)


def ips(inputs: DiscoveryInputs) -> Cluster:
    hosts = inputs.flags.ips
    if "NODE_RANK" in inputs.variables:
        node = inputs.variables.index("NODE_RANK", len(hosts), "--ips")
    elif len(here := set(filter(network.is_this_machine, hosts))) == 1:
        node = hosts.index(here.pop())
    else:
        raise ClusterError(
            "missing_variable",
            f"NODE_RANK is not set, and {'more than one' if here else 'none'} of --ips is this "
            "machine; set it to this node's place in the list, from 0",
        )
    return _listed_nodes(inputs, "ips", hosts, node, "--ips")


def local(inputs: DiscoveryInputs) -> Cluster:
    variables = inputs.variables
    cluster = _listed_nodes(inputs, "local", [LOOPBACK], 0, "--nproc_per_node")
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


def _equal_nodes(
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
    inputs: DiscoveryInputs, source: str, hosts: Sequence[str], node: int, listed_by: str
) -> Cluster:
    processes, port = inputs.processes_per_node(), inputs.first_port("MASTER_PORT")
    endpoints = consecutive_endpoints(hosts, [processes] * len(hosts), port, listed_by)
    cluster = _equal_nodes(source, len(hosts), node, processes, hosts[0], port.number)
    return replace(cluster, hosts=tuple(hosts), endpoints=endpoints)


def _elastic_kubeflow(inputs: DiscoveryInputs) -> Cluster:
    variables = inputs.variables
    bounds = variables.text("PET_NNODES").split(":", 1)
    least = parse_count(bounds[0], "PET_NNODES", at_least=1)
    most = parse_count(bounds[1], "PET_NNODES", at_least=1)
    if least > most:
        raise ClusterError("conflict", f"PET_NNODES asks for at least {least} and at most {most}")
    name = "PET_RDZV_ENDPOINT"
    host, port = parse_endpoint(variables.text(name), name, _TORCH_RENDEZVOUS_PORT)
    return Cluster(
        source="kubeflow",
        master_host=host,
        master_port=inputs.first_port(default=port).number,
        processes=inputs.processes_per_node(),
        launcher_rank=None,
        launchers=range(least, most + 1),
    )


def _json_names(text: str) -> list[str]:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        names = None
    if names and isinstance(names, list) and all(name and isinstance(name, str) for name in names):
        return names
    cause = f"SM_HOSTS: expected a JSON list of names, got {reprlib.repr(text)}"
    raise ClusterError("bad_list", cause)


def paddlecloud(inputs: DiscoveryInputs) -> Cluster:
    variables = inputs.variables
    if "PADDLE_RANK_IN_NODE" in variables:
        raise ClusterError(
            "conflict",
            "PADDLE_RANK_IN_NODE is set, so this is a worker, where PADDLE_TRAINER_ID no longer "
            "counts nodes; read PADDLE_TRAINER_ENDPOINTS instead",
        )
    listed, *_ = (variables.text(name) for name in PADDLECLOUD_VARIABLES)
    if not (hosts := split_list(listed)):
        raise ClusterError("bad_list", "PADDLE_TRAINERS lists no address")
    granted, processes = variables.count("TRAINER_PORTS_NUM"), inputs.processes_per_node()
    node = _this_node(variables, hosts)

    warnings: tuple[Notice, ...] = ()
    if _ENDPOINTS in variables:
        endpoints = _granted_endpoints(variables.text(_ENDPOINTS), hosts, granted, processes)
    else:
        port = inputs.first_port()
        if len(hosts) > 1 and "PADDLE_PORT" in variables:
            port, warnings = _choose_port(port, variables.port("PADDLE_PORT"), granted, processes)
        endpoints = consecutive_endpoints(hosts, [processes] * len(hosts), port, "PADDLE_TRAINERS")
    master = parse_endpoint(endpoints[0], "PADDLE_TRAINERS")
    cluster = _equal_nodes("paddlecloud", len(hosts), node, processes, *master)
    return replace(cluster, hosts=hosts, endpoints=endpoints, warnings=warnings)


def _this_node(variables: Variables, hosts: Sequence[str]) -> int:
    node = variables.index("PADDLE_TRAINER_ID", len(hosts), "PADDLE_TRAINERS")
    address = variables.text("POD_IP")
    if address not in hosts:
        cause = f"POD_IP is {address}, which PADDLE_TRAINERS does not list"
        raise ClusterError("pod_ip_not_listed", cause)
    if hosts[node] != address:
        raise ClusterError(
            "rank_ip_mismatch",
            f"PADDLE_TRAINER_ID is {node}, which in PADDLE_TRAINERS is {hosts[node]}, but POD_IP "
            f"is {address}",
        )
    return node


def _choose_port(
    asked: FirstPort, cloud_port: int, granted: int, processes: int
) -> tuple[FirstPort, tuple[Notice, ...]]:
    if cloud_port == asked.number:
        return asked, ()
    if granted >= processes:
        message = f"ports start at PADDLE_PORT, {cloud_port}, and not at {asked.number}"
        return FirstPort(cloud_port, "PADDLE_PORT"), (Notice("cloud_port_used", message),)
    message = (
        f"ports start at {asked.number} and not at PADDLE_PORT, since TRAINER_PORTS_NUM grants "
        f"{granted} for {processes} processes"
    )
    return asked, (Notice("cloud_port_ignored", message),)


def _granted_endpoints(
    text: str, hosts: Sequence[str], granted: int, processes: int
) -> tuple[str, ...]:
    """Take the first `processes` endpoints from each node's block of `granted`."""
    entries = split_list(text)
    if len(entries) != len(hosts) * granted:
        raise ClusterError(
            "endpoint_count",
            f"{_ENDPOINTS} has {len(entries)} entries, but TRAINER_PORTS_NUM means {granted} for "
            f"each of {len(hosts)} nodes",
        )
    if granted < processes:
        raise ClusterError(
            "too_few_endpoints",
            f"{_ENDPOINTS} and TRAINER_PORTS_NUM give each node {granted} endpoints, but "
            f"--nproc_per_node needs {processes}",
        )
    used = []
    for position, entry in enumerate(entries):
        node, offset = divmod(position, granted)
        host, port = parse_endpoint(entry, _ENDPOINTS)
        if host != hosts[node]:
            cause = f"{_ENDPOINTS} has {entry} in the block of {hosts[node]}"
            raise ClusterError("endpoint_host_mismatch", cause)
        if offset < processes:
            used.append(endpoint(host, port))
    return distinct(used, _ENDPOINTS)
