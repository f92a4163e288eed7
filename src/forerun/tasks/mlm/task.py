"""BERT's pre-training: predicting masked tokens and, where examples are pairs, their labels."""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from forerun.data.batching.batch_scheduler import BatchScheduler, ScheduledStep
from forerun.data.batching.examples import Examples
from forerun.data.batching.matching import as_pairs
from forerun.data.batching.negative_samples import NegativeSampler
from forerun.data.batching.sampling import (
    BatchIndices,
    Cursor,
    load_batch,
    prefetched,
    shard_for_rank,
)
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.token_dropping import KeptTokens, choose_kept, cut_batch, dropping_keys
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.data.curriculum.step_plan import StepPlan
from forerun.distributed.shards import RowShard, local_shard
from forerun.models.attention import to_device
from forerun.models.heads import MaskedLMTargets, PretrainingModel, collate_masked
from forerun.models.inputs import EncoderInputs
from forerun.models.losses import NegativeSamples
from forerun.models.pretrained import write_description
from forerun.tasks.encoder_task import EncoderTask
from forerun.tasks.execution import Execution
from forerun.tasks.mlm.evaluation import Evaluation, evaluate
from forerun.training.job import StepBatch
from forerun.training.optim.optimizers import ParameterRole


class MicroBatch(NamedTuple):
    inputs: EncoderInputs
    targets: MaskedLMTargets
    # The weights are one over the step's count of predictions and of examples, on all ranks.
    prediction_weight: float
    example_weight: float


class _LocalBatch(NamedTuple):
    """A rank's part of a step."""

    inputs: list[tuple[EncoderInputs, MaskedLMTargets]]
    fillers: list[tuple[EncoderInputs, MaskedLMTargets]]
    """These have no weight. Every rank must run the same number of micro-batches."""
    counts: list[int]
    """The numbers of tokens, predictions and examples."""
    step: ScheduledStep


