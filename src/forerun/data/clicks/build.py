"""Converting click logs once. A store is named after what it was made from, and never changes."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.console.progress import progress
from forerun.data.clicks import store
from forerun.data.clicks.columns import Columns
from forerun.data.clicks.features import DistinctHashes, Features, TableIndex
from forerun.data.clicks.rows import ClickRows, positions_by_column, read_logs
from forerun.data.clicks.store import ClickStore
from forerun.data.corpus.sources import Source
from forerun.files.atomic import atomic_folder, remove_leftovers, write_json
from forerun.files.errors import UserError
from forerun.files.lock import write_lock
from forerun.files.structured import read_versioned_json
from forerun.settings.dlrm import ColumnSettings

_IDS_AT_ONCE = 1 << 21


def stores_in(parent: Path) -> list[Path]:
    return [manifest.parent for manifest in parent.glob(f"clicks-*/{store.MANIFEST}")]


def known_digests(parent: Path) -> dict[str, str]:
    """Return the digests, by stamp, of the files that the stores in `parent` were made from."""
    manifests = (folder / store.MANIFEST for folder in stores_in(parent))
    stamps = (read_versioned_json(path, store.FORMAT_VERSION)["stamps"] for path in manifests)
    return {stamp: digest for each in stamps for stamp, digest in each.items()}


def training_store(
    parent: Path, sources: Sequence[Source], columns: Columns, settings: ColumnSettings
) -> ClickStore:
    """Convert the logs, sizing the tables for their values unless the settings fix the sizes."""
    count, sizes = len(columns.categorical), settings.table_rows
    if len(sizes) not in (0, 1, count):
        raise UserError(f"--table_rows has {len(sizes)} numbers for {count} categorical columns")

    def find_features(folder: Path) -> Features:
        if sizes:
            return Features(columns, [TableIndex(rows) for rows in sizes * (count // len(sizes))])
        distinct = [DistinctHashes(settings.max_table_rows) for _ in range(count)]
        for rows in _stored_ids(folder, count):
            for hashes, positions in zip(distinct, positions_by_column(rows.counts), strict=True):
                hashes.add(rows.ids[positions])
        return Features(columns, [each.index() for each in distinct])

    return _store(parent, sources, columns, sizes or settings.max_table_rows, find_features)


def store_with_features(parent: Path, sources: Sequence[Source], features: Features) -> ClickStore:
    """Convert the logs for embedding tables that exist already."""
    return _store(parent, sources, features.columns, features.digest, lambda _: features)


def _store(
    parent: Path,
    sources: Sequence[Source],
    columns: Columns,
    tables: object,
    find_features: Callable[[Path], Features],
) -> ClickStore:
    """`tables` stands for whatever else decides the features."""
    made_from = store.FORMAT_VERSION, [each.digest for each in sources], asdict(columns), tables
    digest = xxhash.xxh3_64_hexdigest(json.dumps(made_from).encode())
    folder = parent / f"clicks-{digest}"
    with nullcontext() if folder.exists() else write_lock(folder):
        if not folder.exists():
            remove_leftovers(parent, of=folder.name)
            with atomic_folder(folder) as staging:
                figures = _write_hashed(staging, sources, columns)
                for source in sources:
                    source.refuse_or_start_anew()
                features = find_features(staging)
                features.save(staging)
                _replace_hashes(staging, features)
                stamps = {each.stamp: each.digest for each in sources}
                manifest = {"format_version": store.FORMAT_VERSION, "digest": digest, **figures}
                write_json(staging / store.MANIFEST, {**manifest, "stamps": stamps})
    return ClickStore(folder)


def _write_hashed(folder: Path, sources: Sequence[Source], columns: Columns) -> dict[str, Any]:
    count, clicks, ids = 0, 0, np.zeros(len(columns.categorical), np.int64)
    with ExitStack() as stack:
        names = store.LABELS, store.DENSE, store.COUNTS, store.IDS, store.STARTS
        files = [stack.enter_context((folder / name).open("wb")) for name in names]
        show = stack.enter_context(progress("Converting"))
        files[-1].write(bytes(8))
        for rows, done in read_logs([each.path for each in sources], columns):
            assert rows.labels is not None
            ends = ids.sum() + rows.starts[1:]
            arrays: list[NDArray[Any]] = [rows.labels, rows.dense, rows.counts, rows.ids, ends]
            for file, array in zip(files, arrays, strict=True):
                file.write(array.tobytes())
            count, clicks = count + len(rows), clicks + int(rows.labels.sum())
            ids += rows.counts.sum(axis=0, dtype=np.int64)
            show(done, f"{count:,} rows")
    return {
        "rows": count,
        "clicks": clicks,
        "dense_columns": len(columns.dense),
        "ids": ids.tolist(),
    }


def _replace_hashes(folder: Path, features: Features) -> None:
    with (folder / store.IDS).open("r+b") as file:
        for rows in _stored_ids(folder, len(features.indexes)):
            file.write(features.with_table_rows(rows).ids.tobytes())


def _stored_ids(folder: Path, columns: int) -> Iterator[ClickRows]:
    """Yield only the categorical part of what has been written."""
    starts = np.memmap(folder / store.STARTS, "<i8", "r")
    with (folder / store.COUNTS).open("rb") as counts, (folder / store.IDS).open("rb") as ids:
        first = 0
        while first < len(starts) - 1:
            end = min(int(starts.searchsorted(starts[first] + _IDS_AT_ONCE)), len(starts) - 1)
            yield ClickRows(
                labels=None,
                dense=np.empty((end - first, 0), np.float32),
                counts=np.fromfile(counts, "<u2", (end - first) * columns).reshape(-1, columns),
                ids=np.fromfile(ids, "<u4", starts[end] - starts[first]),
            )
            first = end
