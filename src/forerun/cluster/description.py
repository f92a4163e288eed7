"""The `Cluster` that every source of discovery returns, and the error that it raises."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from forerun.files.errors import UserError

ErrorCode = Literal[
    "missing_variable",
    "bad_integer",
    "bad_port",
    "bad_list",
    "rank_out_of_range",
    "conflict",
    "pod_ip_not_listed",
    "rank_ip_mismatch",
    "endpoint_count",
    "too_few_endpoints",
    "endpoint_host_mismatch",
    "duplicate_endpoint",
]


class ClusterError(UserError):
    """The environment is partial or contradicts itself. `code` says how, for programs."""

    def __init__(self, code: ErrorCode, cause: str) -> None:
        super().__init__(cause)
        self.args, self.code = (code, cause), code


class Notice(NamedTuple):
    code: Literal["node_ips_ignored", "cloud_port_used", "cloud_port_ignored", "slurm_without_srun"]
    message: str


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A job as one of its processes sees it. None stands for what the environment cannot tell."""

    source: str
    master_host: str
    master_port: int
    world_size: int | None = None
    nnodes: int | None = None
    node_rank: int | None = None
    hosts: tuple[str, ...] | None = None
    endpoints: tuple[str, ...] | None = None
    """`host:port` of every process, in rank order."""
    global_ranks_on_this_node: tuple[int, ...] | None = None
    rank: int | None = None
    """This process's rank, or None if it stands for several that are still to be started."""
    local_rank: int | None = None
    processes: int = 1
    """How many of the job's processes this one stands for."""
    launcher_rank: int | None = 0
    """This process's place among those that the user or the scheduler started."""
    launchers: range = range(1, 2)
    """How many launchers the job may have: one number, unless it is elastic."""
    interface: str | None = None
    """The network interface, where the scheduler names one."""
    warnings: tuple[Notice, ...] = ()
    remark: str | None = None
    """A warning that has no code."""

    @property
    def is_worker(self) -> bool:
        """Whether a launcher of torch's kind has already started this process."""
        return self.source == "torchrun"

    @property
    def is_one_command(self) -> bool:
        """Whether srun or mpirun started every task. They merge the output, and replace none."""
        return self.source in ("slurm", "openmpi", "mpich")

    @property
    def is_follower(self) -> bool:
        """Whether the first task's output goes to the same place, so that it speaks for both."""
        return self.is_one_command and self.launcher_rank != 0


def exactly(count: int) -> range:
    return range(count, count + 1)


def format_ranks(ranks: Sequence[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"{noun} {', '.join(map(str, ranks[:8]))}{more}"
