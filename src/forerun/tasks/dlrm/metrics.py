"""Exact AUC and log loss of logits that lie on several ranks."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from forerun.distributed.context import ParallelContext


def click_metrics(logits: Tensor, labels: Tensor, context: ParallelContext) -> dict[str, float]:
    """`auc` is left out unless both labels occur. `base_log_loss` is that of guessing the rate."""
    loss = functional.binary_cross_entropy_with_logits(
        logits.cpu().double(), labels.cpu().double(), reduction="sum"
    )
    clicked = labels == 1
    ranks = context.comm.gather([len(labels), int(clicked.sum()), float(loss)])
    rows, clicks, losses = zip(*ranks, strict=True)
    rate, pairs = sum(clicks) / sum(rows), sum(clicks) * (sum(rows) - sum(clicks))
    metrics = {
        "log_loss": sum(losses) / sum(rows),
        "base_log_loss": sum(-share * math.log(share) for share in (rate, 1 - rate) if share),
    }
    if not pairs:
        return metrics
    # Only the clicks travel, which are the few. Each rank then places its other rows among them.
    own = functional.pad(logits[clicked], (0, max(clicks) - clicks[context.rank]), value=math.inf)
    context.all_gather(own, everyones := own.new_empty(0))
    ordered, others = everyones.sort().values[: sum(clicks)], logits[~clicked].sort().values
    lower, not_higher = (torch.searchsorted(ordered, others, right=tie) for tie in (False, True))
    halves_lost = sum(context.comm.gather(int((lower + not_higher).sum())))  # a tie is a half
    return {"auc": 1 - halves_lost / (2 * pairs), **metrics}
