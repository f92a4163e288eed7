"""Putting a rank's part of a DLRM run together, from rank 0's plan."""

import logging
from pathlib import Path
from typing import Any

from forerun.commands.handing_out import checkpoint_here
from forerun.commands.horizons import make_step_budget
from forerun.console.quantities import format_memory
from forerun.data.clicks.batches import RowSet, hold_out
from forerun.data.clicks.store import ClickStore
from forerun.distributed.context import ParallelContext
from forerun.distributed.file_sync import copy_entries
from forerun.distributed.placement import MAX_BYTES_TO_COPY, Placement, TableSpec, place
from forerun.files.errors import UserError
from forerun.models.dlrm.model import DlrmConfig
from forerun.models.tensor_files import StoredTensors
from forerun.settings.dlrm import DlrmSettings
from forerun.tasks.dlrm.choices import Choices
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.tasks.dlrm.job import stores_folder
from forerun.tasks.dlrm.memory import row_bytes, table_bytes
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.training import hardware
from forerun.training.checkpoint import manager as checkpoints
from forerun.training.checkpoint.replication import RunStorage
from forerun.training.loop import Loop
from forerun.training.optim.lr_scheduler import Trapezoid
from forerun.training.optim.step_budget import Fit
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_DECAY_SHARE = 0.5


def assemble(
    plan: dict[str, Any], asked: DlrmSettings, storage: RunStorage, context: ParallelContext
) -> Loop:
    own_paths = {"output_dir": asked.output_dir, "data_dir": asked.data_dir}
    settings = DlrmSettings.from_mapping(plan["settings"] | own_paths)
    run, comm, choices = storage.run, context.comm, Choices(**plan["choices"])
    copy_entries(comm, run.path, [run.record_file.name, run.clock_file.name])
    copy_entries(comm, folder := stores_folder(settings), plan["stores"])
    checkpoint = plan["checkpoint"] and checkpoint_here(plan, run, comm)

    stores = comm.run_and_sync(lambda: [ClickStore(folder / name) for name in plan["stores"]])
    assert stores
    training, evaluation = hold_out(stores[0], choices.held_out_rows, settings.seed)
    if settings.eval_files:
        evaluation = RowSet(stores[1], 0, len(stores[1]))
    if settings.early_stop and evaluation.clicks() in (0, len(evaluation)):
        raise UserError("--early_stop needs rows of both labels to evaluate on")
    hardware.tune_process(context.device, deterministic=settings.deterministic)
    task = ClickPrediction(
        model=placed_model(settings, stores[0], choices.global_batch_size, context),
        training=training,
        evaluation=evaluation,
        global_batch_size=choices.global_batch_size,
        seed=settings.seed,
    )
    _announce(task.model, settings.optimizer, choices)
    comm.run_and_sync(lambda: _start(task.model, settings.seed, checkpoint))
    budget = make_step_budget(
        run,
        Fit(choices.first_step, 0.0, choices.expected_steps),
        deadline_seconds=choices.deadline_seconds,
        max_steps=choices.max_steps,
        evaluated_batches=len(evaluation) / choices.global_batch_size,
    )
    schedule = Trapezoid(choices.learning_rate, budget, _DECAY_SHARE, None, choices.first_step)
    state = TrainingState.from_json(plan["state"])
    largest = max(map(task.model.placement.bytes_on, range(context.nranks)))
    return Loop(
        *(task, task.model, schedule, budget, storage, state, settings, context),
        unit="rows",
        saves_in_background=largest <= MAX_BYTES_TO_COPY,
    )


def placed_model(
    settings: DlrmSettings, store: ClickStore, batch_size: int, context: ParallelContext
) -> HybridDlrm:
    """Its weights are not set yet."""
    config = config_of(settings, store)
    room = table_bytes(config, batch_size, context)
    placement = placement_of(settings, store, config, batch_size, context.nranks, room)
    return HybridDlrm(
        config,
        placement,
        context,
        optimizer=settings.optimizer,
        table_rate_factor=settings.table_rate_factor,
        overlap=settings.overlap,
    )


def config_of(settings: DlrmSettings, store: ClickStore) -> DlrmConfig:
    return DlrmConfig(
        dense_features=len(store.features.columns.dense),
        table_rows=store.features.table_rows,
        embedding_dim=settings.embedding_dim,
        bottom_mlp=settings.bottom_mlp,
        top_mlp=settings.top_mlp,
    )


def placement_of(
    settings: DlrmSettings,
    store: ClickStore,
    config: DlrmConfig,
    batch_size: int,
    nranks: int,
    room: int,
) -> Placement:
    """`room` is the bytes that a rank has for tables, unless a flag says otherwise."""
    columns = zip(store.features.columns.categorical, config.table_rows, store.lookups, strict=True)
    gigabytes, small = settings.table_memory_gb, settings.max_replicated_rows
    if gigabytes and gigabytes * 1e9 > room:
        logger.warning(
            "--table_memory_gb is above the %s that a rank seems to have", format_memory(room)
        )
    return place(
        [TableSpec(*column) for column in columns],
        nranks,
        row_bytes=row_bytes(settings),
        rank_bytes=int(gigabytes * 1e9) if gigabytes else room,
        # Up to there, all-reducing a table's gradient sends less than its two all-to-alls.
        replicate_up_to=batch_size // nranks if small is None else small,
    )


def _announce(model: HybridDlrm, optimizer: str, choices: Choices) -> None:
    config, context = model.config, model.context
    logger.info(
        "A DLRM with %s weights in tables and %s in dense layers; %s at %g; %d rows a step; on %s.",
        *(f"{sum(config.table_rows) * config.embedding_dim:,}", f"{config.dense_parameters:,}"),
        *(optimizer, choices.learning_rate, choices.global_batch_size),
        f"{context.nranks} ranks of " * (context.nranks > 1) + context.device.type,
    )
    for line in model.placement.describe():
        logger.info("  %s", line)


def _start(model: HybridDlrm, seed: int, checkpoint: Path | None) -> None:
    if checkpoint is None:
        return model.initialize(seed)
    logger.info("Resuming from %s.", checkpoint)
    model.load_weights(StoredTensors(checkpoint / checkpoints.WEIGHTS))
    return checkpoints.restore_optimizer(checkpoint, model)
