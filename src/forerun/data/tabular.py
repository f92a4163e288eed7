"""The one table reader, for corpora, labelled data and click logs.

`DelimitedTable` reads CSV and TSV, `parse_record` a line of JSONL, `open_parquet` Parquet and
`open_arrow` Arrow. `matching_columns` matches column names for all of them.
"""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from forerun.files.compression import open_decompressed
from forerun.files.errors import UserError
from forerun.files.text import split_lines

if TYPE_CHECKING:
    from _csv import Reader

logger = logging.getLogger(__name__)

DELIMITERS = (",", ";", "\t", "|")
MAX_ROW_CHARACTERS = 1 << 26
MAX_RECORD_CHARACTERS = 1 << 28
MAX_ARROW_BATCH_BYTES = 1 << 31
_ARROW_END = b"\xff\xff\xff\xff\0\0\0\0"
_SAMPLE_ROWS = 50
_NO_DELIMITER = "\x1f"
_MAX_WARNINGS = 3
_SWALLOWED = (
    "%s:%d: a quoted cell has swallowed the next %d lines, which look like whole rows; "
    'if its quotes are stray ones, write each as "" within a quoted cell'
)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_ANY_STYLE = re.compile(
    r"[-+]?((\d+|\d{1,3}([,.'’\s]\d{3})+)([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE
)


class NoRowsError(UserError):
    """The table is empty. Among several click logs, such a file is skipped."""


class Row(NamedTuple):
    line: int
    fields: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, map(str.strip, self.fields)))

    @property
    def is_data(self) -> bool:
        """A title may hold a number too, but not as its first field or beside many others."""
        numbers = list(map(is_number, self.fields))
        return numbers[0] or (len(self.filled) > 2 and any(numbers))

    def describe_width(self) -> str:
        """A lone field is quoted, since it is usually a note and no row at all."""
        count = len(self.fields)
        return f"1 field ({self.fields[0][:40]!r})" if count == 1 else f"{count} fields"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool

    @classmethod
    def of(cls, head: str, delimiter: str) -> Self:
        """Tab-separated files come both with quoted fields and with quotes as ordinary text."""
        return cls(delimiter, delimiter != "\t" or _has_quoted_fields(head))

    def sample(self, head: str) -> list[Row]:
        """Return the first non-empty rows. The dialect is a guess, so nothing is an error."""
        reader, line = self._reader(f"{each}\n" for each in head.split("\n")), 1
        rows: list[Row] = []
        while len(rows) < _SAMPLE_ROWS and (fields := next(reader, None)) is not None:
            if any(map(str.strip, fields)):
                rows.append(Row(line, fields))
            line = reader.line_num + 1
        return rows

    def rows(self, lines: Iterable[str], first_line: int, path: Path) -> Iterator[Row]:
        """Yield all rows but blank lines. No stray quote makes one row of several."""
        number, length, has_warned, swallowing = first_line, 0, False, 0
        spanned: list[str] = []

        def recorded() -> Iterator[str]:
            nonlocal length
            for line in lines:
                length = len(line) + 1 + (length if spanned else 0)
                if spanned and length > MAX_ROW_CHARACTERS:
                    raise unclosed_quote(MAX_ROW_CHARACTERS, path, number)
                spanned.append(f"{line}\n")
                yield spanned[-1]

        for fields in self._reader(recorded()):
            if len(spanned) > 1 and self.delimiter == "\t" and _are_whole_rows(spanned, fields):
                if not has_warned:
                    logger.warning("%s:%d: taking a stray quote as ordinary text", path, number)
                has_warned = True
                yield from Dialect("\t", False).rows((each[:-1] for each in spanned), number, path)
            elif len(fields) > 1 or any(map(str.strip, fields)):
                if len(spanned) > 1:
                    self._check_quotes(spanned, path, number)
                    if self._swallows_rows(spanned, fields):
                        swallowing += 1
                        if swallowing <= _MAX_WARNINGS:
                            logger.warning(_SWALLOWED, path, number, len(spanned) - 1)
                elif self.quoted and '"' in spanned[0]:
                    fields = self._with_inner_quotes(spanned[0][:-1], fields)
                yield Row(number, fields)
            number += len(spanned)
            spanned.clear()
        if swallowing > _MAX_WARNINGS:
            logger.warning("%s: %d cells in all seem to have swallowed rows", path, swallowing)

    def open_quote(self, text: str) -> int | None:
        """Return the start of a quoted field that `text` does not close."""
        if not self.quoted or '"' not in text:
            return None
        ordinary = f"[^{re.escape(self.delimiter)}\\n]"
        closed = f'(?:[^"]++|(?<={ordinary})"|"(?:[^"]++|"")*+")*+'
        found = re.match(closed, text)
        return found.end() if found and found.end() < len(text) else None

    def _with_inner_quotes(self, line: str, fields: list[str]) -> list[str]:
        """In `"Hello" she said` the quotes enclose no field, and the csv module would drop them."""
        ordinary = f"[^{self.delimiter}]"
        cells = re.findall(
            f'[{self.delimiter}] *+("(?:[^"]++|"")*+"|)({ordinary}*+)', self.delimiter + line
        )
        if len(cells) != len(fields):  # The file ends within a quoted field.
            return fields
        return [
            quoted + rest if quoted and rest.strip() else field
            for (quoted, rest), field in zip(cells, fields, strict=True)
        ]

    def _swallows_rows(self, lines: list[str], fields: list[str]) -> bool:
        """Tell whether each line within a quoted field looks like a row of its own. A comma in
        prose has a space after it, and one between fields is spaced as in the first line."""
        spacing = set()
        for line in filter(str.strip, lines):
            cells = line.split(self.delimiter)
            if len(cells) != len(fields) or len(cells) == 1:
                return False
            spacing.add(cells[1].startswith(" "))
        return len(spacing) == 1 and (not spacing.pop() or is_number(fields[0]))

    def _check_quotes(self, lines: list[str], path: Path, number: int) -> None:
        try:
            next(self._reader(lines, strict=True))
        except csv.Error:
            cause = 'a quoted field is not closed properly; write a quote within text as ""'
            raise UserError(cause, path, number) from None

    def _reader(self, lines: Iterable[str], *, strict: bool = False) -> "Reader":
        if strict:  # but a space after a closing quote does no harm
            lines = map(partial(re.sub, f'" +(?=[{self.delimiter}\n])', '"'), lines)
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )


