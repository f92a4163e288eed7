"""Words and their tags, and the entities that the tags of BIO, BIOES and their kin spell."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.+))?")
_STANDARD_PREFIXES = {"L": "E", "U": "S", "M": "I"}
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters have no spaces between their words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
UNSPACED += "\U00020000-\U0003134f"
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match


class Entity(NamedTuple):
    """`start` and `end` count words or characters, and `end` is past the last."""

    start: int
    end: int
    label: str


def prefix_of(tag: str) -> str | None:
    found = _PREFIXED.fullmatch(tag)
    return _STANDARD_PREFIXES.get(found[1], found[1]) if found else None


def spell_entities(tags: Collection[str]) -> bool:
    """Tell tags for entities from those that each word has for itself, as parts of speech are."""
    return OUTSIDE in tags or (all(map(prefix_of, tags)) and "B" in map(prefix_of, tags))


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """Read the tags as CoNLL's scorer does: an I that continues nothing starts an entity.
    A tag with no prefix, such as PER, counts as an I."""
    entities: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            is_open = False
            continue
        prefix = prefix_of(tag)
        label = (tag[2:] or "_") if prefix else tag
        if is_open and prefix not in ("B", "S") and entities[-1].label == label:
            entities[-1] = entities[-1]._replace(end=index + 1)
        else:
            entities.append(Entity(index, index + 1, label))
        is_open = prefix not in ("E", "S")
    return entities


def tags_of(words: Sequence[tuple[int, int]], entities: Iterable[Entity]) -> list[str]:
    """Give BIO tags to the words that these spans of characters touch. Where spans overlap, the
    one that starts first wins, and then the longest."""
    tags, taken = [OUTSIDE] * len(words), 0
    starts, ends = [start for start, _ in words], [end for _, end in words]
    for entity in sorted(entities, key=lambda each: (each.start, -each.end)):
        first, last = bisect_right(ends, entity.start), bisect_left(starts, entity.end)
        if taken <= first < last:
            tags[first:last] = [f"B-{entity.label}"] + [f"I-{entity.label}"] * (last - first - 1)
            taken = last
    return tags


def split_words(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each word. As for BERT, a punctuation mark is a word, and so is
    a character of a script without spaces."""
    words: list[tuple[int, int]] = []
    start = 0
    for kind, characters in groupby(text, _kind):
        end = start + len(list(characters))
        follows_word = bool(words) and words[-1][1] == start
        if kind == "single":
            words += [(index, index + 1) for index in range(start, end)]
        elif follows_word and (kind == "mark" or _continues(kind, text[words[-1][0]])):
            words[-1] = words[-1][0], end
        elif kind != "space":
            words.append((start, end))
        start = end
    return words


def _continues(kind: str, first_of_word: str) -> bool:
    return kind == "letter" and _kind(first_of_word) == "letter"


def _kind(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace():
        return "space"
    if category[0] in "MC":  # A vowel sign or a joiner belongs to the character before it.
        return "mark"
    is_sign = category[0] == "P" or (category[0] == "S" and character.isascii())
    return "single" if is_sign or _IS_UNSPACED(character) else "letter"
