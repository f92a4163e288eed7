"""Opening a click log of any format, and finding its columns by name."""

from collections.abc import Sequence
from pathlib import Path

from forerun.data.clicks.libsvm import LibsvmLog, looks_like_libsvm
from forerun.data.clicks.readers import DelimitedLog, ParquetLog
from forerun.data.tabular import is_parquet, matching_columns
from forerun.files.errors import UserError, suggestion
from forerun.files.text import TextFile

MAX_COLUMNS = 4096

LogFile = DelimitedLog | ParquetLog | LibsvmLog


def open_log(path: Path, expected: Sequence[str]) -> LogFile:
    log: LogFile
    if is_parquet(path):
        log = ParquetLog(path)
    elif looks_like_libsvm(next((file := TextFile(path)).chunks(), "")):
        log = LibsvmLog(path, file, expected)
    else:
        log = DelimitedLog(path, file, expected)
    if len(log.names) > MAX_COLUMNS:
        cause = f"has {len(log.names):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise UserError(cause, path, log.header_line)
    return log


def find_column(log: LogFile, name: str) -> str | None:
    """Return how this file spells the name, if it has such a column."""
    found = matching_columns(log.names, name)
    if len(found) > 1:
        raise UserError(f"has {len(found)} columns named {name!r}", log.path, log.header_line)
    return log.names[found[0]] if found else None


def require_column(log: LogFile, name: str) -> str:
    if (found := find_column(log, name)) is None:
        hint = suggestion(name, log.names) or f"; it has {format_names(log.names)}"
        raise UserError(f"has no column {name!r}{hint}", log.path, log.header_line)
    return found


def format_names(names: Sequence[str], most: int = 30) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name[:40] for name in names[:most]) + more or "none"
