"""The layouts of plain text: recognising them, and finding their documents and sentences."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import sentencex

LAYOUTS = {
    "sentences": "a sentence per line",
    "paragraphs": "a paragraph per line",
    "wrapped": "hard-wrapped prose",
    "articles": "hard-wrapped articles",
    "documents": "a document per line",
}

_BLANK_LINE = re.compile(r"\n\s*\n")
_DOCUMENT_BREAKS = {
    "sentences": _BLANK_LINE,
    "paragraphs": _BLANK_LINE,
    "articles": _BLANK_LINE,
    # One blank line ends a paragraph and two follow a heading; three start a chapter.
    "wrapped": re.compile(r"\n(?:[^\S\n]*\n){3,}"),
    "documents": re.compile(r"\n"),
}
_SENTENCE_END = re.compile(r"[.!?。！？…][\"'”’)\]」』]*$")
_INNER_SENTENCE_END = re.compile(r"\w\w[.!?][\"'”’)]? +[\"“]?[^\W\d]|[。！？][^”’」』]")
_WIDEST_WRAP = 132
_LONG_PARAGRAPH = 1500  # characters; where most are longer, they are whole texts
_SAMPLE_LINES = 2000
# The splitter slows down on longer text, and one unbalanced quote would swallow all of it.
_MAX_PARAGRAPH_CHARACTERS = 10_000


def detect_layout(chunks: Sequence[str]) -> str:
    """Detect the layout of a file that starts with these chunks."""
    head = "".join(chunks[:1])
    lines = [line.strip() for line in head.strip().split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    filled = [line for line in lines if line]
    breaks = sum(bool(line) and not following for line, following in pairwise(lines))
    if _is_wrapped(lines, has_paragraphs=breaks > 0):
        sizes = sorted(map(len, _BLANK_LINE.split(head)))
        return "articles" if breaks and sizes[len(sizes) // 2] > _LONG_PARAGRAPH else "wrapped"
    several_sentences = sum(bool(_INNER_SENTENCE_END.search(line)) for line in filled)
    if several_sentences <= len(filled) / 2:
        has_blank_line = breaks or _BLANK_LINE.search("".join(chunks).strip())
        return "sentences" if has_blank_line else "documents"
    # Among lines that are whole texts, a rare blank one is a stray and not a separator.
    return "paragraphs" if breaks > len(filled) / 100 else "documents"


def _is_wrapped(lines: list[str], *, has_paragraphs: bool) -> bool:
    """Wrapped lines break in mid-sentence, where the next word would not have fitted."""
    inner = [(line, following) for line, following in pairwise(lines) if line and following]
    if len(inner) < 2:
        return False
    width = sorted(len(line) for line, _ in inner)[len(inner) * 9 // 10]
    if not 30 <= width <= _WIDEST_WRAP:
        return False
    broken = sum(
        len(line) + len(following.split(None, 1)[0]) >= 0.85 * width
        and not _SENTENCE_END.search(line)
        for line, following in inner
    )
    # Unpunctuated sentences of like length have full lines too, but none that ends anywhere.
    runs_on = any(_INNER_SENTENCE_END.search(line) for line, _ in inner)
    runs_on = runs_on or (has_paragraphs and any(map(_SENTENCE_END.search, lines)))
    return runs_on and broken > len(inner) / 2


def cut_blocks(chunks: Iterable[str], layout: str, size: int) -> Iterator[tuple[str, bool]]:
    """Yield texts of at most `size` characters, and whether each one's last document goes on.

    A document is cut only if it is longer than `size`, and then at places that depend on that
    document alone, so that its duplicates are recognised.
    """
    text, inside_document = "", False
    for chunk in chunks:
        text += chunk
        while len(text := text if inside_document else text.lstrip()) > size:
            end = _last_break(text, _DOCUMENT_BREAKS[layout], size)
            inside_document = end is None
            if end is None:
                end = cut_point(text, 0, size)
                end = len(text[:end].rstrip()) or end  # a break is never cut in two
            yield text[:end], inside_document
            text = text[end:]
    if text or inside_document:
        yield text, False


def _last_break(text: str, pattern: re.Pattern[str], end: int) -> int | None:
    for start in (end - end // 16, 0):
        if breaks := [found.start() for found in pattern.finditer(text, start, end)]:
            return breaks[-1]
    return None


def split_documents(text: str, layout: str) -> list[list[str]]:
    """Return each document's sentences. The first and last documents may be partial or empty."""
    documents = _DOCUMENT_BREAKS[layout].split(text)
    if layout == "sentences":
        return [list(filter(None, map(str.strip, each.split("\n")))) for each in documents]
    if layout in ("wrapped", "articles"):
        documents = [
            "\n".join(" ".join(paragraph.split()) for paragraph in _BLANK_LINE.split(each))
            for each in documents
        ]
    return [split_sentences(each) for each in documents]


def split_sentences(text: str) -> list[str]:
    """Split text into sentences, none of which spans a line break."""
    return [
        stripped
        for line in text.split("\n")
        for paragraph in _bounded(line)
        for sentence in sentencex.segment("en", paragraph)
        if (stripped := sentence.strip())
    ]


def cut_point(text: str, start: int, end: int) -> int:
    """Return the last position in `text[start:end]` where a cut does least harm."""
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
