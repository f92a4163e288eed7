"""Which column is the label, and which are dense or categorical: as named, or by inference."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from forerun.data.clicks.cells import MISSING_WORDS, holds_numbers, is_list
from forerun.data.clicks.readers import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    CellBlock,
    DelimitedLog,
    LogFile,
    ParquetLog,
)
from forerun.data.tabular import NoRowsError, is_number, is_parquet, matching_columns
from forerun.files.errors import UserError, suggestion
from forerun.settings.dlrm import ColumnSettings

MAX_COLUMNS = 4096
_USUAL_LABELS = ("label", "click", "clicked", "is_click", "is_clicked", "target", "y")
_NAME_OF_AN_ID = re.compile(
    r"(?i:(^|[\W_])ids?$|^id[\W_])|[a-z]I[dD]s?$|(?i:^(u|user|item|ad|movie|product)ids?$)"
)
_INDEX_COLUMN = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # as pandas leaves one behind


@dataclass(frozen=True)
class Columns:
    label: str
    dense: Sequence[str]
    categorical: Sequence[str]
    value_separator: str | None

    @property
    def names(self) -> list[str]:
        return [self.label, *self.dense, *self.categorical]


def open_log(path: Path, expected: Sequence[str]) -> LogFile:
    log = ParquetLog(path) if is_parquet(path) else DelimitedLog(path, expected)
    if len(log.names) > MAX_COLUMNS:
        cause = f"has {len(log.names):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise UserError(cause, path, log.header_line)
    return log


def find_column(log: LogFile, name: str) -> str | None:
    """Return how this file spells the name, if it has such a column."""
    found = matching_columns(log.names, name)
    if len(found) > 1:
        raise UserError(f"has {len(found)} columns named {name!r}", log.path, log.header_line)
    return log.names[found[0]] if found else None


def require_column(log: LogFile, name: str) -> str:
    if (found := find_column(log, name)) is None:
        hint = suggestion(name, log.names) or f"; it has {format_names(log.names)}"
        raise UserError(f"has no column {name!r}{hint}", log.path, log.header_line)
    return found


def format_names(names: Sequence[str], most: int = 30) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name[:40] for name in names[:most]) + more or "none"


def infer_columns(paths: Sequence[Path], settings: ColumnSettings) -> tuple[Columns, list[str]]:
    """Choose the columns from the first file that has rows."""
    for path in paths[:-1]:
        with suppress(NoRowsError):
            return choose_columns(path, settings)
    return choose_columns(paths[-1], settings)


def choose_columns(path: Path, settings: ColumnSettings) -> tuple[Columns, list[str]]:
    """Return the chosen columns and the unused ones. Dense or categorical columns that the
    settings do not list are inferred from the file's first block."""
    labels = [settings.label_column] if settings.label_column else _USUAL_LABELS
    named = settings.dense_columns, settings.categorical_columns, settings.ignored_columns
    log = open_log(path, [*labels, *(name for group in named for name in group or ())])
    dense = [require_column(log, name) for name in settings.dense_columns or ()]
    categorical = [require_column(log, name) for name in settings.categorical_columns or ()]
    ignored = [require_column(log, name) for name in settings.ignored_columns or ()]
    label = require_column(log, settings.label_column) if settings.label_column else None
    taken = {*dense, *categorical, *ignored}
    rest = [name for name in log.names if name not in taken and not _INDEX_COLUMN.fullmatch(name)]
    if None in named[:2] or label is None:
        sample = next(
            log.blocks([require_column(log, name) for name in rest] or log.names[:1]), None
        )
        if sample is None:
            raise NoRowsError("has no rows", path)
        label = label or _find_label(log, sample, rest)
        for name in (name for name in rest if name != label):
            is_dense = _looks_dense(sample, name, settings.value_separator)
            if is_dense and settings.dense_columns is None:
                dense.append(name)
            elif not is_dense and settings.categorical_columns is None:
                categorical.append(name)
    if not categorical:
        cause = "has no column that looks categorical; name some with --categorical_columns"
        raise UserError(cause, path, log.header_line)
    columns = Columns(label, dense, categorical, settings.value_separator)
    return columns, [name for name in log.names if name and name not in columns.names]


def _find_label(log: LogFile, sample: CellBlock, names: Sequence[str]) -> str:
    for usual in _USUAL_LABELS:
        if (name := find_column(log, usual)) in names:
            return str(name)
    binary = [name for name in names if _distinct(sample, name) in ({"0", "1"}, {"false", "true"})]
    if len(binary) != 1:
        cause = f"has no column 'label' (found {format_names(log.names)})"
        raise UserError(f"{cause}; name one with --label_column", log.path, log.header_line)
    return binary[0]


def _looks_dense(sample: CellBlock, name: str, separator: str | None) -> bool:
    """Mostly numbers is enough, so that a stray word is an error and not a thousand categories."""
    if set(sample.cells.column_names) >= {*CRITEO_DENSE, *CRITEO_CATEGORICAL}:
        return name not in CRITEO_CATEGORICAL
    kind = sample.cells[name].type
    if _NAME_OF_AN_ID.search(name) or is_list(kind) or pa.types.is_dictionary(kind):
        return False
    values = _distinct(sample, name)
    if values and values <= {"false", "true"}:
        return True
    if any((separator and separator in value) or re.fullmatch(r"0\d+", value) for value in values):
        return False
    return holds_numbers(kind) or 2 * sum(map(is_number, values)) > len(values)


def _distinct(sample: CellBlock, name: str) -> set[str]:
    cells = sample.column(name)
    values = [] if pa.types.is_nested(cells.type) else cells.unique().to_pylist()
    return {str(value).lower() for value in values} - {*MISSING_WORDS}
