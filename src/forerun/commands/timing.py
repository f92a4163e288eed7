"""Booking a step's waits for other ranks as `exchange`. Nothing that is timed knows of it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from forerun.distributed.parallelize import DDP
from forerun.distributed.timing import PhaseTimer
from forerun.planning.recording import wrap
from forerun.training.loop import Loop


def time_buckets(loop: Loop, timer: PhaseTimer) -> None:
    """DDP waits for its buckets in a callback at the end of the backward pass. Ours is first."""

    def backward(method: Callable[[Tensor], None], loss: Tensor) -> None:
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(partial(timer.enter, "exchange")))
        method(loss)

    if isinstance(getattr(loop.task, "parallel", None), DDP):
        wrap(loop.updater, "backward", backward)
