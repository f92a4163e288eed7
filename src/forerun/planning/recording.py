"""The timeline of a real run's steps, and the same steps as a model for the simulator.

Only a run with `--trace` is recorded. It needs a span for each layer, so methods are wrapped from
outside, and ordinary runs pay nothing.
"""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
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
    """From now on `owner.name(...)` is `wrapper(the method, ...)`."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: wrapper(method, *given, **named))


class _Recorded(NamedTuple):
    spans: list[Span]
    compute_ns: Counter[tuple[str, Stage]]
    sent: dict[tuple[str, Stage], tuple[Kind, int]]


class Recorder:
    """A rank is always at some stage of some layer, or between steps. Each change ends a span.

    On a GPU each change waits for the device, so the steps that are recorded are a little slower.
    """

    def __init__(self, context: ParallelContext) -> None:
        self._context, self._name = context, f"rank {context.rank}"
        self._steps: deque[_Recorded] = deque(maxlen=_STEPS_KEPT)
        self._step: _Recorded | None = None
        self._steps_seen = self._since = 0
        self._at: tuple[str, Stage] | None = None
        self._is_waiting = False
        if context.nranks > 1:
            self._watch_collectives(context)

    def watch_steps(self, task: object, updater: object, first_layer: str) -> None:
        def loss(method: Callable[..., Any], *given: Any) -> Any:
            if self._step is None and self._steps_seen < _LAST_STEP_RECORDED:
                self._step = _Recorded([], Counter(), {})
            self.enter((first_layer, "fwd"))
            return method(*given)

        def step(method: Callable[..., Any], *given: Any) -> Any:
            self.enter(("update", "wg"))
            outcome = method(*given)
            self.enter(None)
            self._steps.extend(filter(None, [self._step]))
            self._step, self._steps_seen = None, self._steps_seen + 1
            return outcome

        _wrap(task, "loss", loss)
        _wrap(updater, "step", step)

    def watch_module(self, module: nn.Module, layer: str) -> None:
        """Autograd takes a layer's two gradients together, and they are booked as `ig`."""

        def before(*_: object) -> None:
            if torch._C._current_graph_task_id() < 0:  # It is not being recomputed for backward.
                self.enter((layer, "fwd"))

        def after(_: object, __: object, result: Any) -> None:
            first = result[0] if isinstance(result, tuple) else result
            if self._step and first.requires_grad:
                first.register_hook(lambda _: self.enter((layer, "ig")))

        module.register_forward_pre_hook(before, prepend=True)
        module.register_forward_hook(after)

    def watch_method(self, owner: object, name: str, layer: str, stage: Stage) -> None:
        def marked(method: Callable[..., Any], *given: Any) -> Any:
            self.enter((layer, stage))
            return method(*given)

        _wrap(owner, name, marked)

    def watch_backward(self, updater: object) -> None:
        """DDP ends a backward pass by waiting for its buckets."""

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
            self._step.spans.append(
                Span(self._name, "compute", " ".join(self._at), self._since, end)
            )
            self._step.compute_ns[self._at] += end - self._since
        self._at, self._since, self._is_waiting = at, end, waiting

    def spans(self) -> list[Span]:
        """Return the spans, with time 0 at the start of the first step that was kept."""
        spans = [span for step in self._steps for span in step.spans]
        first = min((span.start_ns for span in spans), default=0)
        return [
            each._replace(start_ns=each.start_ns - first, end_ns=each.end_ns - first)
            for each in spans
        ]

    def layer(self, name: str) -> Layer:
        """Return a layer with its median times over the steps that were kept."""
        steps = []
        for stage in STAGES:
            ns = statistics.median_low(each.compute_ns[name, stage] for each in self._steps)
            steps.append(Step(ns, *self._steps[-1].sent.get((name, stage), (None, 0))))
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
            _wrap(
                context,
                name,
                lambda *given, kind=kind, **named: self._collective(kind, *given, **named),
            )

    def _collective(
        self,
        kind: Kind,
        start: Callable[..., Any],
        sent: Tensor | Sequence[Tensor],
        *given: Any,
        **named: Any,
    ) -> Any:
        if (step := self._step) is None:
            return start(sent, *given, **named)
        layer, stage = self._at or ("update", "wg")
        stage = "wg" if kind in ("all_reduce", "reduce_scatter") else stage
        size = sent.nbytes if isinstance(sent, Tensor) else sum(each.nbytes for each in sent)
        step.sent[layer, stage] = kind, size + step.sent.get((layer, stage), (kind, 0))[1]
        started = self._now()

        def done(*_: object) -> None:
            end, name = round(1e9 * time.perf_counter()), f"{layer} {stage} {kind}"
            step.spans.append(Span(self._name, "collective", name, started, end))

        if start.__name__ == "sum_later":
            future: Future[Tensor] = start(sent, *given, **named)
            future.add_done_callback(done)
            return future
        if named.get("use_calc_stream", given[2:] != (False,)):
            handle = self._waiting(lambda: start(sent, *given, **named))
            done()
            return handle
        return _WatchedHandle(start(sent, *given, **named), self._waiting, done)

    def _waiting(self, wait: Callable[[], Any]) -> Any:
        self._start_waiting()
        result = wait()
        self.enter(self._at)
        return result


class _WatchedHandle:
    """Its collective is seen to end only when it is first awaited."""

    def __init__(
        self, handle: Handle, waiting: Callable[..., Any], done: Callable[[], None]
    ) -> None:
        self._handle, self._waiting, self._done = handle, waiting, [done]

    def wait(self) -> None:
        self._waiting(self._handle.wait)
        while self._done:
            self._done.pop()()
