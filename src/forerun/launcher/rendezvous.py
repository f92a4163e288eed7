"""A launcher's dealings with the coordinator, in the form that torch's elastic agent expects."""

import os
import socket
import time
from collections.abc import Sequence
from importlib.metadata import version

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from forerun.cluster import machine, network
from forerun.cluster.description import Cluster
from forerun.cluster.inputs import endpoint
from forerun.distributed.store import host_store, reach_first_rank
from forerun.files.errors import PeerFailure, UserError
from forerun.launcher.coordinator import Coordinator, tick_seconds
from forerun.launcher.exits import ExitReason
from forerun.launcher.messages import AttemptResult, AttemptStart, JoinRequest, Message
from forerun.launcher.signals import ReceivedSignals
from forerun.launcher.transport import CoordinatorClient, CoordinatorServer
from forerun.settings.cluster import LOOPBACK, ClusterSettings

_POLL_SECONDS = 0.05


class Rendezvous(RendezvousHandler):
    """The first launcher also runs the coordinator, and hosts each attempt's store."""

    start: AttemptStart  # of the current attempt

    def __init__(
        self,
        cluster: Cluster,
        settings: ClusterSettings,
        devices: Sequence[int],
        signals: ReceivedSignals,
    ) -> None:
        self._cluster, self._settings, self._signals = cluster, settings, signals
        self._devices = list(devices)
        self.host = LOOPBACK if cluster.nnodes == 1 else cluster.master_host
        self._port = cluster.master_port
        self._store: dist.TCPStore | None = None
        self._line: CoordinatorClient | None = None
        self._must_regroup = False
        self._server = self._serve()

    def next_rendezvous(self) -> RendezvousInfo:
        self._must_regroup = False
        self.start = self._await_start()
        placement = self.start.placement
        store = RendezvousStoreInfo(self.host, self.start.store_port)
        return RendezvousInfo(dist.HashStore(), placement.launcher_rank, placement.launchers, store)

    def send(self, message: Message) -> None:
        if self._line:
            self._line.send(message)

    def receive(self, seconds: float = 0) -> Message | None:
        """The loss of the coordinator comes as a verdict too."""
        assert self._line
        try:
            message = self._line.receive(seconds)
        except ConnectionError:
            self._hang_up()
            lost = ExitReason("lost", f"the launcher of rank 0, on {self.host}, is gone or silent")
            return AttemptResult(lost, is_final=self._cluster.is_one_command)
        if isinstance(message, AttemptResult) and message.cause:
            self._must_regroup = message.cause.kind == "regroup"
        return message

    def announce_stop(self, signal_number: int) -> ExitReason:
        """An elastic job goes on without this node, unless it meets here."""
        stop = ExitReason.by_signal(signal_number)
        is_needed = self._server or self._cluster.launcher_rank is not None
        self.send(
            stop if is_needed else ExitReason("regroup", f"{socket.gethostname()} leaves the job")
        )
        return stop

    @property
    def is_spoken_for(self) -> bool:
        """Whether the first launcher is there to show a verdict on the same terminal."""
        return self._cluster.is_follower and not self.is_closed()

    def num_nodes_waiting(self) -> int:
        return int(self._must_regroup)

    def get_backend(self) -> str:
        return "forerun"

    def get_run_id(self) -> str:
        return self.start.run_id if hasattr(self, "start") else ""

    def is_closed(self) -> bool:
        return self._line is None

    def set_closed(self) -> None:
        self._hang_up()

    def shutdown(self) -> bool:
        self._hang_up()
        if self._server:
            self._server.close()
        self._server = self._store = None
        return True

    def _serve(self) -> CoordinatorServer | None:
        cluster = self._cluster
        is_elastic = cluster.launcher_rank is None
        if not (network.is_this_machine(self.host) if is_elastic else cluster.launcher_rank == 0):
            return None
        is_alone = cluster.launchers[-1] == 1  # then any free port will do
        try:
            listener = network.listen(self.host, 0 if is_alone else self._port)
        except UserError:
            if is_elastic:
                return None  # another launcher on this machine was first
            raise
        self._port = listener.getsockname()[1]
        coordinator = Coordinator(cluster, self._settings, self._open_store, self._job())
        return CoordinatorServer(coordinator, listener, tick_seconds(self._settings))

    def _open_store(self) -> int:
        """A new one each time, so that no worker reads an earlier attempt's addresses."""
        self._store = host_store(self.host, 0)
        return self._store.port

    def _await_start(self) -> AttemptStart:
        timeout, last_heard = self._settings.peer_timeout_seconds, time.monotonic()
        while True:
            self._heed_signals()
            self._line = line = self._line or self._connect()
            self.send(self._member(self._line.address))
            while not isinstance(
                answer := self.receive(_POLL_SECONDS), AttemptStart | AttemptResult
            ):
                self._heed_signals()
            if isinstance(answer, AttemptStart):
                return answer
            if answer.is_final:
                cause = answer.cause or ExitReason("absent", "the job finished without this node")
                raise cause.as_exception(is_repeat=cause.kind == "absent" and self.is_spoken_for)
            if line.was_answered:
                last_heard = time.monotonic()
            elif time.monotonic() - last_heard > timeout:
                place = endpoint(self.host, self._port)
                raise PeerFailure(f"what answers at {place} is not this job's launcher")
            else:
                time.sleep(_POLL_SECONDS)

    def _connect(self) -> CoordinatorClient:
        timeout = self._settings.peer_timeout_seconds
        return CoordinatorClient(
            reach_first_rank(self.host, self._port, timeout, self._heed_signals), timeout
        )

    def _heed_signals(self) -> None:
        if self._signals.received:
            raise self.announce_stop(self._signals.received[0]).as_exception()

    def _job(self) -> str:
        """Steps of one Slurm job have the same port."""
        step = os.environ.get("SLURM_STEP_ID") if self._cluster.source == "slurm" else None
        return f"forerun {version('forerun')}" + (f" in step {step}" if step else "")

    def _member(self, address: str) -> JoinRequest:
        return JoinRequest(
            job=self._job(),
            launcher_rank=self._cluster.launcher_rank,
            most_launchers=self._cluster.launchers[-1],
            node_rank=self._cluster.node_rank,
            processes=self._cluster.processes,
            hosts_the_meeting=self._server is not None,
            hostname=socket.gethostname(),
            address=address,
            cores=machine.core_ids(),
            devices=self._devices,
        )

    def _hang_up(self) -> None:
        if self._line:
            self._line.close()
        self._line = None
