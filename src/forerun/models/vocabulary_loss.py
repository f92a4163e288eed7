"""The projection to the vocabulary and its cross-entropy, without ever holding all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from forerun.models.inputs import NO_LABEL

_CPU_TILE_LOGITS = 1 << 19  # small enough to stay in the cache from one operation to the next


def most_logits(device_type: str) -> int:
    return 1 << 26 if device_type == "cpu" else 1 << 27


def rows_per_chunk(vocab_size: int, device: torch.device) -> int:
    return max(128, most_logits(device.type) // vocab_size)


def vocabulary_loss(states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """The sum over labelled rows of the cross-entropy of `states @ weight.T + bias`."""
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    with torch.autocast(kind, enabled=False):
        loss: Tensor = _VocabularyLoss.apply(states, weight, bias, labels, dtype)  # type: ignore[no-untyped-call]
    return loss


class _VocabularyLoss(torch.autograd.Function):
    """The logits' gradient is the softmax less the labels, so each chunk's gradients are taken
    in the forward pass, while its logits are at hand, and the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Tensor:
        gradients = (
            torch.zeros_like(states, dtype=weight.dtype),
            torch.empty_like(weight),
            torch.empty_like(bias),
        )
        states_grad, weight_grad, bias_grad = gradients
        matrix, offsets = weight.to(dtype), bias.to(dtype)
        chunks = -(-len(states) // rows_per_chunk(len(weight), states.device))
        parts = (each.tensor_split(chunks) for each in (states.to(dtype), states_grad, labels))
        loss = weight.new_zeros(())
        for chunk, (rows, rows_grad, targets) in enumerate(zip(*parts, strict=True)):
            for words, errors, part in _tiles(rows, matrix, offsets, targets):
                loss += part
                _add_product(rows_grad, errors, matrix[words], onto=True)
                _add_product(weight_grad[words], errors.T, rows, onto=chunk > 0)
                total = errors.sum(0, dtype=bias.dtype)
                bias_grad[words] = bias_grad[words] + total if chunk else total
        ctx.gradients = gradients
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(gradient.mul_(scale) for gradient in gradients), None, None


def _tiles(
    rows: Tensor, matrix: Tensor, offsets: Tensor, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each stretch of the vocabulary: the logits' gradient, and the loss of its labels.

    Each stretch is first normalised alone, and then shifted by its share of the whole.
    """
    width = max(256, _CPU_TILE_LOGITS // len(rows)) if rows.is_cpu else len(matrix)
    stretches = [slice(first, first + width) for first in range(0, len(matrix), width)]
    tiles, log_sums = [], []
    for words in stretches:
        logits = torch.addmm(offsets[words], rows, matrix[words].T)
        tiles.append(logits.log_softmax(1, dtype=torch.float32))
        log_sums.append(logits[:, 0] - tiles[-1][:, 0])
    shifts = torch.stack(log_sums).log_softmax(0).masked_fill_(targets == NO_LABEL, -torch.inf)

    for words, tile, shift in zip(stretches, tiles, shifts, strict=True):
        places = (targets - words.start).unsqueeze(1)
        is_here = (places >= 0) & (places < tile.shape[1])
        places *= is_here
        tile += shift.unsqueeze(1)
        loss = -tile.gather(1, places).where(is_here, 0).sum()
        errors = tile.exp_().scatter_add_(1, places, -is_here.float())
        yield words, errors.to(rows.dtype), loss


def _add_product(result: Tensor, left: Tensor, right: Tensor, *, onto: bool) -> None:
    if result.dtype == left.dtype and result.device.type != "xla":  # XLA has no addmm with beta
        result.addmm_(left, right, beta=int(onto))
    elif onto:
        result += left @ right
    else:
        result.copy_(left @ right)
