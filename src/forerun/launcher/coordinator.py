"""The one place where a job's launchers agree on who takes part and on why an attempt ended.

torch's own rendezvous only counts nodes. It cannot name an absent one, nor tell the others that
a failure was a user's error or a request to stop, which must not be answered with a restart.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from forerun.cluster.description import Cluster, format_ranks
from forerun.cluster.network import is_loopback
from forerun.launcher.exits import ExitReason, ExitStatus, root_cause
from forerun.launcher.messages import (
    AttemptResult,
    AttemptStart,
    Heartbeat,
    JoinRequest,
    Message,
    RankAssignment,
    WorkersExited,
)
from forerun.settings.cluster import ClusterSettings

_LAST_CALL_SECONDS = 5.0  # for more nodes, once an elastic job has enough
_TICKS_TO_YIELD_A_SEAT = 5


def tick_seconds(settings: ClusterSettings) -> float:
    """Waits are counted in ticks, so that a job which is suspended as a whole does not time out."""
    return min(1.0, settings.peer_timeout_seconds / 10)


@dataclass(eq=False)
class Connection:
    """A connection to a launcher."""

    send: Callable[[Message], None]
    hang_up: Callable[[], None]
    reached_us_at: str
    launcher_rank: int | None = None
    silent_ticks: int = 0


class Coordinator:
    """It does no input or output itself. `open_store` hosts a fresh store and gives its port."""

    def __init__(
        self,
        cluster: Cluster,
        settings: ClusterSettings,
        open_store: Callable[[], int],
        job: str = "",
    ) -> None:
        self._cluster, self._settings, self._open_store = cluster, settings, open_store
        self._job, self._run_id = job, secrets.token_hex(8)
        self._restarts = 0
        self._seats: set[Connection] = set()
        self._waiting: dict[Connection, JoinRequest] = {}  # for the next attempt
        self._waited_ticks = self._quorate_ticks = 0
        self._running: dict[Connection, range] = {}  # in this attempt, with their ranks
        self._busy: set[Connection] = set()  # those of them that still have workers
        self._endings: list[ExitReason] = []
        self._final: AttemptResult | None = None

    def receive(self, seat: Connection, message: Message) -> None:
        seat.silent_ticks = 0
        match message:
            case JoinRequest():
                self._admit(seat, message)
            case ExitReason() if seat in self._running:
                self._note(message)
            case ExitReason(kind="signal") if seat in self._seats and not self._running:
                self._end_job(message)
            case WorkersExited():
                self._busy.discard(seat)
        self._advance()

    def lose(self, seat: Connection, how: str = "is gone") -> None:
        seat.hang_up()
        self._seats.discard(seat)
        self._waiting.pop(seat, None)
        if seat in self._busy:
            self._busy.remove(seat)
            self._note(
                ExitReason("lost", f"the launcher of {format_ranks(self._running[seat])} {how}")
            )
        self._advance()

    def tick(self) -> None:
        timeout, tick = self._settings.peer_timeout_seconds, tick_seconds(self._settings)
        for seat in list(self._seats):
            seat.silent_ticks += 1
            seat.send(Heartbeat())
            if seat.silent_ticks * tick > timeout:
                self.lose(seat, f"has been silent for {timeout:g} s")
        if not self._running:
            self._waited_ticks += 1
            self._quorate_ticks += self._has_quorum()
            if not self._has_quorum() and self._waited_ticks * tick > timeout:
                self._end_job(ExitReason("absent", f"{self._absent()} within {timeout:g} s"))
        self._advance()

    def _admit(self, seat: Connection, member: JoinRequest) -> None:
        if refusal := self._refusal(seat, member):
            seat.send(
                AttemptResult(
                    ExitReason("user_error", refusal, ExitStatus.BAD_INPUT), is_final=True
                )
            )
        elif self._final:
            seat.send(self._final)
        else:
            for replaced in self._rivals(seat, member):
                self.lose(replaced, "was replaced")
            seat.launcher_rank = member.launcher_rank
            self._seats.add(seat)
            self._waiting[seat] = member
            if 0 < len(self._running) < self._cluster.launchers[-1]:
                self._note(ExitReason("regroup", f"{member.hostname} joins the job"))

    def _refusal(self, seat: Connection, member: JoinRequest) -> str | None:
        job = f"the job at port {self._cluster.master_port} of {self._cluster.master_host}"
        advice = "check each node's variables, or give separate jobs their own --started_port"
        if member.most_launchers != (most := self._cluster.launchers[-1]):
            return f"{job} has {most} nodes or tasks, not {member.most_launchers}; {advice}"
        if member.job != self._job:
            return f"{job} is {self._job}, and this is {member.job}; {advice}"
        if any(each.silent_ticks < _TICKS_TO_YIELD_A_SEAT for each in self._rivals(seat, member)):
            return f"{job} already has a node or task {member.launcher_rank}; {advice}"
        return None

    def _rivals(self, seat: Connection, member: JoinRequest) -> list[Connection]:
        rank = member.launcher_rank
        return [s for s in self._seats if s is not seat and s.launcher_rank == rank is not None]

    def _note(self, ending: ExitReason) -> None:
        if not self._endings:
            for seat in self._busy:
                seat.send(ending)
        self._endings.append(ending)

    def _advance(self) -> None:
        if self._running and not self._busy:
            self._conclude()
        if not (self._running or self._final) and self._is_complete():
            self._start()

    def _has_quorum(self) -> bool:
        is_host_here = any(member.hosts_the_meeting for member in self._waiting.values())
        return is_host_here and len(self._waiting) >= self._cluster.launchers[0]

    def _is_complete(self) -> bool:
        last_call = min(_LAST_CALL_SECONDS, self._settings.peer_timeout_seconds / 2)
        return self._has_quorum() and (
            len(self._waiting) >= self._cluster.launchers[-1]
            or self._quorate_ticks * tick_seconds(self._settings) >= last_call
        )

    def _start(self) -> None:
        seats = sorted(self._waiting, key=lambda seat: not self._waiting[seat].hosts_the_meeting)
        del seats[self._cluster.launchers[-1] :]  # spares go on waiting
        members = [self._waiting.pop(seat) for seat in seats]
        # The master's own name often means 127.0.1.1 to it. The others show its real address.
        if outside := [seat.reached_us_at for seat in seats if not is_loopback(seat.reached_us_at)]:
            members = [
                replace(member, address=outside[0]) if is_loopback(member.address) else member
                for member in members
            ]
        port, most = self._open_store(), self._settings.max_restarts
        for seat, member, placement in zip(seats, members, assign_ranks(members), strict=True):
            first = placement.first_rank
            self._running[seat] = range(first, first + member.processes)
            seat.send(AttemptStart(placement, self._run_id, port, self._restarts, most))
        self._busy = set(seats)
        self._waited_ticks = self._quorate_ticks = 0

    def _conclude(self) -> None:
        cause = root_cause(self._endings) if self._endings else None
        seats, self._running, self._endings = self._running, {}, []
        if cause and self._may_restart(cause):
            self._restarts += cause.kind != "regroup"
            for seat in self._seats.intersection(seats):
                seat.send(AttemptResult(cause, is_final=False))
        else:
            self._end_job(cause)

    def _may_restart(self, cause: ExitReason) -> bool:
        if cause.kind == "lost" and self._cluster.is_one_command:
            return False  # nothing starts that task again
        has_restarts = self._restarts < self._settings.max_restarts
        return cause.kind == "regroup" or (cause.is_worth_a_restart and has_restarts)

    def _end_job(self, cause: ExitReason | None) -> None:
        if not self._final:
            self._final = AttemptResult(cause, is_final=True)
            for seat in self._seats:
                seat.send(self._final)

    def _absent(self) -> str:
        cluster = self._cluster
        if cluster.launcher_rank is None:
            return f"only {len(self._waiting)} of at least {cluster.launchers[0]} nodes arrived"
        present = {member.launcher_rank for member in self._waiting.values()}
        absent = [each for each in range(cluster.launchers[0]) if each not in present]
        ranks = [each * cluster.processes + n for each in absent for n in range(cluster.processes)]
        hosts = cluster.hosts if len(cluster.hosts or ()) == cluster.launchers[0] else None
        where = f" (on {', '.join(hosts[each] for each in absent[:8])})" if hosts else ""
        return f"{format_ranks(ranks)}{where} did not arrive"


def assign_ranks(members: Sequence[JoinRequest]) -> list[RankAssignment]:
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
            placements[index] = RankAssignment(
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


def _nodes(members: Sequence[JoinRequest]) -> list[list[int]]:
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


def _sharers(member: JoinRequest, on_its_machine: Sequence[JoinRequest]) -> int:
    """srun and mpirun may have bound each task to cores of its own."""
    cores = set(member.cores)
    return sum(each.processes for each in on_its_machine if not cores.isdisjoint(each.cores))


def _device(member: JoinRequest, local_rank: int) -> int | None:
    return member.devices[local_rank % len(member.devices)] if member.devices else None
