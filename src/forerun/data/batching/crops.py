"""Pairs of related texts cut from unlabelled documents, to train an embedding model on.

The anchor is a short run of a passage's tokens, as a query would be. Its positive is a random
sample of the whole passage's tokens, in order, which stands for the passage at a fraction of its
cost. They are drawn anew in each epoch, from a key as masks are.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from forerun.data.batching.keys import Key, Keys, Purpose, keys_for, make_key, permute
from forerun.data.batching.ragged import Ints, offsets_of, ranges
from forerun.data.batching.sequences import PackedBatch
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.vocabulary import CLS, SEP

MIN_PASSAGE_TOKENS, MAX_PASSAGE_TOKENS = 8, 384
_ANCHOR_TOKENS, _POSITIVE_TOKENS = range(6, 18), range(24, 64)
_SPECIAL_TOKENS = 2


class Passages(NamedTuple):
    """Places in a token store."""

    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, store: TokenStore) -> Self:
        """Cut long documents into even parts, and leave out those too short to have two sides."""
        starts, lengths = store.document_starts[:-1], np.diff(store.document_starts)
        is_kept = lengths >= MIN_PASSAGE_TOKENS
        counts = -(-lengths[is_kept] // MAX_PASSAGE_TOKENS)
        start, length, count = (
            np.repeat(each, counts) for each in (starts[is_kept], lengths[is_kept], counts)
        )
        part = ranges(0, counts)
        first, last = length * part // count, length * (part + 1) // count
        return cls(start + first, last - first)

    def take(self, numbers: Ints) -> "Passages":
        return Passages(self.starts[numbers], self.lengths[numbers])


@dataclass(frozen=True)
class Crops:
    store: TokenStore
    passages: Passages
    max_length: int
    seed: int

    def count(self, epoch: int) -> int:
        return len(self.passages.starts)

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        return permute(positions, self.count(epoch), make_key(self.seed, Purpose.ORDER, epoch))

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        lengths: Ints = (self._sizes(epoch, numbers) + _SPECIAL_TOKENS).sum(axis=1)
        return lengths

    def pack(self, epoch: int, numbers: Ints) -> PackedBatch:
        """Return each passage's anchor and then its positive, each as `[CLS] text [SEP]`."""
        first, last = ([self.store.vocabulary.id_of(token)] for token in (CLS, SEP))
        sizes, anchor_starts = self._sizes(epoch, numbers), self._anchor_starts(epoch, numbers)
        parts: list[ArrayLike] = []
        for row, key in enumerate(self._keys(epoch, numbers)):
            tokens, start = self._tokens(numbers[row]), anchor_starts[row]
            sample = np.sort(keys_for(key, np.arange(len(tokens))).argsort()[: sizes[row, 1]])
            parts += [first, tokens[start : start + sizes[row, 0]], last]
            parts += [first, tokens[sample], last]
        ids = np.concatenate(parts).astype(np.int64)
        return PackedBatch(ids, np.zeros_like(ids), offsets_of(sizes.ravel() + _SPECIAL_TOKENS))

    def clozes(self) -> list[tuple[str, str]]:
        """Return, as text, an anchor of each passage and the rest of the passage without it."""
        numbers, decode = np.arange(self.count(0)), self.store.vocabulary.tokenizer.decode
        starts = self._anchor_starts(0, numbers)
        found = []
        for number, start, size in zip(numbers, starts, self._sizes(0, numbers)[:, 0], strict=True):
            before, anchor, after = np.split(self._tokens(int(number)), [start, start + size])
            found.append((decode(anchor.tolist()), decode([*before.tolist(), *after.tolist()])))
        return found

    def _tokens(self, number: int) -> Ints:
        start = self.passages.starts[number]
        return np.asarray(
            self.store.tokens[start : start + self.passages.lengths[number]], np.int64
        )

    def _keys(self, epoch: int, numbers: Ints) -> Keys:
        return keys_for(make_key(self.seed, Purpose.PAIRS, epoch), numbers)

    def _draws(self, epoch: int, numbers: Ints, which: int) -> Ints:
        """Each key holds three draws of 21 bits."""
        return (self._keys(epoch, numbers) >> Key(21 * which) & Key((1 << 21) - 1)).astype(np.int64)

    def _sizes(self, epoch: int, numbers: Ints) -> Ints:
        """Return [passages, 2] tokens of the anchor and of the positive."""
        anchors, positives = (
            sizes.start + self._draws(epoch, numbers, which) % len(sizes)
            for which, sizes in enumerate((_ANCHOR_TOKENS, _POSITIVE_TOKENS))
        )
        lengths = self.passages.lengths[numbers]
        sizes = np.stack([np.minimum(anchors, lengths // 2), np.minimum(positives, lengths)], 1)
        cut: Ints = np.minimum(sizes, self.max_length - _SPECIAL_TOKENS)
        return cut

    def _anchor_starts(self, epoch: int, numbers: Ints) -> Ints:
        room = self.passages.lengths[numbers] - self._sizes(epoch, numbers)[:, 0]
        starts: Ints = self._draws(epoch, numbers, 2) % (room + 1)
        return starts
