"""The text column of JSONL, CSV and Parquet files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from forerun.data.tabular import (
    DelimitedTable,
    fold_name,
    matching_columns,
    open_parquet,
    parse_record,
    quote_names,
    without_lone_surrogates,
)
from forerun.files.errors import UserError

_USUAL_COLUMNS = ("text", "content", "body", "article", "document", "sentence")
_PARQUET_BATCH_ROWS = 256


def _find_text(names: Sequence[str], wanted: str | None) -> int | None:
    if wanted:
        return min(matching_columns(names, wanted), default=None)
    folded = list(map(fold_name, names))
    return next((folded.index(name) for name in _USUAL_COLUMNS if name in folded), None)


def _require_text(names: Sequence[str], wanted: str | None, path: Path, line: int | None) -> int:
    if (index := _find_text(names, wanted)) is None:
        cause = f"has no column {wanted or 'text'!r} (found {quote_names(names)})"
        raise UserError(f"{cause}; name one with --text_column, or leave the file out", path, line)
    return index


def jsonl_texts(lines: str, first_line: int, column: str | None, path: Path) -> Iterator[str]:
    for number, line in enumerate(lines.split("\n"), first_line):
        if not line.strip():
            continue
        record = parse_record(line, path, number)
        keys = list(record)
        index = _require_text(keys, column, path, number)
        text = record[keys[index]]
        if isinstance(text, list) and all(isinstance(part, str) for part in text):
            text = "\n".join(text)
        if not isinstance(text, str | None):
            raise UserError(f"{keys[index]!r} holds {str(text)[:40]}, not text", path, number)
        if text:
            yield without_lone_surrogates(text)


def csv_texts(chunks: Iterable[str], head: str, column: str | None, path: Path) -> Iterator[str]:
    table = DelimitedTable(
        path, head, lambda row: _find_text(row.fields, column) is not None, wide_titles=False
    )
    index = _require_text(table.names, column, path, table.top.line)
    return (row.fields[0] for row in table.rows(chunks, [index]))


def parquet_texts(path: Path, column: str | None) -> Iterator[tuple[list[str], float]]:
    """Yield batches of texts, each with the fraction of the file that has been read."""
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        index = _require_text(names, column, path, None)
        rows = 0
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=[names[index]]):
            texts = batch.column(0).to_pylist()
            for rows, text in enumerate(texts, rows + 1):  # noqa: B020
                if not isinstance(text, str | None):
                    cause = f"row {rows}: {names[index]!r} holds {str(text)[:40]}, not text"
                    raise UserError(cause, path)
            yield list(filter(None, texts)), rows / max(file.metadata.num_rows, rows, 1)
