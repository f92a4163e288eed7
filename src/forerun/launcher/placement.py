"""From the launchers that have met to the ranks of their workers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from forerun.launcher.messages import Member, Placement


def place(members: Sequence[Member]) -> list[Placement]:
    """A placement for each member. Ranks count node by node, however the scheduler dealt its
    tasks, because torch's LOCAL_RANK and GROUP_RANK promise that."""
    nodes = _nodes(members)
    seated = [index for node in nodes for index in node]
    addresses: list[str] = []
    local_ranks: list[int] = []
    devices: list[int | None] = []
    by_machine = defaultdict(list)
    for member in members:
        by_machine[member.hostname].append(member)

    placements = {}
    for node_rank, node in enumerate(nodes):
        node_start = len(addresses)
        for index in node:
            member, first_rank = members[index], len(addresses)
            placements[index] = Placement(
                launcher_rank=seated.index(index),
                launchers=len(members),
                node_rank=node_rank,
                nnodes=len(nodes),
                first_rank=first_rank,
                first_local_rank=first_rank - node_start,
                local_world_size=sum(members[each].processes for each in node),
                workers_on_these_cores=_sharers(member, by_machine[member.hostname]),
                addresses=addresses,  # shared by all, and complete once the loop ends
                local_ranks=local_ranks,
                devices=devices,
            )
            for rank in range(first_rank, first_rank + member.processes):
                addresses.append(member.address)
                local_ranks.append(rank - node_start)
                devices.append(_device(member, rank - node_start))
    return [placements[index] for index in range(len(members))]


def _nodes(members: Sequence[Member]) -> list[list[int]]:
    """The members' indices, grouped by node, in the discovered order or else that of arrival."""

    def order(index: int) -> tuple[int, int, bool]:
        member = members[index]
        return member.node_rank or 0, member.launcher_rank or 0, not member.hosts_the_meeting

    def node_of(index: int) -> Hashable:
        member = members[index]
        if member.launcher_rank is None:
            return index
        return (member.hostname, member.address) if member.node_rank is None else member.node_rank

    nodes = defaultdict(list)
    for index in sorted(range(len(members)), key=order):
        nodes[node_of(index)].append(index)
    return list(nodes.values())


def _sharers(member: Member, on_its_machine: Sequence[Member]) -> int:
    """srun and mpirun may have bound each task to cores of its own."""
    cores = set(member.cores)
    return sum(each.processes for each in on_its_machine if not cores.isdisjoint(each.cores))


def _device(member: Member, local_rank: int) -> int | None:
    return member.devices[local_rank % len(member.devices)] if member.devices else None
