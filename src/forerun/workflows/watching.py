"""Watching a run: for its report and trackers, for `--trace`, and to set a plan's prediction
beside what happened."""

import logging
import statistics
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from torch import nn

from forerun.files.atomic import write_text
from forerun.files.errors import PeerFailure, UserError
from forerun.parallel.context import ParallelContext
from forerun.planning.measuring.device import peak_bytes
from forerun.planning.recording import Pace, Recorder, wrap
from forerun.reporting.trace import write_trace
from forerun.reporting.trackers.tracking import Tracking, check_installed
from forerun.settings.training import RunSettings
from forerun.simulator.model import Layer, Model, Step
from forerun.simulator.results import Span
from forerun.simulator.workload_text import workload_text
from forerun.tasks.classification import Classification
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.tasks.masked_lm import MaskedLM
from forerun.training.attempts import Ending
from forerun.training.loop import Loop
from forerun.training.stopwatch import Stopwatch
from forerun.workflows.chronicle import Chronicle
from forerun.workflows.timing import time_buckets, time_collectives

logger = logging.getLogger(__name__)

_MOST_RANKS_TRACED = 16
_STEPS_BEFORE_COMPARING = 30


class Watch:
    """Made before the loop is put together, which takes hold of the context's collectives.
    However a run ends that has begun to train, leaving the block writes its report."""

    def __init__(self, settings: RunSettings, context: ParallelContext) -> None:
        self._settings, self._context = settings, context
        context.team.by_one(lambda: check_installed(settings.report_to or ()))
        self._recorder = Recorder(context) if settings.trace else None
        self.findings: dict[str, Any] = {}
        """For the run's summary."""
        self._stopwatch = Stopwatch(context.device)
        time_collectives(context, self._stopwatch)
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
            self._context.team.together(lambda: self._close(ending))

    def train(self, loop: Loop) -> dict[str, float] | None:
        settings, first_step = self._settings, loop.state.step
        as_model = self._recorder and _record(self._recorder, loop)
        pace = None
        if settings.predicted_step_seconds or settings.predicted_memory_bytes:
            pace = Pace(loop.updater)
            self._tell_early(loop, pace)
        time_buckets(loop, self._stopwatch)
        if loop.keeping.run.writes:
            self._chronicle = Chronicle(loop.keeping.run, loop.state, self._context.nranks)
        with self._stopwatch.running(loop.state.phase_seconds):
            metrics = loop.train(self._stopwatch, lambda: self._start_tracking(loop))
        self._ending = "stopped" if metrics is None else "finished"
        if as_model and loop.state.step > first_step:
            self._write_trace(loop, as_model())
        if pace and pace.settled:
            self._compare(pace)
        return metrics

    def _start_tracking(self, loop: Loop) -> None:
        if self._settings.report_to and self._context.rank == 0:
            self._tracking = Tracking(loop.keeping.run, self._settings.report_to)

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
                mean = statistics.mean(pace.settled)
                logger.info(
                    "So far a step takes %.4g s; the plan's mean is %.4g s.", mean, predicted
                )
            return outcome

        if predicted := self._settings.predicted_step_seconds:
            wrap(loop.updater, "step", step)

    def _compare(self, pace: Pace) -> None:
        settings, team = self._settings, self._context.team
        self.findings["predicted"] = {
            "step_seconds": settings.predicted_step_seconds,
            "memory_bytes": settings.predicted_memory_bytes,
        }
        self.findings["measured"] = {
            "step_seconds": team.gather(statistics.mean(pace.settled))[0],
            "memory_bytes": max(team.gather(peak_bytes(self._context.device))),
        }

    def _write_trace(self, loop: Loop, model: Model) -> None:
        assert self._recorder
        run, team = loop.keeping.run, self._context.team
        own = self._recorder.spans() if team.rank < _MOST_RANKS_TRACED else []
        spans = [Span(*each) for rank in team.gather(own) for each in rank]

        def write() -> None:
            write_trace(run.trace_file, spans)
            write_text(run.workload_file, workload_text(model))

        team.together(write, here=run.writes)
        self.findings |= {"trace": str(run.trace_file), "workload": str(run.workload_file)}


