"""PaddleCloud, as a source of discovery."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.cluster.description import Cluster, ClusterError, Notice
from forerun.cluster.inputs import (
    DiscoveryInputs,
    FirstPort,
    Variables,
    consecutive_endpoints,
    distinct,
    endpoint,
    parse_endpoint,
    split_list,
)
from forerun.cluster.node_sources import equal_nodes

REQUIRED = "PADDLE_TRAINERS", "POD_IP", "PADDLE_TRAINER_ID", "TRAINER_PORTS_NUM"
_ENDPOINTS = "DISTRIBUTED_TRAINER_ENDPOINTS"


def paddlecloud(request: DiscoveryInputs) -> Cluster:
    variables = request.variables
    if "PADDLE_RANK_IN_NODE" in variables:
        raise ClusterError(
            "conflict",
            "PADDLE_RANK_IN_NODE is set, so this is a worker, where PADDLE_TRAINER_ID no longer "
            "counts nodes; read PADDLE_TRAINER_ENDPOINTS instead",
        )
    listed, *_ = (variables.text(name) for name in REQUIRED)
    if not (hosts := split_list(listed)):
        raise ClusterError("bad_list", "PADDLE_TRAINERS lists no address")
    granted, processes = variables.count("TRAINER_PORTS_NUM"), request.processes_per_node()
    node = _this_node(variables, hosts)

    warnings: tuple[Notice, ...] = ()
    if _ENDPOINTS in variables:
        endpoints = _granted_endpoints(variables.text(_ENDPOINTS), hosts, granted, processes)
    else:
        port = request.first_port()
        if len(hosts) > 1 and "PADDLE_PORT" in variables:
            port, warnings = _choose_port(port, variables.port("PADDLE_PORT"), granted, processes)
        endpoints = consecutive_endpoints(hosts, [processes] * len(hosts), port, "PADDLE_TRAINERS")
    master = parse_endpoint(endpoints[0], "PADDLE_TRAINERS")
    cluster = equal_nodes("paddlecloud", len(hosts), node, processes, *master)
    return replace(cluster, hosts=hosts, endpoints=endpoints, warnings=warnings)


def _this_node(variables: Variables, hosts: Sequence[str]) -> int:
    node = variables.index("PADDLE_TRAINER_ID", len(hosts), "PADDLE_TRAINERS")
    address = variables.text("POD_IP")
    if address not in hosts:
        raise ClusterError(
            "pod_ip_not_listed", f"POD_IP is {address}, which PADDLE_TRAINERS does not list"
        )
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
    """The first few of each node's block."""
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
            raise ClusterError(
                "endpoint_host_mismatch", f"{_ENDPOINTS} has {entry} in the block of {hosts[node]}"
            )
        if offset < processes:
            used.append(endpoint(host, port))
    return distinct(used, _ENDPOINTS)
