"""Turning cells into labels, dense features and hashed categories.

A value has the same hash in any process and any kind of file.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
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
UNLABELLED = 255
NO_SEPARATOR = "\x1f"
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
_FEW_ROWS = 1024
_MAX_WEIGHT = 1e30
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_SURE_DECIMAL_COMMA = r"^[-+−]?(\d*,(\d\d?|\d{4,})|(0|\d{4,}),\d+)([eE][-+]?\d+)?$"  # not 1,234


class Hashes(NamedTuple):
    """`counts[i]` of `values` belong to row `i`: at least one, since "missing" is a category."""

    counts: NDArray[np.uint16]
    values: NDArray[np.uint32]


def hash_of(text: str) -> int:
    return xxhash.xxh32_intdigest(unicodedata.normalize("NFC", text).encode())


def hash_columns(block: CellBlock, separators: Mapping[str, str | None]) -> list[Hashes]:
    """Hash each column, split at its separator. For a few rows the fixed cost of Arrow's calls is
    nearly all the work, so there the columns go through them together."""
    rows = len(block.cells)
    if rows > _FEW_ROWS or not all(_holds_text(block.cells[name].type) for name in separators):
        return [hash_column(block, name, separator) for name, separator in separators.items()]
    hashed = {}
    for separator in set(separators.values()):
        names = [name for name in separators if separators[name] == separator]
        cells = pa.concat_arrays([block.column(name).cast(pa.string()) for name in names])
        counts, values = _hash_lists(as_lists(cells, separator))
        parts = np.split(values, counts.cumsum()[rows - 1 :: rows])
        for index, name in enumerate(names):
            hashed[name] = _within_limit(block, name, counts[index * rows :][:rows], parts[index])
    return [hashed[name] for name in separators]


def hash_column(block: CellBlock, name: str, separator: str | None) -> Hashes:
    cells = block.column(name)
    try:
        return _within_limit(block, name, *_hash_lists(as_lists(cells, separator)))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        fault = f"and a {cells.type} cannot be a category; see --ignored_columns"
        raise block.error(0, name, fault) from None


def _within_limit(
    block: CellBlock, name: str, counts: NDArray[np.int64], values: NDArray[np.uint32]
) -> Hashes:
    if counts.max() > MAX_VALUES_IN_CELL:
        fault = f"with more than the limit of {MAX_VALUES_IN_CELL:,} values"
        raise block.error(int(counts.argmax()), name, fault)
    return Hashes(counts.astype(np.uint16), values)


def _hash_lists(lists: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    rows = pc.list_parent_indices(lists).to_numpy()
    distinct = as_text(lists.flatten()).dictionary_encode()
    # A column of integers with a gap in it comes out of pandas as 12.0.
    texts = pc.utf8_trim_whitespace(distinct.dictionary)
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)[.,]0+$", r"\1")
    for word in ("True", "False"):  # which each tool spells its own way
        texts = pc.replace_substring_regex(texts, f"(?i)^{word}$", word)
    hashes = np.fromiter(map(hash_of, texts.to_pylist()), np.uint32, len(texts))
    values = hashes[distinct.indices.to_numpy()]

    present = values != hash_of("")
    counts = np.bincount(rows[present], minlength=len(lists))
    values = np.insert(values[present], np.cumsum(counts)[counts == 0], hash_of(""))
    return np.maximum(counts, 1), values


def as_lists(cells: pa.Array, separator: str | None) -> pa.Array:
    return cells if is_list(cells.type) else _split(as_text(cells), separator or NO_SEPARATOR)


def split_vectors(cells: pa.Array) -> pa.Array:
    """Split text such as `[0.1, 0.2]` or `0.1 0.2` into lists. A missing vector is null."""
    if is_list(cells.type):
        return cells
    texts = pc.utf8_trim(as_text(cells), "[](){} \n")
    texts = pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_WORDS)), None, texts)
    return pc.split_pattern_regex(texts, rf"\s*[,;|^{NO_SEPARATOR}]\s*|\s+")


def is_list(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests)


def as_text(cells: pa.Array) -> pa.Array:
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

    def labels(
        self, block: CellBlock, name: str, threshold: float | None, *, required: bool
    ) -> NDArray[np.uint8] | None:
        """Return the labels, `[rows]`, or None if all are blank and none are required."""
        values = self._read(block, name, [name])
        is_blank = np.isnan(values) & (not required)
        if is_blank.all():
            return None
        is_valid = (values == 0) | (values == 1) if threshold is None else np.isfinite(values)
        if len(wrong := np.flatnonzero(~is_valid & ~is_blank)):
            fault = f"but a label must be {'0 or 1' if threshold is None else 'a number'}"
            if np.isfinite(values[wrong[0]]):
                fault += "; for ratings, --label_threshold gives the lowest that counts as 1"
            raise block.error(int(wrong[0]), name, fault)
        clicked = values >= (1 if threshold is None else threshold)
        return np.where(is_blank, UNLABELLED, clicked).astype(np.uint8)

    def weights(
        self, block: CellBlock, name: str, labels: NDArray[np.uint8] | None
    ) -> NDArray[np.float32]:
        """Return the sample weights, `[rows]`. A row without a label needs none."""
        values = self._read(block, name, [name])
        values = np.where(labels is None or labels == UNLABELLED, 0, values)
        if len(wrong := np.flatnonzero(~((values >= 0) & (values < _MAX_WEIGHT)))):
            raise block.error(int(wrong[0]), name, "but a weight must be a number of 0 or more")
        return values.astype(np.float32)

    def dense(self, block: CellBlock, widths: Mapping[str, int | None]) -> NDArray[np.float32]:
        """Return sign(x) log(1 + |x|) as `[rows, features]`, with 0 for a missing value.
        A column with a width holds vectors."""
        scalars = [name for name, width in widths.items() if not width]
        parts, knew_the_comma = [np.empty((len(block.cells), 0))], self._decimal_comma
        for name, width in widths.items():
            parts.append(
                _vectors(block, name, width) if width else self._read(block, name, scalars)[:, None]
            )
        if self._decimal_comma and not knew_the_comma:
            return self.dense(block, widths)  # 1.234 in an earlier column has become ambiguous
        values = np.concatenate(parts, axis=1)
        if len(wrong := np.argwhere(np.isinf(values))):
            row, index = wrong[0].tolist()
            name = [name for name, width in widths.items() for _ in range(width or 1)][index]
            raise block.error(row, name, _fault(str(block.cells[name][row])))
        values[np.isnan(values)] = 0
        return (np.sign(values) * np.log1p(np.abs(values))).astype(np.float32)

    def _read(self, block: CellBlock, name: str, alike: Sequence[str]) -> NDArray[np.float64]:
        """Return NaN for a missing value, and infinity for one that is not a number."""
        cells = block.column(name)
        if holds_numbers(cells.type) or pa.types.is_null(cells.type):
            return as_floats(cells)
        if not _holds_text(cells.type):
            return np.full(len(cells), np.inf)
        cells = cells.cast(pa.string())
        if not self._decimal_comma:
            with suppress(pa.ArrowInvalid):
                return as_floats(pc.if_else(pc.equal(cells, ""), None, cells))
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


def _vectors(block: CellBlock, name: str, width: int) -> NDArray[np.float64]:
    """Return `[rows, width]`, with NaN for what is missing and infinity for what is no number."""
    fault = f"but this column's cells are vectors of {width} numbers"
    try:
        lists = split_vectors(block.column(name))
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        items = lists.flatten()
        if _holds_text(items.type) and not _are_numbers(items):
            texts = [text.lower() for text in items.fill_null("").to_pylist()]
            items = pa.array(list(map(_plain_number, texts)))
        numbers = as_floats(items)
    except pa.ArrowException:
        raise block.error(0, name, fault) from None
    if len(wrong := np.flatnonzero((lengths != width) & (lengths != 0))):
        raise block.error(int(wrong[0]), name, f"{fault}, not {lengths[wrong[0]]}")
    values = np.full((len(lengths), width), np.nan)
    values[lengths != 0] = numbers.reshape(-1, width)
    return values


def _are_numbers(texts: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):
        as_floats(texts)
        return True
    return False


def _plain_number(text: str) -> float:
    if text in MISSING_WORDS:
        return np.nan
    return float(text) if _PLAIN.fullmatch(text) else np.inf


def _holds_text(kind: pa.DataType) -> bool:
    return bool(kind in (pa.string(), pa.large_string(), pa.string_view()))


def as_floats(cells: pa.Array) -> NDArray[np.float64]:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _shows_decimal_comma(cells: pa.Array) -> bool:
    return _holds_text(cells.type) and bool(
        pc.any(pc.match_substring_regex(cells.cast(pa.string()), _SURE_DECIMAL_COMMA)).as_py()
    )


def _fault(text: str) -> str:
    if is_number(text) and not re.search("[eE]", text):
        return "which may have a thousands separator; save the numbers without any"
    return "which is not a finite number; if it is a category, see --categorical_columns"
