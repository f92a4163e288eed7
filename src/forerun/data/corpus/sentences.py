"""Splitting running text into sentences."""

from collections.abc import Iterator

import sentencex

# The splitter slows down on longer text, and one unbalanced quote would swallow all of it.
_MAX_PARAGRAPH_CHARACTERS = 10_000


def split_sentences(text: str) -> list[str]:
    """Sentences, of which none spans a line break."""
    return [
        stripped
        for line in text.split("\n")
        for paragraph in _bounded(line)
        for sentence in sentencex.segment("en", paragraph)
        if (stripped := sentence.strip())
    ]


def cut_point(text: str, start: int, end: int) -> int:
    """The last place in `text[start:end]` where a cut does least harm."""
    for mark in ("\n", ". ", "。", " ", "\t", "，"):
        place = text.rfind(mark, (start + end) // 2, end)
        if place > start:
            return place + len(mark.rstrip())
    return end


def _bounded(line: str) -> Iterator[str]:
    start = 0
    while len(line) - start > _MAX_PARAGRAPH_CHARACTERS:
        end = cut_point(line, start, start + _MAX_PARAGRAPH_CHARACTERS)
        yield line[start:end]
        start = end
    if start < len(line):
        yield line[start:]
