"""Fine-tuning: a class or a number for each sentence or pair."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.data.batching.labelled import LabelledExamples
from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import Cursor, FixedSizeSampler, prefetched, shard_for_rank
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.distributed.shards import RowShard, local_shard
from forerun.models.classifier import Classifier
from forerun.models.heads import ClassificationHead, ClassificationTargets
from forerun.models.inputs import EncoderInputs
from forerun.models.losses import NO_LABEL
from forerun.tasks.encoder_task import EncoderTask
from forerun.tasks.execution import Execution
from forerun.training.job import StepBatch


class Dataset(NamedTuple):
    examples: LabelledExamples
    targets: Tensor
    """Class numbers, or a regression's values."""


class LabelledMicroBatch(NamedTuple):
    inputs: EncoderInputs
    targets: ClassificationTargets
    weight: float


@dataclass(kw_only=True)
class Classification(EncoderTask[LabelledMicroBatch]):
    model: Classifier
    training: Dataset
    evaluation: Dataset
    sampler: FixedSizeSampler
    vocabulary: Vocabulary
    max_seq_length: int

    def batches(self, cursor: Cursor) -> Generator[StepBatch[LabelledMicroBatch], None, None]:
        return prefetched(self._steps(cursor), self.execution.prefetch)

    def first_inputs(
        self, cursor: Cursor, execution: Execution
    ) -> tuple[EncoderInputs, ClassificationTargets]:
        first = next(replace(self, execution=execution)._steps(cursor)).micro_batches[0]
        return first.inputs, first.targets

    def _steps(self, cursor: Cursor) -> Iterator[StepBatch[LabelledMicroBatch]]:
        examples, comm, execution = self.training.examples, self.comm, self.execution
        for indices, after in self.sampler.sample(examples, cursor):
            ((epoch, numbers),) = indices
            lengths = examples.lengths(epoch, numbers)
            shards = [
                shard_for_rank(indices, lengths, rank, comm.size) for rank in range(comm.size)
            ]
            micro_batches = []
            if shard := shards[comm.rank]:
                micro_batches = self._micro_batches(shard[0][1], weight=1 / len(numbers))
            # Every rank must join every collective, so one with less to do runs weightless fillers.
            largest = max(len(shard[0][1]) for shard in shards if shard)
            if missing := execution.micro_batch_count(largest) - len(micro_batches):
                micro_batches += self._micro_batches(numbers[:1], weight=0.0) * missing
            flops = self.model.encoder.config.training_flops(lengths, len(lengths), outputs=1)
            yield StepBatch(micro_batches, int(lengths.sum()), after, flops=flops)

    def _micro_batches(self, numbers: Ints, weight: float) -> list[LabelledMicroBatch]:
        (examples, targets), execution = self.training, self.execution
        collate = execution.collator(self.model.encoder, training=True)
        parts = execution.split(examples.pack(numbers), len(numbers))
        labels = targets[numbers].split([len(part) for part in parts])
        padding = math.nan if targets.is_floating_point() else NO_LABEL
        return [
            LabelledMicroBatch(
                collate(part, part.offsets[:-1]),
                ClassificationTargets(collate.per_sequence(part_labels.numpy(), padding)),
                weight,
            )
            for part, part_labels in zip(parts, labels, strict=True)
        ]

    def loss(self, micro_batch: LabelledMicroBatch, seed: int) -> Tensor:
        self.execution.start_micro_batch(seed)
        with self.execution.autocast():
            loss: Tensor = self.parallel(micro_batch.inputs, micro_batch.targets)
        return loss * micro_batch.weight

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        (examples, targets), comm, execution = self.evaluation, self.comm, self.execution
        collate = execution.collator(self.model.encoder, training=False)
        model, size, local = self.parallel.full_model(), execution.micro_batch_size, {}
        with execution.evaluating(model):
            for first in range(0, len(targets), size)[comm.rank :: comm.size]:
                batch = examples.pack(np.arange(first, min(first + size, len(targets))))
                logits = model.logits(collate(batch, batch.offsets[:-1]))
                local[first] = logits[: len(batch)].tolist()
        gathered = sorted(item for items in comm.gather(list(local.items())) for item in items)
        outputs = torch.tensor([row for _, rows in gathered for row in rows])
        return scores(outputs, targets)

    def state_dict(self) -> dict[str, Tensor | RowShard]:
        return {name: local_shard(each) for name, each in self.model.weights().items()}

    def save_config(self, folder: Path) -> None:
        self.model.describe(folder, self.vocabulary, self.max_seq_length)


def scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Return GLUE's metrics for [examples, classes] `outputs` and [examples] `targets`, and the
    accuracy of always predicting the commonest class."""
    loss = {"loss": ClassificationHead.loss(outputs, targets).item() / len(targets)}
    if targets.is_floating_point():
        pearson = _correlation(outputs[:, 0], targets)
        spearman = _correlation(_ranks(outputs[:, 0]), _ranks(targets))
        return {"pearson": pearson, "spearman": spearman, **loss}
    guesses = outputs.argmax(1)
    metrics = {"accuracy": (guesses == targets).double().mean().item()}
    if outputs.shape[1] == 2:
        metrics["f1"] = 2 * int((guesses * targets).sum()) / max(int((guesses + targets).sum()), 1)
        metrics["matthews"] = _correlation(guesses, targets)
    return metrics | loss | {"majority_accuracy": int(targets.bincount().max()) / len(targets)}


def _correlation(first: Tensor, second: Tensor) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    a, b = (each.double() - each.double().mean() for each in (first, second))
    return float(a @ b / (a.norm() * b.norm()).clamp(min=np.finfo(float).tiny))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - counts / 2)[places]
    return ranks
