"""Booking a step's waits for other ranks as `exchange`. Nothing that is timed knows of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.distributed.context import ParallelContext
from forerun.distributed.parallelize import DDP
from forerun.distributed.rings import Handle
from forerun.distributed.timing import PhaseTimer
from forerun.planning.recording import wrap
from forerun.training.loop import Loop


def time_collectives(context: ParallelContext, timer: PhaseTimer) -> None:
    """Those of FSDP and of a DLRM. Whatever runs beside the computation is not counted."""

    def timed(start: Callable[..., Handle], *given: Any, **named: Any) -> Handle:
        with _exchanging(timer):
            return _TimedHandle(start(*given, **named), timer)

    if context.nranks > 1:
        for name in ("all_reduce_by_stream", "all_gather", "reduce_scatter", "all_to_all"):
            wrap(context, name, timed)


def time_buckets(loop: Loop, timer: PhaseTimer) -> None:
    """DDP waits for its buckets in a callback at the end of the backward pass. Ours is first."""

    def backward(method: Callable[[Tensor], None], loss: Tensor) -> None:
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(partial(timer.enter, "exchange")))
        method(loss)

    if isinstance(getattr(loop.task, "parallel", None), DDP):
        wrap(loop.updater, "backward", backward)


def _exchanging(timer: PhaseTimer) -> AbstractContextManager[None]:
    is_in_a_step = timer.phase in ("forward", "backward", "update")
    return timer.during("exchange") if is_in_a_step else nullcontext()


class _TimedHandle:
    def __init__(self, handle: Handle, timer: PhaseTimer) -> None:
        self._handle, self._timer = handle, timer

    def wait(self) -> None:
        with _exchanging(self._timer):
            self._handle.wait()
