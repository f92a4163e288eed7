"""The sources that describe processes which are already running."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from forerun.cluster.description import Cluster, ClusterError, exactly
from forerun.cluster.inputs import (
    DEFAULT_PORT,
    DiscoveryInputs,
    Variables,
    check_index,
    consecutive_endpoints,
    ranks_of,
    split_list,
)
from forerun.cluster.slurm_lists import expand_nodes, expand_tasks
from forerun.settings.cluster import LOOPBACK

T = TypeVar("T")


def torchrun(inputs: DiscoveryInputs) -> Cluster:
    variables = inputs.variables
    cluster, rank, size = _torch_convention("torchrun", variables)
    local_size = variables.count("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in variables else None
    if local_size is None:
        local_rank, ranks = variables.index("LOCAL_RANK", size, "WORLD_SIZE"), None
    else:
        local_rank = variables.index("LOCAL_RANK", local_size, "LOCAL_WORLD_SIZE")
        ranks = tuple(range(rank - local_rank, rank - local_rank + local_size))
        if ranks[0] < 0 or ranks[-1] >= size:
            raise ClusterError(
                "conflict",
                f"RANK, LOCAL_RANK and LOCAL_WORLD_SIZE put ranks {ranks[0]} to {ranks[-1]} on "
                f"this node, but WORLD_SIZE is {size}",
            )
        inputs.check_running(local_size, "LOCAL_WORLD_SIZE")

    nnodes = node_rank = None
    if "GROUP_WORLD_SIZE" in variables:
        nnodes = variables.count("GROUP_WORLD_SIZE", at_least=1)
    if "GROUP_RANK" in variables:
        counted_by = "GROUP_WORLD_SIZE" if nnodes else "WORLD_SIZE"
        node_rank = variables.index("GROUP_RANK", nnodes or size, counted_by)
    return replace(
        cluster,
        nnodes=nnodes,
        node_rank=node_rank,
        global_ranks_on_this_node=ranks,
        local_rank=local_rank,
    )


def env(inputs: DiscoveryInputs) -> Cluster:
    cluster, rank, size = _torch_convention("env", inputs.variables)
    inputs.check_running(1, "RANK without LOCAL_RANK")
    return replace(
        cluster, nnodes=size, node_rank=rank, global_ranks_on_this_node=(rank,), local_rank=0
    )


def openmpi(inputs: DiscoveryInputs) -> Cluster:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return _mpi(inputs, "openmpi", *names, how_to_export="mpirun -x MASTER_ADDR=HOST")


def mpich(inputs: DiscoveryInputs) -> Cluster:
    names = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
    return _mpi(inputs, "mpich", *names, how_to_export="mpirun -genv MASTER_ADDR HOST")


def slurm(inputs: DiscoveryInputs) -> Cluster:
    """Read the step's variables, since the job's may describe a larger allocation."""
    variables = inputs.variables
    hosts, counts = _slurm_layout(variables)
    task = variables.index("SLURM_PROCID", sum(counts), "SLURM_STEP_NUM_TASKS")
    node = variables.index("SLURM_NODEID", len(hosts), "SLURM_STEP_NODELIST")
    local_task = variables.index("SLURM_LOCALID", counts[node], "SLURM_STEP_TASKS_PER_NODE")
    in_order = list(range(sum(counts[:node]), sum(counts[: node + 1])))
    tasks = _assigned_tasks(variables, counts[node], sum(counts)) or in_order
    if task not in tasks:
        cause = f"SLURM_PROCID is {task}, but the tasks of node {node} are {tasks}"
        raise ClusterError("conflict", cause)

    per_task = inputs.processes_per_task(counts[node], "srun", one_per_node=max(counts) == 1)
    port = inputs.first_port("MASTER_PORT", default=_job_port(variables))
    processes = [count * per_task for count in counts]
    endpoints = consecutive_endpoints(hosts, processes, port, "SLURM_STEP_NODELIST")
    return Cluster(
        source="slurm",
        master_host=variables.get("MASTER_ADDR") or hosts[0],
        master_port=port.number,
        world_size=sum(processes),
        nnodes=len(hosts),
        node_rank=node,
        hosts=tuple(hosts),
        endpoints=endpoints if tasks == in_order else None,
        global_ranks_on_this_node=tuple(rank for n in tasks for rank in ranks_of(n, per_task)),
        rank=task if per_task == 1 else None,
        local_rank=local_task if per_task == 1 else None,
        processes=per_task,
        launcher_rank=task,
        launchers=exactly(sum(counts)),
    )


def _torch_convention(source: str, variables: Variables) -> tuple[Cluster, int, int]:
    size = variables.count("WORLD_SIZE")
    rank = variables.index("RANK", size, "WORLD_SIZE")
    cluster = Cluster(
        source=source,
        master_host=variables.text("MASTER_ADDR"),
        master_port=variables.port("MASTER_PORT"),
        world_size=size,
        rank=rank,
        launcher_rank=rank,
        launchers=exactly(size),
    )
    return cluster, rank, size


def _mpi(inputs: DiscoveryInputs, source: str, *names: str, how_to_export: str) -> Cluster:
    """MPI lists no hosts, and may assign ranks round-robin. So only on one node is the layout
    known before the ranks meet."""
    variables = inputs.variables
    rank_name, size_name, local_rank_name, local_size_name = names
    size, local_size = variables.count(size_name), variables.count(local_size_name)
    task = variables.index(rank_name, size, size_name)
    local_task = variables.index(local_rank_name, local_size, local_size_name)
    if local_size > size:
        cause = f"{local_size_name} is {local_size}, but {size_name} is only {size}"
        raise ClusterError("conflict", cause)

    per_task = inputs.processes_per_task(local_size, local_size_name, one_per_node=local_size == 1)
    one_node, in_slurm = local_size == size, "SLURM_JOB_ID" in variables
    default_port = _job_port(variables) if in_slurm else DEFAULT_PORT
    port = inputs.first_port("MASTER_PORT", default=default_port)
    master = variables.get("MASTER_ADDR") or (LOOPBACK if one_node else None)
    if not master and "SLURM_JOB_NODELIST" not in variables:
        cause = f"MASTER_ADDR is not set, and MPI does not say where rank 0 is; use {how_to_export}"
        raise ClusterError("missing_variable", cause)
    cluster = Cluster(
        source=source,
        master_host=master or _expanded(variables, "SLURM_JOB_NODELIST", expand_nodes)[0],
        master_port=port.number,
        world_size=size * per_task,
        rank=task if per_task == 1 else None,
        local_rank=local_task if per_task == 1 else None,
        processes=per_task,
        launcher_rank=task,
        launchers=exactly(size),
    )
    if not one_node:
        return cluster
    return replace(
        cluster,
        nnodes=1,
        node_rank=0,
        hosts=(LOOPBACK,),
        endpoints=consecutive_endpoints([LOOPBACK], [size * per_task], port, size_name),
        global_ranks_on_this_node=ranks_of(0, size * per_task),
    )


def _slurm_layout(variables: Variables) -> tuple[list[str], list[int]]:
    hosts = _expanded(variables, "SLURM_STEP_NODELIST", expand_nodes)
    counts = _expanded(variables, "SLURM_STEP_TASKS_PER_NODE", expand_tasks)
    tasks = variables.count("SLURM_STEP_NUM_TASKS")
    if (len(counts), sum(counts)) != (len(hosts), tasks):
        raise ClusterError(
            "conflict",
            f"SLURM_STEP_TASKS_PER_NODE has {sum(counts)} tasks on {len(counts)} nodes, but "
            f"SLURM_STEP_NUM_TASKS and SLURM_STEP_NODELIST have {tasks} on {len(hosts)}",
        )
    return hosts, counts


def _assigned_tasks(variables: Variables, expected: int, tasks: int) -> list[int] | None:
    name = "SLURM_GTIDS"
    if name not in variables:
        return None
    assigned = _expanded(variables, name, lambda text: sorted(map(int, split_list(text))))
    for task in assigned:
        check_index(task, name, tasks, "SLURM_STEP_NUM_TASKS")
    if not len(assigned) == len(set(assigned)) == expected:
        raise ClusterError(
            "conflict",
            f"{name} is {assigned}, but SLURM_STEP_TASKS_PER_NODE gives this node {expected} tasks",
        )
    return assigned


def _job_port(variables: Variables) -> int:
    """Jobs that share a node get different ports."""
    return 20000 + variables.integer("SLURM_JOB_ID") % 10000


def _expanded(variables: Variables, name: str, expand: Callable[[str], T]) -> T:
    try:
        return expand(variables.text(name))
    except ValueError as error:
        raise ClusterError("bad_list", f"{name}: {error}") from None
