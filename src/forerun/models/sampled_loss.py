"""An estimate of the vocabulary's cross-entropy from a sample of its words (arXiv 1412.2007)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.models.inputs import NO_LABEL, NegativeSamples


def sampled_loss(
    states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, rivals: NegativeSamples
) -> Tensor:
    """Like `vocabulary_loss`, but each row's label competes with the rivals alone."""
    words, sizes = torch.cat([rivals.ids, labels.clamp(min=0)]), [len(rivals.ids), len(labels)]
    # A sparse gradient is added to the input embeddings' dense one, with no second matrix to zero.
    rival_rows, own_rows = F.embedding(words, weight, sparse=weight.is_cpu).split(sizes)
    rival_biases, own_biases = bias[words].split(sizes)
    own = (states * own_rows).sum(1) + own_biases
    logits = torch.addmm(rival_biases + rivals.log_weights, states, rival_rows.T).float()
    places = torch.searchsorted(rivals.ids, labels).clamp_(max=len(rivals.ids) - 1)
    loss: Any = _Contest
    losses: Tensor = loss.apply(logits, own, places, rivals.ids[places] == labels)
    return losses.where(labels != NO_LABEL, 0).sum()


class _Contest(torch.autograd.Function):
    """Each row's cross-entropy of `own` against `logits`, whose memory it takes over.
    A label that is among the rivals, at its place, does not compete with itself."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, own: Tensor, places: Tensor, is_rival: Tensor) -> Tensor:
        logits.scatter_add_(1, places[:, None], torch.where(is_rival, -torch.inf, 0.0)[:, None])
        highest = torch.maximum(logits.amax(1), own)
        odds, own_odds = logits.sub_(highest[:, None]).exp_(), (own - highest).exp()
        totals = odds.sum(1) + own_odds
        ctx.odds = odds, own_odds, totals
        return totals.log() + highest - own

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (odds, own_odds, totals), ctx.odds = ctx.odds, None
        shares = scale / totals
        return odds.mul_(shares[:, None]), own_odds * shares - scale, None, None
