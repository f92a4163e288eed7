"""The columns and embedding-table indexes of a log, which are saved with its store and model.

Hashing alone makes values share rows even in a roomy table: a fifth of them at four rows a value.
So a column whose values fit gets a row for each, and only a larger one is hashed.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from forerun.data.clicks.columns import Columns
from forerun.data.clicks.rows import ClickRows, positions_by_column
from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json

FORMAT_VERSION = 1
FEATURES, CATEGORIES = "features.json", "categories.safetensors"


Ids = NDArray[np.uint32]


@dataclass(frozen=True)
class TableIndex:
    rows: int
    known: Ids | None = None
    """These sorted hashes have a row each, and all others share the last row."""

    def rows_of(self, hashes: Ids) -> Ids:
        if self.known is None:
            return (hashes % np.uint64(self.rows)).astype(np.uint32)
        distinct, inverse = np.unique(hashes, return_inverse=True)  # sorted keys search faster
        found = np.searchsorted(self.known, distinct)
        found[self.known.take(found, mode="clip") != distinct] = len(self.known)
        return found.astype(np.uint32)[inverse]


class DistinctHashes:
    """This collects one column's hashes, and gives up once they need more than `max_rows`."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._parts: list[Ids] | None = [np.empty(0, np.uint32)]
        self._unmerged = 0

    def add(self, hashes: Ids) -> None:
        if self._parts is not None:
            self._parts.append(hashes)
            self._unmerged += len(hashes)
            if self._unmerged > len(self._parts[0]):  # so that merging takes n log n in all
                self._merge()

    def index(self) -> TableIndex:
        self._merge()
        if self._parts is None:
            return TableIndex(self._max_rows)
        return TableIndex(len(self._parts[0]) + 1, self._parts[0])

    def _merge(self) -> None:
        if self._parts is not None:
            hashes = np.sort(np.concatenate(self._parts))
            distinct = hashes[np.append(True, hashes[1:] != hashes[:-1])]
            self._parts = [distinct] if len(distinct) < self._max_rows else None
            self._unmerged = 0


@dataclass(frozen=True)
class Features:
    columns: Columns
    indexes: Sequence[TableIndex]
    """There is one index for each categorical column."""

    @property
    def table_rows(self) -> tuple[int, ...]:
        return tuple(index.rows for index in self.indexes)

    @property
    def digest(self) -> str:
        digest = xxhash.xxh3_64(json.dumps([asdict(self.columns), self.table_rows]).encode())
        for index in self.indexes:
            digest.update(b"hashed" if index.known is None else index.known.tobytes())
        return digest.hexdigest()

    def with_table_rows(self, hashed: ClickRows) -> ClickRows:
        ids = np.empty_like(hashed.ids)
        for index, positions in zip(self.indexes, positions_by_column(hashed.counts), strict=True):
            ids[positions] = index.rows_of(hashed.ids[positions])
        return replace(hashed, ids=ids)

    def save(self, folder: Path) -> None:
        content = {"columns": asdict(self.columns), "table_rows": self.table_rows}
        write_json(folder / FEATURES, {"format_version": FORMAT_VERSION, **content})
        known = {
            str(i): each.known for i, each in enumerate(self.indexes) if each.known is not None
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
            sizes = enumerate(content["table_rows"])
            indexes = [TableIndex(int(rows), known.get(str(table))) for table, rows in sizes]
            return cls(Columns(**content["columns"]), indexes)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"is damaged (at {error})", folder / FEATURES) from None