class DelimitedTable:
    """The separator, header and rows of a CSV or TSV file that starts with `head`.

    `count_known` tells how many of the caller's column names a row holds, which sets the header
    apart from a title. Without `wide_titles`, a row of several cells above a row of the same width
    is never a title; a corpus needs that, since its data can spell "text" or "article".
    """

    def __init__(
        self,
        path: Path,
        head: str,
        count_known: Callable[[Row], int],
        *,
        wide_titles: bool = True,
        delimiters: Sequence[str] = DELIMITERS,
    ) -> None:
        self.path = path
        dialects = [Dialect.of(head, delimiter) for delimiter in delimiters]
        samples = {dialect: dialect.sample(head) for dialect in dialects}
        dialects.sort(key=lambda dialect: _regularity(samples[dialect]), reverse=True)
        self.dialect, self.sample = dialects[0], samples[dialects[0]]
        if not self.sample:
            raise NoRowsError("is empty", path)
        _, self.width = _regularity(self.sample)
        candidates = [(dialect, row) for dialect in dialects for row in samples[dialect]]
        self.dialect, header = self._find_header(candidates, count_known, wide_titles)
        self.header_line = header.line if header else None
        # The top row is the header or, in a file without one, the first row of data.
        self.top = header or next((row for row in self.sample if row.is_data), self.sample[0])
        self.names = self.top.fields
        self.first_line = self.top.line + 1 + "".join(self.names).count("\n")
        if len(self.names) == 1:  # the commas in a single column are text, quoted or not
            self.dialect = Dialect(_NO_DELIMITER, quoted=True)

    def name_columns(self, names: list[str]) -> None:
        """Read the file as one without a header, whose columns have these names."""
        self.names, self.header_line, self.first_line = names, None, self.top.line

    def rows(self, chunks: Iterable[str], columns: Sequence[int]) -> Iterator[Row]:
        """Yield the cells in these columns of each non-empty row. `chunks` is the whole file."""
        lines = split_lines(chunks, MAX_ROW_CHARACTERS, self.path)
        lines = islice(lines, self.first_line - 1, None)
        width, last_column = len(self.names), max(columns)
        named_width = max((n for n, name in enumerate(self.names, 1) if name.strip()), default=0)
        short: Row | None = None
        short_rows = 0
        for row in self.dialect.rows(lines, self.first_line, self.path):
            fields = [_NO_DELIMITER.join(row.fields)] if width == 1 else row.fields
            if not any(map(str.strip, fields)):
                continue
            # A line break within a cell leaves two rows that together have one field too many.
            if short and len(short.fields) + len(fields) <= width + 1 and self.width == width:
                cause = (
                    f"the row has {short.describe_width()}, but the table has {width}; "
                    "a line break or a carriage return within a cell needs quotes around the cell"
                )
                raise UserError(cause, self.path, short.line)
            short = row if len(fields) < named_width else None
            if len(fields) <= last_column or any(map(str.strip, fields[width:])):
                cause = f"the row has {row.describe_width()}, but the table has {width}"
                raise UserError(cause, self.path, row.line)
            if short and (short_rows := short_rows + 1) == 1:
                first_short = row.line
            yield Row(row.line, [fields[column] for column in columns])
        if short_rows:
            message = "%s:%d: rows lack their last cells (%d in all), which are taken as empty"
            logger.warning(message, self.path, first_short, short_rows)

    def _find_header(
        self,
        candidates: list[tuple[Dialect, Row]],
        count_known: Callable[[Row], int],
        wide_titles: bool,
    ) -> tuple[Dialect, Row | None]:
        """Take the row with the most known names above the data, or else the first full row."""
        wide = [row for row in self.sample if len(row.fields) == self.width and len(row.filled) > 1]
        first_data = next((row for row in wide if row.is_data), None)
        end = first_data.line if first_data else self.sample[-1].line + 1
        for row, following in pairwise(() if wide_titles else self.sample):
            if len(row.filled) > 1 and len(following.fields) == len(row.fields):
                end = min(end, row.line + 1)
        named = [
            (dialect, row)
            for dialect, row in candidates
            # Two known names are no accident, even below a title that looks like data.
            if count_known(row) >= (1 if row.line < end else 2) and not row.is_data
        ]
        if named and not wide_titles:
            return min(named, key=lambda found: (found[1].line, -len(found[1].fields)))
        if named:
            return max(named, key=lambda found: (count_known(found[1]), len(found[1].filled)))
        above = [row for row in self.sample if row.line < end and not row.is_data]
        full = [row for row in above if 2 * len(row.filled) > self.width]
        # Columns may have numbers for names, but a row of data may also hold a known word.
        if first_data and first_data.line == end and count_known(first_data) > (1 if full else 0):
            return self.dialect, first_data
        return self.dialect, min(full, key=lambda row: len(row.fields) != self.width, default=None)


