"""A launcher's rendezvous through the coordinator, as torch's elastic agent expects it."""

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
from forerun.distributed.store import connect_to_rank0, host_store
from forerun.files.errors import PeerFailure, UserError
from forerun.launcher.coordinator import Coordinator, tick_seconds
from forerun.launcher.exits import ExitReason
from forerun.launcher.messages import AttemptResult, AttemptStart, JoinRequest, Message
from forerun.launcher.transport import CoordinatorClient, CoordinatorServer
from forerun.settings.cluster import LOOPBACK, ClusterSettings

_POLL_SECONDS = 0.05
_Answer = AttemptStart | AttemptResult


class Rendezvous(RendezvousHandler):
    """The first launcher also runs the coordinator, and hosts each attempt's store."""

    start: AttemptStart  # It describes the current attempt.

    def __init__(
        self,
        cluster: Cluster,
        settings: ClusterSettings,
        devices: Sequence[int],
        signals: list[int],
    ) -> None:
        self._cluster, self._settings, self._signals = cluster, settings, signals
        self._devices = list(devices)
        self.host = LOOPBACK if cluster.nnodes == 1 else cluster.master_host
        self._port = cluster.master_port
        self._store: dist.TCPStore | None = None
        self._client: CoordinatorClient | None = None
        self._must_regroup = False
        self._server = self._start_coordinator()

    def next_rendezvous(self) -> RendezvousInfo:
        self._must_regroup = False
        self.start = self._await_start()
        assignment = self.start.assignment
        assert self._client and self._client.store
        workers_store = RendezvousStoreInfo(self.host, self.start.store_port)
        rank, launchers = assignment.launcher_rank, assignment.launchers
        return RendezvousInfo(self._client.store, rank, launchers, workers_store)

    def send(self, message: Message) -> None:
        if self._client:
            self._client.send(message)

    def receive(self, seconds: float = 0) -> Message | None:
        """Return the next message, if any. Losing the coordinator is an `AttemptResult` too."""
        assert self._client
        try:
            message = self._client.receive(seconds)
        except ConnectionError:
            self.set_closed()
            lost = ExitReason("lost", f"the launcher of rank 0, on {self.host}, is gone or silent")
            return AttemptResult(lost, is_final=self._cluster.is_one_command)
        if isinstance(message, AttemptResult) and message.cause:
            self._must_regroup = message.cause.kind == "regroup"
        return message

    def announce_stop(self, signal_number: int) -> ExitReason:
        """An elastic job goes on without this node, unless the coordinator runs here."""
        stop = ExitReason.by_signal(signal_number)
        is_needed = self._server or self._cluster.launcher_rank is not None
        regroup = ExitReason("regroup", f"{socket.gethostname()} leaves the job")
        self.send(stop if is_needed else regroup)
        return stop

    @property
    def is_reported_elsewhere(self) -> bool:
        """Whether the first launcher is there to show an error on the same terminal."""
        return self._cluster.is_follower and not self.is_closed()

    def num_nodes_waiting(self) -> int:
        return int(self._must_regroup)

    def get_backend(self) -> str:
        return "forerun"

    def get_run_id(self) -> str:
        return self.start.run_id if hasattr(self, "start") else ""

    def is_closed(self) -> bool:
        return self._client is None

    def set_closed(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def shutdown(self) -> bool:
        self.set_closed()
        if self._server:
            self._server.close()
        self._server = self._store = None
        return True

    def _start_coordinator(self) -> CoordinatorServer | None:
        cluster = self._cluster
        is_elastic = cluster.launcher_rank is None
        if not (network.is_this_machine(self.host) if is_elastic else cluster.launcher_rank == 0):
            return None
        is_alone = cluster.launchers[-1] == 1  # Then any free port will do.
        try:
            listener = network.listen(self.host, 0 if is_alone else self._port)
        except UserError:
            if is_elastic:
                return None  # Another launcher on this machine was first.
            raise
        self._port = listener.getsockname()[1]
        coordinator = Coordinator(cluster, self._settings, self._open_store, self._job_id())
        return CoordinatorServer(coordinator, listener, self.host, tick_seconds(self._settings))

    def _open_store(self) -> int:
        """Each attempt gets a new store, so that no worker reads an earlier attempt's addresses."""
        self._store = host_store(self.host, 0)
        return self._store.port

    def _await_start(self) -> AttemptStart:
        timeout, last_heard = self._settings.peer_timeout_seconds, time.monotonic()
        while True:
            self._raise_if_signalled()
            self._client = client = self._client or self._connect()
            self.send(self._join_request(client.address))
            while not isinstance(answer := self.receive(_POLL_SECONDS), _Answer):
                self._raise_if_signalled()
            if isinstance(answer, AttemptStart):
                return answer
            if answer.is_final:
                cause = answer.cause or ExitReason("absent", "the job finished without this node")
                is_repeat = cause.kind == "absent" and self.is_reported_elsewhere
                raise cause.as_exception(is_repeat=is_repeat)
            if client.store:
                last_heard = time.monotonic()
            elif time.monotonic() - last_heard > timeout:
                place = endpoint(self.host, self._port)
                raise PeerFailure(f"what answers at {place} is not this job's launcher")
            else:
                time.sleep(_POLL_SECONDS)

    def _connect(self) -> CoordinatorClient:
        timeout = self._settings.peer_timeout_seconds
        lifeline = connect_to_rank0(self.host, self._port, timeout, self._raise_if_signalled)
        return CoordinatorClient(lifeline, self.host, timeout, self._cluster.launchers[-1])

    def _raise_if_signalled(self) -> None:
        if self._signals:
            raise self.announce_stop(self._signals[0]).as_exception()

    def _job_id(self) -> str:
        """Identify the job. The steps of one Slurm job share a port, so the step is included."""
        step = os.environ.get("SLURM_STEP_ID") if self._cluster.source == "slurm" else None
        return f"forerun {version('forerun')}" + (f" in step {step}" if step else "")

    def _join_request(self, address: str) -> JoinRequest:
        return JoinRequest(
            job=self._job_id(),
            launcher_rank=self._cluster.launcher_rank,
            max_launchers=self._cluster.launchers[-1],
            node_rank=self._cluster.node_rank,
            processes=self._cluster.processes,
            is_coordinator=self._server is not None,
            hostname=socket.gethostname(),
            address=address,
            cores=machine.core_ids(),
            devices=self._devices,
        )
