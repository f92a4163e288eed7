"""A BERT's loss and accuracy on masked tokens and on pairs."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from forerun.data.batching.examples import Examples
from forerun.data.batching.sampling import batches_in_order, prefetched
from forerun.data.batching.sequences import Batch
from forerun.distributed.host_collectives import HostCommunicator
from forerun.models.encoder import Encoder
from forerun.models.initialization import unigram_log_probabilities
from forerun.models.inputs import NO_LABEL, EncoderInputs
from forerun.models.vocabulary_loss import rows_per_chunk
from forerun.tasks.execution import Execution

_ROWS_IN_A_COUNTED_BATCH = 32  # what --max_eval_steps covers must not depend on the machine


@dataclass(frozen=True)
class Evaluation:
    masked: Examples
    pairs: Examples | None = None
    """From text these are other examples, so that the masked-LM loss is that of any recipe."""
    batch_rows: int | None = None
    max_batches: int | None = None

    @property
    def rows(self) -> int:
        """About how many examples it takes."""
        limit = (
            self.max_batches * (self.batch_rows or _ROWS_IN_A_COUNTED_BATCH)
            if self.max_batches
            else None
        )
        counts = (each.count(0) for each in {self.masked, self.pairs} if each)
        return sum(min(count, limit or count) for count in counts)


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


@torch.no_grad()
def evaluate(
    model: Encoder,
    evaluation: Evaluation,
    execution: Execution,
    token_counts: NDArray[np.int64] | None = None,
    comm: HostCommunicator | None = None,
) -> dict[str, float]:
    """Means over all predictions and all pairs; `loss`, the mean of the batches' losses, as the
    classic scripts report it; and with `token_counts`, the loss of guessing by them.
    The batches are dealt among the ranks, so each example counts once."""
    masked, paired, comm = evaluation.masked, evaluation.pairs, comm or HostCommunicator()
    own = slice(comm.rank, evaluation.max_batches, comm.size)
    label_counts = np.zeros(model.config.vocab_size, np.int64)
    words: list[_Tally] = []
    pairs: list[_Tally] = []
    with evaluating(model, execution):
        for batch, parts in _batches(model, masked, evaluation, execution, own):
            np.add.at(label_counts, batch.masked_labels, 1)
            _score(model, parts, words, pairs if paired is masked else None)
        if paired and paired is not masked:
            for _, parts in _batches(model, paired, evaluation, execution, own):
                _score(model, parts, None, pairs)

    words, pairs = _of_all_ranks(words, comm), _of_all_ranks(pairs, comm)
    metrics = _means("masked_lm", words) | (_means("next_sentence", pairs) if pairs else {})
    if token_counts is not None:
        surprises = -unigram_log_probabilities(token_counts, len(label_counts))
        surprise, labels = comm.sum([(label_counts * surprises).sum(), label_counts.sum()])
        metrics["unigram_loss"] = surprise / max(labels, 1)
    losses = [[each.loss / max(each.count, 1) for each in batches] for batches in (words, pairs)]
    return metrics | {"loss": sum(statistics.fmean(each) for each in losses if each)}


def _of_all_ranks(own: list[_Tally], comm: HostCommunicator) -> list[_Tally]:
    return [_Tally(*each) for theirs in comm.gather(list(map(astuple, own))) for each in theirs]


@contextmanager
def evaluating(model: Encoder, execution: Execution) -> Iterator[None]:
    """Evaluation's shapes are its own, and too few steps have them to repay compiling."""
    was_training = model.training
    model.eval()
    try:
        with execution.autocast(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train(was_training)


def _means(name: str, batches: list[_Tally]) -> dict[str, float]:
    count = max(sum(each.count for each in batches), 1)
    return {
        f"{name}_loss": sum(each.loss for each in batches) / count,
        f"{name}_accuracy": sum(each.correct for each in batches) / count,
    }


def _batches(
    model: Encoder, examples: Examples, evaluation: Evaluation, execution: Execution, which: slice
) -> Iterator[tuple[Batch, list[EncoderInputs]]]:
    collate = execution.collator(model, training=False)
    rows = _ROWS_IN_A_COUNTED_BATCH if evaluation.max_batches else execution.micro_batch_rows
    rows = evaluation.batch_rows or rows
    batches = batches_in_order(examples, rows, which)
    collated = ((each, list(map(collate, execution.split(each, len(each))))) for each in batches)
    return prefetched(collated, execution.prefetch)


def _score(
    model: Encoder,
    parts: list[EncoderInputs],
    words: list[_Tally] | None,
    pairs: list[_Tally] | None,
) -> None:
    """Add one batch's tally to each list that is given."""
    for tallies in (words, pairs):
        if tallies is not None:
            tallies.append(_Tally())
    for inputs in parts:
        states = model.encode(inputs)
        if words:
            chunk = rows_per_chunk(model.config.vocab_size, states.device) // 8
            for rows, labels in zip(states.split(chunk), inputs.labels.split(chunk), strict=True):
                words[-1].add(model.logits(rows), labels)
        if pairs and inputs.pair_labels is not None:
            pairs[-1].add(model.pair_logits(states[inputs.pair_rows]), inputs.pair_labels)
