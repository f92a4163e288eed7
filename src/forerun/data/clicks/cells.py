"""Turning cells into labels, dense features and hashed categories.

A value has the same hash in any process and any kind of file.
"""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from forerun.data.clicks.readers import CellBlock
from forerun.data.tabular import is_number

MAX_VALUES_IN_CELL = np.iinfo(np.uint16).max
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_SURE_DECIMAL_COMMA = r"^[-+−]?(\d*,(\d\d?|\d{4,})|(0|\d{4,}),\d+)([eE][-+]?\d+)?$"  # not 1,234


class Hashes(NamedTuple):
    """`counts[i]` of `values` belong to row `i`: at least one, since "missing" is a category."""

    counts: NDArray[np.uint16]
    values: NDArray[np.uint32]


def hash_of(text: str) -> int:
    return xxhash.xxh32_intdigest(unicodedata.normalize("NFC", text).encode())


def hash_column(block: CellBlock, name: str, separator: str | None) -> Hashes:
    cells = block.column(name)
    try:
        lists = cells if is_list(cells.type) else _split(_as_text(cells), separator or "\x1f")
        rows = pc.list_parent_indices(lists).to_numpy()
        distinct = _as_text(lists.flatten()).dictionary_encode()
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        fault = f"and a {cells.type} cannot be a category; see --ignored_columns"
        raise block.error(0, name, fault) from None
    # A column of integers with a gap in it comes out of pandas as 12.0.
    texts = pc.utf8_trim_whitespace(distinct.dictionary)
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)[.,]0+$", r"\1")
    for word in ("True", "False"):  # which each tool spells its own way
        texts = pc.replace_substring_regex(texts, f"(?i)^{word}$", word)
    hashes = np.fromiter(map(hash_of, texts.to_pylist()), np.uint32, len(texts))
    values = hashes[distinct.indices.to_numpy()]

    present = values != hash_of("")
    counts = np.bincount(rows[present], minlength=len(cells))
    if counts.max() > MAX_VALUES_IN_CELL:
        fault = f"with more than the limit of {MAX_VALUES_IN_CELL:,} values"
        raise block.error(int(counts.argmax()), name, fault)
    values = np.insert(values[present], np.cumsum(counts)[counts == 0], hash_of(""))
    return Hashes(np.maximum(counts, 1).astype(np.uint16), values)


def is_list(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests)


def _as_text(cells: pa.Array) -> pa.Array:
    if pa.types.is_floating(cells.type):
        # Arrow would write a long whole number with an exponent.
        whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
        integers = pc.if_else(whole, cells, None).cast(pa.int64()).cast(pa.string())
        others = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.string())
        cells = pc.coalesce(integers, others)
    if pa.types.is_boolean(cells.type):
        cells = pc.if_else(cells, "True", "False")
    return cells.cast(pa.string()).fill_null("")


def _split(cells: pa.Array, separator: str) -> pa.Array:
    """Split at the separator, and parse lists that are written as `['a', 'b']` or `[1 2]`."""
    if pc.any(pc.starts_with(cells, "[")).as_py():
        inside = pc.utf8_trim(cells, "[]'\" ")
        between = r"""['"](\s*,\s*|\s+)['"]|\s*,\s*"""
        items = pc.replace_substring_regex(inside, between, separator)
        numbers = pc.replace_substring_regex(inside, r"\s+", separator)
        items = pc.if_else(pc.match_substring_regex(cells, r"^\[[-\d\s.]*\]$"), numbers, items)
        cells = pc.if_else(pc.match_substring_regex(cells, r"(?s)^\[.*\]$"), items, cells)
    return pc.split_pattern(cells, separator)


def holds_numbers(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


class NumberReader:
    """Each file gets one reader: once it has shown a decimal comma, 1,234 is not ambiguous."""

    def __init__(self) -> None:
        self._decimal_comma = False

    def labels(self, block: CellBlock, name: str, *, required: bool) -> NDArray[np.uint8] | None:
        """Return the labels, `[rows]`, or None if some are missing and none are required."""
        values = self._read(block, name, [name])
        if not required and np.isnan(values).any():
            return None
        if len(wrong := np.flatnonzero((values != 0) & (values != 1))):
            raise block.error(int(wrong[0]), name, "but a label must be 0 or 1")
        return values.astype(np.uint8)

    def dense(self, block: CellBlock, names: Sequence[str]) -> NDArray[np.float32]:
        """Return sign(x) log(1 + |x|) as `[rows, columns]`, with 0 for a missing value."""
        values, knew_the_comma = np.empty((len(block.cells), len(names))), self._decimal_comma
        for index, name in enumerate(names):
            values[:, index] = self._read(block, name, names)
        if self._decimal_comma and not knew_the_comma:
            return self.dense(block, names)  # 1.234 in an earlier column has become ambiguous
        if len(wrong := np.argwhere(np.isinf(values))):
            row, index = wrong[0].tolist()
            raise block.error(row, names[index], _fault(str(block.cells[names[index]][row])))
        values[np.isnan(values)] = 0
        return (np.sign(values) * np.log1p(np.abs(values))).astype(np.float32)

    def _read(self, block: CellBlock, name: str, alike: Sequence[str]) -> NDArray[np.float64]:
        """Return NaN for a missing value, and infinity for one that is not a number."""
        cells = block.column(name)
        if holds_numbers(cells.type) or pa.types.is_null(cells.type):
            return _as_floats(cells)
        if not _holds_text(cells.type):
            return np.full(len(cells), np.inf)
        cells = cells.cast(pa.string())
        if not self._decimal_comma:
            with suppress(pa.ArrowInvalid):
                return _as_floats(pc.if_else(pc.equal(cells, ""), None, cells))
            self._decimal_comma = any(_shows_decimal_comma(block.column(each)) for each in alike)
        distinct = cells.fill_null("").dictionary_encode()
        values = np.array([self._parse(text) for text in distinct.dictionary.to_pylist()])
        return np.asarray(values[distinct.indices.to_numpy()])

    def _parse(self, text: str) -> float:
        text = text.strip().lower().replace("−", "-")
        if text in MISSING_WORDS:
            return np.nan
        if self._decimal_comma and not re.search(r"\.\d{3}(\D|$)", text):  # 1.234 may be 1234
            text = text.replace(",", ".")
        elif self._decimal_comma:
            return np.inf
        return float(text) if _PLAIN.fullmatch(text) else _TRUTH.get(text, np.inf)


def _holds_text(kind: pa.DataType) -> bool:
    return bool(kind in (pa.string(), pa.large_string(), pa.string_view()))


def _as_floats(cells: pa.Array) -> NDArray[np.float64]:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _shows_decimal_comma(cells: pa.Array) -> bool:
    return _holds_text(cells.type) and bool(
        pc.any(pc.match_substring_regex(cells.cast(pa.string()), _SURE_DECIMAL_COMMA)).as_py()
    )


def _fault(text: str) -> str:
    if is_number(text) and not re.search("[eE]", text):
        return "which may have a thousands separator; save the numbers without any"
    return "which is not a finite number; if it is a category, see --categorical_columns"
