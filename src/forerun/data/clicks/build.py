"""Converting click logs once. A store is named after what it was made from, and never changes."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.console.progress import progress
from forerun.data.clicks import store
from forerun.data.clicks.batches import held_out_count, latest_rows
from forerun.data.clicks.features import Features, HashCounts, TableIndex
from forerun.data.clicks.rows import ClickRows, positions_by_column, read_logs
from forerun.data.clicks.schema import Columns
from forerun.data.clicks.store import ClickStore
from forerun.data.corpus.sources import Source
from forerun.files.atomic import atomic_folder, remove_leftovers, write_json
from forerun.files.errors import UserError
from forerun.files.lock import write_lock
from forerun.files.structured import read_versioned_json
from forerun.settings.dlrm import ColumnSettings

_IDS_AT_ONCE = 1 << 21

Figures = dict[str, Any]


def stores_in(parent: Path) -> list[Path]:
    return [manifest.parent for manifest in parent.glob(f"clicks-*/{store.MANIFEST}")]


def known_digests(parent: Path) -> dict[str, str]:
    """Return the digests, by stamp, of the files that the stores in `parent` were made from."""
    manifests = (folder / store.MANIFEST for folder in stores_in(parent))
    stamps = (read_versioned_json(path, store.FORMAT_VERSION)["stamps"] for path in manifests)
    return {stamp: digest for each in stamps for stamp, digest in each.items()}


def given_table_rows(columns: Columns, settings: ColumnSettings) -> list[int]:
    """Return the size of each table if `--table_rows` fixes them, and else nothing."""
    count, sizes = len(columns.categorical), settings.table_rows
    if len(sizes) not in (0, 1, count, len(columns.tables)):
        raise UserError(f"--table_rows has {len(sizes)} numbers for {count} categorical columns")
    listed = [*sizes] * count if len(sizes) == 1 else [*sizes]
    # An hour or a weekday has so few values that hashing saves nothing, and 0 says to count them.
    return listed + [0] * (len(columns.tables) - len(listed)) if sizes else []


def training_store(
    parent: Path,
    sources: Sequence[Source],
    columns: Columns,
    settings: ColumnSettings,
    held_out_share: float = 0,
    grown_from: Features | None = None,
) -> ClickStore:
    """Convert the logs, and size the tables for their values or grow those of `grown_from`.
    An id that only the latest, held-out rows have gets no row, and is as new as in use."""
    held_out_share = held_out_share if columns.time else 0
    sizes = [] if grown_from else given_table_rows(columns, settings)
    limits = settings.max_table_rows, settings.min_id_count

    def find_features(folder: Path, figures: Figures) -> Features:
        count = held_out_count(figures["rows"], held_out_share) * figures["has_time_order"]
        times = np.memmap(folder / "times.bin", "<f8", "r") if count else np.empty(0)
        hashes = partial(_training_hashes, folder, len(columns.tables), latest_rows(times, count))
        if grown_from:
            return Features(columns, _grown(grown_from, hashes(), *limits))
        return Features(columns, _sized(sizes or [0] * len(columns.tables), hashes, *limits))

    tables = grown_from.digest if grown_from else sizes, limits, held_out_share
    return _store(parent, sources, columns, tables, find_features, grown_from)


def store_with_features(
    parent: Path, sources: Sequence[Source], features: Features, sized_by: object = None
) -> ClickStore:
    """Find or convert the logs for embedding tables that exist already. A store of the first
    format is found by its name, which holds the flag that its tables were `sized_by`."""
    digests = [each.digest for each in sources]
    for tables in (features.digest, sized_by):
        folder = parent / f"clicks-{_digest(1, sources, features.columns, tables)}"
        if folder.exists() and ClickStore(folder).features.digest == features.digest:
            return ClickStore(folder)
    for folder in sorted(stores_in(parent)):
        manifest = read_versioned_json(folder / store.MANIFEST, store.FORMAT_VERSION)
        if (manifest.get("sources"), manifest.get("features")) == (digests, features.digest):
            return ClickStore(folder)
    return _store(parent, sources, features.columns, features.digest, lambda *_: features)


def _digest(version: int, sources: Sequence[Source], columns: Columns, tables: object) -> str:
    made_from = version, [each.digest for each in sources], columns.to_json(), tables
    return xxhash.xxh3_64_hexdigest(json.dumps(made_from).encode())


def _store(
    parent: Path,
    sources: Sequence[Source],
    columns: Columns,
    tables: object,
    find_features: Callable[[Path, Figures], Features],
    grown_from: Features | None = None,
) -> ClickStore:
    """`tables` stands for whatever else decides the features."""
    digest = _digest(store.FORMAT_VERSION, sources, columns, tables)
    folder = parent / f"clicks-{digest}"
    with nullcontext() if folder.exists() else write_lock(folder):
        if not folder.exists():
            remove_leftovers(parent, of=folder.name)
            with atomic_folder(folder) as staging:
                figures = _write_hashed(staging, sources, columns)
                for source in sources:
                    source.refuse_or_start_anew()
                features = find_features(staging, figures)
                features.save(staging)
                manifest = {
                    "format_version": store.FORMAT_VERSION,
                    "digest": digest,
                    **figures,
                    **_replace_hashes(staging, features, grown_from),
                    "features": features.digest,
                    "sources": [each.digest for each in sources],
                    "stamps": {each.stamp: each.digest for each in sources},
                }
                write_json(staging / store.MANIFEST, manifest)
    return ClickStore(folder)


def _write_hashed(folder: Path, sources: Sequence[Source], columns: Columns) -> Figures:
    count, clicks, ids = 0, 0, np.zeros(len(columns.tables), np.int64)
    total_weight, untimed, earliest, latest = 0.0, 0, np.inf, -np.inf
    roles = columns.time, columns.weight, columns.user
    optional = [name for name, column in zip(store.OPTIONAL, roles, strict=True) if column]
    with ExitStack() as stack:
        names = [store.STARTS, store.LABELS, store.DENSE, store.COUNTS, store.IDS]
        names += [f"{name}.bin" for name in optional]
        files = [stack.enter_context((folder / name).open("wb")) for name in names]
        show = stack.enter_context(progress("Converting"))
        files[0].write(bytes(8))
        for rows, done in read_logs([each.path for each in sources], columns):
            assert rows.labels is not None
            ends = ids.sum() + rows.starts[1:]
            arrays: list[NDArray[Any]] = [ends, rows.labels, rows.dense, rows.counts, rows.ids]
            arrays += [getattr(rows, name) for name in optional]
            for file, array in zip(files, arrays, strict=True):
                file.write(array.tobytes())
            count, clicks = count + len(rows), clicks + int(rows.labels.sum())
            ids += rows.counts.sum(axis=0, dtype=np.int64)
            total_weight += len(rows) if rows.weights is None else rows.weights.sum(dtype=float)
            if rows.times is not None:
                timed = rows.times[np.isfinite(rows.times)]
                untimed += len(rows) - len(timed)
                earliest, latest = timed.min(initial=earliest), timed.max(initial=latest)
            show(done, f"{count:,} rows")
    return {
        "rows": count,
        "clicks": clicks,
        "dense_columns": columns.dense_width,
        "ids": ids.tolist(),
        "arrays": optional,
        "total_weight": total_weight,
        "rows_without_time": untimed,
        "has_time_order": bool(earliest < latest),
    }


TableHashes = Iterator[tuple[int, NDArray[np.uint32]]]


def _sized(
    sizes: Sequence[int], hashes: Callable[[], TableHashes], max_rows: int, min_count: int
) -> list[TableIndex]:
    """Make an index for each table. One whose size is 0 gets the rows that its values need."""
    counts = {table: HashCounts(max_rows - 1) for table, size in enumerate(sizes) if not size}
    for table, some in hashes() if counts else ():
        if table in counts and not counts[table].has_overflowed:
            counts[table].add(some)
    indexes = [TableIndex(size or max_rows) for size in sizes]
    for table, each in counts.items():
        known = each.commonest(min_count, max_rows)
        if not each.has_overflowed:
            indexes[table] = TableIndex(len(known) + 1, known)
    return indexes


def _grown(old: Features, hashes: TableHashes, max_rows: int, min_count: int) -> list[TableIndex]:
    """Add rows for the ids that have none, the commonest first if a table has too little room."""
    counts = [HashCounts(max_rows) for _ in old.indexes]
    for table, some in hashes:
        if (index := old.indexes[table]).known is not None:
            counts[table].add(some[index.rows_of(some) == index.shared_row])
    return [
        index.grown(each.commonest(min_count, max(max_rows - index.rows, 0)))
        for index, each in zip(old.indexes, counts, strict=True)
    ]


def _training_hashes(folder: Path, tables: int, held_out: NDArray[np.int64]) -> TableHashes:
    first = 0
    for rows in _stored_ids(folder, tables):
        start, stop = np.searchsorted(held_out, [first, first + len(rows)])
        if stop - start < len(rows):
            is_kept = np.ones(len(rows), bool)
            is_kept[held_out[start:stop] - first] = False
            ids = rows.ids[np.repeat(is_kept, np.diff(rows.starts))] if stop > start else rows.ids
            yield from enumerate(ids[each] for each in positions_by_column(rows.counts[is_kept]))
        first += len(rows)


def _replace_hashes(folder: Path, features: Features, grown_from: Features | None) -> Figures:
    """Return, for each table, how many of its ids fall on the shared row and on added rows."""
    old_rows = (grown_from or features).table_rows
    shared, added = [0] * len(old_rows), [0] * len(old_rows)
    with (folder / store.IDS).open("r+b") as file:
        for rows in _stored_ids(folder, len(old_rows)):
            for table, positions in enumerate(positions_by_column(rows.counts)):
                index = features.indexes[table]
                rows.ids[positions] = found = index.rows_of(rows.ids[positions])
                if index.known is not None:
                    shared[table] += int((found == index.shared_row).sum())
                    added[table] += int((found >= old_rows[table]).sum())
            file.write(rows.ids.tobytes())
    growth = {"parent_table_rows": old_rows, "ids_on_added_rows": added} if grown_from else {}
    return {"ids_on_shared_row": shared, **growth}


def _stored_ids(folder: Path, columns: int) -> Iterator[ClickRows]:
    """Yield only the categorical part of what has been written."""
    starts = np.memmap(folder / store.STARTS, "<i8", "r")
    with (folder / store.COUNTS).open("rb") as counts, (folder / store.IDS).open("rb") as ids:
        first = 0
        while columns and first < len(starts) - 1:
            end = min(int(starts.searchsorted(starts[first] + _IDS_AT_ONCE)), len(starts) - 1)
            yield ClickRows(
                labels=None,
                dense=np.empty((end - first, 0), np.float32),
                counts=np.fromfile(counts, "<u2", (end - first) * columns).reshape(-1, columns),
                ids=np.fromfile(ids, "<u4", starts[end] - starts[first]),
            )
            first = end
