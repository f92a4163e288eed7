"""What every reader of click logs gives: blocks of rows that know where they came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from forerun.files.errors import UserError


class NoRows(UserError):
    """Among several files, such a one is passed over."""


@dataclass(frozen=True)
class Block:
    path: Path
    cells: pa.Table
    place: Callable[[int], int]
    """A row's line in the file or, if the file has none, its number."""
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
            return UserError(cause, self.path, self.place(row))
        return UserError(f"row {self.place(row)}: {cause}", self.path)


class LogFile(Protocol):
    path: Path
    names: list[str]
    header_line: int | None

    def blocks(self, names: Sequence[str], *, keep_empty_rows: bool = False) -> Iterator[Block]:
        """These columns of every row. No block is empty."""
