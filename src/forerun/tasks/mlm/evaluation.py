"""An encoder's loss and accuracy on masked tokens and on pairs."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from forerun.data.batching.examples import Examples
from forerun.data.batching.sampling import batches_in_order, prefetched
from forerun.data.batching.sequences import MaskedBatch
from forerun.distributed.host_collectives import HostCommunicator
from forerun.models.heads import MaskedLMTargets, PretrainingModel, collate_masked
from forerun.models.initialization import unigram_log_probabilities
from forerun.models.inputs import EncoderInputs
from forerun.models.losses import NO_LABEL, rows_per_chunk
from forerun.tasks.execution import Execution

_COUNTED_BATCH_SIZE = 32  # What --max_eval_steps covers may not depend on the machine.


@dataclass(frozen=True)
class Evaluation:
    masked: Examples
    pairs: Examples | None = None
    """Made from text, these differ from `masked`, so every recipe has the same masked-LM loss."""
    batch_rows: int | None = None
    max_batches: int | None = None
    by_input: Mapping[str, "Evaluation"] = field(default_factory=dict)
    """The held-out text of each input of a mixture, by name."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """If these are given, the metrics are the means of the inputs', weighted by them."""
    stride: int = 1
    """Of this many examples in a row, one is scored."""

    @property
    def rows(self) -> int:
        """Roughly how many sequences an evaluation runs."""
        limit = (self.max_batches or 0) * (self.batch_rows or _COUNTED_BATCH_SIZE)
        counts = (
            math.ceil(each.count(0) / self.stride) for each in {self.masked, self.pairs} if each
        )
        own = 0 if self.shares else sum(min(count, limit or count) for count in counts)
        return own + sum(each.rows for each in self.by_input.values())

    def thinned(self, stride: int) -> "Evaluation":
        by_input = {name: each.thinned(stride) for name, each in self.by_input.items()}
        return replace(self, by_input=by_input, stride=stride)


@dataclass
class _Tally:
    loss: float = 0.0
    correct: int = 0
    count: int = 0

    def add(self, logits: Tensor, labels: Tensor) -> None:
        logits = logits.float()
        self.loss += F.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum").item()
        self.correct += int((logits.max(1).indices == labels).sum())
        self.count += int((labels != NO_LABEL).sum())


def evaluate(
    model: PretrainingModel,
    evaluation: Evaluation,
    execution: Execution,
    token_counts: NDArray[np.int64] | None = None,
    comm: HostCommunicator | None = None,
) -> dict[str, float]:
    """Score the model. Each input of a mixture adds its own `masked_lm_loss/NAME`."""

    def score(text: Evaluation) -> dict[str, float]:
        return _evaluate(model, text, execution, token_counts, comm)

    by_input = {name: score(each) for name, each in evaluation.by_input.items()}
    weighted = [(share, by_input[name]) for name, share in evaluation.shares.items() if share]
    metrics = {} if weighted else score(evaluation)
    for key in dict.fromkeys(key for _, scores in weighted for key in scores):
        shares, values = zip(*((s, each[key]) for s, each in weighted if key in each), strict=True)
        metrics[key] = statistics.fmean(values, shares)
    losses = {f"masked_lm_loss/{name}": each["masked_lm_loss"] for name, each in by_input.items()}
    return metrics | losses


@torch.no_grad()
def _evaluate(
    model: PretrainingModel,
    evaluation: Evaluation,
    execution: Execution,
    token_counts: NDArray[np.int64] | None,
    comm: HostCommunicator | None,
) -> dict[str, float]:
    """Return the means over all predictions and all pairs; `loss`, the mean of the batches'
    losses, as the classic scripts report it; and, given `token_counts`, a unigram model's loss.
    The batches are split across the ranks, so each example counts once."""
    masked, paired, comm = evaluation.masked, evaluation.pairs, comm or HostCommunicator()
    local = slice(comm.rank, evaluation.max_batches, comm.size)
    label_counts = np.zeros(model.config.vocab_size, np.int64)
    tokens: list[_Tally] = []
    pairs: list[_Tally] = []
    with execution.evaluating(model):
        for batch, parts in _batches(model, masked, evaluation, execution, local):
            np.add.at(label_counts, batch.masked_labels, 1)
            _score(model, parts, tokens, pairs if paired is masked else None)
        if paired and paired is not masked:
            for _, parts in _batches(model, paired, evaluation, execution, local):
                _score(model, parts, None, pairs)

    tokens, pairs = _gather(tokens, comm), _gather(pairs, comm)
    metrics = _means("masked_lm", tokens) | (_means("next_sentence", pairs) if pairs else {})
    if token_counts is not None:
        unigram_losses = -unigram_log_probabilities(token_counts, len(label_counts))
        total, labels = comm.sum([(label_counts * unigram_losses).sum(), label_counts.sum()])
        metrics["unigram_loss"] = total / max(labels, 1)
    losses = [[each.loss / max(each.count, 1) for each in batches] for batches in (tokens, pairs)]
    return metrics | {"loss": sum(statistics.fmean(each) for each in losses if each)}


def _gather(local: list[_Tally], comm: HostCommunicator) -> list[_Tally]:
    return [_Tally(*each) for tallies in comm.gather(list(map(astuple, local))) for each in tallies]


def _means(name: str, batches: list[_Tally]) -> dict[str, float]:
    count = max(sum(each.count for each in batches), 1)
    return {
        f"{name}_loss": sum(each.loss for each in batches) / count,
        f"{name}_accuracy": sum(each.correct for each in batches) / count,
    }


def _batches(
    model: PretrainingModel,
    examples: Examples,
    evaluation: Evaluation,
    execution: Execution,
    which: slice,
) -> Iterator[tuple[MaskedBatch, list[tuple[EncoderInputs, MaskedLMTargets]]]]:
    collate = execution.collator(model, training=False)
    rows = _COUNTED_BATCH_SIZE if evaluation.max_batches else execution.micro_batch_size
    rows = evaluation.batch_rows or rows
    batches = batches_in_order(examples, rows, which, evaluation.stride)
    collated = (
        (batch, [collate_masked(collate, part) for part in execution.split(batch, len(batch))])
        for batch in batches
    )
    return prefetched(collated, execution.prefetch)


def _score(
    model: PretrainingModel,
    parts: list[tuple[EncoderInputs, MaskedLMTargets]],
    tokens: list[_Tally] | None,
    pairs: list[_Tally] | None,
) -> None:
    """Add one batch's tally to each list that is given."""
    for tallies in (tokens, pairs):
        if tallies is not None:
            tallies.append(_Tally())
    for inputs, targets in parts:
        states = model.encode(inputs)
        if tokens:
            chunk = rows_per_chunk(model.config.vocab_size, states.device) // 8
            for rows, labels in zip(states.split(chunk), targets.labels.split(chunk), strict=True):
                tokens[-1].add(model.logits(rows), labels)
        if pairs and targets.pair_labels is not None:
            pairs[-1].add(model.pair_logits(states[targets.pair_rows]), targets.pair_labels)
