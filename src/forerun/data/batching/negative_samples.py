"""The negatives of a sampled softmax, which stand in for the whole vocabulary in a step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Purpose, make_key, uniform
from forerun.data.batching.ragged import Ints

_FLATTENING = 0.75  # Rare tokens are drawn more often than they occur, as in word2vec.


class VocabularySample(NamedTuple):
    ids: Ints
    """Token ids, in ascending order."""
    log_weights: NDArray[np.float32]
    """A token's weight is one over its probability of being drawn, so that a weighted sum over
    the sample is, on average, the sum over the vocabulary."""


class NegativeSampler:
    """A step's sample depends on the seed and the step alone, and so not on how it is split."""

    def __init__(self, counts: Ints, vocab_size: int, size: int, seed: int) -> None:
        smoothed = np.ones(vocab_size)
        smoothed[: len(counts)] += counts
        self._order = np.argsort(-smoothed, kind="stable")
        probabilities = _inclusion_probabilities(smoothed[self._order] ** _FLATTENING, size)
        self._ends, self._log_weights = (
            np.cumsum(probabilities),
            -np.log(probabilities).astype(np.float32),
        )
        self.size, self._key = size, make_key(seed, Purpose.WORD_SAMPLE)

    def at(self, step: int) -> VocabularySample:
        """Sample systematically, by evenly spaced marks on the cumulative probabilities: no token
        is drawn twice, and every band of frequencies gets its share."""
        marks = np.arange(self.size) + uniform(self._key, step)
        ranks = np.searchsorted(self._ends[:-1], marks, "right")
        ranks = ranks[np.argsort(self._order[ranks])]
        return VocabularySample(self._order[ranks], self._log_weights[ranks])


def _inclusion_probabilities(weights: NDArray[np.float64], total: int) -> NDArray[np.float64]:
    """Scale descending weights so that none exceeds 1 and they add up to `total`."""
    scales = (total - np.arange(total)) / np.cumsum(weights[::-1])[::-1][:total]
    certain = int(np.argmax(scales * weights[:total] <= 1))
    return np.concatenate([np.ones(certain), scales[certain] * weights[certain:]])
