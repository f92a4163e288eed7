"""The layouts of plain text: recognising them, and finding their documents and sentences."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from forerun.data.corpus.sentences import Document, cut_point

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
_SENTENCE_END = re.compile(r"[.!?。！？…।؟][\"'”’)\]」』]*$")
_INNER_SENTENCE_END = re.compile(r"\w\w[.!?][\"'”’)]? +[\"“]?[^\W\d]|[。！？][^”’」』]")
# Indented lines, bullets, headings, rules, comments and settings are what a corpus's lines lack.
_STRUCTURE = re.compile(r"(\t|  )\s*\S|\s*([-*+•] |#|//|<|\.[A-Za-z]|\[.*\]$|[\w.-]+ ?=)")
_RULE = re.compile(r"\s*([-=~*_^#])\1{3,}\s*")
_WIDEST_WRAP = 132
_WIDEST_TYPED_LINE = 100
_FEW_LINES = 10
_LONGEST_NOTE = 1 << 16  # characters
_LONG_PARAGRAPH = 1500  # characters; where most are longer, they are whole texts
_SAMPLE_LINES = 2000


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
    # Unpunctuated sentences of like length, such as headlines, have full lines too. But they each
    # start with a capital or, in a script without capitals, hardly any sentence ends within one.
    if sum(following[0].isupper() for _, following in inner) > 0.8 * len(inner):
        return False
    runs_on = sum(bool(_INNER_SENTENCE_END.search(line)) for line, _ in inner) > len(inner) / 12
    runs_on = runs_on or (has_paragraphs and any(map(_SENTENCE_END.search, lines)))
    return runs_on and broken > len(inner) / 2


def is_one_document(head: str, layout: str) -> bool:
    """Tell whether a file is a manual, a note or a script, which `layout` would cut into scraps."""
    lines = head.strip("\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    filled = [line for line in lines if line.strip()]
    if layout == "paragraphs" or not filled:
        return False
    structured = sum(bool(_STRUCTURE.match(line)) for line in filled)
    rules = sum(bool(_RULE.fullmatch(line)) for line in filled)
    if structured + 10 * rules > 0.15 * len(filled):
        return True
    # Someone typed it: it has paragraphs of short lines, most of which end in mid-sentence.
    is_narrow = sum(len(line) > _WIDEST_TYPED_LINE for line in filled) <= len(filled) / 50
    ended = sum(bool(_SENTENCE_END.search(line.rstrip())) for line in filled)
    is_short = len(head) < _LONGEST_NOTE if layout == "sentences" else len(lines) <= _FEW_LINES
    return is_short and is_narrow and 0 < ended <= len(filled) / 2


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


def cut_document(chunks: Iterable[str], size: int) -> Iterator[tuple[str, bool]]:
    """Yield a file that is one document as `cut_blocks` does, but with all its whitespace."""
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > size:
            end = cut_point(text, start, start + size)
            end = start + len(text[start:end].rstrip()) if text[start:end].strip() else end
            yield text[start:end], True
            start = end
        text = text[start:]
    if text:
        yield text, False


def _last_break(text: str, pattern: re.Pattern[str], end: int) -> int | None:
    for start in (end - end // 16, 0):
        if breaks := [found.start() for found in pattern.finditer(text, start, end)]:
            return breaks[-1]
    return None


def split_documents(text: str, layout: str, resumes: bool = False) -> list[Document]:
    """The first and last documents may be partial or empty. If the first `resumes` one from the
    block before, the whitespace that it starts with lies inside that document."""
    parts = _DOCUMENT_BREAKS[layout].split(text)
    texts = [part.strip() for part in parts]
    if resumes:
        texts[0] = parts[0].rstrip()
    if layout == "sentences":
        return [Document.from_lines(each) for each in texts]
    if layout in ("wrapped", "articles"):
        texts = list(map(_unwrap, texts))
    return [Document.from_prose(each) for each in texts]


def _unwrap(text: str) -> str:
    """The line breaks and the indentation of a hard-wrapped paragraph are layout, not text."""
    unwrapped = "\n\n".join(" ".join(paragraph.split()) for paragraph in _BLANK_LINE.split(text))
    return f" {unwrapped}" if text[:1].isspace() and not unwrapped[:1].isspace() else unwrapped
