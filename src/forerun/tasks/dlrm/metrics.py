"""The metrics of click prediction. They are exact on any number of ranks: every row counts once,
by its weight if it has one, and no score is binned for an AUC."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun.data.clicks.rows import NO_USER
from forerun.distributed.context import ParallelContext

Floats = NDArray[np.float64]

# These are closer towards both ends, since most logs have a click rate of a few percent or less.
_BIN_EDGES = np.array([0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 1])


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    calibration_bins: list[dict[str, float]]
    """For each range of probabilities, its `rows`, their mean `predicted` and their `observed`
    click rate."""


def evaluate_clicks(
    logits: Tensor,
    labels: Tensor,
    context: ParallelContext,
    weights: NDArray[np.float32] | None = None,
    users: NDArray[np.uint32] | None = None,
) -> Evaluation:
    """Score `[local samples]` logits. `auc` is left out unless both labels occur, and `user_auc`
    unless some user has both. `base_log_loss` is the loss of always predicting the click rate."""
    exact, targets = logits.cpu().double(), labels.cpu().double()
    losses = functional.binary_cross_entropy_with_logits(exact, targets, reduction="none").numpy()
    scores, clicked, predicted = logits.cpu().numpy(), targets.numpy() == 1, exact.sigmoid().numpy()
    weights = np.ones(len(scores), np.float32) if weights is None else weights

    bins = np.searchsorted(_BIN_EDGES[1:-1], predicted, side="right")
    local = [
        np.bincount(bins, amounts, len(_BIN_EDGES) - 1)
        for amounts in (None, weights, weights * predicted, weights * clicked, weights * losses)
    ]
    totals = np.reshape(context.comm.sum(np.ravel(local).tolist()), (len(local), -1))
    rows, weight, expected, clicks, loss = totals  # Each is [bins].
    if not weight.sum():
        return Evaluation({}, [])
    rate = clicks.sum() / weight.sum()
    metrics = {
        "log_loss": loss.sum() / weight.sum(),
        "base_log_loss": sum(-share * math.log(share) for share in (rate, 1 - rate) if share > 0),
        "calibration_error": np.abs(expected - clicks).sum() / weight.sum(),
    }
    if rate:
        metrics["calibration"] = expected.sum() / clicks.sum()
    if 0 < rate < 1:
        pairs = clicks.sum() * (weight - clicks).sum()
        metrics = {"auc": 1 - _pairs_lost(scores, clicked, weights, context) / pairs, **metrics}
    if users is not None:
        metrics |= _user_auc(users, scores, clicked, weights, context)
    table = [
        {
            "from": _BIN_EDGES[at].item(),
            "to": _BIN_EDGES[at + 1].item(),
            "rows": int(rows[at]),
            "predicted": float(expected[at] / weight[at]),
            "observed": float(clicks[at] / weight[at]),
        }
        for at in np.flatnonzero(weight)
    ]
    return Evaluation({name: float(value) for name, value in metrics.items()}, table)


def _pairs_lost(
    scores: NDArray[np.float32],
    clicked: NDArray[np.bool_],
    weights: NDArray[np.float32],
    context: ParallelContext,
) -> float:
    """Weigh the pairs in which a click scores below a row without one. A tie counts half.
    Only the clicks are gathered, since they are few. Each rank ranks its other rows among them."""
    own = [scores[clicked], weights[clicked]]
    click_scores, click_weights = _exchange([own] * context.nranks, context)
    order = np.argsort(click_scores)
    ranked, below = click_scores[order], np.append(0, click_weights[order].cumsum(dtype=float))
    order = np.flatnonzero(~clicked)[np.argsort(scores[~clicked])]  # Sorted keys search faster.
    lower = np.searchsorted(ranked, scores[order])
    not_higher = np.searchsorted(ranked, scores[order], side="right")
    return context.comm.sum([weights[order] @ (below[lower] + below[not_higher]) / 2])[0]


def _user_auc(
    users: NDArray[np.uint32],
    scores: NDArray[np.float32],
    clicked: NDArray[np.bool_],
    weights: NDArray[np.float32],
    context: ParallelContext,
) -> dict[str, float]:
    """Average the AUCs of the users who have both labels, each by the weight of their rows."""
    columns: list[NDArray[Any]] = [users, scores, clicked.astype(np.float32), weights]
    owners = np.where(users == NO_USER, context.nranks, users % context.nranks)
    parts = [[column[owners == rank] for column in columns] for rank in range(context.nranks)]
    users, scores, labels, weights = _exchange(parts, context)

    order = np.lexsort((scores, users))
    users, scores, weighted = users[order], scores[order], weights[order].astype(float)
    starts_user, starts_tie = np.ones((2, len(users)), bool)
    starts_user[1:] = users[1:] != users[:-1]
    starts_tie[1:] = starts_user[1:] | (scores[1:] != scores[:-1])
    ties = starts_tie.cumsum() - 1
    clicks = np.bincount(ties, weighted * labels[order])  # [ties], as are the next four
    others = np.bincount(ties, weighted * (1 - labels[order]))
    user_of = starts_user[starts_tie].cumsum() - 1
    before = others.cumsum() - others
    won = clicks * (before - before[starts_user[starts_tie]][user_of] + others / 2)

    won, clicks, others = (np.bincount(user_of, each) for each in (won, clicks, others))  # [users]
    has_both = (clicks > 0) & (others > 0)
    aucs, sizes = won[has_both] / (clicks * others)[has_both], (clicks + others)[has_both]
    total, size = context.comm.sum([aucs @ sizes, sizes.sum()])
    return {"user_auc": total / size} if size else {}


def _exchange(parts: list[list[NDArray[Any]]], context: ParallelContext) -> list[NDArray[Any]]:
    """Send the columns `parts[r]`, of four bytes a value, to rank `r`, and join what arrives."""
    if context.nranks == 1:
        return parts[0]
    sources = [
        torch.from_numpy(np.stack([each.view(np.int32) for each in part])).to(context.device)
        for part in parts
    ]
    sizes = context.comm.gather([source.shape[1] for source in sources])
    received = [sources[0].new_empty(len(parts[0]), sent[context.rank]) for sent in sizes]
    context.all_to_all(sources, received)
    joined = torch.cat(received, dim=1).cpu().numpy()
    return [column.view(like.dtype) for column, like in zip(joined, parts[0], strict=True)]
