"""Cross-entropy over the vocabulary without ever holding all the logits: exact, or sampled."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_LABEL = -100
_CPU_TILE_LOGITS = 1 << 19  # A tile stays in the cache from one operation to the next.


class NegativeSamples(NamedTuple):
    """A step's sample of the vocabulary from `NegativeSampler`, on the device."""

    ids: Tensor
    log_weights: Tensor


def most_logits(device_type: str) -> int:
    return 1 << 26 if device_type == "cpu" else 1 << 27


def rows_per_chunk(vocab_size: int, device: torch.device) -> int:
    return max(128, most_logits(device.type) // vocab_size)


def chunked_cross_entropy(states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """Sum the cross-entropy of `states @ weight.T + bias` over the tokens that have a label.
    `states` is [tokens, hidden], `weight` [vocabulary, hidden] and `labels` [tokens]."""
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    with torch.autocast(kind, enabled=False):
        loss: Tensor = ChunkedCrossEntropy.apply(states, weight, bias, labels, dtype)  # type: ignore[no-untyped-call]
    return loss


class ChunkedCrossEntropy(torch.autograd.Function):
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
        matrix, biases = weight.to(dtype), bias.to(dtype)
        chunks = -(-len(states) // rows_per_chunk(len(weight), states.device))
        parts = (each.tensor_split(chunks) for each in (states.to(dtype), states_grad, labels))
        loss = weight.new_zeros(())
        for chunk, (rows, rows_grad, targets) in enumerate(zip(*parts, strict=True)):
            for ids, logits_grad, part in _tiles(rows, matrix, biases, targets):
                # Compiled by torch 2.11, a result that was summed in place passes on no gradient.
                loss = loss + part
                _add_product(rows_grad, logits_grad, matrix[ids], accumulate=True)
                _add_product(weight_grad[ids], logits_grad.T, rows, accumulate=chunk > 0)
                total = logits_grad.sum(0, dtype=bias.dtype)
                bias_grad[ids] = bias_grad[ids] + total if chunk else total
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        multiply = Tensor.mul if torch.compiler.is_compiling() else Tensor.mul_
        return *(multiply(gradient, scale) for gradient in ctx.saved_tensors), None, None


def _tiles(
    rows: Tensor, matrix: Tensor, biases: Tensor, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each tile of the vocabulary with its logits' gradient and the loss of its labels.

    Each tile is first normalised alone, and then shifted by its share of the whole.
    """
    if torch.compiler.is_compiling():
        yield slice(None), *_fused_tile(torch.addmm(biases, rows, matrix.T), targets)
        return
    width = max(256, _CPU_TILE_LOGITS // len(rows)) if rows.is_cpu else len(matrix)
    columns = [slice(first, first + width) for first in range(0, len(matrix), width)]
    tiles, log_sums = [], []
    for ids in columns:
        logits = torch.addmm(biases[ids], rows, matrix[ids].T)
        tiles.append(logits.log_softmax(1, dtype=torch.float32))
        log_sums.append(logits[:, 0] - tiles[-1][:, 0])
    shifts = torch.stack(log_sums).log_softmax(0).masked_fill_(targets == NO_LABEL, -torch.inf)

    for ids, tile, shift in zip(columns, tiles, shifts, strict=True):
        indices = (targets - ids.start).unsqueeze(1)
        is_here = (indices >= 0) & (indices < tile.shape[1])
        indices *= is_here
        tile += shift.unsqueeze(1)
        loss = -tile.gather(1, indices).where(is_here, 0).sum()
        logits_grad = tile.exp_().scatter_add_(1, indices, -is_here.float())
        yield ids, logits_grad.to(rows.dtype), loss


def _fused_tile(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `_tiles` does without a scatter, so that Inductor never stores fp32 logits."""
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    is_label = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (log_probabilities.exp() - is_label.float()).where(targets[:, None] != NO_LABEL, 0)
    return gradient.to(logits.dtype), -log_probabilities.where(is_label, 0).sum(1).sum()


def _add_product(result: Tensor, left: Tensor, right: Tensor, *, accumulate: bool) -> None:
    if result.dtype == left.dtype and result.device.type != "xla":  # XLA's addmm has no beta.
        result.addmm_(left, right, beta=int(accumulate))
    elif accumulate:
        result += left @ right
    else:
        result.copy_(left @ right)


def sampled_softmax_loss(
    states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, negatives: NegativeSamples
) -> Tensor:
    """Estimate `chunked_cross_entropy` from each label and the negatives (arXiv 1412.2007)."""
    ids, sizes = torch.cat([negatives.ids, labels.clamp(min=0)]), [len(negatives.ids), len(labels)]
    # A sparse gradient is added to the input embeddings' dense one, with no second matrix to zero.
    is_sparse = weight.is_cpu and not torch.compiler.is_compiling()
    negative_rows, true_rows = F.embedding(ids, weight, sparse=is_sparse).split(sizes)
    negative_biases, true_biases = bias[ids].split(sizes)
    true = (states * true_rows).sum(1) + true_biases
    logits = torch.addmm(negative_biases + negatives.log_weights, states, negative_rows.T).float()
    if torch.compiler.is_compiling():  # Inductor fuses the plain formula, and needs no help.
        others = logits.masked_fill(negatives.ids == labels[:, None], -torch.inf)
        losses = torch.logaddexp(others.logsumexp(1), true) - true
    else:
        indices = torch.searchsorted(negatives.ids, labels).clamp_(max=len(negatives.ids) - 1)
        loss: Any = SampledSoftmaxLoss
        losses = loss.apply(logits, true, indices, negatives.ids[indices] == labels)
    total: Tensor = losses.where(labels != NO_LABEL, 0).sum()
    return total


class SampledSoftmaxLoss(torch.autograd.Function):
    """Each token's cross-entropy of its `true` logit against the negatives' [tokens, negatives]
    `logits`, which are overwritten. A label that was also sampled is left out of its negatives."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, true: Tensor, indices: Tensor, is_sampled: Tensor
    ) -> Tensor:
        logits.scatter_add_(1, indices[:, None], torch.where(is_sampled, -torch.inf, 0.0)[:, None])
        highest = torch.maximum(logits.amax(1), true)
        exps, true_exps = logits.sub_(highest[:, None]).exp_(), (true - highest).exp()
        totals = exps.sum(1) + true_exps
        ctx.exps = exps, true_exps, totals
        return totals.log() + highest - true

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (exps, true_exps, totals), ctx.exps = ctx.exps, None
        shares = scale / totals
        return exps.mul_(shares[:, None]), true_exps * shares - scale, None, None
