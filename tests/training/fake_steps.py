"""Take steps on fake CUDA tensors, and print the operators of each run's second step as JSON.

This is a program of its own, because `fake_device.cpp` must be loaded before torch is.
"""

import json
import sys
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock, patch

import torch
from compiled_shapes import task_of
from samples import call
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from forerun.data.batching.sampling import Cursor
from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.parallelize import DataParallel
from forerun.settings.training import OptimizerSettings
from forerun.training.loop import train_step
from forerun.training.optim.optimizers import make_optimizers
from forerun.training.optim.updater import DenseUpdater, updater_class
from forerun.training.step_sync import StepSync

CUDA = torch.device("cuda", 0)


class Operators(TorchDispatchMode):
    """Counts the operators by name, and under "sync" those that would wait for the device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.overloadpacket.__name__, keywords or {}
        if name == "_local_scalar_dense":  # A fake tensor has no value, so any will do.
            self.counts["sync"] += arguments[0].is_cuda
            return 1.0
        result = function(*arguments, **keywords)
        self.counts[name] += 1
        if name in ("_to_copy", "copy_"):
            source = arguments[name == "copy_"]
            is_blocking = not (keywords.get("non_blocking") or arguments[2:] == (True,))
            self.counts["sync"] += is_blocking and source.device != result.device
        self.counts["sync"] += torch.Tag.dynamic_output_shape in function.tags and name != "index"
        return result


def second_step(task, precision, optimizer, on_host):
    with FakeTensorMode():
        with CUDA:
            model = type(task.model)(task.model.config, **task.model.heads)
        execution = replace(task.execution, device=CUDA, precision=precision, prefetch=0)
        task = replace(task, model=model, parallel=DataParallel(model), execution=execution)
        settings = OptimizerSettings(optimizer=optimizer)
        optimizers = make_optimizers(task.parameter_roles(), settings, precision)
        kind = DenseUpdater if on_host else updater_class(CUDA)
        updater = kind(model, optimizers, max_grad_norm=1.0, scale_loss=precision == "fp16")
        sync = StepSync(HostCommunicator(), Mock(), 0.0, reads_late=True)
        batches = task.batches(Cursor())
        for _ in range(2):
            with Operators() as operators:
                loss, outcome = train_step(task, updater, next(batches), 1e-3, 0)
                sync.after_step(loss, 0.0)
                outcome()
    return operators.counts


def main(runs):
    tasks = [task_of(call, "train", run.pop("settings")) for run in runs]
    torch.autograd.set_multithreading_enabled(False)
    with (
        patch.multiple(
            torch.cuda,
            get_device_capability=lambda device: (9, 0),
            is_bf16_supported=lambda **_: True,
            current_stream=Mock(),
        ),
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch.backends.cuda.is_flash_attention_available", lambda: True),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        patch.object(HostCommunicator, "start_sum", lambda _, values: lambda: values),
    ):
        print(json.dumps([second_step(task, **run) for task, run in zip(tasks, runs, strict=True)]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
