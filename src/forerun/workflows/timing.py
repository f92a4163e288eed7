"""Booking a step's waits for other ranks as `exchange`. Nothing that is timed knows of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.parallel.context import ParallelContext
from forerun.parallel.data_parallel import Replicated
from forerun.parallel.rings import Handle
from forerun.planning.recording import wrap
from forerun.training.loop import Loop
from forerun.training.stopwatch import Stopwatch


def time_collectives(context: ParallelContext, stopwatch: Stopwatch) -> None:
    """Those of FSDP and of a DLRM. Whatever runs beside the computation is not counted."""

    def timed(start: Callable[..., Handle], *given: Any, **named: Any) -> Handle:
        with _exchanging(stopwatch):
            return _TimedHandle(start(*given, **named), stopwatch)

    if context.nranks > 1:
        for name in ("all_reduce_by_stream", "all_gather", "reduce_scatter", "all_to_all"):
            wrap(context, name, timed)


def time_buckets(loop: Loop, stopwatch: Stopwatch) -> None:
    """DDP waits for its buckets in a callback at the end of the backward pass. Ours is first."""

    def backward(method: Callable[[Tensor], None], loss: Tensor) -> None:
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(partial(stopwatch.enter, "exchange")))
        method(loss)

    if isinstance(getattr(loop.task, "parallel", None), Replicated):
        wrap(loop.updater, "backward", backward)


def _exchanging(stopwatch: Stopwatch) -> AbstractContextManager[None]:
    is_in_a_step = stopwatch.phase in ("forward", "backward", "update")
    return stopwatch.during("exchange") if is_in_a_step else nullcontext()


class _TimedHandle:
    def __init__(self, handle: Handle, stopwatch: Stopwatch) -> None:
        self._handle, self._stopwatch = handle, stopwatch

    def wait(self) -> None:
        with _exchanging(self._stopwatch):
            self._handle.wait()
