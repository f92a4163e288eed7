"""Parsers of Slurm's compressed lists. They raise ValueError rather than go past `MAX_ENTRIES`."""

import itertools
import math
import re
import reprlib

MAX_ENTRIES = 1 << 16
MAX_NAME_LENGTH = 255

_NAME = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_BRACKET = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_TASKS = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")


def expand_nodes(text: str) -> list[str]:
    """`gpu[08-10,3],a7` is gpu08, gpu09, gpu10, gpu3, a7. Of several brackets, the last varies
    fastest."""
    patterns = _NAME.findall(text)
    if not patterns or ",".join(patterns) != text:
        raise ValueError(f"expected names such as gpu[01-04],a7, got {reprlib.repr(text)}")
    names: list[str] = []
    for pattern in patterns:
        names += _expand_name(pattern, room=MAX_ENTRIES - len(names))
    return names


def expand_tasks(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    counts: list[int] = []
    for item in text.split(","):
        found = _TASKS.fullmatch(item)
        count, repeats = (int(found[1]), int(found[2] or 1)) if found else (0, 0)
        if not (count and repeats):
            raise ValueError(f"expected counts such as 2(x3),1, got {reprlib.repr(text)}")
        _check_room(repeats, MAX_ENTRIES - len(counts))
        counts += [count] * repeats
    return counts


def _expand_name(pattern: str, room: int) -> list[str]:
    pieces = _BRACKET.split(pattern)  # Text and brackets alternate.
    brackets = [[_parse_range(item) for item in text.split(",")] for text in pieces[1::2]]
    _check_room(math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets), room)
    choices = [[piece] for piece in pieces]
    choices[1::2] = (
        [f"{number:0{width}}" for numbers, width in spans for number in numbers]
        for spans in brackets
    )
    if sum(max(map(len, options)) for options in choices) > MAX_NAME_LENGTH:
        raise ValueError(f"a name is longer than {MAX_NAME_LENGTH} characters")
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _parse_range(text: str) -> tuple[range, int]:
    """Return the numbers, and the width that they are padded to."""
    found = _RANGE.fullmatch(text)
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(f"expected a number or an ascending range, got {reprlib.repr(text)}")
    return numbers, len(found[1])


def _check_room(entries: int, room: int) -> None:
    if entries > room:
        raise ValueError(f"the list expands to more than {MAX_ENTRIES:,} entries")
