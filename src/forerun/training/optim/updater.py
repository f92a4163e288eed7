"""From a loss to updated weights: backward, clipping, loss scaling and the optimizers."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from forerun.distributed.context import ParallelContext
from forerun.distributed.parallelize import DataParallel
from forerun.distributed.shards import RowShard, full_tensor, local_rows, local_shard, to_local
from forerun.models.tensor_files import StoredTensors
from forerun.training import hardware

_LOSS_SCALE, _GROWTH_TRACKER = "loss_scale", "loss_scale_calm_steps"
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000


class Outcome(Enum):
    APPLIED = auto()
    NOT_FINITE = auto()
    RESCALED = auto()
    """An fp16 gradient overflowed, which is how the loss scale is found and is no fault."""


LateOutcome = Callable[[], Outcome]
"""The device has decided, and calling this waits until it has come that far."""


class Updater(Protocol):
    """An updater owns the backward pass and the optimizers."""

    def accumulating(self, no_sync: bool) -> AbstractContextManager[object]:
        """Wrap the forward and backward pass of one micro-batch, as DDP's `no_sync` does."""

    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch's gradients."""

    def step(self, learning_rate: float) -> Outcome | LateOutcome:
        """Apply the gradients, or start to, unless they are not finite; then drop them."""

    def flush(self) -> None:
        """Finish any update that `step` put off. The weights may be read only after this."""

    def state(self) -> Mapping[str, Tensor | RowShard]:
        """Return the optimizer state that this rank holds, keyed like `head.bias/exp_avg`."""

    def load_state(self, state: StoredTensors) -> None: ...


class DenseUpdater:
    """Clips the whole gradient by its norm and updates every parameter at once."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        max_grad_norm: float,
        scale_loss: bool = False,
        parallel: DataParallel | None = None,
    ) -> None:
        self._parallel = parallel or DataParallel(model)
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters()
        }
        self._optimizers = optimizers
        self._max_grad_norm = max_grad_norm or math.inf
        self._scale_loss = scale_loss
        self._loss_scale, self._growth_tracker = _FIRST_LOSS_SCALE if scale_loss else 1.0, 0

    def accumulating(self, no_sync: bool) -> AbstractContextManager[object]:
        return self._parallel.accumulating(no_sync)

    def backward(self, loss: Tensor) -> None:
        self._parallel.backward(loss * self._loss_scale)

    @torch.no_grad()
    def step(self, learning_rate: float) -> Outcome | LateOutcome:
        gradients = self._gradients()
        norm = full_tensor(nn.utils.get_total_norm(gradients)).item() / self._loss_scale
        if math.isfinite(norm):
            # One pass both clips and undoes the loss scale, and none is made if neither is needed.
            divisor = max(1.0, norm / self._max_grad_norm) * self._loss_scale
            if divisor != 1:
                torch._foreach_mul_(list(map(to_local, gradients)), 1 / divisor)
            self._apply(learning_rate)
        self._drop_gradients()
        return self._adjust_loss_scale(math.isfinite(norm))

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._names if parameter.grad is not None]

    def _apply(self, learning_rate: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_factor", 1)
            optimizer.step()

    def _drop_gradients(self) -> None:
        for parameter in self._names:
            parameter.grad = None

    def _adjust_loss_scale(self, was_finite: bool) -> Outcome:
        if not was_finite and self._loss_scale > 1:
            self._loss_scale, self._growth_tracker = self._loss_scale / 2, 0
            return Outcome.RESCALED
        self._growth_tracker += 1
        if self._scale_loss and self._growth_tracker % _STEPS_BEFORE_DOUBLING == 0:
            self._loss_scale *= 2
        return Outcome.APPLIED if was_finite else Outcome.NOT_FINITE

    def flush(self) -> None:
        """`step` puts nothing off."""

    def state(self) -> dict[str, Tensor | RowShard]:
        state = {
            f"{self._names[parameter]}/{slot}": local_shard(value)
            for optimizer in self._optimizers
            for parameter, slots in optimizer.state.items()
            for slot, value in slots.items()
        }
        if self._scale_loss:
            state[_LOSS_SCALE] = torch.tensor(self._loss_scale)
            state[_GROWTH_TRACKER] = torch.tensor(self._growth_tracker)
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        slots: dict[str, list[str]] = {}
        for key in state:
            name, _, slot = key.rpartition("/")
            slots.setdefault(name, []).append(slot)
        for optimizer in self._optimizers:
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                name = self._names[parameter]
                for slot in slots.get(name, ()):
                    optimizer.state[parameter][slot] = _slot_for(parameter, state[f"{name}/{slot}"])
        if self._scale_loss and _LOSS_SCALE in state:
            self._loss_scale, self._growth_tracker = (
                float(state[_LOSS_SCALE]),
                int(state[_GROWTH_TRACKER]),
            )


class DeviceUpdater(DenseUpdater):
    """Clips, skips and scales the loss as `DenseUpdater` does, but on the device, so that the host
    never waits. Each optimizer must honour `found_inf`, as torch's fused ones do."""

    _scale: Tensor
    _calm_steps: Tensor

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], **options: Any) -> None:
        super().__init__(model, optimizers, **options)
        self._move_scale_to_device()

    def backward(self, loss: Tensor) -> None:
        self._parallel.backward(loss * self._scale if self._scale_loss else loss)

    @torch.no_grad()
    def step(self, learning_rate: float) -> LateOutcome:
        gradients = self._gradients()
        norm = full_tensor(nn.utils.get_total_norm(gradients)) / self._scale
        divisor = (norm / self._max_grad_norm).clamp(min=1) * self._scale
        torch._foreach_mul_(list(map(to_local, gradients)), divisor.reciprocal())
        is_skipped = ~norm.isfinite()
        found_inf = is_skipped.float()
        for optimizer in self._optimizers:
            optimizer.found_inf = found_inf  # type: ignore[attr-defined]
        self._apply(learning_rate)
        self._drop_gradients()

        code = torch.where(is_skipped, Outcome.NOT_FINITE.value, Outcome.APPLIED.value)
        if self._scale_loss:
            overflowed = is_skipped & (self._scale > 1)
            self._calm_steps = (self._calm_steps + 1).masked_fill(overflowed, 0)
            growth = torch.where(self._calm_steps % _STEPS_BEFORE_DOUBLING == 0, 2.0, 1.0)
            self._scale = self._scale * growth.masked_fill(overflowed, 0.5)
            code = code.masked_fill(overflowed, Outcome.RESCALED.value)
        read_code = hardware.read_later(code)
        return lambda: Outcome(read_code())

    def state(self) -> dict[str, Tensor | RowShard]:
        self._loss_scale, self._growth_tracker = float(self._scale), int(self._calm_steps)
        return super().state()

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        super().load_state(state)
        self._move_scale_to_device()

    def _move_scale_to_device(self) -> None:
        device = next(iter(self._names)).device
        self._scale = torch.full((), self._loss_scale, device=device)
        self._calm_steps = torch.full((), self._growth_tracker, device=device)


