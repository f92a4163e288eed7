"""The items of a JSON array, read one at a time so that the file may be of any size."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from forerun.files.errors import UserError

MAX_VALUE_CHARACTERS = 1 << 26
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]++|//[^\n]*+\n|/\*.*?\*/)*+", re.DOTALL)
_LOOKAHEAD = 1 << 12  # A value or an error this near the buffer's end may be due to the cut.


def json_values(chunks: Iterable[str], path: Path) -> Iterator[tuple[object, int]]:
    """Yield each item of a top-level array, or else each top-level value, with its line."""
    decode = json.JSONDecoder(strict=False).raw_decode
    rest = iter(chunks)
    text, start, line, is_all, in_array = "", 0, 1, False, False

    def read_on() -> None:
        """Double what is buffered, so that a long value is parsed only a few times."""
        nonlocal text, start, is_all
        parts, added = [text[start:]], 0
        if len(parts[0]) > MAX_VALUE_CHARACTERS:
            cause = f"a JSON value is longer than the limit of {MAX_VALUE_CHARACTERS:,} characters"
            raise UserError(cause, path, line)
        while added <= min(len(parts[0]), MAX_VALUE_CHARACTERS - len(parts[0])) and not is_all:
            chunk = next(rest, None)
            is_all = chunk is None
            parts.append(chunk or "")
            added += len(parts[-1])
        text, start = "".join(parts), 0

    while True:
        gap = _BETWEEN_VALUES.match(text, start)
        assert gap
        line, start = line + gap[0].count("\n"), gap.end()
        if len(text) - start < _LOOKAHEAD and not is_all:
            read_on()
        elif start == len(text):
            if in_array:
                raise UserError("the JSON array is not closed: the file is cut off", path, line)
            return
        elif text[start] == ("]" if in_array else "["):
            in_array, start = not in_array, start + 1
        else:
            try:
                value, end = decode(text, start)
            except json.JSONDecodeError as error:
                is_cut = len(text) - error.pos < _LOOKAHEAD or "Unterminated" in error.msg
                if is_cut and not is_all:
                    read_on()
                    continue
                line += text.count("\n", start, error.pos)
                found = repr(text[error.pos : error.pos + 20] or "the file's end")
                raise UserError(f"broken JSON at {found} ({error.msg})", path, line) from None
            except (RecursionError, ValueError):
                cause = "the JSON is nested too deeply or holds a huge number"
                raise UserError(cause, path, line) from None
            yield value, line
            line, start = line + text.count("\n", start, end), end
