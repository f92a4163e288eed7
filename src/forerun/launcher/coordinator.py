"""The one place where a job's launchers agree on who takes part and on why an attempt ended.

c10d's dynamic rendezvous only counts nodes. It cannot name an absent one, nor tell the others that
a failure was a user's error or a request to stop, which must not be answered with a restart. It
also orders the nodes itself, polls once a second, and unpickles what it finds in the store.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from forerun.cluster.description import Cluster, format_ranks
from forerun.cluster.inputs import ranks_of
from forerun.cluster.network import is_loopback
from forerun.launcher.exits import ExitReason, ExitStatus, root_cause
from forerun.launcher.messages import (
    AttemptResult,
    AttemptStart,
    JoinRequest,
    Message,
    RankAssignment,
    WorkersExited,
)
from forerun.settings.cluster import ClusterSettings

_LAST_CALL_SECONDS = 5.0  # An elastic job that has enough nodes waits this long for more.
_STALE_TICKS = 5  # After this long a silence, a new launcher may take over a rank.


def tick_seconds(settings: ClusterSettings) -> float:
    """Waits are counted in ticks, so that a job which is suspended as a whole does not time out."""
    return min(1.0, settings.peer_timeout_seconds / 10)


@dataclass(eq=False)
class Connection:
    """The coordinator's end of its connection to one launcher."""

    send: Callable[[Message], None]
    close: Callable[[], None]
    local_address: str
    launcher_rank: int | None = None
    silent_ticks: int = 0


class Coordinator:
    """A state machine without I/O. `open_store` hosts a fresh store and returns its port."""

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
        self._connections: set[Connection] = set()
        self._waiting: dict[Connection, JoinRequest] = {}  # These will join the next attempt.
        self._waited_ticks = self._ticks_with_quorum = 0
        self._running: dict[Connection, range] = {}  # These have ranks in this attempt.
        self._busy: set[Connection] = set()  # These still have live workers.
        self._exit_reasons: list[ExitReason] = []
        self._final_result: AttemptResult | None = None

    def hear(self, connection: Connection) -> None:
        """Note a launcher's heartbeat."""
        connection.silent_ticks = 0

    def receive(self, connection: Connection, message: Message) -> None:
        self.hear(connection)
        match message:
            case JoinRequest():
                self._admit(connection, message)
            case ExitReason() if connection in self._running:
                self._record_exit(message)
            case ExitReason(kind="signal") if connection in self._connections and not self._running:
                self._end_job(message)
            case WorkersExited():
                self._busy.discard(connection)
        self._advance()

    def lose(self, connection: Connection, how: str = "is gone") -> None:
        connection.close()
        self._connections.discard(connection)
        self._waiting.pop(connection, None)
        if connection in self._busy:
            self._busy.remove(connection)
            ranks = format_ranks(self._running[connection])
            self._record_exit(ExitReason("lost", f"the launcher of {ranks} {how}"))
        self._advance()

    def tick(self) -> None:
        timeout, tick = self._settings.peer_timeout_seconds, tick_seconds(self._settings)
        for connection in list(self._connections):
            connection.silent_ticks += 1
            if connection.silent_ticks * tick > timeout:
                self.lose(connection, f"has been silent for {timeout:g} s")
        if not self._running:
            self._waited_ticks += 1
            if self._has_quorum():
                self._ticks_with_quorum += 1
            elif self._waited_ticks * tick > timeout:
                message = f"{self._describe_absent()} within {timeout:g} s"
                self._end_job(ExitReason("absent", message))
        self._advance()

    def _admit(self, connection: Connection, request: JoinRequest) -> None:
        if refusal := self._refusal(connection, request):
            reason = ExitReason("user_error", refusal, ExitStatus.BAD_INPUT)
            connection.send(AttemptResult(reason, is_final=True))
        elif self._final_result:
            connection.send(self._final_result)
        else:
            for replaced in self._holders_of_rank(connection, request):
                self.lose(replaced, "was replaced")
            connection.launcher_rank = request.launcher_rank
            self._connections.add(connection)
            self._waiting[connection] = request
            if 0 < len(self._running) < self._cluster.launchers[-1]:
                self._record_exit(ExitReason("regroup", f"{request.hostname} joins the job"))

    def _refusal(self, connection: Connection, request: JoinRequest) -> str | None:
        job = f"the job at port {self._cluster.master_port} of {self._cluster.master_host}"
        advice = "check each node's variables, or give separate jobs their own --started_port"
        if request.max_launchers != (most := self._cluster.launchers[-1]):
            return f"{job} has {most} nodes or tasks, not {request.max_launchers}; {advice}"
        if request.job != self._job:
            return f"{job} is {self._job}, and this is {request.job}; {advice}"
        holders = self._holders_of_rank(connection, request)
        if any(holder.silent_ticks < _STALE_TICKS for holder in holders):
            return f"{job} already has a node or task {request.launcher_rank}; {advice}"
        return None

    def _holders_of_rank(self, connection: Connection, request: JoinRequest) -> list[Connection]:
        rank, others = request.launcher_rank, self._connections - {connection}
        return [other for other in others if rank is not None and other.launcher_rank == rank]

    def _record_exit(self, reason: ExitReason) -> None:
        if not self._exit_reasons:
            for connection in self._busy:
                connection.send(reason)
        self._exit_reasons.append(reason)

    def _advance(self) -> None:
        if self._running and not self._busy:
            self._end_attempt()
        if not (self._running or self._final_result) and self._is_complete():
            self._start_attempt()

    def _has_quorum(self) -> bool:
        is_host_here = any(request.is_coordinator for request in self._waiting.values())
        return is_host_here and len(self._waiting) >= self._cluster.launchers[0]

    def _is_complete(self) -> bool:
        last_call = min(_LAST_CALL_SECONDS, self._settings.peer_timeout_seconds / 2)
        return self._has_quorum() and (
            len(self._waiting) >= self._cluster.launchers[-1]
            or self._ticks_with_quorum * tick_seconds(self._settings) >= last_call
        )

    def _start_attempt(self) -> None:
        connections = sorted(self._waiting, key=lambda key: not self._waiting[key].is_coordinator)
        del connections[self._cluster.launchers[-1] :]  # Spare launchers go on waiting.
        requests = [self._waiting.pop(connection) for connection in connections]
        # The master's own name often means 127.0.1.1 to it. The others show its real address.
        addresses = [connection.local_address for connection in connections]
        if outside := [address for address in addresses if not is_loopback(address)]:
            requests = [
                replace(request, address=outside[0]) if is_loopback(request.address) else request
                for request in requests
            ]
        port, max_restarts = self._open_store(), self._settings.max_restarts
        assignments = assign_ranks(requests)
        for connection, request, assignment in zip(connections, requests, assignments, strict=True):
            first = assignment.first_rank
            self._running[connection] = range(first, first + request.processes)
            start = AttemptStart(assignment, self._run_id, port, self._restarts, max_restarts)
            connection.send(start)
        self._busy = set(connections)
        self._waited_ticks = self._ticks_with_quorum = 0

    def _end_attempt(self) -> None:
        cause = root_cause(self._exit_reasons) if self._exit_reasons else None
        connections, self._running, self._exit_reasons = self._running, {}, []
        if cause and self._may_restart(cause):
            if cause.kind != "regroup":
                self._restarts += 1
            for connection in self._connections.intersection(connections):
                connection.send(AttemptResult(cause, is_final=False))
        else:
            self._end_job(cause)

    def _may_restart(self, cause: ExitReason) -> bool:
        if cause.kind == "lost" and self._cluster.is_one_command:
            return False  # Nothing starts that task again.
        has_restarts = self._restarts < self._settings.max_restarts
        return cause.kind == "regroup" or (cause.is_worth_a_restart and has_restarts)

    def _end_job(self, cause: ExitReason | None) -> None:
        if not self._final_result:
            self._final_result = AttemptResult(cause, is_final=True)
            for connection in self._connections:
                connection.send(self._final_result)

    def _describe_absent(self) -> str:
        cluster = self._cluster
        if cluster.launcher_rank is None:
            return f"only {len(self._waiting)} of at least {cluster.launchers[0]} nodes arrived"
        present = {request.launcher_rank for request in self._waiting.values()}
        absent = sorted(set(range(cluster.launchers[0])) - present)
        ranks = [rank for index in absent for rank in ranks_of(index, cluster.processes)]
        hosts = cluster.hosts if len(cluster.hosts or ()) == cluster.launchers[0] else None
        where = f" (on {', '.join(hosts[index] for index in absent[:8])})" if hosts else ""
        return f"{format_ranks(ranks)}{where} did not arrive"


