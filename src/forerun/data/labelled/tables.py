"""CSV, TSV, JSONL, Parquet, Arrow and labelled lines behind one interface, as streams of rows."""

import ast
import json
import logging
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.data.tabular import (
    MAX_ROW_CHARACTERS,
    DelimitedTable,
    Dialect,
    is_parquet,
    looks_like_jsonl,
    matching_columns,
    open_arrow,
    open_parquet,
    parse_record,
    without_lone_surrogates,
)
from forerun.files.compression import COMPRESSION_SUFFIXES, open_decompressed
from forerun.files.errors import UserError
from forerun.files.text import TextFile, split_lines

logger = logging.getLogger(__name__)

MAX_CHARACTERS = 1 << 30
ID_COLUMNS = "id", "_id", "idx", "qid", "guid", "uid", "index"
_SAMPLE_ROWS, _BATCH_ROWS, _LONGEST_PRINTED = 50, 1024, 1 << 18
_NUMPY_NOTATION = re.compile(r"\barray(?=\(\[)|(?<=\]),\s+dtype=\w+(?=\))")
_LIST_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)"|([^\s,'"]++)""")

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,;]++)(?!\S)")
_TREC_LINE = re.compile(r"((ABBR|DESC|ENTY|HUM|LOC|NUM):[a-z]+)[ \xa0]([^\t]+)")


class Record(NamedTuple):
    line: int
    """In Parquet and Arrow, this is the number of the row."""
    values: list[Any]


class Table(ABC):
    """A value is text, a number, a list, a dict or None."""

    path: Path
    names: list[str]
    sample: list[list[Any]]
    """The first rows, each with a value for every name."""
    line: int | None = None
    """The line that gives the names."""
    delimiter: str | None = None

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Record]: ...

    def class_names(self, column: int) -> list[str] | None:
        """Return the names that the file itself gives to a column's numbers."""
        return None

    def find(self, *names: str) -> int | None:
        return find_column(self.names, names)

    def column(self, index: int) -> list[Any]:
        return [row[index] for row in self.sample]


class Delimited(Table):
    def __init__(self, file: TextFile, head: str, count_known: Callable[[list[str]], int]) -> None:
        self.path, self._file = file.path, file
        table = DelimitedTable(file.path, head, lambda row: count_known(row.fields))
        if not count_known(table.names) and (rarer := _rarer_delimiter(head)):
            table = DelimitedTable(file.path, head, lambda row: 0, delimiters=[rarer])
        self._table = table
        self.names, self.line, self.delimiter = table.names, table.top.line, table.dialect.delimiter
        width, rows = len(self.names), table.dialect.sample(head)
        self.sample = [(row.fields + [""] * width)[:width] for row in rows if row.line > self.line]
        self._full_rows = [row for row in rows if len(row.fields) == width]

    @property
    def all_rows(self) -> list[list[Any]]:
        """The first rows as they are if the file has no header."""
        return [row.fields for row in self._full_rows]

    def read_without_header(self, names: list[str]) -> None:
        self._table.top = self._full_rows[0]
        if (above := self._table.sample[0].line) < self._table.top.line:
            message = "%s:%d: this line has other columns than the rest, and is taken for a title"
            logger.warning(message, self.path, above)
        self.names, self.sample = names, self.all_rows
        self._table.name_columns(self.names)

    def rows(self, columns: Sequence[int]) -> Iterator[Record]:
        return (Record(*row) for row in self._table.rows(self._file.chunks(), columns))


def _rarer_delimiter(head: str) -> str | None:
    """Without a header, the commas of decimals or of lists can be as regular as the separator."""
    for delimiter in "\t;":
        widths = {len(row.fields) for row in Dialect.of(head, delimiter).sample(head)}
        if len(widths) == 1 and widths != {1}:
            return delimiter
    return None