def _record(recorder: Recorder, loop: Loop) -> Callable[[], Model]:
    """Gives what makes a model of the steps, once they have been taken."""
    if isinstance(loop.task, ClickPrediction):
        recorder.watch_steps(loop.task, loop.updater, "tables")
        return _record_dlrm(recorder, loop.task)
    assert isinstance(loop.task, MaskedLM | Classification)
    recorder.watch_steps(loop.task, loop.updater, "embeddings")
    bert = loop.task.model if isinstance(loop.task, MaskedLM) else loop.task.model.encoder
    layers = {f"layer_{index}": each for index, each in enumerate(bert.layers)}
    modules = {"embeddings": bert.embeddings, **layers}
    if isinstance(loop.task, MaskedLM):  # a classifier's head is booked to the last layer
        modules["head"] = bert.head
    for name, module in modules.items():
        recorder.watch_module(module, name)
    recorder.watch_method(loop.updater, "backward", [*modules][-1], "ig")
    recorder.watch_backward(loop.updater)

    def as_model() -> Model:
        """In ASTRA-sim's schedule a layer sends after `wg` and then runs `ig`, so all of a
        backward pass is the first. The update waits for the last gradient, as layer 0 does."""
        rows = []
        for name in modules:
            _, fwd, ig, wg, *_ = recorder.layer(name)
            update = recorder.layer("update").wg.compute_ns * (name == "embeddings")
            # FSDP's two gathers and its reduce-scatter send what one and a half all-reduces do.
            size = wg.size_bytes * 3 // 2 if wg.collective == "reduce_scatter" else wg.size_bytes
            backward = Step(ig.compute_ns, "all_reduce" if size else None, size)
            rows.append(Layer(name, Step(fwd.compute_ns + update), Step(), backward))
        if loop.context.nranks == 1:  # what it would send on more
            sizes = map(_trained_bytes, modules.values())
            rows = [_summing(row, size) for row, size in zip(rows, sizes, strict=True)]
        return Model("DATA", rows)

    return as_model


def _record_dlrm(recorder: Recorder, task: ClickPrediction) -> Callable[[], Model]:
    schedule = task.model.schedule
    layers = {
        "tables": schedule.embedding,
        **{f"bottom_{index}": each for index, each in enumerate(schedule.bottom)},
        **{f"top_{index}": each for index, each in enumerate(schedule.top)},
    }
    for name, layer in layers.items():
        recorder.watch_method(layer, "update", name, "fwd")  # which is put off until then
        recorder.watch_method(layer, "forward", name, "fwd")
        recorder.watch_method(layer, "weight_gradient", name, "wg")
        backward = "send_gradient" if layer is schedule.embedding else "input_gradient"
        recorder.watch_method(layer, backward, name, "ig")
    recorder.watch_method(schedule.embedding, "vectors", "top_0", "fwd")

    def as_model() -> Model:
        tables, *rows = map(recorder.layer, layers)
        if task.model.context.nranks == 1:  # what it would send on more
            sizes = [each.gradient.nbytes for each in (*schedule.bottom, *schedule.top)]
            rows = [_summing(row, size) for row, size in zip(rows, sizes, strict=True)]
            config = task.model.config
            size = 4 * task.global_batch_size * len(config.table_rows) * config.embedding_dim
            fwd, ig = (
                Step(each.compute_ns, "all_to_all", size) for each in (tables.fwd, tables.ig)
            )
            tables = tables._replace(fwd=fwd, ig=ig)
        return Model("HYBRID_DLRM", [tables, *rows], last_bottom_layer=len(schedule.bottom))

    return as_model


def _trained_bytes(module: nn.Module) -> int:
    return sum(each.nbytes for each in module.parameters() if each.requires_grad)


def _summing(layer: Layer, size_bytes: int) -> Layer:
    return layer._replace(wg=Step(layer.wg.compute_ns, "all_reduce", size_bytes))