def assign_ranks(requests: Sequence[JoinRequest]) -> list[RankAssignment]:
    """Return an assignment for each launcher. Ranks count node by node, however the scheduler
    laid out its tasks, because torch's LOCAL_RANK and GROUP_RANK promise that."""
    nodes = _group_by_node(requests)
    in_rank_order = [index for node in nodes for index in node]
    addresses: list[str] = []
    local_ranks: list[int] = []
    devices: list[int | None] = []
    by_machine = defaultdict(list)
    for request in requests:
        by_machine[request.hostname].append(request)

    assignments = {}
    for node_rank, node in enumerate(nodes):
        node_start = len(addresses)
        for index in node:
            request, first_rank = requests[index], len(addresses)
            # srun and mpirun may have bound each task to cores of its own.
            cores, neighbours = set(request.cores), by_machine[request.hostname]
            sharing = (peer for peer in neighbours if not cores.isdisjoint(peer.cores))
            assignments[index] = RankAssignment(
                launcher_rank=in_rank_order.index(index),
                launchers=len(requests),
                node_rank=node_rank,
                nnodes=len(nodes),
                first_rank=first_rank,
                local_world_size=sum(requests[peer].processes for peer in node),
                workers_on_these_cores=sum(peer.processes for peer in sharing),
                addresses=addresses,  # All share these lists, which the loop completes.
                local_ranks=local_ranks,
                devices=devices,
            )
            gpus = request.devices
            for rank in range(first_rank, first_rank + request.processes):
                addresses.append(request.address)
                local_ranks.append(rank - node_start)
                devices.append(gpus[(rank - node_start) % len(gpus)] if gpus else None)
    return [assignments[index] for index in range(len(requests))]


def _group_by_node(requests: Sequence[JoinRequest]) -> list[list[int]]:
    """Group the launchers' indices by node, in the discovered order or else that of arrival."""

    def order(index: int) -> tuple[int, int, bool]:
        request = requests[index]
        return request.node_rank or 0, request.launcher_rank or 0, not request.is_coordinator

    def node_of(index: int) -> Hashable:
        request = requests[index]
        if request.launcher_rank is None:
            return index
        machine = request.hostname, request.address
        return machine if request.node_rank is None else request.node_rank

    nodes = defaultdict(list)
    for index in sorted(range(len(requests)), key=order):
        nodes[node_of(index)].append(index)
    return list(nodes.values())
