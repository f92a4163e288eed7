"""Putting a rank's part of a run together: its task, optimizer, schedule and loop."""

import logging
from functools import partial

import torch

from forerun.commands.devices import make_execution
from forerun.commands.horizons import make_step_budget
from forerun.commands.setting_up import Setup
from forerun.data.batching.examples import EVALUATION_MASKS
from forerun.data.batching.negative_samples import NegativeSampler
from forerun.distributed.context import ParallelContext
from forerun.distributed.parallelize import (
    DDP,
    FSDP,
    DataParallel,
    SingleDevice,
    broadcast_parameters,
)
from forerun.models.heads import PretrainingModel
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.choices import Choices, row_tokens
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.checkpoint import manager as checkpoints
from forerun.training.checkpoint.replication import RunStorage
from forerun.training.loop import Loop
from forerun.training.optim.lr_scheduler import make_schedule
from forerun.training.optim.optimizers import make_optimizers
from forerun.training.optim.step_budget import Fit, StepBudget
from forerun.training.optim.updater import DenseUpdater
from forerun.training.run_folder import RunFolder
from forerun.training.xla import XlaUpdater

logger = logging.getLogger(__name__)


def assemble(setup: Setup, storage: RunStorage, context: ParallelContext) -> tuple[Loop, MaskedLM]:
    settings, choices, data, model = setup.settings, setup.choices, setup.data, setup.model
    execution = make_execution(
        settings,
        setup.inputs,
        context.device,
        precision=choices.precision,
        rows=min(choices.micro_batch_size, choices.global_batch_size),
        compile=choices.compile,
    )
    model.recompute_activations = settings.gradient_checkpointing
    execution.place(model.train())
    batch_scheduler = setup.efficiency.batch_scheduler(
        choices.global_batch_size, counts_examples=choices.counts_examples
    )
    words = data.token_counts, model.config.vocab_size, choices.sampled_words
    task = MaskedLM(
        model=model,
        parallel=_spread(model, settings, context),
        comm=context.comm,
        vocabulary=data.vocabulary,
        examples=data.examples,
        batch_scheduler=batch_scheduler,
        seed=settings.seed,
        negative_sampler=NegativeSampler(*words, settings.seed) if choices.sampled_words else None,
        evaluation=data.evaluation if settings.evaluates else None,
        token_counts=data.token_counts,
        max_seq_length=settings.max_seq_length,
        global_batch_rows=choices.global_batch_size,
        execution=execution,
    )
    updater = _updater(task, settings, choices)
    if (checkpoint := setup.checkpoint) and setup.restores_optimizer:
        context.comm.run_and_sync(lambda: checkpoints.restore_optimizer(checkpoint, updater))
    budget = _budget(storage.run, choices, task, settings)
    _announce(setup, context)
    read_every = settings.iterations_per_loop if settings.use_tpu else 1
    schedule = make_schedule(
        settings, choices.learning_rate, budget, batch_scheduler.forecast(), choices.warmup_from
    )
    loop = Loop(
        task, updater, schedule, budget, storage, setup.state, settings, context, read_every
    )
    return loop, task


def _spread(
    model: PretrainingModel, settings: TrainSettings, context: ParallelContext
) -> DataParallel:
    if context.nranks == 1:
        return SingleDevice(model)
    broadcast_parameters(model, context)
    sent_as = torch.bfloat16 if settings.gradient_compression == "bf16" else None
    if settings.sharding == "fsdp":
        return FSDP(model, list(model.layers), context, sent_as=sent_as)
    return DDP(model, context, bucket_megabytes=settings.bucket_megabytes, sent_as=sent_as)


def _updater(task: MaskedLM, settings: TrainSettings, choices: Choices) -> DenseUpdater:
    optimizers = make_optimizers(task.parameter_roles(), settings, choices.precision)
    limit = settings.max_grad_norm
    if settings.use_tpu:
        return XlaUpdater(
            task.model, optimizers, max_grad_norm=limit, read_every=settings.iterations_per_loop
        )
    scale_loss = choices.precision == "fp16"
    return DenseUpdater(
        task.model, optimizers, max_grad_norm=limit, scale_loss=scale_loss, parallel=task.parallel
    )


def _budget(
    run: RunFolder, choices: Choices, task: MaskedLM, settings: TrainSettings
) -> StepBudget:
    flops = partial(task.model.config.training_flops_per_token, task.max_seq_length)
    rows = task.evaluation.rows if task.evaluation else 0
    evaluated = rows * task.max_seq_length * flops(EVALUATION_MASKS.masked_lm_prob)
    step = choices.global_batch_size * row_tokens(settings)
    step_flops = step * flops(settings.masked_lm_prob, choices.sampled_words)
    return make_step_budget(
        run,
        Fit(choices.first_step, choices.first_progress, choices.expected_steps),
        deadline_seconds=choices.deadline_seconds,
        max_steps=choices.max_steps,
        evaluated_batches=evaluated / step_flops,
        last_step=choices.last_step,
    )


def _announce(setup: Setup, context: ParallelContext) -> None:
    settings, choices, config = setup.settings, setup.choices, setup.model.config
    ranks = f"{context.nranks} ranks{' with FSDP' * (settings.sharding == 'fsdp')} of "
    unit = "examples of up to" if choices.counts_examples else "rows of"
    unit = "packs of up to" if settings.efficiency.dynamic_batching else unit
    logger.info(
        "Recipe %s: a %s of %d layers of width %d, %s weights%s; %s at %g; %d %s %d tokens a step; "
        "%s on %s%s%s.",
        *(settings.recipe, config.model_type, config.num_hidden_layers, config.hidden_size),
        f"{sum(parameter.numel() for parameter in setup.model.parameters()):,}",
        f" from {settings.init_checkpoint}" if settings.init_checkpoint else "",
        *(settings.optimizer, choices.learning_rate, choices.global_batch_size),
        *(unit, row_tokens(settings), choices.precision),
        *(ranks * (context.nranks > 1), context.device.type),
        ", compiled" if choices.compile else "",
    )
    if settings.sampled_words and not choices.sampled_words:
        logger.warning("--sampled_words has no effect: there are only %d", config.vocab_size)
    if setup.checkpoint:
        logger.info("Resuming from %s.", setup.checkpoint)
