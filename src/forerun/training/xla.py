"""Training through PyTorch/XLA, in one process that shards each batch over the TPU's cores.

XLA compiles a graph for each shape, and stalls whenever the host reads a value. So shapes are
fixed, a step is one graph, and values are read back only every `iterations_per_loop` steps.
"""

import importlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from forerun.files.errors import UserError
from forerun.settings.training import TPU_ADDRESS, TpuSettings
from forerun.training.optim.updater import DenseUpdater, Outcome


def on_tpu_vm() -> bool:
    """Look for a TPU among the machine's own devices, without using the network."""
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    if not any("0x1ae0" in path.read_text() for path in vendors):  # This is Google's PCI id.
        return False
    return any(any(Path("/dev").glob(pattern)) for pattern in ("accel[0-9]*", "vfio/[0-9]*"))


def open_device(settings: TpuSettings) -> torch.device:
    wants_tpu = os.environ.get("PJRT_DEVICE", "TPU") == "TPU"
    names_remote = bool(settings.tpu_name or settings.master)
    if (wants_tpu or names_remote) and not on_tpu_vm():
        cause = "this is not a TPU VM, and PyTorch/XLA cannot drive a TPU from another machine"
        if settings.master:
            cause = f"--master is TensorFlow's gRPC address and has no counterpart; {cause}"
        raise UserError(f"{cause}. Run:\n  {_command_for_tpu_vm(settings)}")
    os.environ.setdefault("PJRT_DEVICE", "TPU")
    try:
        xla, runtime = _module(""), _module(".runtime")
    except ImportError as error:
        hint = "pip install 'torch_xla[tpu]' with its torch"
        raise UserError(f"--use_tpu needs PyTorch/XLA ({error}); {hint}") from None
    if settings.num_tpu_cores > 1:
        runtime.use_spmd()
        if (present := runtime.global_runtime_device_count()) != settings.num_tpu_cores:
            cause = f"--num_tpu_cores is {settings.num_tpu_cores}, but must be 1 or all {present}"
            raise UserError(cause)
    device: torch.device = xla.device()
    return device


def _command_for_tpu_vm(settings: TpuSettings) -> str:
    flags = [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in settings.given.items()
        if name not in TPU_ADDRESS
    ]
    name = settings.tpu_name if settings.tpu_name and "://" not in settings.tpu_name else "NAME"
    zone = f"--zone={settings.tpu_zone or 'ZONE'}"
    project = f"--project={settings.gcp_project or 'PROJECT'}"
    inner = f"PJRT_DEVICE=TPU {shlex.join(['forerun', 'train', *flags])}"
    ssh = f"gcloud compute tpus tpu-vm ssh {shlex.join([name, zone, project])} --worker=all"
    return f"{ssh} --command={shlex.quote(inner)}"


def shard(tensors: Sequence[Tensor], cores: int) -> None:
    """Shard each tensor along its first dimension. XLA then sums the cores' gradients itself."""
    if cores > 1:
        spmd = _module(".distributed.spmd")
        mesh = spmd.Mesh(np.arange(cores), (cores,), ("examples",))
        for tensor in tensors:
            spmd.mark_sharding(tensor, mesh, ("examples", *[None] * (tensor.ndim - 1)))


def seed(value: int) -> None:
    _module("").manual_seed(value % 2**31)


def run_graph() -> None:
    _module("").sync()


class XlaUpdater(DenseUpdater):
    """A gradient that is not finite is zeroed on the device, and reported at the next reading."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        max_grad_norm: float,
        read_interval: int,
    ) -> None:
        super().__init__(model, optimizers, max_grad_norm=max_grad_norm)
        self._read_interval, self._steps, self._unreported = read_interval, 0, 0
        self._bad_steps = next(model.parameters()).new_zeros(())

    def step(self, learning_rate: float) -> Outcome:
        gradients = self._gradients()
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        divisor = (norm / self._max_grad_norm).clamp(min=1)
        for gradient in gradients:
            gradient.copy_(torch.where(norm.isfinite(), gradient / divisor, 0))
        self._bad_steps = self._bad_steps + ~norm.isfinite()
        self._apply(learning_rate)
        self._drop_gradients()
        run_graph()

        self._steps += 1
        if self._steps % self._read_interval == 0:
            self._unreported += int(self._bad_steps)
            self._bad_steps = torch.zeros_like(self._bad_steps, device="cpu").to(norm.device)
        if not self._unreported:
            return Outcome.APPLIED
        self._unreported -= 1
        return Outcome.NOT_FINITE


def _module(name: str) -> Any:
    return importlib.import_module(f"torch_xla{name}")
