"""AdamW as Google's BERT has it, without bias correction, and LAMB on top (arXiv 1904.00962)."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.distributed.shards import local_rows, sum_over_shards, to_local
from forerun.training.optim.skipping import SkippableOptimizer


class BertAdam(SkippableOptimizer):
    """In a group with `lamb`, each of a parameter's `parts` moves in proportion to its own norm."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        *,
        betas: tuple[float, float],
        eps: float,
        bias_correction: bool = False,
    ) -> None:
        defaults = {"lr": 0.0, "betas": betas, "weight_decay": 0.0, "lamb": False, "parts": 1}
        super().__init__(groups, defaults)
        self._eps, self._bias_correction = eps, bias_correction

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [param for param in group["params"] if param.grad is not None]
            if not parameters:
                continue
            weights = list(map(to_local, parameters))
            updates = self._directions(parameters, *group["betas"])
            if group["weight_decay"]:
                torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            if group["lamb"]:
                updates = _lamb_scaled(parameters, updates, group["parts"])
            self.multiply(updates, group["lr"], if_skipped=0.0)
            torch._foreach_sub_(weights, updates)

    def _directions(self, weights: list[Any], beta1: float, beta2: float) -> list[Tensor]:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:  # The keys are those of torch's AdamW, so either loads the other's state.
                zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                state.update(zeros, step=to_local(weight).new_zeros(()))
        means = [to_local(state["exp_avg"]) for state in states]
        squares = [to_local(state["exp_avg_sq"]) for state in states]
        steps = [to_local(state["step"]) for state in states]
        gradients = [to_local(weight.grad) for weight in weights]
        self.zero_if_skipped(gradients)
        self.update_averages(means, gradients, beta1)
        self.multiply(squares, beta2, if_skipped=1.0)
        torch._foreach_add_(steps, 1)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        if self._bias_correction:
            means = [mean / (1 - beta1**step) for mean, step in zip(means, steps, strict=True)]
            squares = [sq / (1 - beta2**step) for sq, step in zip(squares, steps, strict=True)]
        if self.found_inf is not None:
            torch._foreach_sub_(steps, [self.found_inf] * len(steps))
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, self._eps)
        return list(torch._foreach_div(means, roots))


def _lamb_scaled(parameters: list[Tensor], updates: list[Tensor], parts: int) -> list[Tensor]:
    """Apply LAMB's trust ratio. A part may be sharded, so its norm is built from its rows'."""
    row_parts = [local_rows(_part_of_rows(param, parts), param) for param in parameters]
    squares = []
    for parameter, update, rows in zip(parameters, updates, row_parts, strict=True):
        norms = torch.stack([x.flatten(1).norm(dim=1) for x in (to_local(parameter), update)])
        squares.append((norms.square().unsqueeze(2) * F.one_hot(rows, parts)).sum(1))
    totals = sum_over_shards(torch.stack(squares), parameters[0])  # [parameters, 2, parts]
    weight_norms, update_norms = totals.sqrt().unbind(1)
    ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
    return [
        update * ratio[rows].view(-1, *[1] * (update.ndim - 1))
        for update, ratio, rows in zip(updates, ratios, row_parts, strict=True)
    ]


def _part_of_rows(parameter: Tensor, parts: int) -> Tensor:
    return torch.arange(len(parameter), device=parameter.device) // (len(parameter) // parts)
