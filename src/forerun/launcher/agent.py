"""torchrun's elastic agent, with forerun's workers and its rules for when to restart.

torch's loop does the rendezvous, then starts, monitors and restarts the workers. The state that it
is given for an attempt is the coordinator's result, so that every node does the same.
"""

import logging
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from forerun.cluster import clock, machine, network
from forerun.cluster.description import Cluster
from forerun.cluster.inputs import endpoint
from forerun.cluster.reservation import Reservations
from forerun.files.errors import from_os_error
from forerun.launcher.exits import ExitReason, ExitStatus, collected_signals
from forerun.launcher.fork_server import ForkServer
from forerun.launcher.messages import AttemptResult, AttemptStart, RankAssignment, WorkersExited
from forerun.launcher.rendezvous import Rendezvous
from forerun.launcher.worker import OutputStreams, WorkerProcess
from forerun.settings.cluster import PEER_TIMEOUT_VARIABLE, ClusterSettings

logger = logging.getLogger(__name__)

_MONITOR_SECONDS = 0.05
_WARM_UP_AFTER_SECONDS = 5.0  # Any sooner, the fork server would slow the first workers' imports.
_GRACE_SECONDS = 3.0  # After one worker fails, another may yet report the root cause.
_SHUTDOWN_SECONDS = 30.0
_MAX_VARIABLE_LENGTH = 120_000  # Linux starts no program that is given one of over 128 KiB.


@dataclass(frozen=True)
class LaunchJob:
    command: Sequence[str]
    cluster: Cluster
    settings: ClusterSettings
    log_dir: Path
    devices: Sequence[int]
    echo: OutputStreams  # The first worker's output goes here as well as to its log.
    forerun_arguments: Sequence[str] | None = None  # They are given if `command` is forerun.
    started_at: float = field(default_factory=clock.command_start)


def run_job(job: LaunchJob) -> AttemptStart:
    """Run this launcher's workers until the job succeeds on every node, and return the start of
    its last attempt. Raises `WorkerFailure` or `Stopped` otherwise."""
    with ExitStack() as stack:
        signals = stack.enter_context(collected_signals())
        reports = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-")))
        rendezvous = Rendezvous(job.cluster, job.settings, job.devices, signals)
        stack.callback(rendezvous.shutdown)
        agent = _Agent(job, rendezvous, signals, reports)
        stack.callback(agent.close)
        agent.run()
        if not (cause := agent.cause):
            return rendezvous.start
        restarts = rendezvous.start.restarts if cause.is_worth_a_restart else 0
        noun = "restarts" if restarts > 1 else "restart"
        outcome = f"giving up after {restarts} {noun}" if restarts else ""
        raise cause.as_exception(outcome, is_repeat=rendezvous.is_reported_elsewhere)


