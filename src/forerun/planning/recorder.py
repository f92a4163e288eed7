"""The timeline of a real run's steps, and the same steps as a model for the simulator.

Only a run with `--trace` is recorded. It needs a span for each layer, so methods are wrapped from
outside, and ordinary runs pay nothing.
"""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.futures import Future

from forerun.distributed.context import ParallelContext
from forerun.distributed.rings import Handle
from forerun.models.encoder import Encoder
from forerun.simulator.model import Layer, Model, Step
from forerun.simulator.results import Span
from forerun.simulator.workload import STAGES, Kind, Stage
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.training.hardware import now
from forerun.training.loop import Loop

_STEPS_KEPT, _LAST_STEP_RECORDED = 5, 10


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original_method, ...)`."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


class _RecordedStep(NamedTuple):
    spans: list[Span]
    compute_ns: Counter[tuple[str, Stage]]
    sent: dict[tuple[str, Stage], tuple[Kind, int]]


class Recorder:
    """A rank is always at some stage of some layer, or between steps. Each change ends a span.

    On a GPU each change waits for the device, so the steps that are recorded are a little slower.
    """

    def __init__(self, context: ParallelContext) -> None:
        self._context, self._name = context, f"rank {context.rank}"
        self._steps: deque[_RecordedStep] = deque(maxlen=_STEPS_KEPT)
        self._step: _RecordedStep | None = None
        self._steps_seen = self._since = 0
        self._at: tuple[str, Stage] | None = None
        self._is_waiting = False
        if context.nranks > 1:
            self._watch_collectives(context)

    def watch_steps(self, task: object, updater: object, first_layer: str) -> None:
        def loss(method: Callable[..., Any], *args: Any) -> Any:
            if self._step is None and self._steps_seen < _LAST_STEP_RECORDED:
                self._step = _RecordedStep([], Counter(), {})
            self.enter((first_layer, "fwd"))
            return method(*args)

        def step(method: Callable[..., Any], *args: Any) -> Any:
            self.enter(("update", "wg"))
            outcome = method(*args)
            self.enter(None)
            if self._step:
                self._steps.append(self._step)
            self._step, self._steps_seen = None, self._steps_seen + 1
            return outcome

        _wrap(task, "loss", loss)
        _wrap(updater, "step", step)

    def watch_module(self, module: nn.Module, layer: str) -> None:
        """Record a module's spans. Autograd computes both gradients at once, booked as `ig`."""

        def before(*_: object) -> None:
            if torch._C._current_graph_task_id() < 0:  # Recomputation in backward is skipped.
                self.enter((layer, "fwd"))

        def after(_: object, __: object, result: Any) -> None:
            first = result[0] if isinstance(result, tuple) else result
            if self._step and first.requires_grad:
                first.register_hook(lambda _: self.enter((layer, "ig")))

        module.register_forward_pre_hook(before, prepend=True)
        module.register_forward_hook(after)

    def watch_method(self, owner: object, name: str, layer: str, stage: Stage) -> None:
        def marked(method: Callable[..., Any], *args: Any) -> Any:
            self.enter((layer, stage))
            return method(*args)

        _wrap(owner, name, marked)

    def watch_backward(self, updater: object) -> None:
        """Record DDP's wait for its buckets at the end of the backward pass."""

        def backward(method: Callable[[Tensor], None], loss: Tensor) -> None:
            def ended(_: Tensor) -> None:
                torch.autograd.Variable._execution_engine.queue_callback(self._start_waiting)

            loss.register_hook(ended)
            method(loss)
            self.enter(self._at)

        if self._context.nranks > 1:
            _wrap(updater, "backward", backward)

    def enter(self, at: tuple[str, Stage] | None, *, waiting: bool = False) -> None:
        if self._step is None or (at, waiting) == (self._at, self._is_waiting):
            return
        end = self._now()
        if self._at and self._is_waiting:
            name = f"wait for {' '.join(self._at)}"
            self._step.spans.append(Span(self._name, "wait", name, self._since, end))
        elif self._at:
            name = " ".join(self._at)
            self._step.spans.append(Span(self._name, "compute", name, self._since, end))
            self._step.compute_ns[self._at] += end - self._since
        self._at, self._since, self._is_waiting = at, end, waiting

    def spans(self) -> list[Span]:
        """Return the spans, with time 0 at the start of the first step that was kept."""
        spans = [span for step in self._steps for span in step.spans]
        first = min((span.start_ns for span in spans), default=0)
        return [
            span._replace(start_ns=span.start_ns - first, end_ns=span.end_ns - first)
            for span in spans
        ]

    def layer(self, name: str) -> Layer:
        """Return a layer with its median times over the steps that were kept."""
        steps = []
        for stage in STAGES:
            median_ns = statistics.median_low(step.compute_ns[name, stage] for step in self._steps)
            steps.append(Step(median_ns, *self._steps[-1].sent.get((name, stage), (None, 0))))
        return Layer(name, steps[0], steps[1], steps[2])

    def _start_waiting(self) -> None:
        self.enter(self._at, waiting=True)

    def _now(self) -> int:
        return round(1e9 * now(self._context.device))

    def _watch_collectives(self, context: ParallelContext) -> None:
        kinds: dict[str, Kind] = {
            "sum_later": "all_reduce",
            "all_reduce_by_stream": "all_reduce",
            "all_gather": "all_gather",
            "reduce_scatter": "reduce_scatter",
            "all_to_all": "all_to_all",
        }
        for name, kind in kinds.items():
            _wrap(context, name, partial(self._collective, kind))

    def _collective(
        self,
        kind: Kind,
        start: Callable[..., Any],
        sent: Tensor | Sequence[Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (step := self._step) is None:
            return start(sent, *args, **kwargs)
        layer, stage = self._at or ("update", "wg")
        stage = "wg" if kind in ("all_reduce", "reduce_scatter") else stage
        size = sent.nbytes if isinstance(sent, Tensor) else sum(part.nbytes for part in sent)
        step.sent[layer, stage] = kind, size + step.sent.get((layer, stage), (kind, 0))[1]
        started = self._now()

        def done(*_: object) -> None:
            end, name = round(1e9 * time.perf_counter()), f"{layer} {stage} {kind}"
            step.spans.append(Span(self._name, "collective", name, started, end))

        if start.__name__ == "sum_later":
            future: Future[Tensor] = start(sent, *args, **kwargs)
            future.add_done_callback(done)
            return future
        if kwargs.get("use_calc_stream", args[2:] != (False,)):
            handle = self._waiting(lambda: start(sent, *args, **kwargs))
            done()
            return handle
        return _WatchedHandle(start(sent, *args, **kwargs), self._waiting, done)

    def _waiting(self, wait: Callable[[], Any]) -> Any:
        self._start_waiting()
        result = wait()
        self.enter(self._at)
        return result


class _WatchedHandle:
    """A handle that records the end of its collective when it is first awaited."""

    def __init__(
        self, handle: Handle, waiting: Callable[..., Any], done: Callable[[], None]
    ) -> None:
        self._handle, self._waiting, self._done = handle, waiting, [done]

    def wait(self) -> None:
        self._waiting(self._handle.wait)
        while self._done:
            self._done.pop()()


def record_steps(recorder: Recorder, loop: Loop) -> Callable[[], Model]:
    """Attach the recorder to the task. Return a function that makes the simulator's model of the
    steps, once they have been taken."""
    task: Any = loop.task
    if isinstance(task, ClickPrediction):
        recorder.watch_steps(task, loop.updater, "tables")
        return _record_dlrm(recorder, task)
    recorder.watch_steps(task, loop.updater, "embeddings")
    encoder = next(module for module in task.model.modules() if isinstance(module, Encoder))
    layers = {f"layer_{index}": layer for index, layer in enumerate(encoder.layers)}
    modules = {"embeddings": encoder.embeddings, **layers}
    if task.model is encoder:  # The small head of a fine-tuning task is booked to the last layer.
        modules["head"] = encoder.get_submodule("head")
    for name, module in modules.items():
        recorder.watch_module(module, name)
    recorder.watch_method(loop.updater, "backward", [*modules][-1], "ig")
    recorder.watch_backward(loop.updater)

    def as_model() -> Model:
        """In ASTRA-sim's schedule a layer sends after `wg` and then runs `ig`, so the whole
        backward pass is booked as `wg`. The update waits for the last gradient, as layer 0 does."""
        measured = []
        for name in modules:
            _, fwd, ig, wg, *_ = recorder.layer(name)
            update = recorder.layer("update").wg if name == "embeddings" else Step()
            # FSDP's two gathers and its reduce-scatter send what one and a half all-reduces do.
            size = wg.size_bytes * 3 // 2 if wg.collective == "reduce_scatter" else wg.size_bytes
            # The schedule has no place for Muon's exchange, which is added as an equal all-reduce.
            ranks = loop.context.nranks
            size += update.size_bytes * (ranks if update.collective == "all_gather" else 1) // 2
            backward = Step(ig.compute_ns, "all_reduce" if size else None, size)
            forward = Step(fwd.compute_ns + update.compute_ns)
            measured.append(Layer(name, forward, Step(), backward))
        if loop.context.nranks == 1:  # Add what it would send on more ranks.
            sizes = map(_trained_bytes, modules.values())
            measured = list(map(_with_all_reduce, measured, sizes))
        return Model("DATA", measured)

    return as_model


def _record_dlrm(recorder: Recorder, task: ClickPrediction) -> Callable[[], Model]:
    schedule = task.model.schedule
    names = task.model.config.layer_names
    layers = dict(zip(names, schedule.layers, strict=True))
    for name, layer in layers.items():
        recorder.watch_method(layer, "update", name, "fwd")  # Updates wait for the forward pass.
        recorder.watch_method(layer, "forward", name, "fwd")
        recorder.watch_method(layer, "weight_gradient", name, "wg")
        backward = "send_gradient" if layer is schedule.embedding else "input_gradient"
        recorder.watch_method(layer, backward, name, "ig")
    recorder.watch_method(schedule.embedding, "vectors", names[1 + len(schedule.bottom)], "fwd")

    def as_model() -> Model:
        tables, *measured = map(recorder.layer, layers)
        if task.model.context.nranks == 1:  # Add what it would send on more ranks.
            sizes = [layer.gradient.nbytes for layer in (*schedule.bottom, *schedule.top)]
            measured = list(map(_with_all_reduce, measured, sizes))
            config = task.model.config
            size = 4 * task.global_batch_size * len(config.table_rows) * config.embedding_dim
            fwd = Step(tables.fwd.compute_ns, "all_to_all", size)
            ig = Step(tables.ig.compute_ns, "all_to_all", size)
            tables = tables._replace(fwd=fwd, ig=ig)
        return Model("HYBRID_DLRM", [tables, *measured], last_bottom_layer=len(schedule.bottom))

    return as_model


def _trained_bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters() if param.requires_grad)


def _with_all_reduce(layer: Layer, size_bytes: int) -> Layer:
    return layer._replace(wg=Step(layer.wg.compute_ns, "all_reduce", size_bytes))
