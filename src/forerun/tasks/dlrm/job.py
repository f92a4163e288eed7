"""Training a DLRM as a job of the trainer: from click logs to an exported model."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.batches import held_out_count
from forerun.data.clicks.features import Features
from forerun.data.clicks.schema import read_schema
from forerun.data.clicks.store import ClickStore
from forerun.data.clicks.unseen import UnseenIds
from forerun.distributed.context import ParallelContext
from forerun.distributed.file_sync import copy_entries
from forerun.distributed.placement import MAX_BYTES_TO_COPY
from forerun.files.errors import UserError
from forerun.models.dlrm.files import SavedDlrm
from forerun.models.tensor_files import StoredTensors
from forerun.settings.dlrm import SCHEMA_FLAGS, DlrmSettings
from forerun.settings.unused_flags import warn_of_unused_run_flags
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.tasks.dlrm.logs import ClickLogs, shares_of, split
from forerun.tasks.dlrm.placement import placed_model
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.training.checkpoint.manager import WEIGHTS
from forerun.training.job import JobSpec, RunConfig, RunRequest
from forerun.training.manifest import (
    Choices,
    Digests,
    Manifest,
    Parent,
    Resolved,
    describe_change,
)
from forerun.training.optim.lr_scheduler import LRScheduler, Trapezoid
from forerun.training.optim.step_budget import StepBudget
from forerun.training.ranks import describe_ranks
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_ID_DROPOUT = 0.01
_ROWS_AT_ONCE = 1 << 16
_LEARNING_RATES = {"adagrad": 0.02, "sgd": 0.5}
_DECAY_SHARE = 0.5
_BATCH_SIZES = [1 << power for power in range(5, 14)]
_MIN_STEPS_PER_EPOCH = 1000
# Below this size a step's time is mostly overhead, so fewer steps are accepted to reach it.
_EFFICIENT_BATCH_SIZE, _FEWEST_STEPS_PER_EPOCH = 512, 150
_GUESSED_ROWS_PER_SECOND = 50_000


@dataclass(frozen=True, kw_only=True)
class DlrmChoices(Choices):
    held_out_rows: int
    id_dropout: float = 0.0  # A run from before it existed goes on without.


@dataclass(frozen=True, kw_only=True)
class ResolvedDlrm(Resolved):
    choices: DlrmChoices
    stores: list[str]
    """The names of the converted training logs and, if there are any, evaluation logs."""


Config = RunConfig[DlrmSettings, ResolvedDlrm]


class DlrmJob(JobSpec[DlrmSettings, ClickLogs, ResolvedDlrm]):
    command, scoring_command = "dlrm", "score"
    out_of_memory_hint = "lower --global_batch_size or --table_memory_gb"
    resolved_type = ResolvedDlrm

    def inherit(self, settings: DlrmSettings, parent: Parent) -> DlrmSettings:
        paths = {flag: list(digests) for flag, digests in parent.manifest.data.items()}
        # The parent's checkpoint has its schema, so no flag need carry that over.
        without = SCHEMA_FLAGS if settings.schema else ["time_format"]
        return parent.manifest.inherit(settings, paths, without)

    def find_inputs(self, request: RunRequest[DlrmSettings]) -> ClickLogs:
        warn_of_unused_run_flags(
            request.settings, request.user_settings, request.context.device.type
        )
        return ClickLogs(request.settings, request.run)

    def fingerprint(self, settings: DlrmSettings, inputs: ClickLogs) -> dict[str, Digests]:
        return {
            "train_files": {str(each.path.resolve()): each.digest for each in inputs.training},
            "eval_files": {str(each.path.resolve()): each.digest for each in inputs.evaluation},
        }

    def changed_inputs(
        self, manifest: Manifest, settings: DlrmSettings, inputs: ClickLogs
    ) -> list[str]:
        digests = self.fingerprint(settings, inputs)
        # New files to evaluate on change no weight, unless they decide when to stop.
        if (settings.eval_files or manifest.choices["held_out_rows"]) and not settings.early_stop:
            del digests["eval_files"]
        # To a manifest None is "not set", but for these flags it is a choice.
        turned_off = [
            describe_change(f"--{flag}", manifest.settings[flag], "None")
            for flag in ("time_column", "weight_column", "user_column")
            if getattr(settings, flag) is None and manifest.settings.get(flag)
        ]
        return manifest.changed_files(digests) + turned_off

    def prepare(self, request: RunRequest[DlrmSettings], inputs: ClickLogs) -> None:
        settings, manifest = request.settings, request.manifest
        digests = self.fingerprint(settings, inputs)
        saved = request.checkpoint or (request.run.is_finished and request.run.model)
        features = SavedDlrm(saved).features if saved else None
        if features and not request.parent:
            if settings.schema and not read_schema(settings.schema).agrees_with(features.columns):
                request.refuse_or_start_anew([f"--schema: {settings.schema} has other columns"])
            inputs.reopen(settings, features)
        else:
            inputs.convert(settings, features, request.context)
        # A branch must find the files where they are now.
        if manifest and manifest.data != digests:
            replace(manifest, data=digests).write(request.run)

    def evaluation_digest(self, request: RunRequest[DlrmSettings], inputs: ClickLogs) -> str:
        return inputs.stores[-1].folder.name  # A click store is named after its content.

    def resolve(self, request: RunRequest[DlrmSettings], inputs: ClickLogs) -> ResolvedDlrm:
        settings, digests = request.settings, self.fingerprint(request.settings, inputs)
        if request.parent and not _has_same_order(request.parent, settings, digests, inputs):
            request.state.cursor = Cursor()
        if request.manifest:
            choices = DlrmChoices(**request.manifest.choices)
        else:
            choices = choose(settings, len(inputs.stores[0]), request.state)
        names = [store.folder.name for store in inputs.stores]
        return ResolvedDlrm(choices=choices, data=digests, stores=names)

    def build(self, config: Config, context: ParallelContext) -> tuple[ClickPrediction, HybridDlrm]:
        settings, resolved, comm = config.settings, config.resolved, context.comm
        choices, folder = resolved.choices, settings.data_dir or config.run.stores
        copy_entries(comm, folder, resolved.stores)
        stores = comm.run_and_sync(lambda: [ClickStore(folder / name) for name in resolved.stores])
        assert stores
        training, evaluation = split(stores, choices.held_out_rows, settings.seed)
        if settings.early_stop and evaluation.clicks() in (0, len(evaluation)):
            raise UserError("--early_stop needs rows of both labels to evaluate on")

        model = placed_model(settings, stores[0], choices.global_batch_size, context)
        _log_model(model, settings.optimizer, choices)
        if checkpoint := config.checkpoint:
            comm.run_and_sync(lambda: _load_weights(model, checkpoint, settings.seed))
        else:
            comm.run_and_sync(lambda: model.initialize(settings.seed))
        largest_shard = max(map(model.placement.bytes_on, range(context.nranks)))
        task = ClickPrediction(
            model=model,
            training=training,
            evaluation=evaluation,
            global_batch_size=choices.global_batch_size,
            seed=settings.seed,
            id_dropout=_dropout_rates(stores[0], choices.id_dropout),
            evaluation_batches=len(evaluation) / choices.global_batch_size,
            saves_in_background=largest_shard <= MAX_BYTES_TO_COPY,
        )
        # The model is its own updater, since each layer is updated during the next forward pass.
        return task, model

    def lr_scheduler(self, config: Config, task: object, budget: StepBudget) -> LRScheduler:
        choices = config.resolved.choices
        return Trapezoid(
            choices.learning_rate, budget, _DECAY_SHARE, warmup_from=choices.first_step
        )

    def summarize(self, config: Config, task: ClickPrediction, *, finished: bool) -> dict[str, Any]:
        store, unseen = task.training.store, UnseenIds(task.training.store.features)
        for numbers in task.evaluation.in_order(_ROWS_AT_ONCE) if finished else ():
            unseen.add(task.evaluation.store, numbers)
        unseen.log("in the rows to evaluate on")
        summary = {**unseen.summary(), "shared_ids": shares_of(store, "ids_on_shared_row")}
        if new_ids := shares_of(store, "ids_on_added_rows"):
            summary["new_ids"] = new_ids
        if task.last_evaluation and finished:
            summary["calibration_bins"] = task.last_evaluation.calibration_bins
        return summary

    def export(self, config: Config, task: object, step: int, metrics: Mapping[str, float]) -> None:
        if metrics and "auc" not in metrics:
            logger.warning("the rows to evaluate on all have one label, so there is no AUC")
        elif metrics and metrics["log_loss"] > 1.1 * metrics["base_log_loss"]:
            logger.warning("the model is worse than guessing; train less, or lower --learning_rate")
        SavedDlrm(config.run.checkpoint(step)).export(config.run.model)


def choose(settings: DlrmSettings, rows: int, start: TrainingState) -> DlrmChoices:
    """In a branch, epochs and minutes count from `start`, as suits training on each day's logs."""
    held_out = 0 if settings.eval_files else held_out_count(rows, settings.held_out_share)
    rows -= held_out
    batch_size = settings.global_batch_size or _batch_size(rows)

    limits = [settings.num_train_steps] if settings.num_train_steps else []
    if settings.max_epochs or not (limits or settings.max_minutes):
        limits.append(start.step + math.ceil((settings.max_epochs or 1) * rows / batch_size))
    max_steps = min(limits, default=None)
    if max_steps is not None and max_steps <= start.step:
        raise UserError(f"--num_train_steps must be above the {start.step} that are done")
    if seconds := settings.max_minutes and 60 * settings.max_minutes:
        limits.append(start.step + max(10, round(seconds * _GUESSED_ROWS_PER_SECOND / batch_size)))
    return DlrmChoices(
        global_batch_size=batch_size,
        learning_rate=settings.learning_rate or _LEARNING_RATES[settings.optimizer],
        held_out_rows=held_out,
        id_dropout=_ID_DROPOUT if settings.id_dropout is None else settings.id_dropout,
        first_step=start.step,
        max_steps=max_steps,
        deadline_seconds=seconds and start.seconds + seconds,
        expected_steps=min(limits),
    )


