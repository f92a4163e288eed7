"""The one place where a job's launchers agree on who takes part and on why an attempt ended.

torch's own rendezvous only counts nodes. It cannot name an absent one, nor tell the others that
a failure was a user's error or a request to stop, which must not be answered with a restart.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from forerun.cluster.description import Cluster, named
from forerun.cluster.network import is_loopback
from forerun.launcher.endings import Ending, Status, cause_among
from forerun.launcher.messages import Idle, Member, Message, Pulse, Start, Verdict
from forerun.launcher.placement import place
from forerun.settings.cluster import ClusterSettings

_LAST_CALL_SECONDS = 5.0  # for more nodes, once an elastic job has enough
_TICKS_TO_YIELD_A_SEAT = 5


def tick_seconds(settings: ClusterSettings) -> float:
    """Waits are counted in ticks, so that a job which is suspended as a whole does not time out."""
    return min(1.0, settings.peer_timeout_seconds / 10)


@dataclass(eq=False)
class Seat:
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
        self._seats: set[Seat] = set()
        self._waiting: dict[Seat, Member] = {}  # for the next attempt
        self._waited_ticks = self._quorate_ticks = 0
        self._running: dict[Seat, range] = {}  # in this attempt, with their ranks
        self._busy: set[Seat] = set()  # those of them that still have workers
        self._endings: list[Ending] = []
        self._final: Verdict | None = None

    def receive(self, seat: Seat, message: Message) -> None:
        seat.silent_ticks = 0
        match message:
            case Member():
                self._admit(seat, message)
            case Ending() if seat in self._running:
                self._note(message)
            case Ending(kind="signal") if seat in self._seats and not self._running:
                self._end_job(message)
            case Idle():
                self._busy.discard(seat)
        self._advance()

    def lose(self, seat: Seat, how: str = "is gone") -> None:
        seat.hang_up()
        self._seats.discard(seat)
        self._waiting.pop(seat, None)
        if seat in self._busy:
            self._busy.remove(seat)
            self._note(Ending("lost", f"the launcher of {named(self._running[seat])} {how}"))
        self._advance()

    def tick(self) -> None:
        timeout, tick = self._settings.peer_timeout_seconds, tick_seconds(self._settings)
        for seat in list(self._seats):
            seat.silent_ticks += 1
            seat.send(Pulse())
            if seat.silent_ticks * tick > timeout:
                self.lose(seat, f"has been silent for {timeout:g} s")
        if not self._running:
            self._waited_ticks += 1
            self._quorate_ticks += self._has_quorum()
            if not self._has_quorum() and self._waited_ticks * tick > timeout:
                self._end_job(Ending("absent", f"{self._absent()} within {timeout:g} s"))
        self._advance()

    def _admit(self, seat: Seat, member: Member) -> None:
        if refusal := self._refusal(seat, member):
            seat.send(Verdict(Ending("user_error", refusal, Status.BAD_INPUT), is_final=True))
        elif self._final:
            seat.send(self._final)
        else:
            for replaced in self._rivals(seat, member):
                self.lose(replaced, "was replaced")
            seat.launcher_rank = member.launcher_rank
            self._seats.add(seat)
            self._waiting[seat] = member
            if 0 < len(self._running) < self._cluster.launchers[-1]:
                self._note(Ending("regroup", f"{member.hostname} joins the job"))

    def _refusal(self, seat: Seat, member: Member) -> str | None:
        job = f"the job at port {self._cluster.master_port} of {self._cluster.master_host}"
        advice = "check each node's variables, or give separate jobs their own --started_port"
        if member.most_launchers != (most := self._cluster.launchers[-1]):
            return f"{job} has {most} nodes or tasks, not {member.most_launchers}; {advice}"
        if member.job != self._job:
            return f"{job} is {self._job}, and this is {member.job}; {advice}"
        if any(each.silent_ticks < _TICKS_TO_YIELD_A_SEAT for each in self._rivals(seat, member)):
            return f"{job} already has a node or task {member.launcher_rank}; {advice}"
        return None

    def _rivals(self, seat: Seat, member: Member) -> list[Seat]:
        rank = member.launcher_rank
        return [s for s in self._seats if s is not seat and s.launcher_rank == rank is not None]

    def _note(self, ending: Ending) -> None:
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
        for seat, member, placement in zip(seats, members, place(members), strict=True):
            first = placement.first_rank
            self._running[seat] = range(first, first + member.processes)
            seat.send(Start(placement, self._run_id, port, self._restarts, most))
        self._busy = set(seats)
        self._waited_ticks = self._quorate_ticks = 0

    def _conclude(self) -> None:
        cause = cause_among(self._endings) if self._endings else None
        seats, self._running, self._endings = self._running, {}, []
        if cause and self._may_restart(cause):
            self._restarts += cause.kind != "regroup"
            for seat in self._seats.intersection(seats):
                seat.send(Verdict(cause, is_final=False))
        else:
            self._end_job(cause)

    def _may_restart(self, cause: Ending) -> bool:
        if cause.kind == "lost" and self._cluster.is_one_command:
            return False  # nothing starts that task again
        has_restarts = self._restarts < self._settings.max_restarts
        return cause.kind == "regroup" or (cause.is_worth_a_restart and has_restarts)

    def _end_job(self, cause: Ending | None) -> None:
        if not self._final:
            self._final = Verdict(cause, is_final=True)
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
        return f"{named(ranks)}{where} did not arrive"