@dataclass(kw_only=True)
class MaskedLM(EncoderTask[MicroBatch]):
    model: PretrainingModel
    vocabulary: Vocabulary | None
    """TFRecords can be trained on without one."""
    examples: Examples
    batch_scheduler: BatchScheduler
    seed: int = 0
    """Token dropping draws from this."""
    negative_sampler: NegativeSampler | None = None
    matching_weight: float = 0.0
    evaluation: Evaluation | None
    token_counts: NDArray[np.int64]
    """[vocabulary] occurrences in the training text."""
    max_seq_length: int
    global_batch_size: int
    target_metric: str = "masked_lm_accuracy"

    def parameter_roles(self) -> dict[nn.Parameter, ParameterRole]:
        return {
            parameter: ParameterRole(
                is_hidden_matrix=self.model.is_hidden_matrix(name),
                parts=3 if ".qkv." in name else 1,
            )
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def batches(self, cursor: Cursor) -> Generator[StepBatch[MicroBatch], None, None]:
        """A rank masks only its own examples, so the step's counts are summed, a step ahead."""
        with closing(
            prefetched(self._local_batches(cursor), self.execution.prefetch)
        ) as local_batches:
            counting = ((local, self.comm.start_sum(local.counts)) for local in local_batches)
            # `pairwise` starts the next step's all-reduce before this step's is awaited.
            for (local, sums), _ in pairwise(counting):
                tokens, predictions, examples = sums()
                weights = 1 / max(predictions, 1), 1 / examples
                real = [MicroBatch(*pair, *weights) for pair in local.inputs]
                fillers = [MicroBatch(*pair, 0.0, 0.0) for pair in local.fillers]
                step, metrics = local.step, self.batch_scheduler.metrics(local.step)
                self.batch_scheduler.log_step(step)
                flops = self._flops(step, predictions)
                yield StepBatch(
                    real + fillers, int(tokens), step.cursor, step.rate_factor, metrics, flops
                )

    def _flops(self, step: ScheduledStep, predictions: float) -> float:
        """An example that a curriculum cuts into pieces counts as pieces of equal length."""
        pieces = -(-step.lengths // step.plan.length)
        lengths = np.repeat(step.lengths // pieces, pieces)
        outputs = self.negative_sampler.size if self.negative_sampler else 0
        kept_share = step.work.layer_tokens / step.work.undropped_layer_tokens
        return kept_share * self.model.config.training_flops(lengths, predictions, outputs)

    def first_inputs(
        self, cursor: Cursor, execution: Execution
    ) -> tuple[EncoderInputs, MaskedLMTargets]:
        local = next(replace(self, execution=execution)._local_batches(cursor))
        return (local.inputs or local.fillers)[0]

    def _local_batches(self, cursor: Cursor) -> Iterator[_LocalBatch]:
        collate = self.execution.collator(self.model, training=True)
        rank, nranks = self.comm.rank, self.comm.size
        local_batch_size = math.ceil(self.global_batch_size / nranks)
        accumulation = self.execution.micro_batch_count(local_batch_size) if nranks > 1 else 1
        for step in self.batch_scheduler.steps(cursor):
            local = shard_for_rank(step.indices, step.lengths, rank, nranks)
            parts = self._micro_batches(local, step.plan, local_batch_size) if local else []
            counts = [
                (len(part.input_ids), len(part.masked_labels), len(part)) for part, _ in parts
            ]
            fillers = []
            if missing := max(0, accumulation - len(parts)):
                epoch, numbers = step.indices[0]
                filler = load_batch(self.examples, [(epoch, numbers[:1])])
                fillers = [collate_masked(collate, filler)] * missing
            totals = np.sum([(0, 0, 0), *counts], axis=0).tolist()
            negatives = self._negatives(step.plan.step)
            inputs = [
                collate_masked(collate, self._paired(part), kept, negatives, self.matching_weight)
                for part, kept in parts
            ]
            yield _LocalBatch(inputs, fillers, totals, step)

    def _paired(self, batch: MaskedBatch) -> MaskedBatch:
        if not self.matching_weight:
            return batch
        # FlashAttention's window counts rows and not positions, so a gap would not reach it.
        config = self.model.config
        has_window = any(map(config.is_local, range(config.num_hidden_layers)))
        return as_pairs(batch, with_gaps=not has_window)

    def _negatives(self, step: int) -> NegativeSamples | None:
        if self.negative_sampler is None:
            return None
        sample = self.negative_sampler.at(step)
        return NegativeSamples(*(to_device(each, self.execution.device) for each in sample))

    def _micro_batches(
        self, indices: BatchIndices, plan: StepPlan, batch_size: int
    ) -> list[tuple[MaskedBatch, KeptTokens | None]]:
        batch, specials = load_batch(self.examples, indices), self.batch_scheduler.special_tokens
        parts = self.execution.split(cut_batch(batch, plan, specials), batch_size)
        if not plan.drops:
            return [(part, None) for part in parts]
        numbers = np.concatenate([numbers for _, numbers in indices])
        pieces = plan.piece_counts(np.diff(batch.offsets), specials)
        keys = dropping_keys(self.seed, plan.step, numbers, pieces)
        keys_by_part = np.split(keys, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
        return [
            (part, choose_kept(plan, part.offsets, part_keys))
            for part, part_keys in zip(parts, keys_by_part, strict=True)
        ]

    def loss(self, micro_batch: MicroBatch, seed: int) -> Tensor:
        self.execution.start_micro_batch(seed)
        with self.execution.autocast():
            mlm_sum, pair_sum = self.parallel(micro_batch.inputs, micro_batch.targets)
        loss: Tensor = (
            mlm_sum * micro_batch.prediction_weight + pair_sum * micro_batch.example_weight
        )
        return loss

    def evaluate(self) -> dict[str, float]:
        if self.evaluation is None:
            return {}
        model = self.parallel.full_model()
        return evaluate(model, self.evaluation, self.execution, self.token_counts, self.comm)

    def are_comparable(self, before: Mapping[str, float], after: Mapping[str, float]) -> bool:
        """The unigram loss depends on the text alone."""
        return math.isclose(before["unigram_loss"], after.get("unigram_loss", math.nan))

    def state_dict(self) -> dict[str, Tensor | RowShard]:
        return {name: local_shard(each) for name, each in self.model.state_dict().items()}

    def save_config(self, folder: Path) -> None:
        write_description(folder, self.model, self.vocabulary, self.max_seq_length)
