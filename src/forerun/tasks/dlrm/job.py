"""Training a DLRM as a job of the trainer: from click logs to an exported model."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forerun.data.batching.sampling import Cursor
from forerun.data.clicks import build
from forerun.data.clicks.batches import RowSet, hold_out
from forerun.data.clicks.columns import format_names, infer_columns
from forerun.data.clicks.store import ClickStore
from forerun.data.corpus.sources import find_sources, without_eval_files
from forerun.distributed.context import ParallelContext
from forerun.distributed.file_sync import copy_entries
from forerun.distributed.placement import MAX_BYTES_TO_COPY
from forerun.files.errors import UserError
from forerun.models.dlrm.files import SavedDlrm
from forerun.models.tensor_files import StoredTensors
from forerun.settings.dlrm import DlrmSettings
from forerun.settings.unused_flags import warn_of_unused_run_flags
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.tasks.dlrm.placement import placed_model
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.training.checkpoint.manager import WEIGHTS
from forerun.training.job import JobSpec, RunConfig, RunRequest
from forerun.training.manifest import Choices, Digests, Manifest, Parent, Resolved
from forerun.training.optim.lr_scheduler import LRScheduler, Trapezoid
from forerun.training.optim.step_budget import StepBudget
from forerun.training.ranks import describe_ranks
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_MAX_HELD_OUT_ROWS = 1_000_000
_LEARNING_RATES = {"adagrad": 0.02, "sgd": 0.5}
_DECAY_SHARE = 0.5
_BATCH_SIZES = [1 << power for power in range(5, 14)]
_MIN_STEPS_PER_EPOCH = 1000
_GUESSED_ROWS_PER_SECOND = 50_000


@dataclass(frozen=True, kw_only=True)
class DlrmChoices(Choices):
    held_out_rows: int


@dataclass(frozen=True, kw_only=True)
class ResolvedDlrm(Resolved):
    choices: DlrmChoices
    stores: list[str]
    """The names of the converted training logs and, if there are any, evaluation logs."""


class ClickLogs:
    """The logs of a run. Making this finds them, and `convert` turns them into click stores."""

    def __init__(self, settings: DlrmSettings, run: RunFolder) -> None:
        self._folder = folder = settings.data_dir or run.stores
        outputs = [run.manifest_file, run.stores, run.logs, *run.results, *build.stores_in(folder)]
        known = build.known_digests(folder)
        training = find_sources(settings.train_files, exclude=outputs, known_digests=known)
        self.evaluation = find_sources(settings.eval_files, exclude=outputs, known_digests=known)
        kept = without_eval_files(
            [each.path for each in training], [each.path for each in self.evaluation]
        )
        self.training = [each for each in training if each.path in kept]
        self.stores: list[ClickStore] = []

    def convert(self, settings: DlrmSettings, parent_checkpoint: Path | None = None) -> None:
        """A branch keeps the columns and tables of its parent, whatever logs it trains on."""
        unused: list[str] = []
        if parent_checkpoint:
            features = SavedDlrm(parent_checkpoint).features
            store = build.store_with_features(self._folder, self.training, features)
        else:
            columns, unused = infer_columns([each.path for each in self.training], settings)
            store = build.training_store(self._folder, self.training, columns, settings)
        _log_columns(store, unused)
        if store.clicks in (0, len(store)):
            cause = f"every row has the label {min(store.clicks, 1)}, so there is nothing to learn"
            raise UserError(cause, self.training[0].path)
        self.stores = [store]
        if self.evaluation:
            self.stores.append(
                build.store_with_features(self._folder, self.evaluation, store.features)
            )


Config = RunConfig[DlrmSettings, ResolvedDlrm]


class DlrmJob(JobSpec[DlrmSettings, ClickLogs, ResolvedDlrm]):
    command, scoring_command = "dlrm", "score"
    out_of_memory_hint = "lower --global_batch_size or --table_memory_gb"
    resolved_type = ResolvedDlrm

    def inherit(self, settings: DlrmSettings, parent: Parent) -> DlrmSettings:
        paths = {flag: list(digests) for flag, digests in parent.manifest.data.items()}
        return parent.manifest.inherit(settings, paths)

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
        return manifest.changed_files(digests)

    def prepare(self, request: RunRequest[DlrmSettings], inputs: ClickLogs) -> None:
        manifest, digests = request.manifest, self.fingerprint(request.settings, inputs)
        is_branch = request.parent or (manifest and manifest.parent)
        inputs.convert(request.settings, request.checkpoint if is_branch else None)
        # A branch must find the files where they are now.
        if manifest and manifest.data != digests:
            replace(manifest, data=digests).write(request.run)

    def evaluation_digest(self, request: RunRequest[DlrmSettings], inputs: ClickLogs) -> str:
        return inputs.stores[-1].folder.name  # A click store is named after its content.

    def resolve(self, request: RunRequest[DlrmSettings], inputs: ClickLogs) -> ResolvedDlrm:
        settings, digests = request.settings, self.fingerprint(request.settings, inputs)
        if request.parent and not _has_same_order(request.parent.manifest, settings, digests):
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
        training, evaluation = hold_out(stores[0], choices.held_out_rows, settings.seed)
        if settings.eval_files:
            evaluation = RowSet(stores[1], 0, len(stores[1]))
        if settings.early_stop and evaluation.clicks() in (0, len(evaluation)):
            raise UserError("--early_stop needs rows of both labels to evaluate on")

        model = placed_model(settings, stores[0], choices.global_batch_size, context)
        _log_model(model, settings.optimizer, choices)
        if checkpoint := config.checkpoint:
            comm.run_and_sync(lambda: model.load_weights(StoredTensors(checkpoint / WEIGHTS)))
        else:
            comm.run_and_sync(lambda: model.initialize(settings.seed))
        largest_shard = max(map(model.placement.bytes_on, range(context.nranks)))
        task = ClickPrediction(
            model=model,
            training=training,
            evaluation=evaluation,
            global_batch_size=choices.global_batch_size,
            seed=settings.seed,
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

    def export(self, config: Config, task: object, step: int, metrics: Mapping[str, float]) -> None:
        if metrics and "auc" not in metrics:
            logger.warning("the rows to evaluate on all have one label, so there is no AUC")
        elif metrics and metrics["log_loss"] > 1.1 * metrics["base_log_loss"]:
            logger.warning("the model is worse than guessing; train less, or lower --learning_rate")
        SavedDlrm(config.run.checkpoint(step)).export(config.run.model)


def choose(settings: DlrmSettings, rows: int, start: TrainingState) -> DlrmChoices:
    """In a branch, epochs and minutes count from `start`, as suits training on each day's logs."""
    held_out = min(int(settings.held_out_share * rows), _MAX_HELD_OUT_ROWS)
    held_out = 0 if settings.eval_files else held_out
    rows -= held_out
    small_enough = [size for size in _BATCH_SIZES if size * _MIN_STEPS_PER_EPOCH <= rows]
    batch_size = settings.global_batch_size or max(small_enough, default=_BATCH_SIZES[0])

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
        first_step=start.step,
        max_steps=max_steps,
        deadline_seconds=seconds and start.seconds + seconds,
        expected_steps=min(limits),
    )


