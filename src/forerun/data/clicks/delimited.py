"""Click logs in CSV or TSV, with a header or in Criteo's layout.

Arrow splits a block of text into cells. Where it cannot, and to tell which line a row is on, the
block is read again by the `csv` module, which is slower but counts lines.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from forerun.data.clicks.block import Block, NoRows
from forerun.data.clicks.numbers import is_number
from forerun.data.tabular import DELIMITERS, Dialect, Row, unclosed_quote
from forerun.files.errors import UserError
from forerun.files.text import TextFile, whole_lines

CRITEO_DENSE = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))
_CRITEO = ["label", *CRITEO_DENSE, *CRITEO_CATEGORICAL]
MAX_ROW_CHARACTERS = 1 << 22
_BLOCK_CHARACTERS, _HEAD_CHARACTERS, _HEAD_ROWS = 1 << 22, 1 << 20, 50


class DelimitedLog:
    def __init__(self, path: Path, expected: Collection[str]) -> None:
        """`expected` are names, in folded case, by which to tell the header from a title."""
        self.path, self._file = path, TextFile(path)
        head = next(self._file.chunks(_HEAD_CHARACTERS), "")
        dialects = [Dialect.of(head, mark) for mark in DELIMITERS]
        samples = {each: each.sample(head, _HEAD_ROWS) for each in dialects}
        self._dialect = max(dialects, key=lambda each: _regularity(samples[each]))
        rows = samples[self._dialect]
        if not rows:
            raise NoRows("is empty", path)
        _, width = _regularity(rows)
        if width < 2:
            cause = "is not a table: no comma, semicolon, tab or | separates its columns"
            raise UserError(cause, path, rows[0].line)
        self.header_line: int | None = None
        if header := _find_header(rows, width, expected):
            self.header_line, self.names = header.line, list(map(str.strip, header.fields))
            self._first_line = header.line + 1 + "".join(header.fields).count("\n")
        else:
            first = next((row for row in rows if _is_data(row)), rows[0])
            self.names, self._first_line = _criteo_names(first, width, path), first.line

    def blocks(self, names: Sequence[str], *, keep_empty_rows: bool = False) -> Iterator[Block]:
        wanted = [self.names.index(name) for name in names]
        for text, line in self._whole_rows():
            cells = self._split_quickly(text) or self._split_carefully(text, line)
            rows = len(cells)
            if not keep_empty_rows:
                filled = reduce(pc.or_, (pc.not_equal(each, "") for each in cells.columns))
                cells = cells.filter(filled)
            if len(cells):
                yield Block(
                    self.path,
                    cells.select(wanted).rename_columns(list(names)),
                    partial(self._line_of, text, line, keep_empty_rows),
                    has_lines=True,
                    bytes_read=self._file.bytes_read,
                    skipped_rows=rows - len(cells),
                )

    def _whole_rows(self) -> Iterator[tuple[str, int]]:
        """The text below the header, cut outside quotes, each part with its first line."""
        held, held_line, quote = "", 0, None
        chunks = self._file.chunks(_BLOCK_CHARACTERS)
        for text, line in whole_lines(chunks, MAX_ROW_CHARACTERS, self.path):
            if line < self._first_line:
                text = "".join(text.split("\n", self._first_line - line)[self._first_line - line :])
                line = self._first_line
            if quote is not None:
                text, line = f"{held}\n{text}", held_line
            quote = self._dialect.open_quote(text)
            if quote is None:
                yield text, line
                continue
            *_, last = self._rows(text[:quote] + "x", line)
            *whole, held = text.split("\n", last.line - line)
            held_line = last.line
            yield "\n".join(whole), line
            if len(held) > MAX_ROW_CHARACTERS:
                break
        if quote is not None:
            raise unclosed_quote(MAX_ROW_CHARACTERS, self.path, held_line)

    def _split_quickly(self, text: str) -> pa.Table | None:
        delimiter, data = self._dialect.delimiter, text.encode()
        if ' "' in text and re.search(f'(?m)(^|{re.escape(delimiter)}) +"', text):
            return None  # to Arrow, a quote after a space opens nothing
        numbered = list(map(str, range(len(self.names))))
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=numbered, use_threads=False, block_size=len(data) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=self._dialect.quoted and '"',
                    newlines_in_values=True,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        if self._dialect.quoted and '"' in text and len(cells) <= text.count("\n"):
            return None  # a stray quote may have joined rows
        return pa.table(list(map(pc.utf8_trim_whitespace, cells.columns)), numbered)

    def _split_carefully(self, text: str, first_line: int) -> pa.Table:
        width, rows = len(self.names), []
        for row in self._rows(text, first_line):
            if len(row.fields) != width:
                raise UserError(self._wrong_width(row), self.path, row.line)
            rows.append(list(map(str.strip, row.fields)))
        columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(width)]
        return pa.table(columns, list(map(str, range(width))))

    def _wrong_width(self, row: Row) -> str:
        found, width = len(row.fields), len(self.names)
        standard = "the header has" if self.header_line else "Criteo's layout has"
        where = (
            f"it ends before column {self.names[found]!r}"
            if found < width
            else f"it goes on after column {self.names[-1]!r}"
        )
        return f"the row has {row.width}, but {standard} {width}: {where}"

    def _rows(self, text: str, first_line: int) -> Iterator[Row]:
        rows = self._dialect.rows(text.split("\n"), first_line, self.path)
        return (row for row in rows if len(row.fields) == len(self.names) or row.filled)

    def _line_of(self, text: str, first_line: int, counts_empty_rows: bool, index: int) -> int:
        rows = (row for row in self._rows(text, first_line) if counts_empty_rows or row.filled)
        return next(islice(rows, index, None)).line


def _regularity(rows: Sequence[Row]) -> tuple[int, int]:
    """How many rows have the commonest width, and that width."""
    widths = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _find_header(rows: Sequence[Row], width: int, expected: Collection[str]) -> Row | None:
    """The row with the most known names above the data; failing that, the first that is full."""
    first_data = next((index for index, row in enumerate(rows) if _is_data(row)), len(rows))

    def known(row: Row) -> tuple[int, int]:
        return len({name.casefold() for name in row.filled} & {*expected}), len(row.filled)

    named = [row for row in rows[: first_data + 1] if len(row.filled) > 1 and known(row)[0]]
    full = [row for row in rows[:first_data] if 2 * len(row.filled) > width]
    # Columns may have numbers for names, but a row of data may also hold a known word.
    if named and not (_is_data(named[0]) and (full or width == len(_CRITEO))):
        return max([row for row in named if not _is_data(row)] or named, key=known)
    return next((row for row in full if len(row.fields) == width), full[0] if full else None)


def _is_data(row: Row) -> bool:
    """A title may hold a number too, but not as its first field or beside many others."""
    return is_number(row.fields[0]) or (len(row.filled) > 2 and any(map(is_number, row.fields)))


def _criteo_names(first: Row, width: int, path: Path) -> list[str]:
    if width == len(_CRITEO) + 1 and not first.fields[-1]:  # a tab ends each line
        return [*_CRITEO, ""]
    if width not in (len(_CRITEO), len(_CRITEO) - 1):  # Criteo's test set has no labels
        cause = (
            f"has no header, and its rows have {width} fields where Criteo's have {len(_CRITEO)}; "
            "add a line that names the columns"
        )
        raise UserError(cause, path, first.line)
    return _CRITEO[-width:]
