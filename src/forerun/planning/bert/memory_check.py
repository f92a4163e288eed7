"""Estimating the memory of a pre-training run from its settings and data, before it starts."""

import logging
import math
import socket
from collections.abc import Iterable

import numpy as np
import torch

from forerun.console.quantities import format_memory
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.sampling import Cursor, load_batch
from forerun.data.batching.token_dropping import cut_batch
from forerun.distributed.context import ParallelContext
from forerun.models.config import EncoderConfig
from forerun.planning.bert.job import (
    BertJob,
    SampledBatch,
    TrainFlags,
    micro_batch_shapes,
    tensor_bytes,
)
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.dataset import TrainingData
from forerun.tasks.mlm.job import Config, Loaded
from forerun.training import hardware
from forerun.training.hardware import resident_bytes

logger = logging.getLogger(__name__)


def bert_job(
    settings: TrainSettings,
    config: EncoderConfig,
    data: TrainingData,
    device: torch.device,
    precision: str,
    sampled_words: int,
) -> BertJob:
    learns_positions = not settings.neighbour_start or bool(settings.init_checkpoint)
    is_berts_adam = settings.optimizer == "adamw" and not settings.bias_correction
    return BertJob(
        config=config,
        device=device.type,
        precision=precision,
        optimizer="bert_adam" if is_berts_adam else settings.optimizer,
        recompute=settings.gradient_checkpointing,
        trains_positions=learns_positions and config.has_position_embeddings,
        has_pairs=data.has_pairs,
        softmax_samples=sampled_words,
    )


def sample_steps(
    scheduler: BatchScheduler, data: TrainingData, steps: Iterable[int]
) -> list[SampledBatch]:
    """Return the shapes of batches like those of these steps, which count from 1."""
    sampled = []
    for step in scheduler.sampler.sample(Cursor(), map(scheduler.schedules.at, steps)):
        batch = load_batch(data.examples, step.indices)
        batch = cut_batch(batch, step.plan, scheduler.special_tokens)
        selected = batch.prediction_counts + data.has_pairs
        sampled.append(SampledBatch(np.diff(batch.offsets), selected, step.plan))
    return sampled


def warn_if_it_cannot_fit(config: Config, loaded: Loaded, context: ParallelContext) -> None:
    """Estimate a rank's memory at the last step, when a curriculum is at its longest examples."""
    settings, choices, model_config = config.settings, config.resolved.choices, loaded.model.config
    device, ranks = context.device, context.nranks
    hosts = context.comm.gather(socket.gethostname())
    if context.rank or device.type not in ("cpu", "cuda"):
        return
    available, resident = hardware.memory_bytes(device), resident_bytes(device)
    if device.type == "cpu":  # A node's ranks share its memory, which holds the weights already.
        available //= hosts.count(hosts[0])
        resident -= 4 * model_config.parameter_count
    job = bert_job(
        settings, model_config, loaded.data, device, choices.precision, choices.sampled_words
    )
    last_step = max(1, choices.expected_steps)
    (batch,) = sample_steps(loaded.batch_scheduler(choices), loaded.data, [last_step])
    local_batch_size = math.ceil(choices.global_batch_size / ranks)

    def needed(size: int) -> int:
        accumulation = math.ceil(local_batch_size / size)
        count, shapes = micro_batch_shapes(batch, ranks, accumulation, job)
        flags = TrainFlags(size, settings.sharding, settings.gradient_compression)
        return resident + max(tensor_bytes(job, flags, ranks, count, shape) for shape in shapes)

    size = min(choices.micro_batch_size, local_batch_size)
    if (estimate := needed(size)) <= available:
        return
    halved = (size >> power for power in range(1, size.bit_length()))
    hint = "not even one sequence fits; try --gradient_checkpointing or --sharding fsdp"
    if fitting := next((smaller for smaller in halved if needed(smaller) <= available), None):
        hint = f"--micro_batch_size {fitting} would fit"
    message = "a rank will need about %s, and has %s; %s"
    logger.warning(message, format_memory(estimate), format_memory(available), hint)
