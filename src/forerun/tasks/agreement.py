"""Checking an execution's fast paths against the plain path in fp32."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forerun.tasks.execution import Execution, encoder_of

Collate = Callable[[Execution], tuple[Any, Any]]
"""Returns a model's inputs and targets for one and the same batch, as an execution lays it out."""

# Rounding depends on the model, so errors are judged by the plain path's in the same precision.
_TIMES_THE_PLAIN_ERROR = 3
_ALWAYS_TOLERATED = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2}
_SMALLEST_GRADIENT_SHARE = 1e-2
_PASSES_UNTIL_REPLAY = 3  # A CUDA graph is warmed up, recorded, and only then replayed.


class Agreement(NamedTuple):
    """The errors are relative to the results of the plain path in fp32."""

    loss_error: float
    gradient_error: float
    """The error of the parameter that is furthest off, by the norm of its gradient."""
    parameter: str
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.loss_error <= self.tolerance and self.gradient_error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"the loss is off by {self.loss_error:.2%} and the gradient of {self.parameter} by "
            f"{self.gradient_error:.2%}, where rounding explains {self.tolerance:.2%}"
        )


class Results(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


def compare_with_plain(model: nn.Module, execution: Execution, collate: Collate) -> Agreement:
    """Compute a batch's loss and gradients under `execution` and on the plain path, without
    dropout. The model is left placed for `execution`, with its weights and gradients untouched."""
    encoder, plain = encoder_of(model), execution.plain()
    was_training, recomputes = model.training, encoder.recompute_activations
    try:
        # A model without dropout stays in training mode, so that training reuses what is compiled.
        model.train(was_training and not _has_dropout(model))
        found = loss_and_gradients(model, execution, collate)
        encoder.recompute_activations = True  # The plain path needs more memory.
        expected = rounded = loss_and_gradients(model, replace(plain, precision="fp32"), collate)
        if execution.precision != "fp32":
            rounded = loss_and_gradients(model, plain, collate)
    finally:
        model.train(was_training)
        encoder.recompute_activations = recomputes
        execution.place(model)
    tolerance = _ALWAYS_TOLERATED[execution.precision]
    # If the plain path is not finite either, nothing can be held against the fast one.
    plain_errors = torch.tensor(_errors(rounded, expected)[:2])
    return Agreement(
        *_errors(found, expected),
        max(tolerance, _TIMES_THE_PLAIN_ERROR * float(plain_errors.max())),
    )


def loss_and_gradients(model: nn.Module, execution: Execution, collate: Collate) -> Results:
    """Run a forward and a backward pass as a step would, and return the results on the host.
    The loss is a sum and not a mean, so fp16 needs no loss scale."""
    execution.place(model)
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}

    def run(inputs: Any, targets: Any) -> Results:
        execution.start_micro_batch(seed=0)
        with execution.autocast():
            losses = model(inputs, targets)
        loss = losses[0] + losses[1] if isinstance(losses, tuple) else losses
        gradients = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
        on_host = (gradient.cpu() for gradient in gradients)
        return Results(loss.item(), dict(zip(parameters, on_host, strict=True)))

    arguments = collate(execution)
    if execution.replays_graphs(encoder_of(model).config):
        for _ in range(_PASSES_UNTIL_REPLAY - 1):
            run(*arguments)
    return run(*arguments)


def _errors(found: Results, expected: Results) -> tuple[float, float, str]:
    """Return the first three fields of an `Agreement`. An error that is NaN counts as infinite."""
    names = list(expected.gradients)
    norms = torch.stack([expected.gradients[name].norm() for name in names])
    distances = torch.stack(
        [found.gradients[name].dist(expected.gradients[name]) for name in names]
    )
    # A gradient that all but cancels is mostly rounding, and is judged by the others' size.
    sizes = norms.clamp(min=_SMALLEST_GRADIENT_SHARE * float(norms.mean()) + 1e-30)
    loss_error = abs(found.loss - expected.loss) / max(abs(expected.loss), 1e-30)
    errors = torch.cat([torch.tensor([loss_error]), distances / sizes])
    errors = errors.where(errors.isfinite(), torch.inf)
    worst = int(errors[1:].argmax())
    return float(errors[0]), float(errors[1 + worst]), names[worst]


def _has_dropout(model: nn.Module) -> bool:
    return any(
        getattr(module, "dropout_rate", 0) or any(getattr(module, "dropout_rates", ()))
        for module in model.modules()
    )
