"""What rank 0 makes of a `dlrm` command, given what the run's folder already holds."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forerun.data.batching.sampling import Cursor
from forerun.data.clicks import build
from forerun.data.clicks.columns import format_names, infer_columns
from forerun.data.clicks.store import ClickStore
from forerun.data.corpus.sources import Source, find_sources, without_eval_files
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.dlrm.files import SavedDlrm
from forerun.settings.base import declarations
from forerun.settings.cluster import ClusterSettings
from forerun.settings.dlrm import ColumnSettings, DlrmSettings, HybridSettings, ShapeSettings
from forerun.settings.training import DeviceSettings, WatchSettings
from forerun.settings.unused_flags import report_for_run
from forerun.tasks.dlrm.choices import Choices, choose
from forerun.training import manifest as records
from forerun.training.checkpoint import manager as checkpoints
from forerun.training.manifest import Record
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_WHERE_IT_RUNS = {
    *("output_dir", "data_dir", "resume_from", "stop_after_step"),
    *declarations(ClusterSettings),
    *declarations(DeviceSettings),
    *declarations(HybridSettings),
    *declarations(WatchSettings),
}
_FIXED_BY_THE_WEIGHTS = {"optimizer", *declarations(ColumnSettings), *declarations(ShapeSettings)}
_EVALUATION = {"eval_files", "held_out_share"}


def stores_folder(settings: DlrmSettings) -> Path:
    return settings.data_dir or RunFolder(settings.output_dir).stores


class Request:
    """Making one finds the files and writes nothing."""

    def __init__(self, settings: DlrmSettings) -> None:
        self._run = run = RunFolder(settings.output_dir)
        self._asked = settings
        self._parent: Record | None = None
        self._inherited_checkpoint = None
        if settings.resume_from:
            found = records.find_parent(settings.resume_from, run, "dlrm")
            self._inherited_checkpoint, _, self._parent = found
            settings = _with_inherited(settings, self._parent)
        self._settings, folder = settings, stores_folder(settings)
        own = [run.record_file, run.stores, run.logs, *run.results, *build.stores_in(folder)]
        training, self._evaluation = (
            find_sources(patterns, exclude=own, known_digests=build.known_digests(folder))
            for patterns in (settings.train_files, settings.eval_files)
        )
        kept = without_eval_files(
            [each.path for each in training], [e.path for e in self._evaluation]
        )
        self._training = [each for each in training if each.path in kept]
        self._data = {
            "train_files": _digests(self._training),
            "eval_files": _digests(self._evaluation),
        }

    def plan(self, context: ParallelContext) -> dict[str, Any]:
        """Convert the logs and record the run, or check that it is the recorded one. The result
        is all that a rank needs to set up its part."""
        report_for_run(self._settings, self._asked, context.device.type)
        run, record = self._run, self._record_to_keep()
        own_checkpoint = run.newest_checkpoint()
        checkpoint = own_checkpoint or self._inherited_checkpoint
        is_branch = self._parent or (record and record["parent"])
        stores = self.convert(checkpoint if is_branch else None)
        state = checkpoints.read_state(checkpoint) if checkpoint else TrainingState()
        if self._parent and not own_checkpoint:
            state = self._branched(state, self._parent)
        if record is None:
            record = self._new_record(choose(self._settings, len(stores[0]), state), context)
            run.clock_file.unlink(missing_ok=True)
            run.write_record(record)
        elif record["data"] != self._data:  # files have moved, or others are evaluated on
            run.write_record({**record, "data": self._data})
        return {
            "settings": self._settings.given,
            "stores": [store.folder.name for store in stores],
            "choices": record["choices"],
            "state": asdict(state),
            "checkpoint": checkpoint,
            "is_own_checkpoint": bool(own_checkpoint),
        }

    def _record_to_keep(self) -> Record | None:
        settings, record = self._settings, records.read_record(self._run, "dlrm")
        if record is None:
            return None
        values, then = records.plain_values(settings), record["data"]
        free = {*_WHERE_IT_RUNS, *self._data, *records.free_run_settings(settings)}
        changes = records.changed_flags(record, values, _asked_for(settings), free)
        # New files to evaluate on change no weight, unless they decide when to stop.
        has_rows = settings.eval_files or record["choices"]["held_out_rows"]
        may_change = has_rows and not settings.early_stop
        for flag in ["train_files"] if may_change else self._data:
            changes += records.changed_files(flag, then[flag], self._data[flag])
        if not records.goes_on(self._run, changes):
            return None
        self._settings = records.with_recorded_defaults(record, settings, values, free)
        return record

    def convert(self, inherited: Path | None = None) -> list[ClickStore]:
        """A branch keeps its parent's tables, whatever logs it trains on."""
        settings, folder = self._settings, stores_folder(self._settings)
        unused: list[str] = []
        if inherited:
            store = build.store_with_features(folder, self._training, SavedDlrm(inherited).features)
        else:
            columns, unused = infer_columns([each.path for each in self._training], settings)
            store = build.training_store(folder, self._training, columns, settings)
        _tell_of(store, unused)
        if store.clicks in (0, len(store)):
            cause = f"every row has the label {min(store.clicks, 1)}, so there is nothing to learn"
            raise UserError(cause, self._training[0].path)
        if not self._evaluation:
            return [store]
        return [store, build.store_with_features(folder, self._evaluation, store.features)]

    def _branched(self, state: TrainingState, parent: Record) -> TrainingState:
        """The cursor means nothing among other rows, so with those a new epoch begins."""

        def order(values: Record, data: Record, holds_out: bool) -> list[object]:
            held_out = holds_out * values["held_out_share"]
            return [values["seed"], held_out, *data["train_files"].values()]

        held_out = parent["choices"]["held_out_rows"] or not parent["data"]["eval_files"]
        then = order(parent["settings"], parent["data"], bool(held_out))
        now = order(self._settings.to_dict(), self._data, not self._evaluation)
        cursor = state.cursor if then == now else Cursor()
        seen = {*parent["data"]["train_files"].values()} & {*self._data["train_files"].values()}
        if seen and cursor is not state.cursor and not self._evaluation:
            logger.warning(
                "the held-out rows are drawn anew, and the first run has trained on many of them; "
                "--eval_files gives a fair score"
            )
        return replace(state, cursor=cursor, best_step=0, best_metrics={}, setbacks=0)

    def _new_record(self, choices: Choices, context: ParallelContext) -> Record:
        values, chosen = records.plain_values(self._settings), asdict(choices)
        return {
            "command": "dlrm",
            "settings": values | {name: chosen[name] for name in chosen.keys() & values.keys()},
            "given": sorted(_asked_for(self._settings)),
            "choices": chosen,
            "data": self._data,
            **records.circumstances(self._settings, context),
        }


def _asked_for(settings: DlrmSettings) -> set[str]:
    return {name for name, value in settings.given.items() if value is not None}


def _digests(sources: Sequence[Source]) -> dict[str, str]:
    return {str(each.path.resolve()): each.digest for each in sources}


def _with_inherited(settings: DlrmSettings, parent: Record) -> DlrmSettings:
    """The parent's settings, under those that are given now."""
    old, given, now = parent["settings"], settings.given, records.plain_values(settings)
    for name in sorted(_FIXED_BY_THE_WEIGHTS & given.keys()):
        if now[name] != old[name]:
            raise records.cannot_change(name, parent)
    inherited = {name: old[name] for name in {*parent["given"]} - _WHERE_IT_RUNS}
    inherited |= {name: list(files) for name, files in parent["data"].items()}
    inherited = records.without_overridden(inherited, given, _EVALUATION, records.LIMITS)
    return DlrmSettings.from_mapping(inherited | dict(given))


def _tell_of(store: ClickStore, unused: Sequence[str]) -> None:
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
