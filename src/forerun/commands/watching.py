"""Watching a run: for its report and trackers, for `--trace`, and to set a plan's prediction
beside what happened."""

import logging
import statistics
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from forerun.commands.chronicle import Chronicle
from forerun.commands.timing import time_buckets
from forerun.console.quantities import format_seconds
from forerun.distributed.context import ParallelContext
from forerun.files.atomic import write_text
from forerun.files.errors import PeerFailure, UserError
from forerun.planning.recording import Pace, Recorder, wrap
from forerun.planning.tracing import record_steps
from forerun.reporting.trace import write_trace
from forerun.reporting.trackers.tracking import Tracking, check_installed
from forerun.settings.training import RunSettings
from forerun.simulator.model import Model, workload_text
from forerun.simulator.results import Span
from forerun.training.attempt_log import Ending
from forerun.training.device_stats import peak_bytes
from forerun.training.loop import Loop

logger = logging.getLogger(__name__)

_MOST_RANKS_TRACED = 16
_STEPS_BEFORE_COMPARING = 30


class Watch:
    """Made before the loop is put together, which takes hold of the context's collectives.
    However a run ends that has begun to train, leaving the block writes its report."""

    def __init__(self, settings: RunSettings, context: ParallelContext) -> None:
        self._settings, self._context = settings, context
        context.comm.on_rank0(lambda: check_installed(settings.report_to or ()))
        self._recorder = Recorder(context) if settings.trace else None
        self.findings: dict[str, Any] = {}
        """For the run's summary."""
        self._timer = context.timer
        self._chronicle: Chronicle | None = None
        self._tracking: Tracking | None = None
        self._ending: Ending | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._close("interrupted")
        elif error:
            cause = str(error) if isinstance(error, UserError) else repr(error)
            self._close("failed", cause, may_restart=isinstance(error, PeerFailure))
        elif ending := self._ending:
            self._context.comm.run_and_sync(lambda: self._close(ending))

    def train(self, loop: Loop) -> dict[str, float] | None:
        settings, first_step = self._settings, loop.state.step
        as_model = self._recorder and record_steps(self._recorder, loop)
        pace = None
        if settings.predicted_step_seconds or settings.predicted_memory_bytes:
            pace = Pace(loop.updater)
            self._tell_early(loop, pace)
        time_buckets(loop, self._timer)
        if loop.storage.run.writes:
            self._chronicle = Chronicle(loop.storage.run, loop.state, self._context.nranks)
        with self._timer.running(loop.state.phase_seconds):
            metrics = loop.train(self._timer, lambda: self._start_tracking(loop))
        self._ending = "stopped" if metrics is None else "finished"
        if as_model and loop.state.step > first_step:
            self._write_trace(loop, as_model())
        if pace and pace.settled:
            self._compare(pace)
        return metrics

    def _start_tracking(self, loop: Loop) -> None:
        if self._settings.report_to and self._context.rank == 0:
            self._tracking = Tracking(loop.storage.run, self._settings.report_to)

    def _close(self, ending: Ending, cause: str | None = None, may_restart: bool = False) -> None:
        if self._chronicle:
            self._chronicle.close(ending, cause, self.findings)
        if self._tracking:
            self._tracking.finish(ending, waits=not may_restart)

    def _tell_early(self, loop: Loop, pace: Pace) -> None:
        """While there is still time to stop a run that is far slower than was planned."""

        def step(method: Callable[[float], object], rate: float) -> object:
            outcome = method(rate)
            if len(pace.seconds) == _STEPS_BEFORE_COMPARING:
                times = map(format_seconds, (statistics.mean(pace.settled), predicted or 0))
                logger.info("So far a step takes %s; the plan's mean is %s.", *times)
            return outcome

        if predicted := self._settings.predicted_step_seconds:
            wrap(loop.updater, "step", step)

    def _compare(self, pace: Pace) -> None:
        settings, comm = self._settings, self._context.comm
        self.findings["predicted"] = {
            "step_seconds": settings.predicted_step_seconds,
            "memory_bytes": settings.predicted_memory_bytes,
        }
        self.findings["measured"] = {
            "step_seconds": comm.gather(statistics.mean(pace.settled))[0],
            "memory_bytes": max(comm.gather(peak_bytes(self._context.device))),
        }

    def _write_trace(self, loop: Loop, model: Model) -> None:
        assert self._recorder
        run, comm = loop.storage.run, self._context.comm
        own = self._recorder.spans() if comm.rank < _MOST_RANKS_TRACED else []
        spans = [Span(*each) for rank in comm.gather(own) for each in rank]

        def write() -> None:
            write_trace(run.trace_file, spans)
            write_text(run.workload_file, workload_text(model))

        comm.run_and_sync(write, here=run.writes)
        self.findings |= {"trace": str(run.trace_file), "workload": str(run.workload_file)}
