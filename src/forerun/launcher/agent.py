"""torchrun's elastic agent, with forerun's workers and its rules for when to restart.

torch's loop meets, starts, monitors and restarts. What it is told here about an attempt is the
coordinator's verdict, so that every node does the same.
"""

import logging
import math
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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

from forerun.cluster.description import Cluster
from forerun.files.errors import from_os_error
from forerun.launcher.environment import worker_environment
from forerun.launcher.exits import ExitReason, ExitStatus
from forerun.launcher.messages import AttemptResult, AttemptStart, WorkersExited
from forerun.launcher.rendezvous import Rendezvous
from forerun.launcher.signals import ReceivedSignals, collected_signals
from forerun.launcher.worker import OutputStreams, WorkerProcess
from forerun.settings.cluster import ClusterSettings

logger = logging.getLogger(__name__)

_MONITOR_SECONDS = 0.05
_SECONDS_FOR_LAST_WORDS = 3.0  # a worker that seems only to follow may yet report the real cause
_SECONDS_TO_DIE = 30.0


@dataclass(frozen=True, kw_only=True)
class LaunchJob:
    command: Sequence[str]
    cluster: Cluster
    settings: ClusterSettings
    log_dir: Path
    devices: Sequence[int]
    echo: OutputStreams  # where the output of this launcher's first worker goes, besides its log


def run_job(job: LaunchJob) -> AttemptStart:
    """Run this launcher's workers until the job succeeds on every node, and return the start of
    its last attempt. Raises `WorkerFailure` or `Stopped` otherwise."""
    with ExitStack() as stack:
        signals = stack.enter_context(collected_signals())
        reports = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-")))
        rendezvous = Rendezvous(job.cluster, job.settings, job.devices, signals)
        stack.callback(rendezvous.shutdown)
        agent = _Agent(job, rendezvous, signals, reports)
        agent.run()
        if not (cause := agent.cause):
            return rendezvous.start
        restarts = rendezvous.start.restarts if cause.is_worth_a_restart else 0
        outcome = f"giving up after {restarts} restart{'s' * (restarts > 1)}" if restarts else ""
        raise cause.as_exception(outcome, is_repeat=rendezvous.is_spoken_for)


class _Agent(SimpleElasticAgent):
    def __init__(
        self, job: LaunchJob, rendezvous: Rendezvous, signals: ReceivedSignals, reports: Path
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
        self._job, self._meeting, self._signals, self._reports = job, rendezvous, signals, reports
        self._processes: list[WorkerProcess] = []
        self._kill_at = math.inf
        self._is_idle = False
        self.cause: ExitReason | None = None

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        placement = self._meeting.start.placement
        first, size = placement.first_rank, placement.world_size
        return [Worker(n, first + n, first + n, size, size) for n in range(spec.local_world_size)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        start = self._meeting.start
        self._remaining_restarts = start.max_restarts - start.restarts
        self._processes, self._kill_at, self._is_idle = [], math.inf, False
        try:
            for worker in worker_group.workers:
                self._processes.append(self._spawn(worker.global_rank))
        except OSError as error:
            self._meeting.send(
                ExitReason("user_error", str(from_os_error(error)), ExitStatus.BAD_INPUT)
            )
        return {index: process.pid for index, process in enumerate(self._processes)}

    def _spawn(self, rank: int) -> WorkerProcess:
        job, start = self._job, self._meeting.start
        placement = start.placement
        # Nodes may share a file system, and each has a workerlog.0.
        logs = job.log_dir / f"node{placement.node_rank}" if placement.node_rank else job.log_dir
        return WorkerProcess(
            job.command,
            worker_environment(job.cluster, job.settings, start, self._meeting.host, rank),
            rank=rank,
            log_file=logs / f"workerlog.{placement.local_ranks[rank]}",
            report_file=self._reports / f"{rank}.json",
            echo=job.echo if rank == placement.first_rank else OutputStreams(),
            on_ending=self._meeting.send,
        )

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        for number in self._signals.take():
            self._pass_on(number)
        while message := self._meeting.receive():
            if isinstance(message, AttemptResult):
                return self._accept(message, worker_group)
            if isinstance(message, ExitReason):
                self._wind_down(message)
        running = [process for process in self._processes if not process.has_ended]
        for process in running:
            process.check_frozen(_MONITOR_SECONDS, self._job.settings.peer_timeout_seconds)
            if time.monotonic() >= self._kill_at:
                process.kill()
        if not (running or self._is_idle):
            self._meeting.send(WorkersExited())
            self._is_idle = True
        return RunResult(WorkerState.HEALTHY)

    def _pass_on(self, number: int) -> None:
        self._wind_down(self._meeting.announce_stop(number))
        if number == signal.SIGINT and self._signals.received.count(number) > 1:
            self._signal_all(number)  # a second Ctrl-C means at once
            self._kill_at = min(self._kill_at, time.monotonic() + _SECONDS_FOR_LAST_WORDS)

    def _wind_down(self, ending: ExitReason) -> None:
        """The first news from any node decides how long the workers here have left."""
        if self._kill_at < math.inf:
            return
        if ending.is_stop or ending.kind == "regroup":
            self._signal_all(ending.status - 128 if ending.is_stop else signal.SIGTERM)
            seconds = max(self._job.settings.peer_timeout_seconds, _SECONDS_TO_DIE)  # to save
        else:
            seconds = 0 if ending.kind in ("death", "lost") else _SECONDS_FOR_LAST_WORDS
        self._kill_at = time.monotonic() + seconds

    def _signal_all(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def _accept(self, verdict: AttemptResult, worker_group: WorkerGroup) -> RunResult:
        cause = self.cause = verdict.cause
        if cause is None:
            ranks = (worker.global_rank for worker in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        if cause.kind == "regroup":
            logger.info("%s", cause.message)
            return RunResult(WorkerState.HEALTHY)  # torch then restarts without counting it
        if verdict.is_final:
            self._remaining_restarts = 0
        elif self._remaining_restarts and not self._meeting.is_spoken_for:
            start = self._meeting.start
            logger.warning(
                "%s", cause.told(f"restart {start.restarts + 1} of {start.max_restarts}")
            )
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join(_SECONDS_TO_DIE)

    def _exit_barrier(self) -> None:
        """The verdict was one."""
