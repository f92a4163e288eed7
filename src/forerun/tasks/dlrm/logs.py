"""A run's click logs: finding them, choosing their columns, converting them, and saying so."""

import logging
from collections.abc import Sequence
from pathlib import Path

from forerun.data.clicks import build
from forerun.data.clicks.batches import RowSet, hold_out, hold_out_latest
from forerun.data.clicks.columns import infer_columns
from forerun.data.clicks.features import Features
from forerun.data.clicks.logs import format_names
from forerun.data.clicks.schema import Columns, write_schema
from forerun.data.clicks.store import ClickStore
from forerun.data.clicks.unseen import format_shares
from forerun.data.corpus.sources import find_sources, without_eval_files
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.settings.dlrm import DlrmSettings
from forerun.tasks.dlrm.placement import check_fit
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

SCHEMA = "schema.yaml"


class ClickLogs:
    """Making this finds the logs. `convert` or `reopen` then gives their click stores."""

    def __init__(self, settings: DlrmSettings, run: RunFolder) -> None:
        self._folder = folder = settings.data_dir or run.stores
        self._schema_file = run.path / SCHEMA
        outputs = [run.manifest_file, run.stores, run.logs, *run.results, *build.stores_in(folder)]
        outputs += filter(None, (self._schema_file, settings.schema))
        known = build.known_digests(folder)
        training = find_sources(settings.train_files, exclude=outputs, known_digests=known)
        self.evaluation = find_sources(settings.eval_files, exclude=outputs, known_digests=known)
        kept = without_eval_files(
            [each.path for each in training], [each.path for each in self.evaluation]
        )
        self.training = [each for each in training if each.path in kept]
        self.stores: list[ClickStore] = []

    def convert(
        self,
        settings: DlrmSettings,
        parent: Features | None = None,
        context: ParallelContext | None = None,
    ) -> None:
        """Convert the logs for a new model, or for a branch, whose `parent`'s tables grow.
        With a `context` they are for a run on it, and not for a plan."""
        paths = [each.path for each in self.training]
        columns, unused = infer_columns(paths, settings, parent.columns if parent else None)
        _log_columns(columns, unused)
        if context:
            # This comes first, since it is most wanted when a wrong guess stops the conversion.
            if not (settings.schema and settings.schema.resolve() == self._schema_file.resolve()):
                write_schema(self._schema_file, columns, unused)
            sizes = parent.table_rows if parent else build.given_table_rows(columns, settings)
            least_rows = [max(rows, 1) for rows in sizes or [0] * len(columns.tables)]
            check_fit(settings, columns, least_rows, context)
        _warn_of_guesses(columns, self._schema_file if context else None)
        share = 0 if self.evaluation else settings.held_out_share
        store = build.training_store(self._folder, self.training, columns, settings, share, parent)
        self._use(store)
        if parent:
            _log_growth(store, settings.max_table_rows)

    def reopen(self, settings: DlrmSettings, features: Features) -> None:
        """A run under way keeps the columns and tables that it began with."""
        _log_columns(features.columns, [])
        sized_by = settings.table_rows or settings.max_table_rows
        self._use(build.store_with_features(self._folder, self.training, features, sized_by))

    def _use(self, store: ClickStore) -> None:
        logger.info("%s rows, %.1f%% clicks.", f"{len(store):,}", 100 * store.clicks / len(store))
        tables = zip(store.features.columns.tables, store.lookups, strict=True)
        if several := [f"{name} {lookups:.1f}" for name, lookups in tables if lookups > 1]:
            logger.info("  values a row: %s", format_names(several))
        if shared := format_shares(shares_of(store, "ids_on_shared_row")):
            logger.info("  rare or only held out, and so on a shared row: %s", shared)
        if untimed := store.manifest.get("rows_without_time"):
            logger.warning("%s rows have no time, and count as the earliest", f"{untimed:,}")
        if store.clicks in (0, len(store)):
            cause = f"every row has the label {min(store.clicks, 1)}, so there is nothing to learn"
            raise UserError(cause, self.training[0].path)
        if not store.mean_weight:
            raise UserError("every row has the weight 0", self.training[0].path)
        self.stores = [store]
        if self.evaluation:
            self.stores.append(
                build.store_with_features(self._folder, self.evaluation, store.features)
            )


def split(stores: Sequence[ClickStore], held_out: int, seed: int) -> tuple[RowSet, RowSet]:
    """Return the rows to train on and those to evaluate on."""
    store, time = stores[0], stores[0].features.columns.time
    if held_out and store.has_time_order:
        logger.info("The latest %s rows by %s are held out.", f"{held_out:,}", time)
        return hold_out_latest(store, held_out)
    if held_out:
        why = f"all have the same {time}" if time else "there is no --time_column"
        logger.info("%s rows are held out at random, since %s.", f"{held_out:,}", why)
    training, evaluation = hold_out(store, held_out, seed)
    return training, RowSet(stores[1], 0, len(stores[1])) if stores[1:] else evaluation


def shares_of(store: ClickStore, figure: str) -> dict[str, float]:
    """Give one of the store's counts of ids as a share of each table's. An old store has none."""
    counts = zip(store.manifest.get(figure, ()), store.manifest["ids"], strict=False)
    tables = zip(store.features.columns.tables, store.features.indexes, counts, strict=False)
    return {name: some / total for name, index, (some, total) in tables if index.known is not None}


def _log_columns(columns: Columns, unused: Sequence[str]) -> None:
    def described(name: str, *remarks: object) -> str:
        return f"{name} ({', '.join(map(str, filter(None, remarks)))})" if any(remarks) else name

    threshold, widths = columns.label_threshold, columns.vectors
    separators = {name: f"split at {each!r}" for name, each in columns.separators.items() if each}
    tables = zip(columns.tables, columns.mean_pooled, strict=True)
    parts = {
        "label": [described(columns.label, threshold is not None and f"1 from {threshold:g}")],
        "time": columns.time and [described(columns.time, columns.time_format)],
        "weight": columns.weight and [columns.weight],
        "user": columns.user and [columns.user],
        "dense": [described(n, n in widths and f"{widths[n]} numbers") for n in columns.dense],
        "categorical": [described(n, separators.get(n), mean and "mean") for n, mean in tables],
        "not used": unused,
    }
    logger.info("Columns:")
    for part, names in parts.items():
        if names or part == "dense":
            logger.info("  %s: %s", part, format_names(names or []))


def _warn_of_guesses(columns: Columns, schema_file: Path | None) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in columns.guesses.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        logger.warning("a guess about %s: %s", format_names(names), reason)
    if by_reason and schema_file:
        logger.info("To correct one, edit %s and give it to a new run as --schema.", schema_file)


def _log_growth(store: ClickStore, max_rows: int) -> None:
    shares, features = shares_of(store, "ids_on_added_rows"), store.features
    sizes = features.columns.tables, store.manifest["parent_table_rows"], features.table_rows
    for name, before, after in zip(*sizes, strict=True):
        if after > before:
            added = f"{after - before:,} new ids, {shares[name]:.1%} of those in these logs"
            logger.info("  %s grows to %s rows: %s", name, f"{after:,}", added)
        if name in shares and after >= max_rows:
            logger.warning("%s is full, so further ids share a row; raise --max_table_rows", name)
