"""Reading libsvm's, libFM's and libffm's lines, `label [field:]index:value ...`, as named columns.

| column | holds |
|---|---|
| `field_N` | the indexes of libffm's field N or, if all rows are as long, the Nth index of a row |
| `features` | all of a row's indexes, where rows have no such fields |
| `value_N` | the value at index N, for the indexes whose values are not all 1 |
"""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forerun.data.clicks.readers import MAX_ROW_CHARACTERS, CellBlock
from forerun.data.tabular import NoRowsError
from forerun.files.errors import UserError
from forerun.files.text import TextFile, whole_lines

logger = logging.getLogger(__name__)

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_ENTRY = rf"^(?:(?P<field>\d{{1,9}}):)?(?P<index>\d{{1,18}}):(?P<value>{_NUMBER})$"
_LINE = re.compile(rf"\s*({_NUMBER}\s+)?(qid:\d+\s+)?((\d+:)?\d+:{_NUMBER}(\s+|$))++(#.*)?")
_COLUMN = re.compile(r"features|(field|value)_\d{1,18}")
_MAX_FIELDS, _MAX_VALUES = 256, 2048
_CHUNK, _CELLS_AT_ONCE = 1 << 20, 1 << 22


def looks_like_libsvm(head: str) -> bool:
    """A comment, or a row that has only its label, says nothing either way."""
    lines = [line.strip() for line in head.split("\n", 50)[:50]]
    lines = [line for line in lines if not re.fullmatch(rf"|#.*|{_NUMBER}", line[:100])]
    return 2 * sum(bool(_LINE.fullmatch(line[:MAX_ROW_CHARACTERS])) for line in lines) > len(lines)


class _Entries(NamedTuple):
    lines: NDArray[np.int64]
    labels: pa.Array
    """These two are `[rows]`, and the others `[entries]`."""
    rows: NDArray[np.int64]
    fields: NDArray[np.int64]
    indexes: NDArray[np.int64]
    values: NDArray[np.float64]
    names_fields: bool

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.bincount(self.rows, minlength=len(self.lines))


class LibsvmLog:
    header_line: int | None = None

    def __init__(self, path: Path, file: TextFile, expected: Collection[str]) -> None:
        """The first rows suggest the columns. Any that is `expected` is there too, since a sparse
        file need not mention an index for its value to be 0."""
        self.path, self._file = path, file
        if (first := next(self._entries(), None)) is None:
            raise NoRowsError("has no rows", path)
        self._length = int(first.lengths[0])
        is_regular = (first.lengths == self._length).all() and self._length <= _MAX_FIELDS
        has_fields = first.names_fields or is_regular
        valued = np.unique(first.indexes[first.values != 1])
        valued = valued[: len(valued) * (len(valued) <= _MAX_VALUES)]
        fields = np.unique(first.fields[has_fields & ~np.isin(first.indexes, valued)])
        names = ["label"] if pc.any(pc.not_equal(first.labels, "")).as_py() else []
        names += [f"value_{index}" for index in valued]
        names += [f"field_{field}" for field in fields] or ["features"]
        names += filter(_COLUMN.fullmatch, expected)
        self.names = list(dict.fromkeys(names))

    def blocks(self, names: Sequence[str], *, keep_empty_rows: bool = False) -> Iterator[CellBlock]:
        valued = [int(name[6:]) for name in names if name.startswith("value_")]
        fields = [int(name[6:]) for name in names if name.startswith("field_")]
        lost = 0
        for entries in self._entries(max_rows=_CELLS_AT_ONCE // len(names)):
            if fields and not entries.names_fields:
                self._require_fields(entries, max(fields))
            is_category = np.isin(entries.fields, fields) | ("features" in names)
            lost += (is_category & (entries.values != 1) & ~np.isin(entries.indexes, valued)).sum()
            cells = pa.table([_column(entries, name) for name in names], list(names))
            yield CellBlock(self.path, cells, entries.lines.item, True, self._file.bytes_read)
        if lost:
            message = "%s: %d values other than 1 are read as 1, since their indexes are categories"
            logger.warning(message, self.path, lost)

    def _require_fields(self, entries: _Entries, last_field: int) -> None:
        """A field is a place in the row, so a row of another length would shift the fields."""
        length = max(self._length, last_field)
        if len(wrong := np.flatnonzero(entries.lengths != length)):
            cause = (
                f"the row has {entries.lengths[wrong[0]]} entries where {length} are expected, one "
                "for each field; for rows of any length, train with --categorical_columns features"
            )
            raise UserError(cause, self.path, int(entries.lines[wrong[0]]))

    def _entries(self, max_rows: int = _CELLS_AT_ONCE) -> Iterator[_Entries]:
        # A short chunk is the last. With a line end, its last row is in the same block as the rest.
        chunks = (f"{c}\n" if len(c) < _CHUNK else c for c in self._file.chunks(_CHUNK))
        for text, first_line in whole_lines(chunks, MAX_ROW_CHARACTERS, self.path):
            lines = pc.replace_substring_regex(pa.array(text.split("\n")), r"#.*|\sqid:\d+", "")
            lines = pc.utf8_trim_whitespace(lines)
            filled = np.flatnonzero(pc.not_equal(lines, "").to_numpy(zero_copy_only=False))
            for start in range(0, len(filled), max_rows):
                some = filled[start : start + max_rows]
                yield self._parse(lines.take(some), some + first_line)

    def _parse(self, lines: pa.Array, numbers: NDArray[np.int64]) -> _Entries:
        split = pc.utf8_split_whitespace(lines)
        words, rows = split.flatten(), pc.list_parent_indices(split).to_numpy()
        firsts = pc.list_element(split, 0)
        is_labelled = pc.invert(pc.match_substring(firsts, ":"))
        is_entry = np.ones(len(words), bool)
        is_entry[split.offsets.to_numpy()[:-1]] = ~is_labelled.to_numpy(zero_copy_only=False)
        words, rows = words.filter(is_entry), rows[is_entry]
        parts = pc.extract_regex(words, _ENTRY)
        if parts.null_count:
            at = pc.index(parts.is_null(), True).as_py()
            cause = f"{words[at].as_py()[:40]!r} is neither index:value nor field:index:value"
            raise UserError(cause, self.path, int(numbers[rows[at]]))

        def part(name: str, kind: pa.DataType) -> NDArray[Any]:
            return np.asarray(parts.field(name).cast(kind))

        names_fields = bool(len(words) and pc.all(pc.not_equal(parts.field("field"), "")).as_py())
        places = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
        return _Entries(
            lines=numbers,
            labels=pc.if_else(is_labelled, firsts, ""),
            rows=rows,
            fields=part("field", pa.int64()) if names_fields else places,
            indexes=part("index", pa.int64()),
            values=part("value", pa.float64()),
            names_fields=names_fields,
        )


def _column(entries: _Entries, name: str) -> pa.Array:
    kind, _, number = name.partition("_")
    if kind == "label":
        return entries.labels
    if kind == "value":
        at = entries.indexes == int(number)
        sums = np.bincount(entries.rows[at], entries.values[at], len(entries.lines))
        return pa.array(sums, pa.float64())
    at = (entries.values != 0) & (kind == "features" or entries.fields == int(number))
    offsets = np.searchsorted(entries.rows[at], np.arange(len(entries.lines) + 1))
    return pa.LargeListArray.from_arrays(offsets, entries.indexes[at])