def _regularity(rows: Sequence[Row]) -> tuple[int, int]:
    """Return how many rows have the commonest width, and that width."""
    widths = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def fold_name(name: str) -> str:
    return name.strip().casefold()


def matching_columns(names: Sequence[str], wanted: str) -> list[int]:
    """Return the columns with exactly this name or, failing that, with it in any letter case."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if fold_name(name) == fold_name(wanted)]


def quote_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "none"


def is_number(text: str) -> bool:
    """Accept any country's spelling, even one that is later refused as ambiguous."""
    return _ANY_STYLE.fullmatch(text.strip().replace("−", "-")) is not None


def spreadsheet_cell(text: str) -> str:
    """Quote a cell that a spreadsheet would take for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def unclosed_quote(limit: int, path: Path, line: int) -> UserError:
    return UserError(f"a quote in this row is not closed within {limit:,} characters", path, line)


def _has_quoted_fields(head: str) -> bool:
    if not re.search(r'(^|[\t\n])"', head):
        return False
    lines = [f"{line}\n" for line in head.split("\n")]
    reader, start = Dialect("\t", True)._reader(lines, strict=True), 0
    spans = []
    try:
        for fields in reader:
            if reader.line_num - start > 1:
                spans.append(_are_whole_rows(lines[start : reader.line_num], fields))
            start = reader.line_num
    except csv.Error as error:  # the head may end inside a field
        return "end of data" in str(error) and re.search(r'"[\t\n]', head) is not None
    return not (spans and all(spans))


def _are_whole_rows(lines: list[str], fields: list[str]) -> bool:
    """Tell whether tab-separated lines that quotes join into `fields` are each a row already."""
    tabs = {line.count("\t") for line in lines if line.strip()}
    return len(tabs) == 1 and tabs.pop() >= max(len(fields) - 1, 1)


def looks_like_jsonl(head: str) -> bool:
    return re.match(r'\s*\{\s*"[^"\n]*"\s*:', head) is not None


def without_lone_surrogates(text: str) -> str:
    """JSON can spell lone surrogates, which no tokenizer accepts."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def parse_record(
    line: str, path: Path, number: int, parse_float: Callable[[str], object] | None = None
) -> dict[str, object]:
    expected = "each line must hold one JSON object"
    line = line.removeprefix("\ufeff")  # where files were joined end to end
    if line.lstrip().startswith("["):
        cause = f"{expected}, but this is an array; `jq -c '.[]'` converts it"
        raise UserError(cause, path, number)
    try:
        record = json.loads(line, strict=False, parse_float=parse_float)
    except json.JSONDecodeError as error:
        found = repr(line[error.pos :][:20]) if error.pos < len(line) else "the line's end"
        cause = f"broken JSON at column {error.colno}, {found} ({error.msg}); {expected}"
        raise UserError(cause, path, number) from None
    except (RecursionError, ValueError):
        cause = "the JSON is nested too deeply or holds a huge number"
        raise UserError(cause, path, number) from None
    if not isinstance(record, dict):
        raise UserError(f"{expected}, not a {type(record).__name__}", path, number)
    return record


