"""Words that are never masked."""

import re
from pathlib import Path

import numpy as np

from forerun.data.batching.kernels import kernel
from forerun.data.batching.keys import Key, Keys, draw
from forerun.data.batching.ragged import Flags, Ints
from forerun.data.corpus.tokenizing import Encoder
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError
from forerun.files.text import read_text

MAX_FILE_CHARACTERS = 1 << 22
MAX_TOKENS_IN_ENTRY = 64
_CELLS = re.compile(r"\w[\"']?[,;\t]")


class StopWords:
    """An entry is tokenized like the corpus, and matches whole words only: `the` does not match
    in `the ##ory`. It may be several words, as `don't` is."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        lines = [line.strip() for line in read_text(path, limit=MAX_FILE_CHARACTERS).split("\n")]
        words = list(dict.fromkeys(filter(None, lines)))
        if not words:
            raise UserError("is empty: it holds no stop words", path)
        if 2 * len(rows := list(filter(_CELLS.search, words))) > len(words):
            cause = "is a list or a table; the file must have a word per line"
            raise UserError(cause, path, lines.index(rows[0]) + 1)
        spellings = list(words)
        if vocabulary.scheme == "bytes":  # there a word after a space is other tokens
            spellings += [f" {each}" for each in words]
        ids, lengths = Encoder(vocabulary).encode(spellings)
        self._longest = int(lengths.max())
        if self._longest > MAX_TOKENS_IN_ENTRY:
            cause = f"has over {MAX_TOKENS_IN_ENTRY} tokens; the file must have a word per line"
            raise UserError(cause, path, lines.index(words[lengths.argmax() % len(words)]) + 1)
        if not self._longest:
            raise UserError("is empty: it holds no stop words", path)
        entries = np.split(ids.astype(np.int64), np.cumsum(lengths)[:-1])
        self._digests = np.unique(np.array([_digest(each) for each in entries if len(each)], Key))

    def __call__(self, ids: Ints, starts_word: Flags) -> Flags:
        """Which tokens are part of a stop word."""
        return _find(ids, starts_word, self._digests, self._longest)


@kernel
def _digest(ids: Ints) -> Key:
    digest = Key(0)
    for token in ids:
        digest = draw(digest, token)
    return digest


@kernel
def _find(ids: Ints, starts_word: Flags, digests: Keys, longest: int) -> Flags:
    found = np.zeros(len(ids), np.bool_)
    for start in range(len(ids)):
        if not starts_word[start]:
            continue
        digest = Key(0)
        for end in range(start + 1, min(start + longest + 1, len(ids))):  # the last is [SEP]
            digest = draw(digest, ids[end - 1])
            if (
                starts_word[end]
                and digests[np.searchsorted(digests, digest) % len(digests)] == digest
            ):
                found[start:end] = True
    return found
