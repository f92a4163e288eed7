"""From raw feature values in memory to a DLRM's inputs, by the same code that reads a log."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import add
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from forerun.data.clicks.cells import NO_SEPARATOR, NumberReader, as_lists
from forerun.data.clicks.features import FEATURES, Features
from forerun.data.clicks.readers import CellBlock
from forerun.data.clicks.rows import encode_block, positions_by_column
from forerun.data.tabular import fold_name
from forerun.files.errors import UserError
from forerun.files.hub import ModelFiles

RawRow = Mapping[str, object]


def model_folder(model: str | os.PathLike[str]) -> Path:
    folder = ModelFiles(Path(model).expanduser().absolute()).folder
    if not (folder and (folder / FEATURES).exists()):
        raise UserError("holds no DLRM; `forerun dlrm` trains one", folder or model)
    return folder


class ClickEncoder:
    """This needs no torch, so it can stand in front of an ONNX model."""

    def __init__(self, model: str | os.PathLike[str] | Features) -> None:
        self._features = (
            model if isinstance(model, Features) else Features.load(model_folder(model))
        )
        self.columns = self._features.columns.inputs
        """The keys that a row must have."""

    def __call__(
        self, rows: RawRow | Sequence[RawRow], *, first_row: int = 1
    ) -> dict[str, NDArray[Any]]:
        """Return `dense` as `[rows, dense features]`, and for each table `ids_N` as
        `[rows, values]`, padded with -1. A missing value is None, and several are a list."""
        rows, columns = [rows] if isinstance(rows, Mapping) else rows, self._features.columns
        if not len(rows):
            raise UserError("there are no rows to encode")
        cells = [self._cells(rows, name, first_row) for name in self.columns]
        block = CellBlock(None, pa.table(cells, self.columns), partial(add, first_row), False, 0)
        hashed = encode_block(block, columns, {name: name for name in self.columns}, NumberReader())
        arrays: dict[str, NDArray[Any]] = {"dense": hashed.dense}
        for table, positions in enumerate(positions_by_column(hashed.counts)):
            counts = hashed.counts[:, table, None]
            arrays[f"ids_{table}"] = ids = np.full((len(rows), counts.max()), -1, np.int64)
            table_rows = self._features.indexes[table].rows_of(hashed.ids[positions])
            ids[np.arange(ids.shape[1]) < counts] = table_rows
        return arrays

    def _cells(self, rows: Sequence[RawRow], name: str, first_row: int) -> pa.Array:
        try:
            values = [row[name] for row in rows]
        except (KeyError, TypeError):
            values = [_value(row, name, number) for number, row in enumerate(rows, first_row)]
        separator = self._features.columns.separator_of(name)
        if name in self._features.columns.categorical and separator:
            texts = [_as_cell(value, separator) for value in values]
            lists = [at for at, text in enumerate(texts) if NO_SEPARATOR in text]
            return _as_lists(texts, lists, separator) if lists else pa.array(texts, pa.string())
        return pa.array([_as_cell(value, NO_SEPARATOR) for value in values], pa.string())


def _value(row: object, name: str, number: int) -> object:
    if not isinstance(row, Mapping):
        raise UserError(f"row {number} is a {type(row).__name__}, and must map columns to values")
    for key in (name, *row):
        if key in row and fold_name(str(key)) == fold_name(name):
            return row[key]
    raise UserError(f"row {number} has no {name!r}; give None for a missing value")


def _as_lists(texts: list[str], whole_items: list[int], separator: str) -> pa.Array:
    """Split the cells here, since the rows `whole_items` have items that must not be split."""
    lists = as_lists(pa.array(texts, pa.string()), separator).to_pylist()
    for at in whole_items:
        lists[at] = texts[at].split(NO_SEPARATOR)
    return pa.array(lists, pa.list_(pa.string()))


def _as_cell(value: object, separator: str) -> str:
    """Spell a value as a CSV file would."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, int):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float | np.floating):
        is_whole = abs(float(value)) < 2**63 and float(value).is_integer()
        return "" if np.isnan(value) else str(int(value) if is_whole else value)
    if isinstance(value, Iterable) and getattr(value, "ndim", 1) == 0:  # a tensor's element
        return _as_cell(cast(Any, value).item(), separator)
    if isinstance(value, Iterable):
        items = [_as_cell(item, separator) for item in value]
        text = "".join(items)  # An item such as [PAD] would be read as a list that is written out.
        is_ambiguous = separator != NO_SEPARATOR and (separator in text or text.startswith("["))
        return NO_SEPARATOR.join([*items, ""]) if is_ambiguous else separator.join(items)
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)
