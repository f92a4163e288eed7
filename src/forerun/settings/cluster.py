"""The settings that say where a job runs, and what happens when a part of it fails."""

from dataclasses import dataclass
from pathlib import Path

from forerun.settings.base import REQUIRED, Settings, runtime_setting, setting

LOOPBACK = "127.0.0.1"
MAX_PROCESSES = 1 << 17
PEER_TIMEOUT_VARIABLE = "FORERUN_PEER_TIMEOUT_SECONDS"  # how a launcher tells any script


@dataclass(frozen=True, kw_only=True)
class DiscoverySettings(Settings):
    """Processes and machines."""

    nproc_per_node: int | None = runtime_setting(
        None,
        "processes on each node; by default one for each GPU, or one",
        at_least=1,
        at_most=MAX_PROCESSES,
        per_node=True,
    )
    ips: tuple[str, ...] = runtime_setting(
        (LOOPBACK,),
        "the nodes in rank order, where no scheduler lists them",
        aliases=("node_ips",),
        per_node=True,
    )
    started_port: int | None = runtime_setting(
        None,
        "each node's first port; by default MASTER_PORT, one for the Slurm job, or 6170",
        per_node=True,
    )


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(DiscoverySettings):
    """Workers and their failures."""

    max_restarts: int = runtime_setting(
        3, "how often a dead worker may restart all of them", at_least=0, per_node=True
    )
    peer_timeout_seconds: float = runtime_setting(
        300.0, "how long to wait for a peer that is absent or hangs", above=0, per_node=True
    )
    log_dir: Path | None = runtime_setting(
        None,
        "the folder for each worker's workerlog.N; by default logs/ in the run's, or log/",
        per_node=True,
    )


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(ClusterSettings):
    """What to run."""

    command: tuple[str, ...] = setting(
        REQUIRED,
        "a forerun command, a Python script or a program, with all the words after it",
        positional=True,
        verbatim=True,
    )
    device_ids: tuple[int, ...] | None = setting(
        None,
        "the GPUs for this node's workers, one each; by default all. A script of your own finds "
        "its GPU in PADDLE_LOCAL_DEVICE_IDS",
        at_least=0,
    )
