"""Turning what users type, or what a config file holds, into a setting's type."""

import math
import numbers
import os
import re
import reprlib
import shlex
import types
import typing
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from forerun.files.addresses import is_address, redacted, split_list

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "f", "n", "0"), False),
}
_WORDS_FOR_NONE = {"none", "null", "auto", ""}
_COUNT_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def without_none(kind: Any) -> Any:
    """Return `X` for the type `X | None`."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return next(option for option in typing.get_args(kind) if option is not types.NoneType)
    return kind


def convert(value: object, kind: Any) -> Any:
    """Convert `value` to a `kind`, or raise a ValueError that says what was expected."""
    plain = without_none(kind)
    if plain is not kind and _means_none(value, plain):
        is_word = value is not None and _means_none(value, str)
        # An empty list of names is not the same as leaving the names to forerun.
        return () if plain == tuple[str, ...] and is_word else None
    if hasattr(plain, "from_value"):
        return plain.from_value(value)
    if typing.get_origin(plain) is Literal:
        return _choice(value, typing.get_args(plain))
    if typing.get_origin(plain) is tuple:
        return tuple(convert(item, typing.get_args(plain)[0]) for item in _items(value))
    if plain is bool:
        return _boolean(value)
    if plain in (int, float):
        return _number(value, plain)
    if isinstance(value, str | os.PathLike) and (text := os.fspath(value)):
        if plain is Path and is_address(text):
            raise ValueError(f"{redacted(text)} is a remote address, and this must be a local path")
        return Path(os.path.expanduser(text)) if plain is Path else text  # noqa: PTH111
    if plain is str and isinstance(value, numbers.Real):
        return str(value)
    raise ValueError(f"expected {'a path' if plain is Path else 'text'}, got {reprlib.repr(value)}")


def command_words(value: object) -> tuple[str, ...]:
    """Return a command's arguments. A string is split as by a shell, but nothing is expanded."""
    words = shlex.split(value) if isinstance(value, str) else value
    if not (words and isinstance(words, list | tuple)):
        raise ValueError(f"expected the words of a command, got {reprlib.repr(value)}")
    return tuple(map(str, words))


def expand_count(value: object) -> object:
    """Write out a count such as 300M or 1.5B, and return anything else as it is."""
    found = isinstance(value, str) and re.fullmatch(r"\s*(\d*\.?\d+)\s*([kmbt])\s*", value.lower())
    return str(Decimal(found[1]) * _COUNT_SUFFIXES[found[2]]) if found else value


def _means_none(value: object, kind: Any) -> bool:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]  # A list flag was given one word.
    words = {"none", ""} if kind in (str, Path) else _WORDS_FOR_NONE
    words = words - set(typing.get_args(kind))  # `none` may be one of the choices.
    return value is None or (isinstance(value, str) and value.lower() in words)


def _choice(value: object, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if isinstance(value, str) and choice.lower() == value.strip().lower():
            return choice
    raise ValueError(f"expected one of {', '.join(choices)}, got {reprlib.repr(value)}")


def _items(value: object) -> list[object]:
    items: list[object] = []
    for part in value if isinstance(value, list | tuple) else [value]:
        if isinstance(part, str) and not os.path.lexists(part):  # A file's name may hold a comma.
            items += filter(None, map(str.strip, split_list(part)))
        else:
            items.append(part)
    return items


def _boolean(value: object) -> bool:
    if isinstance(value, str | int) and str(value).lower() in BOOLEAN_WORDS:
        return BOOLEAN_WORDS[str(value).lower()]
    raise ValueError(f"expected true or false, got {reprlib.repr(value)}")


def _number(value: object, kind: type) -> int | float:
    wrong = ValueError(
        f"expected {'a whole number' if kind is int else 'a number'}, got {reprlib.repr(value)}"
    )
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise wrong
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise wrong from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise wrong
    if kind is float:
        return number
    try:
        return int(str(value))  # This stays exact past 2**53.
    except ValueError:
        return int(number)  # The text is a float, such as 1e6.
