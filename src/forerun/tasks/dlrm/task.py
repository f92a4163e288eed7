"""Click prediction, as a task of the training loop."""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import Cursor, prefetched
from forerun.data.clicks.batches import RowSet
from forerun.distributed.context import ParallelContext
from forerun.distributed.shards import RowShard
from forerun.models.dlrm.files import write_description
from forerun.tasks.dlrm.batches import ClickBatch, collate
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.training.job import StepBatch, Task

_MIN_EVAL_BATCH_SIZE = 2048


@dataclass(kw_only=True)
class ClickPrediction(Task[ClickBatch]):
    model: HybridDlrm
    training: RowSet
    evaluation: RowSet
    global_batch_size: int
    seed: int
    target_metric: str = "auc"
    unit: str = "rows"

    @property
    def precision(self) -> str:
        return "tf32" if self.model.schedule.tf32 else "fp32"

    def batches(self, cursor: Cursor) -> Generator[StepBatch[ClickBatch], None, None]:
        return prefetched(self._step_batches(cursor), 2)

    def _step_batches(self, cursor: Cursor) -> Iterator[StepBatch[ClickBatch]]:
        for indices, next_cursor in self.training.shuffled(
            self.global_batch_size, self.seed, cursor
        ):
            batch, rows = self._collate(self.training, indices), len(indices)
            flops = rows * self.model.config.training_flops_per_row
            yield StepBatch([batch], rows, next_cursor, flops=flops)

    def loss(self, micro_batch: ClickBatch, seed: int) -> Tensor:
        logits, labels = self.model.logits(micro_batch), micro_batch.labels
        total = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return total / micro_batch.size

    def evaluate(self) -> dict[str, float]:
        logits, labels = [], []
        size = max(self.global_batch_size, _MIN_EVAL_BATCH_SIZE)
        for indices in self.evaluation.in_order(size):
            batch = self._collate(self.evaluation, indices)
            logits.append(self.model.schedule.forward(batch))
            labels.append(batch.labels)
        if not logits:
            return {}
        return click_metrics(torch.cat(logits), torch.cat(labels), self.model.context)

    def state_dict(self) -> Mapping[str, Tensor | RowShard]:
        return self.model.weights()

    def save_config(self, folder: Path) -> None:
        write_description(folder, self.model.config, self.training.store.features)

    def _collate(self, rows: RowSet, indices: Ints) -> ClickBatch:
        return collate(rows.store, indices, self.model.placement, self.model.context)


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
