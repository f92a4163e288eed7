"""The environment of a worker: torch's variables, Paddle's, and its share of the machine."""

import os

from forerun.cluster import machine, network
from forerun.cluster.description import Cluster
from forerun.cluster.inputs import endpoint
from forerun.launcher.messages import AttemptStart, RankAssignment
from forerun.settings.cluster import PEER_TIMEOUT_VARIABLE, ClusterSettings

_LONGEST_VARIABLE = 120_000  # Linux starts no program that is given one of over 128 KiB


def worker_environment(
    cluster: Cluster, settings: ClusterSettings, start: AttemptStart, master_host: str, rank: int
) -> dict[str, str]:
    variables = {
        **_defaults(cluster, start.placement, rank),
        **os.environ,
        **_torchs(start, master_host, rank),
        **_paddles(cluster, start.placement, rank),
        PEER_TIMEOUT_VARIABLE: settings.peer_timeout_seconds,
    }
    return {name: str(value) for name, value in variables.items()}


def _defaults(cluster: Cluster, placement: RankAssignment, rank: int) -> dict[str, object]:
    """What the user's own variables win over."""
    defaults: dict[str, object] = {
        "OMP_NUM_THREADS": max(1, machine.usable_cores() // placement.workers_on_these_cores),
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    # Left to itself, gloo listens at whatever the host's name resolves to. NCCL chooses well.
    address = placement.addresses[rank]
    if interface := cluster.interface or network.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
        if cluster.interface or network.is_loopback(address):
            defaults["NCCL_SOCKET_IFNAME"] = interface
    return defaults


def _torchs(start: AttemptStart, master_host: str, rank: int) -> dict[str, object]:
    placement = start.placement
    return {
        "RANK": rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": placement.local_ranks[rank],
        "LOCAL_WORLD_SIZE": placement.local_world_size,
        "GROUP_RANK": placement.node_rank,
        "GROUP_WORLD_SIZE": placement.nnodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": placement.world_size,
        "MASTER_ADDR": master_host,
        "MASTER_PORT": start.store_port,
        "TORCHELASTIC_RUN_ID": start.run_id,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": start.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }


def _paddles(cluster: Cluster, placement: RankAssignment, rank: int) -> dict[str, object]:
    endpoints = cluster.endpoints or ()
    if len(endpoints) != placement.world_size:
        ports = (cluster.master_port + local_rank for local_rank in placement.local_ranks)
        endpoints = tuple(map(endpoint, placement.addresses, ports))
    devices = ["" if device is None else str(device) for device in placement.devices]
    variables: dict[str, object] = {
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": placement.world_size,
        "PADDLE_RANK_IN_NODE": placement.local_ranks[rank],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_LOCAL_DEVICE_IDS": devices[rank],
        "PADDLE_WORLD_DEVICE_IDS": ",".join(devices),
    }
    if devices[rank]:
        variables["FLAGS_selected_accelerators"] = variables["FLAGS_selected_gpus"] = devices[rank]
    return {name: each for name, each in variables.items() if len(str(each)) < _LONGEST_VARIABLE}
