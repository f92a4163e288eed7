"""Muon: momentum, made orthogonal before it is applied (arXiv 2502.16982).

torch's Muon works on one matrix at a time and always in bf16, which a CPU without bf16 emulates
slowly. It would also treat a fused query, key and value as one matrix.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from forerun.distributed.context import ParallelContext
from forerun.distributed.owners import MatrixOwners
from forerun.distributed.shards import to_local
from forerun.training.optim.skipping import SkippableOptimizer

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_UPDATE_RMS = 0.2  # Matching it lets Muon and AdamW share a learning rate.


class Muon(SkippableOptimizer):
    """A group's `parts` is how many matrices each of its parameters stacks along its rows. With a
    `context`, each of its ranks orthogonalizes only a share of the parameters."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        *,
        weight_decay: float,
        dtype: torch.dtype,
        context: ParallelContext | None = None,
    ) -> None:
        defaults = {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay, "parts": 1}
        super().__init__(groups, defaults)
        self._dtype, self._context = dtype, context or ParallelContext()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Each gradient is overwritten, first by its direction and then by its update."""
        groups: list[dict[str, Any]] = [
            group | {"params": trained}
            for group in self.param_groups
            if (trained := [each for each in group["params"] if each.grad is not None])
        ]
        if not groups:
            return
        parts = [group["parts"] for group in groups for _ in group["params"]]
        directions = [each for group in groups for each in self._nesterov(group)]
        parameters = [each for group in groups for each in group["params"]]
        owners = MatrixOwners(parameters, self._dtype, self._context)
        updates = self._orthogonalized(owners.collect(directions), [parts[i] for i in owners.owned])
        torch._foreach_copy_(directions, owners.distribute(updates))
        for group in groups:
            self._apply(group)

    def _nesterov(self, group: dict[str, Any]) -> list[Tensor]:
        """Update the momenta, and return this rank's rows of each parameter's direction."""
        for parameter in group["params"]:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta = [to_local(self.state[each]["momentum"]) for each in group["params"]]
        gradients = [to_local(each.grad) for each in group["params"]]
        self.zero_if_skipped(gradients)
        self.update_averages(momenta, gradients, group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])
        if self.found_inf is not None:  # A direction of zeros is orthogonalized to zeros.
            self.multiply(gradients, 1.0, if_skipped=0.0)
        return gradients

    def _orthogonalized(self, directions: list[Tensor], parts: list[int]) -> list[Tensor]:
        """Those of one shape are stacked, so that a few large multiplies serve them all."""
        stacks: dict[tuple[int, torch.Size], list[int]] = defaultdict(list)
        for index, direction in enumerate(directions):
            stacks[parts[index], direction.shape].append(index)
        updates: dict[int, Tensor] = {}
        for (count, (rows, columns)), indices in stacks.items():
            stack = torch.stack([directions[index] for index in indices]).float()
            result = orthogonalize(stack.view(-1, rows // count, columns), self._dtype)
            updates.update(zip(indices, result.reshape(stack.shape), strict=True))
        return [updates[index] for index in range(len(directions))]

    def _apply(self, group: dict[str, Any]) -> None:
        """Decay the group's weights, and subtract the updates that their gradients now hold."""
        by_side: dict[int, list[Tensor]] = defaultdict(list)
        for parameter in group["params"]:
            by_side[max(len(parameter) // group["parts"], parameter.shape[1])].append(parameter)
        for side, parameters in by_side.items():
            weights = list(map(to_local, parameters))
            updates = [to_local(each.grad) for each in parameters]
            scale = ADAMW_UPDATE_RMS * side**0.5
            self.multiply(weights, 1 - group["lr"] * group["weight_decay"], if_skipped=1.0)
            torch._foreach_add_(weights, updates, alpha=-group["lr"] * scale)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of `[batch, rows, columns]` to about 1, keeping the vectors."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
