"""Which entries of a vocabulary begin and end words, for each way of spelling pieces.

As in BERT's own tokenizer, a punctuation mark or a Chinese character is a word by itself. In other
scripts without spaces, such as Thai, a piece that starts with a letter begins a word.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Scheme = Literal["wordpiece", "bytes", "metaspace"]

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces between words.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]+"
)
# Byte-level BPE spells a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# Of U+2000 to U+9FFF and U+F000 to U+FFFF: marks, symbols, kana, Han and full-width forms.
_FIRST_BYTES_OF_WORDS = {*range(0xE2, 0xEA), 0xEF}
_FIRST_WIDE_CHARACTER, _FIRST_HANGUL = "\u2e80", "\uac00"


class Boundaries(NamedTuple):
    starts: NDArray[np.bool_]
    ends: NDArray[np.bool_]
    """Whatever follows one of these begins a word too."""


def boundaries(tokens: Sequence[str], scheme: Scheme, continuing_prefix: str) -> Boundaries:
    if scheme == "wordpiece":
        starts = [not token.startswith(continuing_prefix) for token in tokens]
        return Boundaries(np.array(starts), np.zeros(len(tokens), bool))
    edges = _byte_edges if scheme == "bytes" else _edges
    return Boundaries(*np.array([edges(token or " ") for token in tokens]).T.copy())


def _is_wide(character: str) -> bool:
    """Tell whether a character is Han, kana or a full-width form."""
    return _FIRST_WIDE_CHARACTER <= character < _FIRST_HANGUL or "\uff00" <= character <= "\uffef"


def _edges(token: str) -> tuple[bool, bool]:
    is_unspaced_letter = token[0].isalpha() and bool(UNSPACED.match(token))
    return _is_break(token[0]) or is_unspaced_letter, _is_break(token[-1])


def _byte_edges(token: str) -> tuple[bool, bool]:
    """A piece may begin or end in the middle of a character, which then decodes to a surrogate."""
    spelled = bytes(_BYTES.get(character, ord(" ")) for character in token)
    text = spelled.decode(errors="surrogateescape")
    starts, ends = _edges(text)
    is_cut = unicodedata.category(text[0]) == "Cs"
    return starts or (is_cut and spelled[0] in _FIRST_BYTES_OF_WORDS), ends


@cache
def _is_break(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "PSZ" or category == "Cc" or _is_wide(character)  # ▁ is a symbol
