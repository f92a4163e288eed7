"""The text column of JSONL, CSV and Parquet files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from forerun.data.tabular import DELIMITERS, MAX_ROW_CHARACTERS, Dialect
from forerun.files.compression import open_decompressed
from forerun.files.errors import UserError
from forerun.files.text import split_lines

MAX_RECORD_CHARACTERS = 1 << 28
_USUAL_COLUMNS = ("text", "content", "body", "article", "document", "sentence")
_HEADER_SEARCH_LINES = 20
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_PARQUET_BATCH_ROWS = 256


def find_column(names: Sequence[str], wanted: str | None) -> int | None:
    if wanted in names:
        return names.index(wanted)
    folded = [name.strip().casefold() for name in names]
    candidates = (wanted.casefold(),) if wanted else _USUAL_COLUMNS
    return next((folded.index(name) for name in candidates if name in folded), None)


def _no_column(names: Sequence[str], wanted: str | None, path: Path, line: int | None) -> UserError:
    shown = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    cause = f"has no column {wanted or 'text'!r} (found {shown})"
    return UserError(f"{cause}; name one with --text_column, or leave the file out", path, line)


def looks_like_jsonl(head: str) -> bool:
    return re.match(r'\s*\{\s*"[^"\n]*"\s*:', head) is not None


def jsonl_texts(lines: str, first_line: int, column: str | None, path: Path) -> Iterator[str]:
    for number, line in enumerate(lines.split("\n"), first_line):
        if not line.strip():
            continue
        record = parse_record(line, path, number)
        keys = list(record)
        index = find_column(keys, column)
        if index is None:
            raise _no_column(keys, column, path, number)
        text = record[keys[index]]
        if isinstance(text, list) and all(isinstance(part, str) for part in text):
            text = "\n".join(text)
        if not isinstance(text, str | None):
            raise UserError(f"{keys[index]!r} holds {str(text)[:40]}, not text", path, number)
        if text:
            yield without_lone_surrogates(text)


def without_lone_surrogates(text: str) -> str:
    """JSON can spell them, and no tokenizer takes them."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def parse_record(line: str, path: Path, number: int) -> dict[str, object]:
    expected = "each line must hold one JSON object"
    line = line.removeprefix("\ufeff")  # where files were joined end to end
    if line.lstrip().startswith("["):
        raise UserError(
            f"{expected}, but this is an array; `jq -c '.[]'` converts it", path, number
        )
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        found = repr(line[error.pos :][:20]) if error.pos < len(line) else "the line's end"
        cause = f"broken JSON at column {error.colno}, {found} ({error.msg}); {expected}"
        raise UserError(cause, path, number) from None
    except (RecursionError, ValueError):
        raise UserError(
            "the JSON is nested too deeply or holds a huge number", path, number
        ) from None
    if not isinstance(record, dict):
        raise UserError(f"{expected}, not a {type(record).__name__}", path, number)
    return record


def csv_texts(chunks: Iterable[str], head: str, column: str | None, path: Path) -> Iterator[str]:
    header_line, delimiter, header, index = _find_header(head, column, path)
    lines = islice(split_lines(chunks, MAX_ROW_CHARACTERS, path), header_line, None)
    for row in Dialect.of(head, delimiter).rows(lines, header_line + 1, path):
        if len(header) == 1:
            yield delimiter.join(row.fields)
        elif any(map(str.strip, row.fields)):
            if len(row.fields) <= index or any(map(str.strip, row.fields[len(header) :])):
                cause = f"the row has {row.width}, but the header has {len(header)}"
                raise UserError(cause, path, row.line)
            yield row.fields[index]


def _find_header(head: str, column: str | None, path: Path) -> tuple[int, str, list[str], int]:
    """The header's line, the delimiter, the names and the text's place. A title may come first."""
    lines = enumerate(head.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES], 1)
    rows = [(number, *_split_widest(line)) for number, line in lines if line.strip()]
    for (number, delimiter, names), following in zip_longest(rows, rows[1:]):
        if (index := find_column(names, column)) is not None:
            # With one column, its commas are text, quoted or not.
            return number, delimiter if len(names) > 1 else "\x1f", names, index
        if sum(map(bool, names)) > 1 and following and len(following[2]) == len(names):
            raise _no_column(names, column, path, number)  # no title: what follows is data
    raise _no_column(rows[0][2] if rows else [], column, path, rows[0][0] if rows else 1)


def _split_widest(line: str) -> tuple[str, list[str]]:
    samples = ((mark, Dialect(mark, True).sample(line[:100_000], 1)) for mark in DELIMITERS)
    splits = ((mark, rows[0].fields if rows else []) for mark, rows in samples)
    return max(splits, key=lambda split: len(split[1]))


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


def parquet_texts(path: Path, column: str | None) -> Iterator[tuple[list[str], float]]:
    """Batches of texts, each with the share of the file that has been read."""
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        index = find_column(names, column)
        if index is None:
            raise _no_column(names, column, path, None)
        rows = 0
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=[names[index]]):
            texts = batch.column(0).to_pylist()
            for rows, text in enumerate(texts, rows + 1):  # noqa: B020
                if not isinstance(text, str | None):
                    cause = f"row {rows}: {names[index]!r} holds {str(text)[:40]}, not text"
                    raise UserError(cause, path)
            yield list(filter(None, texts)), rows / max(file.metadata.num_rows, rows, 1)
