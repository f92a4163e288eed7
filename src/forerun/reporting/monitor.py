"""Monitoring a run: its report, its trackers, `--trace`, and the check of a plan's prediction."""

import logging
from typing import Any

from forerun.distributed.context import ParallelContext
from forerun.files.atomic import write_text
from forerun.planning.peak import utilization
from forerun.planning.recorder import Recorder, record_steps
from forerun.reporting.pages.render import write_page
from forerun.reporting.runs.data import read_runs
from forerun.reporting.runs.page import runs_page
from forerun.reporting.trace import write_trace
from forerun.reporting.trackers.tracking import Tracking, check_installed
from forerun.settings.training import RunSettings
from forerun.simulator.chakra.writer import write_chakra
from forerun.simulator.model import workload_text
from forerun.simulator.results import Span
from forerun.simulator.schedules import build_workload
from forerun.training.attempt_log import AttemptStatus, best_effort
from forerun.training.hardware import peak_bytes
from forerun.training.loop import Loop
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_MAX_RANKS_TRACED = 16


class RunMonitor:
    """The trainer's `Monitor`. However a run ends that has begun to train, it writes the report."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._tracking: Tracking | None = None

    def attach(self, context: ParallelContext) -> None:
        context.comm.on_rank0(lambda: check_installed(self._settings.report_to or ()))
        # FSDP takes hold of the context's collectives, so they are wrapped before it is built.
        self._recorder = Recorder(context) if self._settings.trace else None

    def start(self, loop: Loop) -> None:
        self._run, self._first_step = loop.storage.run, loop.state.step
        if self._recorder:
            self._make_workload = record_steps(self._recorder, loop)
        if self._settings.report_to and loop.context.rank == 0:
            self._tracking = Tracking(self._run, self._settings.report_to)

    def summarize(self, loop: Loop) -> dict[str, Any]:
        settings, comm = self._settings, loop.context.comm
        summary: dict[str, Any] = {}
        if self._recorder and loop.state.step > self._first_step:
            self._write_trace(self._recorder, loop.context)
            summary |= {
                "trace": str(self._run.trace_file),
                "workload": str(self._run.workload_file),
                "chakra_trace": str(self._run.chakra_trace),
            }
        has_plan = settings.predicted_step_seconds or settings.predicted_memory_bytes
        if has_plan and loop.step_times.count:
            summary["predicted"] = {
                "step_seconds": settings.predicted_step_seconds,
                "memory_bytes": settings.predicted_memory_bytes,
            }
            summary["measured"] = {
                "step_seconds": comm.gather(loop.step_times.mean().seconds)[0],
                "memory_bytes": max(comm.gather(peak_bytes(loop.context.device))),
            }
        return summary | _speed(loop)  # Timing the peak takes memory, so this comes last.

    def close(self, run: RunFolder, status: AttemptStatus, *, may_restart: bool) -> None:
        if run.writes:
            with best_effort(run.report_file):
                write_page(run.report_file, runs_page(read_runs([run.path])))
                logger.info("The report is in %s", run.report_file)
        if self._tracking:
            self._tracking.finish(status, waits=not may_restart)

    def _write_trace(self, recorder: Recorder, context: ParallelContext) -> None:
        local_spans = recorder.spans() if context.rank < _MAX_RANKS_TRACED else []
        spans = [Span(*span) for sent in context.comm.gather(local_spans) for span in sent]

        def write() -> None:
            write_trace(self._run.trace_file, spans)
            model = self._make_workload()
            write_text(self._run.workload_file, workload_text(model))
            # One rank would send nothing, so its step is written as two would take it.
            workload = build_workload(model, [max(2, context.nranks)], priority="FIFO")
            write_chakra(self._run.chakra_trace / "step.et", workload)

        context.comm.run_and_sync(write, here=self._run.writes)


def _speed(loop: Loop) -> dict[str, Any]:
    """Return the speed of the training steps on rank 0's clock. A run that evaluates or saves after
    every step has none timed, and gets its speed with all of that counted."""
    times, state, task = loop.step_times, loop.state, loop.task
    whole_run = state.seconds, state.tokens, state.tokens * times.flops_per_token
    mean = times.mean() if times.count else whole_run
    seconds, tokens, flops = loop.context.comm.gather(list(mean))[0]
    seconds = max(seconds, 1e-9)
    return {
        f"{task.unit}_per_second": round(tokens / seconds, 1),
        **utilization(flops / seconds, task.precision, loop.context),
    }
