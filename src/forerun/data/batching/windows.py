"""Cutting a text that is too long for a sequence into windows that overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from forerun.data.batching.labelled import TEXTS_AT_ONCE, TokenizedSequences
from forerun.data.batching.ragged import Ints
from forerun.data.corpus.vocabulary import Vocabulary

_MAX_OVERLAP, _MAX_QUESTION = 128, 64


@dataclass(frozen=True)
class _Tokens:
    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class WindowedText(NamedTuple):
    characters: NDArray[np.int32]
    """[tokens, 2] the first character of each token of the text, and the one after its last."""
    sequences: range
    """The numbers of its windows among all sequences."""
    firsts: Ints
    """[windows] the first token of the text that each window holds."""
    size: int
    """The most tokens of the text in a window. The last may have fewer."""
    prefix: int
    """The number of tokens before them in a sequence: special ones, and any question."""

    def most_central(self, tokens: Ints) -> Ints:
        """Return, for each token, the window that gives it the most context on its poorer side."""
        borders = (self.firsts[:-1] + self.size + self.firsts[1:]) // 2
        return np.searchsorted(borders, tokens, "right")


class Windows:
    """Each item is a text, or a question and a text. Every window repeats the question."""

    def __init__(
        self,
        items: Sequence[tuple[str, ...]],
        vocabulary: Vocabulary,
        max_length: int,
        *,
        has_segments: bool,
    ) -> None:
        self.texts: list[WindowedText] = []
        self.cut_questions, self._max_length = 0, max_length

        def batches() -> Iterator[list[_Tokens]]:
            for first in range(0, len(items), TEXTS_AT_ONCE):
                part = items[first : first + TEXTS_AT_ONCE]
                encoded = vocabulary.tokenizer.encode_batch([t if t[1:] else t[0] for t in part])
                pairs = zip(encoded, part, strict=True)
                yield [each for found, item in pairs for each in self._cut(found, len(item) - 1)]

        self.sequences = TokenizedSequences(batches(), has_segments=has_segments)

    def owners(self) -> list[tuple[int, int]]:
        """Return each sequence's text, and which of that text's windows it is."""
        return [(n, w) for n, text in enumerate(self.texts) for w in range(len(text.sequences))]

    def _cut(self, encoding: Encoding, part: int) -> list[_Tokens]:
        ids, types, sources = encoding.ids, encoding.type_ids, encoding.sequence_ids
        count, special = sources.count(part), sources.count(None)
        start = sources.index(part) if count else len(ids)
        before, after = list(range(start)), list(range(start + count, len(ids)))
        if part and len(ids) > self._max_length:
            question = [index for index in before if sources[index] == 0]
            cut = set(question[min(_MAX_QUESTION, (self._max_length - special) // 2) :])
            before = [index for index in before if index not in cut]
            self.cut_questions += bool(cut)
        size = max(self._max_length - len(before) - len(after), 1)
        step = size - min(_MAX_OVERLAP, self._max_length // 3, size // 2)
        firsts = np.arange(0, max(count - size, 0) + step, step)
        number = self.texts[-1].sequences.stop if self.texts else 0
        characters = np.array(encoding.offsets[start : start + count], np.int32).reshape(-1, 2)
        numbers = range(number, number + len(firsts))
        self.texts.append(WindowedText(characters, numbers, firsts, size, len(before)))
        if len(ids) <= self._max_length:
            return [_Tokens(ids, types)]
        windows = []
        for first in firsts.tolist():
            kept = [*before, *range(start + first, start + min(first + size, count)), *after]
            windows.append(_Tokens([ids[n] for n in kept], [types[n] for n in kept]))
        return windows
