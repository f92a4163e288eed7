"""Telling what a column of a click log holds, from its name and a sample of its values.

Values decide where they can: text is a category, and a fraction is a quantity. Whole numbers can
be either, so there the name decides, and failing that the shape of their histogram.
"""

import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forerun.data.clicks import names, times
from forerun.data.clicks.cells import MISSING_WORDS, as_floats, as_text, is_list, split_vectors
from forerun.data.tabular import is_number

_MIN_ROWS = 20  # Fewer say nothing by being distinct, or by their histogram.
_MIN_ROWS_OF_UNNAMED_ID = 1000
_VALUES_TRIED = 500
_ROWS_PER_CODE = 5
_BY_CHANCE = 1e-6
_OTHER_SEPARATORS = "^", ";", ",", "#", " "
_WHOLE = re.compile(r"[-+]?\d+([.,]0+)?")


class Kind(NamedTuple):
    is_dense: bool
    guess: str = ""
    """The evidence, if it leaves room for doubt."""


class ColumnSample:
    def __init__(self, name: str, cells: pa.Array, *, is_dictionary: bool) -> None:
        self.name, self.cells, self._is_dictionary = name, cells, is_dictionary
        self.words = names.words_of(name)

    @cached_property
    def _encoded(self) -> tuple[pa.Array, NDArray[np.int64]]:
        """The distinct values, and each row's index among them, which is -1 if it has none."""
        with suppress(pa.ArrowException):
            texts = as_text(self.cells)
            is_missing = pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_WORDS))
            found = pc.if_else(is_missing, None, texts).dictionary_encode()
            return found.dictionary, found.indices.fill_null(-1).to_numpy()
        return pa.array([], pa.string()), np.full(len(self.cells), -1)

    @property
    def distinct(self) -> int:
        return len(self._encoded[0])

    @cached_property
    def examples(self) -> list[str]:
        """Some of the distinct values, from all parts of the sample."""
        return list(self._encoded[0][:: self.distinct // _VALUES_TRIED + 1].to_pylist())

    @cached_property
    def _filled_rows(self) -> int:
        return int((self._encoded[1] >= 0).sum())

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each row's value, with NaN where it is missing or no plain number."""
        values = np.full(self.distinct + 1, np.nan)
        try:
            values[:-1] = as_floats(self._encoded[0])
        except pa.ArrowInvalid:
            for index, text in enumerate(self._encoded[0].to_pylist()):
                with suppress(ValueError):
                    text = {"true": "1", "false": "0"}.get(text.lower(), text)
                    values[index] = float(text.replace(",", "."))
        return values[self._encoded[1]]

    def holds_only(self, *numbers: float) -> bool:
        if not 0 < self.distinct <= 3 * len(numbers):
            return False
        return bool(np.isin(self.numbers, numbers).sum() == self._filled_rows)

    @property
    def is_flag(self) -> bool:
        words = {text.lower() for text in self.examples}
        return self.holds_only(0, 1) or (bool(words) and words <= {"yes", "no", "y", "n"})

    @cached_property
    def is_numeric(self) -> bool:
        """Mostly numbers is enough, so that a stray word is an error and not a category."""
        return 2 * sum(map(is_number, self.examples)) > len(self.examples)

    @cached_property
    def has_fractions(self) -> bool:
        return any(is_number(text) and not _WHOLE.fullmatch(text) for text in self.examples)

    @property
    def repeats(self) -> bool:
        return self.distinct * _ROWS_PER_CODE <= self._filled_rows

    @cached_property
    def time_formats(self) -> list[str]:
        """A number is a time only under a name that says so, since an id can look like one."""
        if self.is_numeric and not names.is_time(self.words):
            return []
        return times.find_formats(self.examples, names_an_hour="hour" in self.words)

    @property
    def numbers_its_rows(self) -> bool:
        """A user or an item may well be new in each row of a short sample, so those are spared."""
        rows = self._filled_rows
        if rows < _MIN_ROWS or self.distinct < 0.99 * rows or self.has_fractions:
            return False
        if names.is_row_id(self.words):
            return True
        if names.is_entity(self.words):
            return False
        if self.is_numeric and names.kind_of(self.words) != "categorical":
            return not names.kind_of(self.words) and bool((np.diff(self.numbers) == 1).all())
        return rows >= _MIN_ROWS_OF_UNNAMED_ID and self.distinct == rows

    def follows_from(self, clicked: NDArray[np.bool_]) -> bool:
        """Tell whether the column is set only in clicked rows, as a purchase or a dwell time is,
        or is the label's opposite."""
        if not 0 < clicked.mean() < 1 or not self.distinct:
            return False
        is_set = self._encoded[1] >= 0
        if self.is_numeric or self.holds_only(0, 1):
            is_set &= (self.numbers != 0) & (self.numbers != -1)
        if self.holds_only(0, 1) and len(clicked) >= _MIN_ROWS and (is_set != clicked).all():
            return True
        return bool(clicked[is_set].all() and clicked.mean() ** is_set.sum() < _BY_CHANCE)

    def separates(self, clicked: NDArray[np.bool_]) -> bool:
        """Tell whether each of the column's codes has one label, or a threshold on it gives the
        label."""
        if min(clicked.sum(), (~clicked).sum()) < _MIN_ROWS:
            return False
        codes = self._encoded[1]
        if self.repeats and not np.isin(codes[clicked], codes[~clicked]).any():
            return True
        if not self.is_numeric:
            return False
        is_filled = ~np.isnan(self.numbers)
        high, low = self.numbers[clicked & is_filled], self.numbers[~clicked & is_filled]
        if min(len(high), len(low)) < _MIN_ROWS:
            return False
        return bool(high.min() > low.max() or high.max() < low.min())

    @cached_property
    def vector_lengths(self) -> set[int]:
        """Return the lengths of the cells if they are lists of quantities, and else none."""
        cells = self.cells[:_VALUES_TRIED]
        if not is_list(cells.type) and (self.is_numeric or not self.distinct):
            return set()
        try:
            lists = split_vectors(cells)
            values = lists.flatten().cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:
            return set()
        lengths = set(pc.list_value_length(lists).fill_null(0).to_pylist()) - {0}
        has_fractions = bool((np.nan_to_num(values, posinf=0, neginf=0) % 1).any())
        is_named = len(lengths) == 1 and names.is_vector(self.words)
        is_listed = is_list(cells.type) or max(lengths, default=0) > 1
        return lengths if is_listed and (has_fractions or is_named) else set()

    def separator(self, usual: str | None) -> str | None:
        """Find what stands between several values. A comma or a space is common within one value
        too, so those need a name that speaks of a list, or lists of ids of varying length."""
        if not self.examples or any(usual and usual in text for text in self.examples):
            return usual
        for separator in filter("".join(self.examples).__contains__, _OTHER_SEPARATORS):
            cells = [text.split(separator) for text in self.examples if not text.startswith("[")]
            lists = [cell for cell in cells if len(cell) > 1]
            if not lists or 20 * len(lists) < len(cells):
                continue
            are_ids = all(re.fullmatch(r" ?[\w-]*\d[\w-]*|", each) for c in lists for each in c)
            is_ragged = len({len(cell) for cell in cells}) > 2
            if self.is_numeric:  # 1,234,567 is one number.
                is_ragged = is_ragged and not all(map(is_number, self.examples))
            if separator == "^" or names.is_sequence(self.words) or (are_ids and is_ragged):
                return separator
        return usual

    def has_separator(self, separator: str | None) -> bool:
        return any(text[0] == "[" or (separator and separator in text) for text in self.examples)

    def kind(self, separator: str | None) -> Kind:
        named = names.kind_of(self.words)
        if pa.types.is_nested(self.cells.type) or self._is_dictionary:
            return Kind(is_dense=False)
        if names.is_id(self.words):  # `maxbid` ends as an id does.
            is_odd = self.is_numeric and self.has_fractions and not self.has_separator(separator)
            return Kind(False, "named like an id, though it holds fractions" if is_odd else "")
        if not self.distinct:
            is_typed = pa.types.is_floating(self.cells.type) or pa.types.is_integer(self.cells.type)
            is_dense = named == "dense" or (is_typed and not named)
            return Kind(is_dense, "it is empty in the first rows")
        if {text.lower() for text in self.examples} <= {"true", "false"}:
            return Kind(is_dense=True)
        is_padded = any(re.fullmatch(r"0\d+", text) for text in self.examples)
        if is_padded or self.has_separator(separator) or not self.is_numeric:
            return Kind(is_dense=False)
        if self.has_fractions:
            return Kind(is_dense=True)
        if named:
            return Kind(named == "dense")
        if self.holds_only(0, 1):  # A flag tells a model the same in either form.
            return Kind(is_dense=True)
        is_code = _looks_like_codes(self.numbers[np.isfinite(self.numbers)])
        return Kind(
            not is_code, f"whole numbers that look like {'codes' if is_code else 'amounts'}"
        )


def _looks_like_codes(numbers: NDArray[np.float64]) -> bool:
    """The histogram of a count or a measurement rises to one peak and falls off. That of codes is
    flat or jagged, since neighbouring codes have nothing to do with each other."""
    if len(numbers) < _MIN_ROWS:
        return False
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= 2 or np.median(np.abs(numbers)) > 2**31:  # The large ones are hashes.
        return True
    gaps = np.diff(values)
    before = np.append(0, np.where(gaps == gaps.min(), counts[:-1], 0))
    rises = np.maximum(counts - before - 2 * np.sqrt(counts + before), 0)  # beyond chance
    if rises.sum() - counts.max() > 0.05 * len(numbers):
        return True
    quarter = (values[-1] - values[0]) / 4
    ends = (numbers <= values[0] + quarter).mean(), (numbers >= values[-1] - quarter).mean()
    is_flat_or_offset = min(ends) > 0.15 or values[0] >= 1000
    return bool(is_flat_or_offset and len(values) * _ROWS_PER_CODE <= len(numbers))
