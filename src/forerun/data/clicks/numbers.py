"""Cells to labels and to dense features."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forerun.data.clicks.block import Block

MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_ANY_STYLE = re.compile(
    r"[-+]?((\d+|\d{1,3}([,.'’\s]\d{3})+)([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE
)
_SURE_DECIMAL_COMMA = r"^[-+−]?(\d*,(\d\d?|\d{4,})|(0|\d{4,}),\d+)([eE][-+]?\d+)?$"  # not 1,234


def is_number(text: str) -> bool:
    """In any country's spelling, even one that is then refused as ambiguous."""
    return _ANY_STYLE.fullmatch(text.strip().replace("−", "-")) is not None


def holds_numbers(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


class NumberReader:
    """For one file: once it has shown a decimal comma, 1,234 is no longer ambiguous."""

    def __init__(self) -> None:
        self._decimal_comma = False

    def labels(self, block: Block, name: str, *, required: bool) -> NDArray[np.uint8] | None:
        """None if some are missing and need not be there."""
        values = self._read(block, name, [name])
        if not required and np.isnan(values).any():
            return None
        if len(wrong := np.flatnonzero((values != 0) & (values != 1))):
            raise block.error(int(wrong[0]), name, "but a label must be 0 or 1")
        return values.astype(np.uint8)

    def dense(self, block: Block, names: Sequence[str]) -> NDArray[np.float32]:
        """sign(x) log(1 + |x|), and 0 for what is missing."""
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

    def _read(self, block: Block, name: str, alike: Sequence[str]) -> NDArray[np.float64]:
        """NaN for a missing value, and infinity for one that is no number."""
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