class JsonLines(Table):
    def __init__(self, file: TextFile) -> None:
        self.path, self._file = file.path, file
        first = list(islice(self.records(), _SAMPLE_ROWS))
        if not first:
            raise UserError("is empty", self.path)
        self.line = first[0][0]
        self.names = list(dict.fromkeys(name for _, record in first for name in record))
        self.sample = [[record.get(name) for name in self.names] for _, record in first]

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """A number with a point stays as it is written, since 4.10 may be a code."""
        for number, line in enumerate(lines_of(self._file), 1):
            if line.strip():
                yield number, parse_record(line, self.path, number, parse_float=str)

    def rows(self, columns: Sequence[int]) -> Iterator[Record]:
        keys = [self.names[column] for column in columns]
        return (Record(line, list(map(record.get, keys))) for line, record in self.records())


class LabelledLines(Table):
    """Each line holds a text and its labels, with nothing but a space between them."""

    form: str

    def __init__(self, file: TextFile) -> None:
        self.path, self._file = file.path, file
        rows = self.rows(range(len(self.names)))
        self.sample = [row.values for row in islice(rows, _SAMPLE_ROWS)]

    @classmethod
    def fits(cls, head: str) -> bool:
        lines = list(filter(None, map(str.strip, head.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS])))
        fitting = [cls.split(line) is not None for line in lines]
        # Under a header, or beside more columns than a text, such labels are a table's.
        return 2 * sum(fitting) > len(lines) and fitting[0] and lines[0].count("\t") < 2

    @staticmethod
    @abstractmethod
    def split(line: str) -> list[Any] | None:
        """Return a value for each name, or None if the line is not of this form."""

    def rows(self, columns: Sequence[int]) -> Iterator[Record]:
        for number, line in enumerate(map(str.strip, lines_of(self._file)), 1):
            if values := self.split(line):
                yield Record(number, [values[column] for column in columns])
            elif line:
                raise UserError(f"this line is not like the others: {self.form}", self.path, number)


class FastTextLines(LabelledLines):
    names, form = ["label", "text"], "__label__NAME and a text"

    @staticmethod
    def split(line: str) -> list[Any] | None:
        if not (labels := _FASTTEXT_LABEL.findall(line)):
            return None
        return [labels if labels[1:] else labels[0], _FASTTEXT_LABEL.sub("", line)]


class TrecLines(LabelledLines):
    names, form = ["label", "coarse_label", "text"], "COARSE:fine and a question"

    @staticmethod
    def split(line: str) -> list[Any] | None:
        return list(found.groups()) if (found := _TREC_LINE.fullmatch(line)) else None


class Columnar(Table):
    def __init__(self, path: Path) -> None:
        self.path, self._is_parquet = path, is_parquet(path)
        if self._is_parquet:
            with open_parquet(path) as file:
                schema = file.schema_arrow
        else:
            with open_arrow(path) as (schema, _):
                pass
        self.names, self._metadata = schema.names, schema.metadata or {}
        if len(set(self.names)) < len(self.names):
            raise UserError("has two columns of one name", path)
        self.sample = [
            row.values for row in islice(self.rows(range(len(self.names))), _SAMPLE_ROWS)
        ]

    def rows(self, columns: Sequence[int]) -> Iterator[Record]:
        rows = self._rows([self.names[column] for column in columns])
        return (Record(number, list(values)) for number, values in enumerate(rows, 1))

    def _rows(self, names: list[str]) -> Iterator[tuple[Any, ...]]:
        if self._is_parquet:
            with open_parquet(self.path) as file:
                batches = file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(names)))
                yield from _rows_of(batches, names)
        else:
            with open_arrow(self.path) as (_, batches):
                yield from _rows_of((batch for batch, _ in batches), names)

    def class_names(self, column: int) -> list[str] | None:
        """`datasets` stores a ClassLabel, or a list of them, in the schema."""
        with suppress(KeyError, TypeError, ValueError, IndexError, AttributeError, RecursionError):
            features = json.loads(self._metadata[b"huggingface"])["info"]["features"]
            feature = features[self.names[column]]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [str(name) for name in feature["names"]]
        return None


