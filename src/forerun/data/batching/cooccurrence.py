"""Vectors for words from the company that they keep in the corpus, without training."""

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.examples import FixedExamples
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.ragged import Ints, kernel

Floats = NDArray[np.float64]
Ranks = NDArray[np.uint16]
Text = list[tuple[Ranks, Ints]]
"""Batches of examples and their offsets. A word is its rank by frequency; any other, one more."""

_CONTEXT_WORDS = 300
_WEIGHTS = 1.0, 0.4  # of a word next door, and of the one beyond it
_SMOOTHING = 0.3  # added to both the count and its expectation
_DAMPING = 3.0  # added to a row's norm, so that words with little evidence stay short
_TOPICS, _TOPIC_ROUNDS, _TOPIC_WEIGHT = 32, 3, 0.5
_MOST_TOPICAL_SHARE = 5e-4
_MOST_WORDS, _WORDS_FOR_THE_AXES = 1 << 15, 1 << 13
_MOST_TOKENS, _EXAMPLES_AT_ONCE = 1 << 24, 1024
_NEGLIGIBLE = 1e-8


def context_vectors(
    examples: FixedExamples, counts: Ints, seed: int, width: int
) -> tuple[Ints, Floats]:
    """The commoner words and a vector for each: the main components of which words stand beside
    it, and of which passages it is in. Over the text, their mean square norm is 1."""
    words = np.argsort(-counts, kind="stable")[: min(_MOST_WORDS, np.count_nonzero(counts))]
    shares = counts[words] / counts[words].sum()
    text = _ranked_text(examples, words)
    random = np.random.default_rng(int(make_key(seed, Purpose.WEIGHTS, 1)))
    rows = np.hstack([_neighbours(text, len(words)), _topics(text, shares, random)])
    emphasis = np.sqrt(shares) / np.sqrt(shares).sum()
    rows -= emphasis @ rows
    common = rows[:_WORDS_FOR_THE_AXES] * np.sqrt(emphasis[:_WORDS_FOR_THE_AXES, None])
    vectors = rows @ _projection(common, width, random)
    return words, vectors / max(np.sqrt(shares @ np.square(vectors).sum(1)), _NEGLIGIBLE)


def _ranked_text(examples: FixedExamples, words: Ints) -> Text:
    ranks = np.full(words.max() + 2, len(words), np.uint16)
    ranks[words] = np.arange(len(words))
    count, tokens, text = examples.count(0), 0, []
    for first in range(0, count, _EXAMPLES_AT_ONCE):
        places = np.arange(first, min(first + _EXAMPLES_AT_ONCE, count))
        ids, offsets = examples.unmasked(examples.shuffled(0, places))
        text.append((ranks.take(ids, mode="clip"), offsets))
        if (tokens := tokens + len(ids)) >= _MOST_TOKENS:
            break
    return text


def _neighbours(text: Text, words: int) -> Floats:
    """Each word's smoothed pointwise mutual information with the commonest, on either side."""
    table = np.zeros((words + 1, 2, min(_CONTEXT_WORDS, words) + 1))  # the last are all the others
    for ranks, offsets in text:
        _count(table, ranks, offsets)
    contexts = table.sum(0) / np.maximum(table.sum((0, 2)), 1)[:, None]
    for part in np.array_split(table, -(-len(table) // 256)):  # parts stay in the cache
        part[:] = np.log((part + _SMOOTHING) / (part.sum(2)[..., None] * contexts + _SMOOTHING))
        part /= np.sqrt(np.square(part).sum((1, 2), keepdims=True)) + _DAMPING
    return table[:-1].reshape(words, -1)


@kernel
def _count(table: Floats, ranks: Ranks, offsets: Ints) -> None:
    other = table.shape[2] - 1
    for example in range(len(offsets) - 1):
        for left in range(offsets[example], offsets[example + 1]):
            for right in range(left + 1, min(left + 1 + len(_WEIGHTS), offsets[example + 1])):
                weight = _WEIGHTS[right - left - 1]
                table[ranks[right], 0, min(ranks[left], other)] += weight
                table[ranks[left], 1, min(ranks[right], other)] += weight


def _topics(text: Text, shares: Floats, random: np.random.Generator) -> Floats:
    """Each word's direction among the main axes of the table of words by passages, as a few
    rounds of subspace iteration find them. Words that occur everywhere have none."""
    weights = np.where(shares < _MOST_TOPICAL_SHARE, shares**-0.5, 0)
    axes = random.normal(size=(len(shares), _TOPICS + 1))
    for _ in range(_TOPIC_ROUNDS):
        products = axes.copy()  # which keeps them independent, however little text there is
        for ranks, offsets in text:
            _add_passages(products, axes, np.append(weights, 0), ranks, offsets)
        axes = np.linalg.qr(products).Q
    topics = axes[:, 1:] * (weights > 0)[:, None]  # the first axis is only frequency
    directions: Floats = topics / (np.linalg.norm(topics, axis=1, keepdims=True) + 1e-4)
    return _TOPIC_WEIGHT * directions


@kernel
def _add_passages(sums: Floats, axes: Floats, weights: Floats, ranks: Ranks, offsets: Ints) -> None:
    """To each word of a passage, the sum of the passage's words."""
    passage, members = np.empty(axes.shape[1]), np.empty(len(weights), np.int64)
    last_seen = np.full(len(weights), -1)
    for example in range(len(offsets) - 1):
        passage.fill(0)
        count = 0
        for word in ranks[offsets[example] : offsets[example + 1]]:
            if weights[word] and last_seen[word] != example:
                last_seen[word], members[count], count = example, word, count + 1
                for axis in range(len(passage)):
                    passage[axis] += weights[word] * axes[word, axis]
        for word in members[:count]:
            for axis in range(len(passage)):
                sums[word, axis] += weights[word] * passage[axis]


def _projection(rows: Floats, width: int, random: np.random.Generator) -> Floats:
    """Onto the rows' main axes, evened out, and then turned into `width` dimensions. The turn
    undoes the axes' arbitrary signs, which would otherwise vary with the number of threads."""
    variances, axes = np.linalg.eigh(rows.T @ rows)
    kept = np.flatnonzero(variances > max(_NEGLIGIBLE * variances[-1], _NEGLIGIBLE**2))[-width:]
    axes = axes[:, kept]
    left, _, right = np.linalg.svd(axes.T @ random.normal(size=(len(axes), width)), False)
    projection: Floats = (axes / variances[kept] ** 0.25) @ left @ right
    return projection
