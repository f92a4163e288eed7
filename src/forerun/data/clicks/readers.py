"""Reading click logs in CSV, TSV, Criteo's layout or Parquet, as blocks of Arrow cells.

Arrow splits a block of text into cells. Where it cannot, and to tell which line a row is on, the
block is read again by the `csv` module, which is slower but counts lines.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from operator import add
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from forerun.data.tabular import DelimitedTable, Row, fold_name, open_parquet, unclosed_quote
from forerun.files.errors import UserError
from forerun.files.text import TextFile, whole_lines

CRITEO_DENSE = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))
_CRITEO = ["label", *CRITEO_DENSE, *CRITEO_CATEGORICAL]
MAX_ROW_CHARACTERS = 1 << 22
_BLOCK_CHARACTERS = 1 << 22
_BLOCK_CELLS = 1 << 19
_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class CellBlock:
    path: Path | None
    cells: pa.Table
    locate: Callable[[int], int]
    """This maps a row to its line in the file or, if the file has no lines, to its number."""
    has_lines: bool
    bytes_read: int
    skipped_rows: int = 0

    def column(self, name: str) -> pa.Array:
        cells = self.cells[name].combine_chunks()
        return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells

    def error(self, row: int, name: str, fault: str) -> UserError:
        value = self.cells[name][row].as_py()
        holds = "is empty" if value in (None, "") else f"holds {str(value)[:40]!r}"
        cause = f"column {name!r} {holds}, {fault}"
        if self.has_lines:
            return UserError(cause, self.path, self.locate(row))
        return UserError(f"row {self.locate(row)}: {cause}", self.path)


class DelimitedLog:
    def __init__(self, path: Path, file: TextFile, expected: Collection[str]) -> None:
        """The `expected` column names tell the header from a title."""
        self.path, self._file = path, file
        known = set(map(fold_name, expected))

        def count_known(row: Row) -> int:
            is_criteo_row = len(row.fields) == len(_CRITEO) and row.is_data
            if len(row.filled) < 2 or is_criteo_row:
                return 0
            return len(known.intersection(map(fold_name, row.filled)))

        table = DelimitedTable(path, next(self._file.chunks(), ""), count_known)
        if table.width < 2:
            cause = "is not a table: no comma, semicolon, tab or | separates its columns"
            raise UserError(cause, path, table.sample[0].line)
        if table.header_line is None:
            table.name_columns(_criteo_names(table.top, table.width, path))
        self.names, self.header_line = list(map(str.strip, table.names)), table.header_line
        self._dialect, self._first_line = table.dialect, table.first_line

    def blocks(self, names: Sequence[str], *, keep_empty_rows: bool = False) -> Iterator[CellBlock]:
        wanted = [self.names.index(name) for name in names]
        for text, line in self._whole_rows():
            cells = self._split_with_arrow(text) or self._split_with_csv(text, line)
            rows = len(cells)
            if not keep_empty_rows:
                filled = reduce(pc.or_, (pc.not_equal(each, "") for each in cells.columns))
                cells = cells.filter(filled)
            if len(cells):
                yield CellBlock(
                    self.path,
                    cells.select(wanted).rename_columns(list(names)),
                    partial(self._line_of, text, line, keep_empty_rows),
                    has_lines=True,
                    bytes_read=self._file.bytes_read,
                    skipped_rows=rows - len(cells),
                )

    def _whole_rows(self) -> Iterator[tuple[str, int]]:
        """Yield the text below the header, cut outside quotes, with the first line of each part."""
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

    def _split_with_arrow(self, text: str) -> pa.Table | None:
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

    def _split_with_csv(self, text: str, first_line: int) -> pa.Table:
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
        return f"the row has {row.describe_width()}, but {standard} {width}: {where}"

    def _rows(self, text: str, first_line: int) -> Iterator[Row]:
        rows = self._dialect.rows(text.split("\n"), first_line, self.path)
        return (row for row in rows if len(row.fields) == len(self.names) or row.filled)

    def _line_of(self, text: str, first_line: int, counts_empty_rows: bool, index: int) -> int:
        rows = (row for row in self._rows(text, first_line) if counts_empty_rows or row.filled)
        return next(islice(rows, index, None)).line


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


class ParquetLog:
    header_line: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_parquet(path) as file:
            self.names: list[str] = file.schema_arrow.names

    def blocks(self, names: Sequence[str], *, keep_empty_rows: bool = False) -> Iterator[CellBlock]:
        """Parquet has no rows that are empty by accident, so all are kept."""
        size, done = self.path.stat().st_size, 0
        with open_parquet(self.path) as file:
            # A cell that is a vector can be as large as a thousand others.
            at_once = min(_BLOCK_CELLS // len(names), _BLOCK_BYTES * file.metadata.num_rows // size)
            for batch in file.iter_batches(max(at_once, 1), columns=list(names)):
                locate, done = partial(add, done + 1), done + len(batch)
                if len(batch):
                    read = size * done // file.metadata.num_rows
                    yield CellBlock(
                        self.path, pa.table(batch), locate, has_lines=False, bytes_read=read
                    )
