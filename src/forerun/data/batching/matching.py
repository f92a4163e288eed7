"""Pairs of texts for the matching loss, made of a masked batch at no cost in tokens.

A separator takes the place of one token, which cuts a sequence in two. The model is then asked
which side each token is on, and whether the other side holds it too.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Key, fold_in, randint
from forerun.data.batching.ragged import Flags, Ints, kernel
from forerun.data.batching.sequences import MaskedBatch

_SHORTEST_FIRST, _LONGEST_FIRST = 6, 64
_WHOLE_ONE_IN = 5  # Some sequences stay whole, or position alone would tell the side.
_LONGEST_GAP = 256


@dataclass(frozen=True, kw_only=True)
class PairedBatch(MaskedBatch):
    """Each added array has a value for every token."""

    gaps: Ints
    is_second: Flags
    has_copy: Flags
    is_asked: Flags
    """False for the special tokens, and for the masked ones, whose own token may be hidden."""

    @property
    def positions(self) -> Ints:
        return super().positions + self.gaps


def as_pairs(batch: MaskedBatch, *, with_gaps: bool) -> PairedBatch:
    """`with_gaps` moves the end of half the pairs further away, so that a model which sees only
    short sequences learns to match across long ones."""
    ids, gaps = batch.input_ids.copy(), np.zeros_like(batch.input_ids)
    is_second, has_copy = np.zeros(len(ids), np.bool_), np.zeros(len(ids), np.bool_)
    is_asked = np.ones(len(ids), np.bool_)
    _cut(ids, batch.offsets, gaps, is_second, is_asked)
    is_asked[batch.masked_positions] = False
    _find_copies(ids, batch.offsets, is_second, has_copy, np.zeros(ids.max() + 1, np.uint8))
    return PairedBatch(
        ids,
        batch.segment_ids,
        batch.offsets,
        batch.masked_positions,
        batch.masked_labels,
        gaps=gaps * with_gaps,
        is_second=is_second,
        has_copy=has_copy,
        is_asked=is_asked,
    )


@kernel
def _cut(ids: Ints, offsets: Ints, gaps: Ints, is_second: Flags, is_asked: Flags) -> None:
    """The draws follow from a sequence's tokens and masks alone, so they are new in each epoch,
    and the same on any number of ranks."""
    for sequence in range(len(offsets) - 1):
        start, end, key = offsets[sequence], offsets[sequence + 1], Key(0)
        for token in ids[start:end]:
            key = fold_in(key, token)
        is_asked[start] = is_asked[end - 1] = False
        choices = min(_LONGEST_FIRST, (end - start) // 2) - _SHORTEST_FIRST
        if choices > 0 and randint(key, 0, _WHOLE_ONE_IN):
            cut = start + _SHORTEST_FIRST + randint(key, 1, choices)
            ids[cut], is_asked[cut] = ids[end - 1], False
            is_second[cut + 1 : end] = True
            moved = cut + 1 + randint(key, 2, end - cut)
            gaps[moved:end] = max(0, randint(key, 3, 2 * _LONGEST_GAP) - _LONGEST_GAP)


@kernel
def _find_copies(
    ids: Ints, offsets: Ints, is_second: Flags, has_copy: Flags, sides: NDArray[np.uint8]
) -> None:
    """`sides` has a bit for each side that a token of the vocabulary has been seen on."""
    for sequence in range(len(offsets) - 1):
        places = range(offsets[sequence], offsets[sequence + 1])
        for place in places:
            sides[ids[place]] |= 2 if is_second[place] else 1
        for place in places:
            has_copy[place] = sides[ids[place]] == 3
        for place in places:
            sides[ids[place]] = 0
