"""Splitting CSV and TSV into rows, for corpora, labelled data and click logs alike."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from forerun.files.errors import UserError

if TYPE_CHECKING:
    from _csv import Reader

logger = logging.getLogger(__name__)

DELIMITERS = (",", ";", "\t", "|")
MAX_ROW_CHARACTERS = 1 << 26


class Row(NamedTuple):
    line: int
    fields: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, map(str.strip, self.fields)))

    @property
    def width(self) -> str:
        """For a message. A lone field is shown, since it is mostly a note and no row at all."""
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

    def sample(self, head: str, count: int) -> list[Row]:
        """The first rows that hold anything. The dialect is a guess, so nothing is a fault."""
        reader, line = self._reader(f"{each}\n" for each in head.split("\n")), 1
        rows: list[Row] = []
        while len(rows) < count and (fields := next(reader, None)) is not None:
            if any(map(str.strip, fields)):
                rows.append(Row(line, fields))
            line = reader.line_num + 1
        return rows

    def rows(self, lines: Iterable[str], first_line: int, path: Path) -> Iterator[Row]:
        """All but blank lines. No stray quote makes one row of several."""
        number, length, has_warned = first_line, 0, False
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
                yield Row(number, fields)
            number += len(spanned)
            spanned.clear()

    def open_quote(self, text: str) -> int | None:
        """Where a quoted field starts that `text` does not close."""
        if not self.quoted or '"' not in text:
            return None
        ordinary = f"[^{re.escape(self.delimiter)}\\n]"
        closed = f'(?:[^"]++|(?<={ordinary})"|"(?:[^"]++|"")*+")*+'
        found = re.match(closed, text)
        return found.end() if found and found.end() < len(text) else None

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
    """Whether tab-separated lines that quotes join into `fields` are each a row already."""
    tabs = {line.count("\t") for line in lines if line.strip()}
    return len(tabs) == 1 and tabs.pop() >= max(len(fields) - 1, 1)
