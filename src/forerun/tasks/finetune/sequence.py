"""Fine-tuning: a class or a number for each sentence or pair."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.data.batching.labelled import LabelledExamples
from forerun.data.batching.sampling import (
    Cursor,
    FixedSizeSampler,
    batches_in_order,
    load_batch,
    prefetched,
    shard_for_rank,
)
from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.parallelize import DataParallel
from forerun.models.classifier import Classifier
from forerun.models.inputs import EncoderInputs
from forerun.tasks.execution import Execution
from forerun.training.task import StepBatch


class Dataset(NamedTuple):
    examples: LabelledExamples
    targets: Tensor
    """Class numbers, or a regression's values."""


class MicroBatch(NamedTuple):
    inputs: EncoderInputs
    targets: Tensor
    weight: float


@dataclass(kw_only=True)
class Classification:
    model: Classifier
    parallel: DataParallel
    comm: HostCommunicator
    training: Dataset
    evaluation: Dataset
    sampler: FixedSizeSampler
    execution: Execution
    describe: Callable[[Path], None]

    @property
    def goal(self) -> str:
        return "accuracy" if self.model.classes else "pearson"

    def batches(self, cursor: Cursor) -> Generator[StepBatch[MicroBatch], None, None]:
        return prefetched(self._steps(cursor), self.execution.prefetch)

    def _steps(self, cursor: Cursor) -> Iterator[StepBatch[MicroBatch]]:
        (examples, targets), comm, execution = self.training, self.comm, self.execution
        collate = execution.collator(self.model.encoder, training=True)
        for indices, after in self.sampler.sample(examples, cursor):
            ((epoch, numbers),) = indices
            lengths = examples.lengths(epoch, numbers)
            own = shard_for_rank(indices, lengths, comm.rank, comm.size)
            batch = load_batch(examples, own or [(epoch, numbers[:1])])  # every rank must take part
            weight = bool(own) / len(numbers)
            parts = [
                MicroBatch(collate(part), targets[part.masked_labels].to(execution.device), weight)
                for part in execution.split(batch, len(batch))
            ]
            yield StepBatch(parts, int(lengths.sum()), after)

    def loss(self, micro_batch: MicroBatch, seed: int) -> Tensor:
        inputs, targets, weight = micro_batch
        self.execution.seed(seed)
        with self.execution.autocast():
            outputs = self.parallel(inputs)[: len(targets)]
        return _summed_loss(outputs, targets) * weight

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        (examples, targets), comm, execution = self.evaluation, self.comm, self.execution
        collate = execution.collator(self.model.encoder, training=False)
        self.model.eval()
        with execution.autocast():
            own = [
                (batch.masked_labels.tolist(), self.model(collate(batch))[: len(batch)].tolist())
                for batch in batches_in_order(
                    examples, execution.micro_batch_rows, slice(comm.rank, None, comm.size)
                )
            ]
        self.model.train()
        outputs = torch.empty(len(targets), self.model.output.out_features)
        for numbers, values in (each for theirs in comm.gather(own) for each in theirs):
            outputs[numbers] = torch.tensor(values)
        return scores(outputs, targets)

    def weights(self) -> dict[str, Tensor]:
        return self.model.weights()


def scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """GLUE's metrics, with what always giving the commonest class would score."""
    loss = {"loss": _summed_loss(outputs, targets).item() / len(targets)}
    if targets.is_floating_point():
        both = outputs[:, 0], targets
        return {
            "pearson": _correlation(*both),
            "spearman": _correlation(*map(_ranks, both)),
            **loss,
        }
    guesses = outputs.argmax(1)
    metrics = {"accuracy": (guesses == targets).double().mean().item()}
    if outputs.shape[1] == 2:
        metrics["f1"] = 2 * int((guesses * targets).sum()) / max(int((guesses + targets).sum()), 1)
        metrics["matthews"] = _correlation(guesses, targets)
    return metrics | loss | {"majority_accuracy": int(targets.bincount().max()) / len(targets)}


def _summed_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return F.mse_loss(outputs[:, 0], targets, reduction="sum")
    return F.cross_entropy(outputs, targets, reduction="sum")


def _correlation(first: Tensor, second: Tensor) -> float:
    """0 where either does not vary."""
    a, b = (each.double() - each.double().mean() for each in (first, second))
    return float(a @ b / (a.norm() * b.norm()).clamp(min=np.finfo(float).tiny))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - counts / 2)[places]
    return ranks
