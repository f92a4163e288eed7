"""Cutting private keys out of text, since a model can give back what it was trained on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

PRIVATE_KEYS = "private_keys"
_MARK = "PRIVATE KEY"
_LABEL = rf"[A-Z0-9 ]{{0,30}}{_MARK}(?: BLOCK)? ?-{{4,5}}"
_LINE = r"[A-Za-z0-9+/=]{40,}+"
# Between a key's lines there may be quotes, escapes or comment marks, as in source code. Text that
# only mentions the first line of a key has no encoded lines after it, and stays.
_KEY = re.compile(
    rf"-{{4,5}} ?BEGIN {_LABEL}"
    rf"(?:.{{0,300}}?{_LINE}(?:.{{0,80}}?{_LINE})*+|[A-Za-z0-9+/=\s\\]{{40,20000}}+(?=-{{4}}))"
    rf"(?:.{{0,200}}?-{{4,5}} ?END {_LABEL})?",
    re.DOTALL,
)
_LONGEST_KEY = 1 << 16


def without_private_keys(text: str, dropped: Counter[str]) -> str:
    if _MARK not in text:
        return text
    text, count = _KEY.subn("", text)
    if count:
        dropped[PRIVATE_KEYS] += count
    return text


def stream_without_private_keys(chunks: Iterable[str], dropped: Counter[str]) -> Iterator[str]:
    """The end of each chunk waits for the next one, in which a key may go on."""
    held = ""
    for chunk in chunks:
        text = held + chunk
        end = max(len(text) - _LONGEST_KEY, 0)
        if _MARK in text:
            spans = (key.span() for key in _KEY.finditer(text))
            end = next((start for start, stop in spans if start < end < stop), end)
            if len(text) - end > 4 * _LONGEST_KEY:  # No key is that long, so nothing need wait.
                end = len(text)
        if end:
            yield without_private_keys(text[:end], dropped)
        held = text[end:]
    yield without_private_keys(held, dropped)
