"""Vectors for words from the company that they keep in the corpus, without training."""

import numpy as np
from numpy.typing import NDArray

from forerun.batching.examples import FixedExamples
from forerun.batching.kernels import kernel
from forerun.batching.keys import Purpose, make_key
from forerun.batching.ragged import Ints

Floats = NDArray[np.float64]

_CONTEXT_WORDS = 300
_WEIGHTS = 1.0, 0.4  # of a word next door, and of the one beyond it
_SMOOTHING = 0.3  # added to both the count and its expectation
_DAMPING = 3.0  # added to a row's norm, so that words with little evidence stay short
_MOST_WORDS, _WORDS_FOR_THE_AXES = 1 << 15, 1 << 13
_MOST_TOKENS, _EXAMPLES_AT_ONCE = 1 << 24, 1024
_NEGLIGIBLE = 1e-8


def context_vectors(
    examples: FixedExamples, counts: Ints, seed: int, width: int
) -> tuple[Ints, Floats]:
    """The commoner words and a vector for each, the main components of how much more often than
    by chance it stands beside each of the commonest. Over the text, their mean square norm is 1."""
    words = np.argsort(-counts, kind="stable")[: min(_MOST_WORDS, np.count_nonzero(counts))]
    shares = counts[words] / counts[words].sum()
    rows = _associations(_neighbour_counts(examples, words))
    emphasis = np.sqrt(shares) / np.sqrt(shares).sum()
    rows -= emphasis @ rows
    common = rows[:_WORDS_FOR_THE_AXES] * np.sqrt(emphasis[:_WORDS_FOR_THE_AXES, None])
    random = np.random.default_rng(int(make_key(seed, Purpose.WEIGHTS, 1)))
    vectors = rows @ _projection(common, width, random)
    return words, vectors / max(np.sqrt(shares @ np.square(vectors).sum(1)), _NEGLIGIBLE)


def _neighbour_counts(examples: FixedExamples, words: Ints) -> Floats:
    """[word, side, context], where the last context is every other word."""
    contexts = min(_CONTEXT_WORDS, len(words))
    table = np.zeros((len(words) + 1, 2, contexts + 1))
    ranks = np.full(words.max() + 2, len(words))
    ranks[words] = np.arange(len(words))
    count, tokens = examples.count(0), 0
    for first in range(0, count, _EXAMPLES_AT_ONCE):
        places = np.arange(first, min(first + _EXAMPLES_AT_ONCE, count))
        ids, offsets = examples.unmasked(examples.shuffled(0, places))
        _count(table, ranks.take(ids, mode="clip"), offsets)
        if (tokens := tokens + len(ids)) >= _MOST_TOKENS:
            break
    return table[:-1]


@kernel
def _count(table: Floats, ranks: Ints, offsets: Ints) -> None:
    other = table.shape[2] - 1
    for example in range(len(offsets) - 1):
        for left in range(offsets[example], offsets[example + 1]):
            for right in range(left + 1, min(left + 1 + len(_WEIGHTS), offsets[example + 1])):
                weight = _WEIGHTS[right - left - 1]
                table[ranks[right], 0, min(ranks[left], other)] += weight
                table[ranks[left], 1, min(ranks[right], other)] += weight


def _associations(table: Floats) -> Floats:
    """Smoothed pointwise mutual information, in the table's own memory."""
    contexts = table.sum(0) / np.maximum(table.sum((0, 2)), 1)[:, None]
    for part in np.array_split(table, -(-len(table) // 256)):  # parts stay in the cache
        part[:] = np.log((part + _SMOOTHING) / (part.sum(2)[..., None] * contexts + _SMOOTHING))
        part /= np.sqrt(np.square(part).sum((1, 2), keepdims=True)) + _DAMPING
    return table.reshape(len(table), -1)


def _projection(rows: Floats, width: int, random: np.random.Generator) -> Floats:
    """Onto the rows' main axes, evened out, and then turned into `width` dimensions. The turn
    undoes the axes' arbitrary signs, which would otherwise vary with the number of threads."""
    variances, axes = np.linalg.eigh(rows.T @ rows)
    kept = np.flatnonzero(variances > max(_NEGLIGIBLE * variances[-1], _NEGLIGIBLE**2))[-width:]
    axes = axes[:, kept]
    left, _, right = np.linalg.svd(axes.T @ random.normal(size=(len(axes), width)), False)
    projection: Floats = (axes / variances[kept] ** 0.25) @ left @ right
    return projection
