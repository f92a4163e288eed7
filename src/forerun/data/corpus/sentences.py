"""A document as readers hand it to the tokenizer: its exact text, and where its sentences meet."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

# The splitter slows down on longer text, and one unbalanced quote would swallow all of it.
_MAX_PARAGRAPH_CHARACTERS = 10_000


@dataclass(frozen=True, slots=True)
class Document:
    text: str
    """The tokenizer gets this text unchanged, with all its whitespace."""
    breaks: list[int]
    """These are the offsets at which a sentence ends and another follows. The whitespace between
    the two goes with the second, as the space before a word does in a byte-level token."""
    is_code: bool = False

    @classmethod
    def from_prose(cls, text: str) -> Self:
        """Find the sentences of running text. None of them spans a line break."""
        import sentencex  # Text with a sentence on each line can do without the package.

        ends = []
        for start, paragraph in _paragraphs(text):
            end = 0
            for sentence in filter(None, map(str.strip, sentencex.segment("en", paragraph))):
                if (found := paragraph.find(sentence, end)) >= 0:
                    end = found + len(sentence)
                    ends.append(start + end)
        return cls(text, ends[:-1])

    @classmethod
    def from_lines(cls, text: str, *, is_code: bool = False) -> Self:
        """Take each line that is not blank as a sentence."""
        ends, start = [], 0
        for line in text.split("\n"):
            if length := len(line.rstrip()):
                ends.append(start + length)
            start += len(line) + 1
        return cls(text, ends[:-1], is_code)

    @property
    def sentences(self) -> list[str]:
        """Return the sentences, which join to the text."""
        return [self.text[start:end] for start, end in pairwise([0, *self.breaks, len(self.text)])]


def cut_point(text: str, start: int, end: int) -> int:
    """Return the last position in `text[start:end]` where a cut does least harm."""
    for mark in ("\n", ". ", "。", " ", "\t", "，"):
        place = text.rfind(mark, (start + end) // 2, end)
        if place > start:
            return place + len(mark.rstrip())
    return end


def _paragraphs(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its offset, and a very long line in parts."""
    offset = 0
    for line in text.split("\n"):
        start = 0
        while len(line) - start > _MAX_PARAGRAPH_CHARACTERS:
            end = cut_point(line, start, start + _MAX_PARAGRAPH_CHARACTERS)
            yield offset + start, line[start:end]
            start = end
        if start < len(line):
            yield offset + start, line[start:]
        offset += len(line) + 1
