"""Cells to hashed categories. A value has one hash, in any process and any kind of file."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from forerun.data.clicks.block import Block

MAX_VALUES_IN_CELL = np.iinfo(np.uint16).max


class Hashes(NamedTuple):
    """`counts[i]` of `values` belong to row `i`: at least one, since "missing" is a category."""

    counts: NDArray[np.uint16]
    values: NDArray[np.uint32]


def hash_of(text: str) -> int:
    return xxhash.xxh32_intdigest(unicodedata.normalize("NFC", text).encode())


def hash_column(block: Block, name: str, separator: str | None) -> Hashes:
    cells = block.column(name)
    try:
        lists = cells if is_list(cells.type) else _split(_as_text(cells), separator or "\x1f")
        rows = pc.list_parent_indices(lists).to_numpy()
        distinct = _as_text(lists.flatten()).dictionary_encode()
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise block.error(
            0, name, f"and a {cells.type} cannot be a category; see --ignored_columns"
        ) from None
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
    """At the separator; and `['a', 'b']` or `[1 2]`, as JSON, Python and numpy write a list."""
    if pc.any(pc.starts_with(cells, "[")).as_py():
        inside = pc.utf8_trim(cells, "[]'\" ")
        between = r"""['"](\s*,\s*|\s+)['"]|\s*,\s*"""
        items = pc.replace_substring_regex(inside, between, separator)
        numbers = pc.replace_substring_regex(inside, r"\s+", separator)
        items = pc.if_else(pc.match_substring_regex(cells, r"^\[[-\d\s.]*\]$"), numbers, items)
        cells = pc.if_else(pc.match_substring_regex(cells, r"(?s)^\[.*\]$"), items, cells)
    return pc.split_pattern(cells, separator)