class SparseGradientUpdater(DenseUpdater):
    """Updates as `DenseUpdater` does, in one process, where a step looks up few rows of `table`.

    A dense gradient of the table would be allocated and zeroed for each micro-batch, and read
    again for the norm and the clipping, which costs a small model more than its layers do. Here
    those passes see only the rows in use, which the optimizer then finds in a buffer of zeros.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], table: nn.Embedding, **options: Any
    ) -> None:
        super().__init__(model, optimizers, **options)
        table.sparse = True
        self._table, self._zeros = table.weight, torch.zeros_like(table.weight)

    @staticmethod
    def suits(context: ParallelContext, *, compiles: bool) -> bool:
        is_plain = not (compiles or hardware.reads_late(context.device))
        return context.device.type == "cpu" and context.nranks == 1 and is_plain

    def _gradients(self) -> list[Tensor]:
        assert self._table.grad is not None
        self._sparse, self._table.grad = self._table.grad.coalesce(), None
        return [*super()._gradients(), self._sparse.values()]

    def _apply(self, learning_rate: float) -> None:
        rows = self._sparse.indices()[0]
        self._table.grad = self._zeros.index_copy_(0, rows, self._sparse.values())
        super()._apply(learning_rate)
        self._zeros.index_fill_(0, rows, 0)


def updater_class(device: torch.device) -> type[DenseUpdater]:
    return DeviceUpdater if hardware.reads_late(device) else DenseUpdater


@torch.no_grad()
def _slot_for(parameter: Tensor, saved: Tensor) -> Tensor:
    """A step count stays a scalar, and any other slot is sharded as its parameter is."""
    if not saved.ndim:
        return saved.to(parameter.device, copy=True)
    slot = torch.empty_like(parameter)
    to_local(slot).copy_(local_rows(saved, parameter))
    return slot
