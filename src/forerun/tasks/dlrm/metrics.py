"""Exact AUC and log loss of logits that lie on several ranks."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from forerun.distributed.context import ParallelContext


def click_metrics(logits: Tensor, labels: Tensor, context: ParallelContext) -> dict[str, float]:
    """Score `[local samples]` logits. `auc` is left out unless both labels occur, and
    `base_log_loss` is the loss of always predicting the click rate."""
    loss = functional.binary_cross_entropy_with_logits(
        logits.cpu().double(), labels.cpu().double(), reduction="sum"
    )
    clicked = labels == 1
    ranks = context.comm.gather([len(labels), int(clicked.sum()), float(loss)])
    rows, clicks, losses = zip(*ranks, strict=True)
    rate = sum(clicks) / sum(rows)
    pairs = sum(clicks) * (sum(rows) - sum(clicks))
    metrics = {
        "log_loss": sum(losses) / sum(rows),
        "base_log_loss": sum(-share * math.log(share) for share in (rate, 1 - rate) if share),
    }
    if not pairs:
        return metrics
    # Only the positives are gathered, since they are few. Each rank ranks its negatives among them.
    local = functional.pad(logits[clicked], (0, max(clicks) - clicks[context.rank]), value=math.inf)
    gathered = local.new_empty(0)
    context.all_gather(local, gathered)
    positives = gathered.sort().values[: sum(clicks)]
    negatives = logits[~clicked].sort().values
    lower = torch.searchsorted(positives, negatives)
    not_higher = torch.searchsorted(positives, negatives, right=True)
    halves_lost = sum(context.comm.gather(int((lower + not_higher).sum())))  # A tie counts half.
    return {"auc": 1 - halves_lost / (2 * pairs), **metrics}