def is_parquet(path: Path) -> bool:
    with open_decompressed(path) as (stream, _):
        return stream.read(5) == b"PAR1\x15"


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_decompressed(path) as (stream, _):
        try:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > MAX_RECORD_CHARACTERS * max(group.num_rows, 1):
                    cause = f"its rows are larger than the limit of {MAX_RECORD_CHARACTERS:,} bytes"
                    raise UserError(cause, path)
            yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"is not a readable Parquet file ({error})", path) from None


@contextmanager
def open_arrow(path: Path) -> Iterator[tuple[Any, Iterator[tuple[Any, float]]]]:
    """Open Arrow's stream format, which `datasets` writes, or its file format, which is Feather.
    Give the schema, and each record batch with the share of the file that has been read."""
    import pyarrow as pa

    def batches() -> Iterator[tuple[Any, float]]:
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            if batch.nbytes > MAX_ARROW_BATCH_BYTES:
                cause = f"a batch is larger than the limit of {MAX_ARROW_BATCH_BYTES:,} bytes"
                raise UserError(cause, path)
            yield batch, min(raw.tell() / size, 1)
        if not is_file:  # A stream that is cut between two batches lacks only its end mark.
            stream.seek(stream.tell() - len(_ARROW_END))
            if stream.read(len(_ARROW_END)) != _ARROW_END:
                raise UserError("is cut off: the Arrow stream has no end mark", path)

    with open_decompressed(path) as (stream, raw):
        size = max(path.stat().st_size, 1)
        try:
            is_file = stream.read(6) == b"ARROW1"
            stream.seek(0)
            reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
            yield reader.schema, batches()
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"is not a readable Arrow file ({error})", path) from None
