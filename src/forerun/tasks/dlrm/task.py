"""Click prediction, as a task of the training loop."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.data.batching.keys import Key, Purpose, make_key
from forerun.data.batching.ragged import Flags, Ints
from forerun.data.batching.sampling import Cursor, prefetched
from forerun.data.clicks.bags import IdDropout
from forerun.data.clicks.batches import RowSet, rank_slices
from forerun.distributed.shards import RowShard
from forerun.models.dlrm.files import write_description
from forerun.tasks.dlrm.batches import ClickBatch, collate
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.tasks.dlrm.metrics import Evaluation, evaluate_clicks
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
    id_dropout: Mapping[int, float] | None = None
    """The share of each table's ids that training takes for unseen ones."""
    last_evaluation: Evaluation | None = None

    @property
    def precision(self) -> str:
        return "tf32" if self.model.schedule.tf32 else "fp32"

    def batches(self, cursor: Cursor) -> Generator[StepBatch[ClickBatch], None, None]:
        return prefetched(self._step_batches(cursor), 2)

    def _step_batches(self, cursor: Cursor) -> Iterator[StepBatch[ClickBatch]]:
        dropout, epoch = self._dropout(), cursor.epoch
        for indices, next_cursor in self.training.shuffled(
            self.global_batch_size, self.seed, cursor
        ):
            if dropout:
                dropout = dropout._replace(key=make_key(self.seed, Purpose.ID_DROPOUT, epoch))
            batch, rows = self._collate(self.training, indices, dropout), len(indices)
            flops, epoch = rows * self.model.config.training_flops_per_row, next_cursor.epoch
            yield StepBatch([batch], rows, next_cursor, flops=flops)

    def _dropout(self) -> IdDropout | None:
        if not self.id_dropout:
            return None
        tables, rates = zip(*self.id_dropout.items(), strict=True)
        shared_rows = [self.training.store.features.indexes[table].shared_row for table in tables]
        return IdDropout(np.array(tables), np.array(rates), np.array(shared_rows), Key(0))

    def loss(self, micro_batch: ClickBatch, seed: int) -> Tensor:
        """The weights count in proportion, so their scale has no bearing on the learning rate."""
        logits, labels = self.model.logits(micro_batch), micro_batch.labels
        total = functional.binary_cross_entropy_with_logits(
            logits, labels, micro_batch.weights, reduction="sum"
        )
        return total / (micro_batch.size * self.training.store.mean_weight)

    def evaluate(self) -> dict[str, float]:
        logits, numbers, context = [], [], self.model.context
        for indices in self.evaluation.in_order(max(self.global_batch_size, _MIN_EVAL_BATCH_SIZE)):
            logits.append(self.model.schedule.forward(self._collate(self.evaluation, indices)))
            numbers.append(indices[rank_slices(len(indices), context.nranks)[context.rank]])
        if not logits:
            return {}
        store, local = self.evaluation.store, np.concatenate(numbers)
        self.last_evaluation = evaluate_clicks(
            torch.cat(logits),
            torch.from_numpy(store.labels[local]),
            context,
            weights=None if store.weights is None else store.weights[local],
            users=None if store.users is None else store.users[local],
        )
        return self.last_evaluation.metrics

    def state_dict(self) -> Mapping[str, Tensor | RowShard]:
        return self.model.weights()

    def save_config(self, folder: Path) -> None:
        write_description(folder, self.model.config, self.training.store.features)

    @cached_property
    def _mean_pooled(self) -> Flags | None:
        flags = np.array(self.training.store.features.columns.mean_pooled, bool)
        return flags if flags.any() else None

    def _collate(self, rows: RowSet, indices: Ints, dropout: IdDropout | None = None) -> ClickBatch:
        placement, context = self.model.placement, self.model.context
        return collate(rows.store, indices, placement, context, self._mean_pooled, dropout)