def _has_same_order(
    parent: Manifest, settings: DlrmSettings, digests: Mapping[str, Digests]
) -> bool:
    """Tell whether a branch trains on its parent's rows in its parent's order."""
    parent_holds_out = parent.choices["held_out_rows"] or not parent.data["eval_files"]
    parent_share = parent.settings["held_out_share"] if parent_holds_out else 0
    share = 0 if digests["eval_files"] else settings.held_out_share
    parent_files, files = (
        list(parent.data["train_files"].values()),
        list(digests["train_files"].values()),
    )
    if (parent.settings["seed"], parent_share, parent_files) == (settings.seed, share, files):
        return True
    if set(parent_files) & set(files) and not digests["eval_files"]:
        logger.warning(
            "the held-out rows are drawn anew, and the first run has trained on many of them; "
            "--eval_files gives a fair score"
        )
    return False


def _log_model(model: HybridDlrm, optimizer: str, choices: DlrmChoices) -> None:
    config, tf32 = model.config, ", with TF32" if model.schedule.tf32 else ""
    logger.info(
        f"A DLRM with {sum(config.table_rows) * config.embedding_dim:,} parameters in tables and "
        f"{config.dense_parameters:,} in dense layers; {optimizer} at {choices.learning_rate:g}; "
        f"{choices.global_batch_size} rows a step; on {describe_ranks(model.context)}{tf32}."
    )
    for line in model.placement.describe():
        logger.info("  %s", line)


def _log_columns(store: ClickStore, unused: Sequence[str]) -> None:
    columns = store.features.columns
    categorical = [
        f"{name} ({lookups:.1f} values a row)" if lookups > 1 else name
        for name, lookups in zip(columns.categorical, store.lookups, strict=True)
    ]
    logger.info("%s rows, %.1f%% clicks.", f"{len(store):,}", 100 * store.clicks / len(store))
    logger.info("  label: %s", columns.label)
    logger.info("  dense: %s", format_names(columns.dense))
    logger.info("  categorical: %s", format_names(categorical))
    if unused:
        logger.info("  not used: %s", format_names(unused))