def _batch_size(rows: int) -> int:
    efficient = min(_EFFICIENT_BATCH_SIZE, rows // _FEWEST_STEPS_PER_EPOCH)
    limit = max(rows // _MIN_STEPS_PER_EPOCH, efficient)
    return max((size for size in _BATCH_SIZES if size <= limit), default=_BATCH_SIZES[0])


def _load_weights(model: HybridDlrm, checkpoint: Path, seed: int) -> None:
    tables = Features.load(checkpoint).indexes
    model.load_weights(StoredTensors(checkpoint / WEIGHTS), tables, seed)


def _dropout_rates(store: ClickStore, least_share: float) -> dict[int, float]:
    """Rare ids train the shared row too, so only a table with too few of them needs dropout."""
    shares, tables = shares_of(store, "ids_on_shared_row"), store.features.columns.tables
    rates = {table: least_share - shares.get(name, 1) for table, name in enumerate(tables)}
    return {table: rate for table, rate in rates.items() if rate > 0}


def _has_same_order(
    branched: Parent, settings: DlrmSettings, digests: Mapping[str, Digests], logs: ClickLogs
) -> bool:
    """Tell whether a branch trains on its parent's rows in its parent's order."""
    parent, store = branched.manifest, logs.stores[0]
    has_same_time = Features.load(branched.checkpoint).columns.time == store.features.columns.time
    parent_holds_out = parent.choices["held_out_rows"] or not parent.data["eval_files"]
    parent_share = parent.settings["held_out_share"] if parent_holds_out else 0
    share = 0 if digests["eval_files"] else settings.held_out_share
    parent_files, files = (
        list(parent.data["train_files"].values()),
        list(digests["train_files"].values()),
    )
    before = parent.settings["seed"], parent_share, parent_files
    if before == (settings.seed, share, files) and has_same_time:
        return True
    is_later = store.has_time_order and has_same_time and share <= parent_share
    if set(parent_files) & set(files) and share and not is_later:
        logger.warning(
            "the held-out rows are drawn anew, and the first run has trained on many of them; "
            "--eval_files gives a fair score"
        )
    return False


def _log_model(model: HybridDlrm, optimizer: str, choices: DlrmChoices) -> None:
    config, tf32 = model.config, ", with TF32" if model.schedule.tf32 else ""
    cross = ""
    if config.cross_layers:
        cross = f"{config.cross_layers} cross layers of rank {config.cross_rank}, "
    logger.info(
        f"A DLRM with {cross}"
        f"{sum(config.table_rows) * config.embedding_dim:,} parameters in tables and "
        f"{config.dense_parameters:,} in dense layers; {optimizer} at {choices.learning_rate:g}; "
        f"{choices.global_batch_size} rows a step; on {describe_ranks(model.context)}{tf32}."
    )
    for line in model.placement.describe():
        logger.info("  %s", line)
