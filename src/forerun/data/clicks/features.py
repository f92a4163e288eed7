"""The columns and embedding-table indexes of a log, which are saved with its store and model.

Hashing alone makes values share rows even in a roomy table: a fifth of them at four rows a value.
So a column whose values fit gets a row for each, and only a larger one is hashed. Its rare values
share one row, which thereby learns what to say of a value that training has never seen.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from forerun.data.clicks.rows import ClickRows, positions_by_column
from forerun.data.clicks.schema import Columns
from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json

FORMAT_VERSION = 2
FEATURES, CATEGORIES = "features.json", "categories.safetensors"
_CACHED_HASHES = 4096
_LOW_HALF = np.uint64((1 << 32) - 1)

Ids = NDArray[np.uint32]


@dataclass(frozen=True)
class TableIndex:
    rows: int
    known: Ids | None = None
    """These sorted hashes have a row each, and all others share one. Without them, the table is
    hashed."""
    known_rows: Ids | None = None
    """A table that has grown lists the row of each. Otherwise they are in order, before the
    shared row."""

    @cached_property
    def shared_row(self) -> int | None:
        if self.known is None or self.known_rows is None:
            return None if self.known is None else len(self.known)
        # It is the one row that is not listed.
        return self.rows * (self.rows - 1) // 2 - int(self.known_rows.sum(dtype=np.uint64))

    def rows_of(self, hashes: Ids) -> Ids:
        if self.known is None:
            return (hashes % np.uint64(self.rows)).astype(np.uint32)
        if not len(self.known):
            return np.zeros_like(hashes)
        inverse: NDArray[np.intp] | slice = slice(None)
        if min(len(hashes), len(self.known)) > _CACHED_HASHES:  # Sorted keys search faster.
            hashes, inverse = np.unique(hashes, return_inverse=True)
        places = np.searchsorted(self.known, hashes).clip(max=len(self.known) - 1)
        found = places if self.known_rows is None else self.known_rows[places]
        rows = np.where(self.known[places] == hashes, found, self.shared_row or 0)
        return rows.astype(np.uint32)[inverse]

    def grown(self, hashes: Ids) -> "TableIndex":
        """Give these new hashes rows after the present ones, none of which moves."""
        if self.known is None or not len(hashes):
            return self
        known = np.concatenate([self.known, hashes])
        added = np.arange(self.rows, self.rows + len(hashes), dtype=np.uint32)
        rows, order = np.concatenate([self.rows_of(self.known), added]), np.argsort(known)
        return TableIndex(self.rows + len(hashes), known[order], rows[order])


class HashCounts:
    """This counts one column's hashes. Past `limit` distinct ones it keeps only the commonest."""

    def __init__(self, limit: int) -> None:
        self._limit, self.has_overflowed = limit, False
        # An entry has its hash in the high half and its count in the low, so one sort groups them.
        self._parts: list[NDArray[np.uint64]] = [np.empty(0, np.uint64)]
        self._unmerged = 0

    def add(self, hashes: Ids) -> None:
        distinct, counts = np.unique(hashes, return_counts=True)
        self._parts.append(distinct.astype(np.uint64) << 32 | counts.astype(np.uint64))
        self._unmerged += len(distinct)
        if self._unmerged > len(self._parts[0]):  # so that merging takes n log n in all
            self._merge()

    def commonest(self, min_count: int, most: int) -> Ids:
        """Return, sorted, up to `most` of the hashes that came at least `min_count` times."""
        self._merge()
        entries = self._parts[0][self._parts[0] & _LOW_HALF >= min_count]
        return (_commonest(entries, most) >> 32).astype(np.uint32)

    def _merge(self) -> None:
        if len(entries := np.sort(np.concatenate(self._parts))):
            hashes = entries >> 32
            firsts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
            counts = np.add.reduceat(entries & _LOW_HALF, firsts).clip(max=_LOW_HALF)
            entries = hashes[firsts] << 32 | counts
        self.has_overflowed |= len(entries) > self._limit
        self._parts, self._unmerged = [_commonest(entries, self._limit)], 0


def _commonest(entries: NDArray[np.uint64], most: int) -> NDArray[np.uint64]:
    if len(entries) <= most:
        return entries
    return np.sort(entries[np.argsort(entries & _LOW_HALF, kind="stable")[len(entries) - most :]])


@dataclass(frozen=True)
class Features:
    columns: Columns
    indexes: Sequence[TableIndex]
    """There is one index for each of `columns.tables`."""

    @property
    def table_rows(self) -> tuple[int, ...]:
        return tuple(index.rows for index in self.indexes)

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_64(json.dumps([self.columns.to_json(), self.table_rows]).encode())
        for index in self.indexes:
            digest.update(b"hashed" if index.known is None else index.known.tobytes())
            if index.known_rows is not None:
                digest.update(index.known_rows.tobytes())
        return digest.hexdigest()

    def with_table_rows(self, hashed: ClickRows) -> ClickRows:
        ids = np.empty_like(hashed.ids)
        for index, positions in zip(self.indexes, positions_by_column(hashed.counts), strict=True):
            ids[positions] = index.rows_of(hashed.ids[positions])
        return replace(hashed, ids=ids)

    def save(self, folder: Path) -> None:
        content = {"columns": self.columns.to_json(), "table_rows": self.table_rows}
        write_json(folder / FEATURES, {"format_version": FORMAT_VERSION, **content})
        known = {
            f"{table}{suffix}": array
            for table, index in enumerate(self.indexes)
            for suffix, array in (("", index.known), (".rows", index.known_rows))
            if array is not None
        }
        (folder / CATEGORIES).write_bytes(save(known))

    @classmethod
    def load(cls, folder: Path) -> Self:
        content = read_versioned_json(folder / FEATURES, FORMAT_VERSION)
        try:
            known = load_file(folder / CATEGORIES)
        except (SafetensorError, OSError) as error:
            raise UserError(f"is missing or damaged ({error})", folder / CATEGORIES) from None
        try:
            indexes = [
                TableIndex(int(rows), known.get(str(table)), known.get(f"{table}.rows"))
                for table, rows in enumerate(content["table_rows"])
            ]
            return cls(Columns(**content["columns"]), indexes)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"is damaged (at {error})", folder / FEATURES) from None
