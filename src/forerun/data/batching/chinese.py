"""Words in Chinese, which is written without spaces and tokenized a character at a time."""

import re

import numpy as np

from forerun.data.batching.ragged import Flags, Ints, offsets_of
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


class ChineseWords:
    """Joins tokens back into text and lets jieba cut it. A `##` piece always stays with its own
    word, and two words in other scripts are never joined."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.scheme != "wordpiece":
            raise UserError("--do_whole_word_mask_cn needs a WordPiece vocabulary")
        spellings = [
            "\n" if special else token if starts else token[2:]
            for token, starts, special in zip(
                vocabulary.tokens, vocabulary.boundaries.starts, vocabulary.is_special, strict=True
            )
        ]
        self._is_han = np.array([bool(_HAN.match(spelling)) for spelling in spellings])
        # Each spelling, and then each again after a space.
        self._spellings = np.array([*spellings, *(f" {each}" for each in spellings)], object)
        self._lengths = np.array([len(each) for each in self._spellings])

    def __call__(self, ids: Ints, starts_word: Flags) -> Flags:
        """Of the tokens that start a WordPiece word, those that also start one of jieba's."""
        import rjieba

        is_han = self._is_han[ids]
        spaced = starts_word & ~is_han & ~np.roll(is_han, 1)
        spellings = ids + len(self._is_han) * spaced
        text = "".join(self._spellings[spellings].tolist())
        is_cut = np.zeros(len(text) + 1, bool)
        is_cut[offsets_of(np.fromiter(map(len, rjieba.cut(text)), np.int64))] = True
        at_cut: Flags = is_cut[offsets_of(self._lengths[spellings])[:-1]]
        return np.asarray(spaced | (starts_word & at_cut))
