"""How many ranks a job has, which one this is, and where they meet."""

import os
from dataclasses import dataclass, field
from typing import Self

from forerun.cluster.description import Cluster, ClusterError
from forerun.cluster.discovery import discover
from forerun.cluster.inputs import endpoint, parse_endpoint
from forerun.files.errors import UserError
from forerun.settings.cluster import LOOPBACK, PEER_TIMEOUT_VARIABLE


@dataclass
class ParallelStrategy:
    nranks: int = 1
    local_rank: int = 0
    """As in Paddle, this is the rank in the whole job, and not torch's LOCAL_RANK."""
    trainer_endpoints: list[str] = field(default_factory=list)
    """`host:port` of every rank. Only the first is bound."""
    current_endpoint: str = ""
    nrings: int = 1
    master_endpoint: str = ""
    """The ranks meet here. By default it is the first endpoint, or MASTER_ADDR and MASTER_PORT."""
    timeout_seconds: float = 300.0
    """How long to wait for a peer that is absent or hangs."""

    @classmethod
    def from_environment(cls, nrings: int = 1, timeout_seconds: float | None = None) -> Self:
        """Describe a process started by `forerun launch`, torchrun, srun or mpirun, or by hand.
        The timeout is by default the launcher's `--peer_timeout_seconds`."""
        if timeout_seconds is None:
            timeout_seconds = float(os.environ.get(PEER_TIMEOUT_VARIABLE) or cls.timeout_seconds)
        return cls.from_cluster(discover(), nrings, timeout_seconds)

    @classmethod
    def from_cluster(cls, cluster: Cluster, nrings: int, timeout_seconds: float) -> Self:
        rank = cluster.launcher_rank if cluster.rank is None else cluster.rank
        if cluster.processes > 1 or rank is None or cluster.world_size is None:
            cause = f"{cluster.source} describes nodes, whose processes are yet to be started"
            raise UserError(f"{cause}; run this under `forerun launch`")
        launched = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "") if cluster.is_worker else ""
        endpoints = list(cluster.endpoints or filter(None, launched.split(",")))
        endpoints = endpoints if len(endpoints) == cluster.world_size else []
        is_local = cluster.nnodes == 1 and not cluster.is_worker
        master = endpoint(LOOPBACK if is_local else cluster.master_host, cluster.master_port)
        current = endpoints[rank] if endpoints else ""
        return cls(cluster.world_size, rank, endpoints, current, nrings, master, timeout_seconds)

    def validate(self) -> None:
        nranks, rank, endpoints = self.nranks, self.local_rank, self.trainer_endpoints
        if nranks < 1 or self.nrings < 1:
            cause = f"nranks and nrings must be at least 1, not {nranks} and {self.nrings}"
            raise ValueError(cause)
        if not 0 <= rank < nranks:
            raise ValueError(f"local_rank must be from 0 to {nranks - 1}, not {rank}")
        if endpoints and len(endpoints) != nranks:
            raise ValueError(f"there are {len(endpoints)} trainer_endpoints for {nranks} ranks")
        if endpoints and self.current_endpoint not in ("", endpoints[rank]):
            cause = f"current_endpoint is {self.current_endpoint}"
            raise ValueError(f"{cause}, but that of rank {rank} is {endpoints[rank]}")

    @property
    def master_address(self) -> tuple[str, int]:
        address = self.master_endpoint or next(iter(self.trainer_endpoints), "")
        if launcher_hosts_store() or not address:
            host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
            if not (host and port):
                cause = "give trainer_endpoints, or set MASTER_ADDR and MASTER_PORT"
                raise ValueError(f"the ranks have nowhere to meet; {cause}")
            address = f"[{host}]:{port}"
        try:
            return parse_endpoint(address, "the first rank's endpoint")
        except ClusterError as error:
            raise ValueError(error.cause) from None


def launcher_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
