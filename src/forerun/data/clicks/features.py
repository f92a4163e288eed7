"""All that turns a log's rows into a model's inputs. It is kept with the store and the model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from forerun.data.clicks.columns import Columns
from forerun.data.clicks.rows import ClickRows, places_by_column
from forerun.data.clicks.tables import TableIndex
from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json

FORMAT_VERSION = 1
FEATURES, CATEGORIES = "features.json", "categories.safetensors"


@dataclass(frozen=True)
class Features:
    columns: Columns
    indexes: Sequence[TableIndex]
    """One for each categorical column."""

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
        for index, places in zip(self.indexes, places_by_column(hashed.counts), strict=True):
            ids[places] = index.rows_of(hashed.ids[places])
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
