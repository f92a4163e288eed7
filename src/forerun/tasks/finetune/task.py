"""The task of every fine-tuning problem: its steps, their split across ranks, and evaluation."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.batching.sampling import Cursor, FixedSizeSampler, prefetched, shard_for_rank
from forerun.distributed.context import ParallelContext
from forerun.distributed.shards import RowShard, local_shard
from forerun.models.inputs import EncoderInputs
from forerun.models.tuned import TunedModel
from forerun.tasks.encoder_task import EncoderTask
from forerun.tasks.execution import Execution
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.problem import Evaluation, MicroBatch, Problem, Share
from forerun.training.job import StepBatch


@dataclass(kw_only=True)
class FinetuneTask(EncoderTask[MicroBatch]):
    model: TunedModel
    problem: Problem
    context: ParallelContext
    sampler: FixedSizeSampler
    max_seq_length: int
    last_evaluation: Evaluation | None = None

    def batches(self, cursor: Cursor) -> Generator[StepBatch[MicroBatch], None, None]:
        return prefetched(self._steps(cursor), self.execution.prefetch)

    def first_inputs(self, cursor: Cursor, execution: Execution) -> tuple[EncoderInputs, Any]:
        first = next(replace(self, execution=execution)._steps(cursor)).micro_batches[0]
        return first.inputs, first.targets

    def _steps(self, cursor: Cursor) -> Iterator[StepBatch[MicroBatch]]:
        examples, comm = self.problem.training, self.comm
        for indices, after in self.sampler.sample(examples, cursor):
            ((epoch, numbers),) = indices
            lengths = examples.lengths(epoch, numbers)
            shards = [
                shard_for_rank(indices, lengths, rank, comm.size) for rank in range(comm.size)
            ]
            weight = 1 / max(self.problem.target_count(epoch, numbers), 1)
            micro_batches = [
                self._micro_batch(Share(epoch, part, numbers), weight)
                for _, own in shards[comm.rank]
                for part in self._split(own, examples.lengths(epoch, own))
            ]
            # Every rank must join every collective, so one with less to do runs weightless fillers.
            largest = max(len(shard[0][1]) for shard in shards if shard)
            if missing := self._micro_batch_count(largest) - len(micro_batches):
                filler = self._micro_batch(Share(epoch, numbers[:1], numbers), weight=0.0)
                micro_batches += [filler] * missing
            reaching_head = len(lengths) if self.model.pools else int(lengths.sum())
            flops = self.model.encoder.config.training_flops(lengths, reaching_head, outputs=1)
            yield StepBatch(micro_batches, int(lengths.sum()), after, flops=flops)

    def _micro_batch_count(self, examples: int) -> int:
        return self.execution.micro_batch_count(examples) if self.problem.splits_steps else 1

    def _split(self, numbers: Ints, lengths: Ints) -> list[Ints]:
        """Cut a rank's examples into micro-batches with about as many tokens each."""
        parts, offsets = self._micro_batch_count(len(numbers)), offsets_of(lengths)
        middles = (offsets[:-1] + offsets[1:]) / 2
        bounds = np.searchsorted(middles, np.arange(1, parts) * offsets[-1] / parts)
        return [part for part in np.split(numbers, bounds) if len(part)]

    def _micro_batch(self, share: Share, weight: float) -> MicroBatch:
        collator = self.execution.collator(self.model.encoder, training=True)
        return MicroBatch(*self.problem.collate(share, collator), weight, share)

    def loss(self, micro_batch: MicroBatch, seed: int) -> Tensor:
        self.execution.start_micro_batch(seed)
        with self.execution.autocast():
            return self.problem.loss(self.parallel, micro_batch, self.context)

    def evaluate(self) -> dict[str, float]:
        inference = Inference(self.parallel.full_model(), self.execution, self.comm)
        self.last_evaluation = self.problem.evaluate(inference)
        return self.last_evaluation.metrics

    def state_dict(self) -> dict[str, Tensor | RowShard]:
        return {name: local_shard(each) for name, each in self.model.weights().items()}

    def save_config(self, folder: Path) -> None:
        self.model.describe(folder, self.problem.base.vocabulary, self.max_seq_length)
