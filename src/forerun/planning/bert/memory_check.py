"""What a run of `train` will do, told from its settings and data before it starts."""

import logging
import socket
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from forerun.commands.setting_up import Setup
from forerun.console.quantities import format_memory
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.sampling import Cursor, load_batch
from forerun.data.batching.truncation import cut_batch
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
from forerun.training import hardware
from forerun.training.device_stats import resident_bytes

logger = logging.getLogger(__name__)


def bert_job(
    settings: TrainSettings,
    config: EncoderConfig,
    data: TrainingData,
    device: torch.device,
    precision: str,
    sampled_words: int,
) -> BertJob:
    """A gated encoder is taken for the BERT that has as many weights."""
    inner = (config.layer_parameters // config.hidden_size - 4 * config.hidden_size) // 2
    learns_positions = not settings.neighbour_start or bool(settings.init_checkpoint)
    is_berts_adam = settings.optimizer == "adamw" and not settings.bias_correction
    return BertJob(
        config=replace(config, intermediate_size=inner),
        device=device.type,
        precision=precision,
        optimizer="bert_adam" if is_berts_adam else settings.optimizer,
        recompute=settings.gradient_checkpointing,
        trains_positions=learns_positions and config.has_position_embeddings,
        has_pairs=data.has_pairs,
        softmax_samples=sampled_words,
    )


def sample_steps(
    batch_scheduler: BatchScheduler, data: TrainingData, numbers: Iterable[int]
) -> list[SampledBatch]:
    """Batches like those of these steps, counted from 1."""
    steps = []
    for drawn in batch_scheduler.sampler.sample(
        Cursor(), map(batch_scheduler.schedules.at, numbers)
    ):
        batch = cut_batch(
            load_batch(data.examples, drawn.indices), drawn.plan, batch_scheduler.special_tokens
        )
        selected = batch.prediction_counts + data.has_pairs
        steps.append(SampledBatch(np.diff(batch.offsets), selected, drawn.plan))
    return steps


def warn_if_it_cannot_fit(setup: Setup, context: ParallelContext) -> None:
    """By its last step, when a curriculum has reached its longest examples."""
    settings, choices, device, ranks = setup.settings, setup.choices, context.device, context.nranks
    hosts = context.comm.gather(socket.gethostname())
    if context.rank or device.type not in ("cpu", "cuda"):
        return
    room, resident = hardware.memory_bytes(device), resident_bytes(device)
    if device.type == "cpu":  # where the weights already are
        room, resident = (
            room // hosts.count(hosts[0]),
            resident - 4 * setup.model.config.parameter_count,
        )
    job = bert_job(
        settings, setup.model.config, setup.data, device, choices.precision, choices.sampled_words
    )
    batch_scheduler = setup.efficiency.batch_scheduler(
        choices.global_batch_size, counts_examples=choices.counts_examples
    )
    (step,) = sample_steps(batch_scheduler, setup.data, [max(1, choices.expected_steps)])
    rows = -(-choices.global_batch_size // ranks)

    def needed(size: int) -> int:
        passes, shapes = micro_batch_shapes(
            step, ranks, -(-rows // size), padded=job.pads_attention
        )
        way = TrainFlags(size, settings.sharding, settings.gradient_compression)
        return resident + max(tensor_bytes(job, way, ranks, passes, each) for each in shapes)

    size = min(choices.micro_batch_size, rows)
    if (now := needed(size)) <= room:
        return
    smaller = (size >> power for power in range(1, size.bit_length()))
    fitting = next((each for each in smaller if needed(each) <= room), None)
    logger.warning(
        "a rank will need about %s, and has %s; %s",
        *(format_memory(now), format_memory(room)),
        f"--micro_batch_size {fitting} would fit"
        if fitting
        else "not even one row fits; try --gradient_checkpointing or --sharding fsdp",
    )