class _Agent(SimpleElasticAgent):
    def __init__(
        self, job: LaunchJob, rendezvous: Rendezvous, signals: list[int], reports: Path
    ) -> None:
        spec = WorkerSpec(
            role="default",
            local_world_size=job.cluster.processes,
            rdzv_handler=rendezvous,
            entrypoint=job.command[0],
            max_restarts=job.settings.max_restarts,
            monitor_interval=_MONITOR_SECONDS,
        )
        super().__init__(spec)
        self._job, self._handler = job, rendezvous
        self._signals, self._reports = signals, reports
        self._processes: list[WorkerProcess] = []
        self._kill_at = math.inf
        self._is_idle = False
        self._signals_forwarded = 0
        self._reservations = Reservations(reports)
        self._fork_server: ForkServer | None = None
        self._warm_up_at = math.inf
        self.cause: ExitReason | None = None

    def close(self) -> None:
        self._reservations.close()
        if self._fork_server:
            self._fork_server.close()

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        assignment = self._handler.start.assignment
        first, size = assignment.first_rank, assignment.world_size
        return [Worker(n, first + n, first + n, size, size) for n in range(spec.local_world_size)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        start = self._handler.start
        self._remaining_restarts = start.max_restarts - start.restarts
        self._reservations.rename_job(start.run_id)
        if self._processes:
            self._ensure_fork_server()
        else:
            self._warm_up_at = time.monotonic() + _WARM_UP_AFTER_SECONDS
        self._processes, self._kill_at, self._is_idle = [], math.inf, False
        try:
            for worker in worker_group.workers:
                self._processes.append(self._spawn(worker.global_rank))
        except OSError as error:
            cause = str(from_os_error(error))
            self._handler.send(ExitReason("user_error", cause, ExitStatus.BAD_INPUT))
        return {index: process.pid for index, process in enumerate(self._processes)}

    def _spawn(self, rank: int) -> WorkerProcess:
        job, start = self._job, self._handler.start
        assignment = start.assignment
        # Nodes may share a file system, and each has a workerlog.0.
        logs = job.log_dir / f"node{assignment.node_rank}" if assignment.node_rank else job.log_dir
        variables = _worker_environment(job.cluster, job.settings, start, self._handler.host, rank)
        if job.forerun_arguments is not None:  # A script's time limits count from its own calls.
            variables[clock.START_VARIABLE] = repr(job.started_at)
        return WorkerProcess(
            job.command,
            variables,
            rank=rank,
            log_file=logs / f"workerlog.{assignment.local_ranks[rank]}",
            report_file=self._reports / f"{rank}.json",
            echo=job.echo if rank == assignment.first_rank else OutputStreams(),
            on_exit=self._handler.send,
            fork_server=self._fork_server,
        )

    def _ensure_fork_server(self) -> None:
        """Start one, unless one is running whose libraries saw this attempt's variables."""
        job, assignment = self._job, self._handler.start.assignment
        self._warm_up_at = math.inf
        if job.forerun_arguments is None or sys.platform != "linux":
            return
        variables = {
            **_default_variables(job.cluster, assignment, assignment.first_rank),
            **os.environ,
        }
        environment = {name: str(value) for name, value in variables.items()}
        if server := self._fork_server:
            if server.is_alive and server.environment == environment:
                return
            server.close()
        self._fork_server = None
        with suppress(OSError):  # The workers are then started cold.
            self._fork_server = ForkServer(job.forerun_arguments, environment)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._reservations.grant_requests()
        if time.monotonic() >= self._warm_up_at and self._remaining_restarts:
            self._ensure_fork_server()
        for number in self._signals[self._signals_forwarded :]:
            self._signals_forwarded += 1
            self._forward_signal(number)
        while message := self._handler.receive():
            if isinstance(message, AttemptResult):
                return self._to_run_result(message, worker_group)
            if isinstance(message, ExitReason):
                self._schedule_kill(message)
        running = [process for process in self._processes if not process.has_ended]
        for process in running:
            process.check_frozen(_MONITOR_SECONDS, self._job.settings.peer_timeout_seconds)
            if time.monotonic() >= self._kill_at:
                process.kill()
        if not (running or self._is_idle):
            self._handler.send(WorkersExited())
            self._is_idle = True
        return RunResult(WorkerState.HEALTHY)

    def _forward_signal(self, number: int) -> None:
        self._schedule_kill(self._handler.announce_stop(number))
        if number == signal.SIGINT and self._signals.count(number) > 1:
            self._signal_all(number)  # A second Ctrl-C means at once.
            self._kill_at = min(self._kill_at, time.monotonic() + _GRACE_SECONDS)

    def _schedule_kill(self, reason: ExitReason) -> None:
        """The first exit on any node decides how long the workers here have left."""
        if self._kill_at < math.inf:
            return
        if reason.is_stop or reason.kind == "regroup":
            self._signal_all(reason.status - 128 if reason.is_stop else signal.SIGTERM)
            # The workers need time to save a checkpoint.
            seconds = max(self._job.settings.peer_timeout_seconds, _SHUTDOWN_SECONDS)
        else:
            seconds = 0 if reason.kind in ("death", "lost") else _GRACE_SECONDS
        self._kill_at = time.monotonic() + seconds

    def _signal_all(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def _to_run_result(self, result: AttemptResult, worker_group: WorkerGroup) -> RunResult:
        cause = self.cause = result.cause
        if cause is None:
            ranks = (worker.global_rank for worker in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        if cause.kind == "regroup":
            logger.info("%s", cause.message)
            return RunResult(WorkerState.HEALTHY)  # torch then restarts without counting it.
        if result.is_final:
            self._remaining_restarts = 0
        elif self._remaining_restarts and not self._handler.is_reported_elsewhere:
            start = self._handler.start
            outcome = f"restart {start.restarts + 1} of {start.max_restarts}"
            logger.warning("%s", cause.describe(outcome))
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join(_SHUTDOWN_SECONDS)

    def _exit_barrier(self) -> None:
        """No exit barrier is needed: the coordinator's result already synchronized the nodes."""


def _worker_environment(
    cluster: Cluster, settings: ClusterSettings, start: AttemptStart, master_host: str, rank: int
) -> dict[str, str]:
    """Return torch's variables, Paddle's, and those that give a worker its share of the cores."""
    variables = {
        **_default_variables(cluster, start.assignment, rank),
        **os.environ,
        **_torch_variables(start, master_host, rank),
        **_paddle_variables(cluster, start.assignment, rank),
        PEER_TIMEOUT_VARIABLE: settings.peer_timeout_seconds,
    }
    return {name: str(value) for name, value in variables.items()}


def _default_variables(
    cluster: Cluster, assignment: RankAssignment, rank: int
) -> dict[str, object]:
    """Return the variables that the user's environment may override."""
    defaults: dict[str, object] = {
        "OMP_NUM_THREADS": max(1, machine.usable_cores() // assignment.workers_on_these_cores),
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    # Left to itself, gloo listens at whatever the host's name resolves to. NCCL chooses well.
    address = assignment.addresses[rank]
    if interface := cluster.interface or network.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
        if cluster.interface or network.is_loopback(address):
            defaults["NCCL_SOCKET_IFNAME"] = interface
    return defaults


def _torch_variables(start: AttemptStart, master_host: str, rank: int) -> dict[str, object]:
    assignment = start.assignment
    return {
        "RANK": rank,
        "WORLD_SIZE": assignment.world_size,
        "LOCAL_RANK": assignment.local_ranks[rank],
        "LOCAL_WORLD_SIZE": assignment.local_world_size,
        "GROUP_RANK": assignment.node_rank,
        "GROUP_WORLD_SIZE": assignment.nnodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": assignment.world_size,
        "MASTER_ADDR": master_host,
        "MASTER_PORT": start.store_port,
        "TORCHELASTIC_RUN_ID": start.run_id,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": start.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }


def _paddle_variables(cluster: Cluster, assignment: RankAssignment, rank: int) -> dict[str, object]:
    endpoints = cluster.endpoints or ()
    if len(endpoints) != assignment.world_size:
        ports = (cluster.master_port + local_rank for local_rank in assignment.local_ranks)
        endpoints = tuple(map(endpoint, assignment.addresses, ports))
    devices = ["" if device is None else str(device) for device in assignment.devices]
    variables: dict[str, object] = {
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": assignment.world_size,
        "PADDLE_RANK_IN_NODE": assignment.local_ranks[rank],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_LOCAL_DEVICE_IDS": devices[rank],
        "PADDLE_WORLD_DEVICE_IDS": ",".join(devices),
    }
    if devices[rank]:
        variables["FLAGS_selected_accelerators"] = variables["FLAGS_selected_gpus"] = devices[rank]
    return {name: text for name, text in variables.items() if len(str(text)) < _MAX_VARIABLE_LENGTH}
