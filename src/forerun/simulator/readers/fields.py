"""What the readers share. A parser raises errors without a place, and `located` adds it."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from forerun.files.errors import UserError, suggestion

_Value = TypeVar("_Value")
SMALL_FILE_CHARACTERS = 1 << 20
_LARGEST_NUMBER = 2**63 - 1
_MAX_LISTED = 16


@contextmanager
def located(path: Path, line: int | None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(error.cause, path, line) from None


def whole_number(word: str, what: str, least: int = 0, most: int = _LARGEST_NUMBER) -> int:
    try:
        number = int(word.removesuffix(".0"))  # Scripts write computed times as floats.
    except ValueError:
        raise UserError(f"{what} must be a whole number, not {reprlib.repr(word)}") from None
    if number < 0 <= least:
        raise UserError(f"{what} is negative: {reprlib.repr(number)}")
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most:,}"
        raise UserError(f"{what} must be {bound}, not {reprlib.repr(number)}")
    return number


def choose(word: str, what: str, choices: Mapping[str, _Value]) -> _Value:
    """The value that `word` names, in any letter case."""
    if word in choices:
        return choices[word]
    by_lower_case = {name.lower(): name for name in choices}
    if word.lower() in by_lower_case:
        return choices[by_lower_case[word.lower()]]
    listed = ", ".join(islice(choices, _MAX_LISTED)) + ", …" * (len(choices) > _MAX_LISTED)
    hint = suggestion(word[:100], choices) or f"; expected one of {listed}"
    raise UserError(f"unknown {what} {reprlib.repr(word)}{hint}")


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a `key: value` file, less comments and blank ones."""
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.partition("#")[0].strip():
            yield number, line
