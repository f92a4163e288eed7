"""Attention with dropout on a CPU, for many small groups of sequences at once.

Left to autograd, each group takes about 80 operators, most of them views and copies, and in a
fine-tuning step they cost more than its multiplies. Here a group takes a quarter as many.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.models.dropout import dropout_factors


class HeadGroup(NamedTuple):
    """The heads of some sequences, which are padded to the same numbers of queries and keys."""

    heads: int
    queries: int
    keys: int
    bias: Tensor
    """[heads, 1 or queries, keys], 0 where attention may go and else minus infinity."""


def _by_query(rows: Tensor, groups: Sequence[HeadGroup]) -> list[Tensor]:
    parts = rows.split([each.heads * each.queries for each in groups])
    return [
        part.view(each.heads, each.queries, -1) for part, each in zip(parts, groups, strict=True)
    ]


def _by_key(rows: Tensor, groups: Sequence[HeadGroup]) -> list[Tensor]:
    parts = rows.split([each.heads * each.keys for each in groups])
    return [part.view(each.heads, each.keys, -1) for part, each in zip(parts, groups, strict=True)]


class GroupedAttention(torch.autograd.Function):
    """Inputs and result are [rows, head size], in order of group, sequence, head and token."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, groups: Sequence[HeadGroup], rate: float
    ) -> Tensor:
        result, scale = torch.empty_like(q), q.shape[1] ** -0.5
        factors = dropout_factors([each[:3] for each in groups], rate, q.dtype)
        saved = []
        for group, queries, keys, values, context, kept in zip(
            groups,
            _by_query(q, groups),
            _by_key(k, groups),
            _by_key(v, groups),
            _by_query(result, groups),
            factors,
            strict=True,
        ):
            weights = torch.baddbmm(group.bias, queries, keys.mT, alpha=scale).softmax(2)
            torch.bmm(kept.mul_(weights), values, out=context)
            saved += [queries, keys, values, weights, kept]
        ctx.groups, ctx.key_rows = groups, len(k)
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        groups, saved, size = ctx.groups, ctx.saved_tensors, gradient.shape[1]
        gradient = gradient.contiguous()
        q_grad = torch.empty_like(gradient)
        k_grad, v_grad = (gradient.new_empty(ctx.key_rows, size) for _ in range(2))
        for index, (context_grad, queries_grad, keys_grad, values_grad) in enumerate(
            zip(
                _by_query(gradient, groups),
                _by_query(q_grad, groups),
                _by_key(k_grad, groups),
                _by_key(v_grad, groups),
                strict=True,
            )
        ):
            queries, keys, values, weights, kept = saved[5 * index : 5 * index + 5]
            torch.bmm(kept.mT, context_grad, out=values_grad)
            scores_grad = torch.bmm(context_grad, values.mT).mul_(kept)
            scores_grad.addcmul_(weights, scores_grad.sum(2, keepdim=True), value=-1)
            queries_grad.baddbmm_(scores_grad, keys, beta=0, alpha=size**-0.5)
            keys_grad.baddbmm_(scores_grad.mT, queries, beta=0, alpha=size**-0.5)
        return q_grad, k_grad, v_grad, None, None
