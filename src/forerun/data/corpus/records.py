"""The texts in files of records: JSONL, JSON, CSV, Parquet, Arrow and WikiExtractor's output."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from forerun.data import tabular
from forerun.data.corpus.file_kinds import NoCorpusError
from forerun.data.corpus.json_values import json_values
from forerun.data.corpus.private_keys import without_private_keys
from forerun.data.tabular import (
    DelimitedTable,
    fold_name,
    matching_columns,
    open_arrow,
    open_parquet,
    parse_record,
    quote_names,
    without_lone_surrogates,
)
from forerun.files.errors import UserError
from forerun.files.text import split_lines

NO_TEXT = "no_text"
_USUAL_COLUMNS = ("text", "content", "body", "article", "document", "sentence")
_BATCH_ROWS = 256
_RECORDS_TO_LOOK_AT = 100
_SHORTEST_MEAN_TEXT = 40  # In a folder, an array of shorter strings is taken for a list of names.
_WIKI_TITLE = re.compile(r'title="(.*)">\s*$')


@dataclass
class Notes:
    """What a reader chose and what it dropped, for the report."""

    columns: set[str] = field(default_factory=set)
    dropped: Counter[str] = field(default_factory=Counter)
    guessed_encoding: str | None = None

    def take(self) -> "Notes":
        """Return the notes so far, and start again."""
        taken = Notes(set(self.columns), Counter(self.dropped), self.guessed_encoding)
        self.columns.clear()
        self.dropped.clear()
        return taken

    def kept(self, texts: Iterable[str | None]) -> Iterator[str]:
        """Yield the texts without their private keys, and count the records that have none."""
        for text in texts:
            if not text or text.isspace():
                self.dropped[NO_TEXT] += 1
            if text:
                yield without_private_keys(text, self.dropped)


def _find_text(names: Sequence[str], wanted: str | None) -> int | None:
    if wanted:
        return min(matching_columns(names, wanted), default=None)
    folded = list(map(fold_name, names))
    return next((folded.index(name) for name in _USUAL_COLUMNS if name in folded), None)


def _no_column(names: Sequence[str], wanted: str | None) -> str:
    cause = f"has no column {wanted or 'text'!r} (found {quote_names(names)})"
    return f"{cause}; name one with --text_column, or leave the file out with --exclude"


def _choose_column(
    names: Sequence[str], wanted: str | None, path: Path, line: int | None, notes: Notes
) -> int:
    if (index := _find_text(names, wanted)) is None:
        raise NoCorpusError("table", path, _no_column(names, wanted), line)
    notes.columns.add(names[index].strip())
    return index


def _as_text(value: object, name: str, path: Path, line: int | None, row: str = "") -> str | None:
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "\n".join(value)
    if not isinstance(value, str | None):
        raise UserError(f"{row}{name!r} holds {str(value)[:40]}, not text", path, line)
    return value


def _record_text(
    record: dict[str, object], column: str | None, path: Path, line: int, notes: Notes
) -> str | None:
    keys = list(record)
    if (index := _find_text(keys, column)) is None:
        raise UserError(_no_column(keys, column), path, line)
    notes.columns.add(keys[index])
    text = _as_text(record[keys[index]], keys[index], path, line)
    return text and without_lone_surrogates(text)


def check_jsonl_has_text(lines: str, column: str | None, path: Path) -> None:
    """Tell a file of other records, such as a log, from a corpus by its first lines."""
    numbered = enumerate(lines.split("\n", _RECORDS_TO_LOOK_AT)[:_RECORDS_TO_LOOK_AT], 1)
    first = None
    for number, line in numbered:
        if line.strip():
            keys = list(parse_record(line, path, number))
            if _find_text(keys, column) is not None:
                return
            first = first or NoCorpusError("table", path, _no_column(keys, column), number)
    if first:
        raise first


def jsonl_texts(
    lines: str, first_line: int, column: str | None, path: Path, notes: Notes | None = None
) -> Iterator[str]:
    notes = notes or Notes()
    return notes.kept(
        _record_text(parse_record(line, path, number), column, path, number, notes)
        for number, line in enumerate(lines.split("\n"), first_line)
        if line.strip()
    )


def json_texts(
    chunks: Iterable[str], column: str | None, path: Path, notes: Notes, *, named: bool
) -> Iterator[str]:
    """Read an array of records or of strings, a single record, or an object that holds such an
    array of records under one key."""
    values = _unwrapped(json_values(chunks, path), column)
    first: list[tuple[object, int]] = []
    size = 0
    try:
        for value, line in islice(values, _RECORDS_TO_LOOK_AT):
            first.append((value, line))
            size += len(str(value))
            if _is_record(value, column) or size > 1 << 20:
                break
    except UserError as error:
        # A corpus that breaks off in its first record is damaged; other JSON may be a fixture.
        raise NoCorpusError("unreadable", path, error.cause, error.line) from None
    are_strings = all(isinstance(value, str) for value, _ in first)
    are_texts = are_strings and (named or size >= _SHORTEST_MEAN_TEXT * len(first))
    if first and not are_texts and not _is_record(first[-1][0], column):
        value, line = first[0]
        cause = _no_column(list(value), column) if isinstance(value, dict) and named else None
        raise NoCorpusError("json", path, cause, line if cause else None)
    for part in (first, values):
        for value, line in part:
            if isinstance(value, dict):
                value = _record_text(value, column, path, line, notes)
            text = _as_text(value, "an item", path, line)
            yield from notes.kept([text and without_lone_surrogates(text)])


def _is_record(value: object, column: str | None) -> bool:
    if not isinstance(value, dict) or (index := _find_text(list(value), column)) is None:
        return False
    text = list(value.values())[index]
    parts = text if isinstance(text, list) else [text]
    return all(isinstance(part, str | None) for part in parts)


def _unwrapped(
    values: Iterable[tuple[object, int]], column: str | None
) -> Iterator[tuple[object, int]]:
    for value, line in values:
        members = (
            value.values() if isinstance(value, dict) and not _is_record(value, column) else ()
        )
        arrays = [
            each
            for each in members
            if isinstance(each, list) and each and _is_record(each[0], column)
        ]
        for item in arrays[0] if len(arrays) == 1 else [value]:
            yield item, line


def csv_texts(
    chunks: Iterable[str], head: str, column: str | None, path: Path, notes: Notes | None = None
) -> Iterator[str]:
    notes = notes or Notes()
    table = DelimitedTable(
        path, head, lambda row: _find_text(row.fields, column) is not None, wide_titles=False
    )
    index = _choose_column(table.names, column, path, table.top.line, notes)
    return notes.kept(row.fields[0] for row in table.rows(chunks, [index]))


def wikiextractor_texts(chunks: Iterable[str], path: Path, notes: Notes) -> Iterator[str]:
    """Yield each article between `<doc …>` and `</doc>`, without the title that opens it."""
    limit = tabular.MAX_ROW_CHARACTERS
    lines: list[str] = []
    opened, title, length = 0, "", 0
    for number, line in enumerate(split_lines(chunks, limit, path), 1):
        if line.startswith("<doc id="):
            if opened:
                break
            found = _WIKI_TITLE.search(line)
            opened, title, lines, length = number, html.unescape(found[1] if found else ""), [], 0
        elif not opened:
            if line.strip():
                raise UserError("this text is outside any <doc> element", path, number)
        elif line.strip() == "</doc>":
            text = html.unescape("\n".join(lines)).strip()
            heading, _, body = text.partition("\n")
            yield from notes.kept([body.strip() if heading.strip() == title else text])
            opened = 0
        elif (length := length + len(line) + 1) > limit:
            cause = f"the article is longer than the limit of {limit:,} characters"
            raise UserError(cause, path, opened)
        else:
            lines.append(line)
    if opened:
        raise UserError("this <doc> is not closed: the file is damaged or cut off", path, opened)


def parquet_texts(
    path: Path, column: str | None, notes: Notes
) -> Iterator[tuple[list[str], float]]:
    """Yield batches of texts, each with the fraction of the file that has been read."""
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        name = names[_choose_column(names, column, path, None, notes)]
        rows = 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=[name]):
            texts = _column_texts(batch.column(0), name, rows, path, notes)
            rows += len(batch)
            yield texts, rows / max(file.metadata.num_rows, rows, 1)


def arrow_texts(path: Path, column: str | None, notes: Notes) -> Iterator[tuple[list[str], float]]:
    with open_arrow(path) as (schema, batches):
        index, rows = _choose_column(schema.names, column, path, None, notes), 0
        for batch, done in batches:
            cells = batch.column(index)
            cells.validate(full=True)  # Damaged offsets would otherwise crash the process.
            for first in range(0, len(cells), _BATCH_ROWS):
                part = cells.slice(first, _BATCH_ROWS)
                yield _column_texts(part, schema.names[index], rows + first, path, notes), done
            rows += len(cells)


def _column_texts(cells: Any, name: str, rows_before: int, path: Path, notes: Notes) -> list[str]:
    texts = (
        cell if isinstance(cell, str) else _as_text(cell, name, path, None, f"row {row}: ")
        for row, cell in enumerate(cells.to_pylist(), rows_before + 1)
    )
    return list(notes.kept(texts))
