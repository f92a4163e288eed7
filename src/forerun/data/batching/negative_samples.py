"""The words that a step's predictions compete with, in place of the whole vocabulary."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Purpose, make_key, uniform
from forerun.data.batching.ragged import Ints

_FLATTENING = 0.75  # rare words are drawn more often than they occur, as in word2vec


class WordSample(NamedTuple):
    ids: Ints
    """Ascending."""
    log_weights: NDArray[np.float32]
    """Each word stands for one over its chance of being drawn, so that a weighted sum over the
    sample is, on average, the sum over the vocabulary."""


class NegativeSampler:
    """A step's sample depends on the seed and the step alone, and so not on how it is split."""

    def __init__(self, counts: Ints, vocab_size: int, size: int, seed: int) -> None:
        smoothed = np.ones(vocab_size)
        smoothed[: len(counts)] += counts
        self._order = np.argsort(-smoothed, kind="stable")
        chances = _chances(smoothed[self._order] ** _FLATTENING, size)
        self._ends, self._log_weights = np.cumsum(chances), -np.log(chances).astype(np.float32)
        self._size, self._key = size, make_key(seed, Purpose.WORD_SAMPLE)

    def at(self, step: int) -> WordSample:
        """Evenly spaced marks on the words' chances laid end to end: no word is drawn twice, and
        every band of frequencies gets its share."""
        marks = np.arange(self._size) + uniform(self._key, step)
        places = np.searchsorted(self._ends[:-1], marks, "right")
        places = places[np.argsort(self._order[places])]
        return WordSample(self._order[places], self._log_weights[places])


def _chances(falling: NDArray[np.float64], total: int) -> NDArray[np.float64]:
    """In proportion to the weights, but at most 1, and adding up to `total`."""
    scales = (total - np.arange(total)) / np.cumsum(falling[::-1])[::-1][:total]
    certain = int(np.argmax(scales * falling[:total] <= 1))
    return np.concatenate([np.ones(certain), scales[certain] * falling[certain:]])
