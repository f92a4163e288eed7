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
from forerun.simulator.model import Layer, Step
from forerun.simulator.results import Span
from forerun.simulator.workload import STAGES, Kind, Stage
from forerun.training.device_stats import now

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