def _rows_of(batches: Iterable[Any], names: list[str]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
        for first in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(first, _BATCH_ROWS)
            yield from zip(*(part.column(name).to_pylist() for name in names), strict=True)


def is_columnar(path: Path) -> bool:
    with open_decompressed(path) as (stream, _):
        return stream.read(6).startswith((b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff"))


def text_head(path: Path) -> str:
    """Return the start of a text file, or nothing for Parquet and Arrow."""
    return "" if is_columnar(path) else next(TextFile(path).chunks(), "")


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path).suffix.lower()


def is_json(path: Path, head: str) -> bool:
    is_array = re.match(r"\s*\[\s*{", head) is not None
    return suffix_of(path) == ".jsonl" or looks_like_jsonl(head) or is_array


def open_table(path: Path, count_known: Callable[[list[str]], int]) -> Table:
    """`count_known` tells how many of the caller's columns a row names, to find a CSV's header."""
    if is_columnar(path):
        return Columnar(path)
    file = TextFile(path)
    head = next(file.chunks(), "")
    if is_json(path, head):
        return JsonLines(file)
    for kind in (FastTextLines, TrecLines):
        if kind.fits(head):
            return kind(file)
    return Delimited(file, head, count_known)


def check_size(path: Path) -> None:
    """Refuse a file that is too large to be held in memory."""
    if not is_columnar(path):
        TextFile(path).check_length(MAX_CHARACTERS)
        return
    table, size = Columnar(path), 0
    for row in table.rows(range(len(table.names))):
        if (size := size + len(repr(row.values))) > MAX_CHARACTERS:
            raise UserError(f"is larger than the limit of {MAX_CHARACTERS:,} characters", path)


def lines_of(file: TextFile) -> Iterator[str]:
    return split_lines(file.chunks(), MAX_ROW_CHARACTERS, file.path)


def find_column(names: Sequence[str], wanted: Iterable[str]) -> int | None:
    """Return the column of the first of the `wanted` names that there is."""
    return next((found[0] for name in wanted if (found := matching_columns(names, name))), None)


def as_text(value: object, name: str, path: Path | None, line: int | None) -> str:
    if isinstance(value, float):  # A float32 of 0.1 would otherwise show 17 digits.
        is_single = abs(value) < 1e38 and float(np.float32(value)) == value
        return str(np.float32(value)) if is_single and value % 1 else repr(value)
    if value is None or isinstance(value, list | dict | bytes):
        raise UserError(f"{name!r} is missing, or holds no text or number", path, line)
    return without_lone_surrogates(str(value))


def as_list(value: object) -> list[Any] | None:
    """Return a list, also one that a CSV holds as Python, JSON or numpy would print it."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text, parse_float=str)
        return parsed if isinstance(parsed, list) else None
    inner = text[1:-1]
    if "," in inner and not re.search("['\"]", inner):
        return [item.strip() for item in inner.split(",")]
    return [re.sub(r"\\(['\"\\])", r"\1", "".join(item)) for item in _LIST_ITEM.findall(inner)]


def as_nested(cell: str) -> Any:
    """Return the records or the lists of lists that a CSV holds as JSON, or as pandas prints them.
    Any other cell is returned as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if re.match(r"\s*(\{'|\[[(\[{])", cell) and len(cell) <= _LONGEST_PRINTED:
        errors = ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_NUMPY_NOTATION.sub("", cell.strip()))
    return cell


class Tally:
    """Counts rows of some kinds, so that each kind is one warning that names its first line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: dict[str, tuple[int | None, int]] = {}

    def add(self, what: str, line: int | None) -> None:
        first, count = self._found.get(what, (line, 0))
        self._found[what] = first, count + 1

    def warn(self) -> None:
        for what, (line, count) in self._found.items():
            logger.warning("%s", UserError(f"{what} ({count:,} in all)", self._path, line))
