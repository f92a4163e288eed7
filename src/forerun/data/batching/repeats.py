"""Labels for the repeat loss: whether a token also stands elsewhere in its sequence."""

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.ragged import Flags, Ints, kernel
from forerun.data.batching.sequences import MaskedBatch

REACH = 128
"""Rotary positions blur a match with distance, so a copy that is further away does not count."""


def repeat_labels(batch: MaskedBatch, size: int) -> tuple[Flags, Flags]:
    """Return which tokens are repeated, and which are asked about, both padded to `size`. The
    others are the first of a sequence, and the masked ones, whose own token may be hidden."""
    is_repeated, is_asked = np.zeros(size, np.bool_), np.arange(size) < len(batch.input_ids)
    last_seen = np.full(batch.input_ids.max() + 1, -1, np.int32)
    _mark_repeats(is_repeated, batch.input_ids, batch.offsets, last_seen)
    is_asked[batch.offsets[:-1]] = is_asked[batch.masked_positions] = False
    return is_repeated, is_asked


@kernel
def _mark_repeats(
    is_repeated: Flags, ids: Ints, offsets: Ints, last_seen: NDArray[np.int32]
) -> None:
    for sequence in range(len(offsets) - 1):
        for place in range(offsets[sequence], offsets[sequence + 1]):
            earlier, last_seen[ids[place]] = last_seen[ids[place]], place
            if earlier >= max(offsets[sequence], place - REACH):
                is_repeated[earlier] = is_repeated[place] = True
