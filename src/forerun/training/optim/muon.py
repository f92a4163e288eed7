"""Muon: momentum, made orthogonal before it is applied (arXiv 2502.16982).

torch's Muon works on one matrix at a time and always in bf16, which a CPU without bf16 emulates
slowly. It would also treat a fused query, key and value as one matrix.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from forerun.distributed.shards import full_tensor, local_rows, to_local

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # Matching it lets Muon and AdamW share a learning rate.


class Muon(torch.optim.Optimizer):
    """A group's `parts` is how many matrices each of its parameters stacks along its rows."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], *, weight_decay: float, dtype: torch.dtype
    ) -> None:
        defaults = {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay, "parts": 1}
        super().__init__(groups, defaults)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group)

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        directions = torch.stack(
            [full_tensor(self._nesterov(param, group["momentum"])) for param in parameters]
        )
        matrices = directions.view(len(parameters) * group["parts"], -1, directions.shape[2])
        updates = orthogonalize(matrices, self._dtype).reshape(directions.shape)
        scale = _ADAMW_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
        for parameter, update in zip(parameters, updates, strict=True):
            to_local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
            to_local(parameter).add_(local_rows(update, parameter), alpha=-group["lr"] * scale)

    def _nesterov(self, parameter: Tensor, momentum: float) -> Tensor:
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - momentum), momentum)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of `[batch, rows, columns]` to about 1, keeping the vectors."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
