"""Initial token embeddings from co-occurrence statistics of the corpus, without training."""

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.examples import FixedExamples
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.ragged import Ints, kernel

Floats = NDArray[np.float64]
Ranks = NDArray[np.uint16]
Text = list[tuple[Ranks, Ints]]
"""The text is batches of examples and their offsets, with each token given as its frequency
rank."""

_CONTEXT_TOKENS = 300
_WEIGHTS = 1.0, 0.4  # These weigh an adjacent token, and the one beyond it.
_SMOOTHING = 0.3  # This is added to both a count and its expectation.
_DAMPING = 3.0  # This is added to a row's norm, so that rare tokens get short vectors.
_TOPICS, _TOPIC_ROUNDS, _TOPIC_WEIGHT = 32, 3, 0.5
_MAX_TOPICAL_FREQUENCY = 5e-4
_MAX_VOCAB_SIZE, _TOKENS_FOR_PCA = 1 << 15, 1 << 13
_MAX_CORPUS_TOKENS, _EXAMPLES_AT_ONCE = 1 << 24, 1024
_NEGLIGIBLE = 1e-8


def context_vectors(
    examples: FixedExamples, counts: Ints, seed: int, width: int
) -> tuple[Ints, Floats]:
    """Return the commoner tokens' ids, and vectors `[ids, width]`: the principal components of a
    token's neighbours and of its passages. Over the text, their mean square norm is 1."""
    vocab_size = min(_MAX_VOCAB_SIZE, np.count_nonzero(counts))
    token_ids = np.argsort(-counts, kind="stable")[:vocab_size]
    frequencies = counts[token_ids] / counts[token_ids].sum()
    text = _ranked_text(examples, token_ids)
    rng = np.random.default_rng(int(make_key(seed, Purpose.WEIGHTS, 1)))
    rows = np.hstack([_neighbours(text, len(token_ids)), _topics(text, frequencies, rng)])
    emphasis = np.sqrt(frequencies) / np.sqrt(frequencies).sum()
    rows -= emphasis @ rows
    common = rows[:_TOKENS_FOR_PCA] * np.sqrt(emphasis[:_TOKENS_FOR_PCA, None])
    vectors = rows @ principal_projection(common, width, rng)
    return token_ids, vectors / max(np.sqrt(frequencies @ np.square(vectors).sum(1)), _NEGLIGIBLE)


def _ranked_text(examples: FixedExamples, token_ids: Ints) -> Text:
    ranks = np.full(token_ids.max() + 2, len(token_ids), np.uint16)
    ranks[token_ids] = np.arange(len(token_ids))
    count, tokens, text = examples.count(0), 0, []
    for first in range(0, count, _EXAMPLES_AT_ONCE):
        positions = np.arange(first, min(first + _EXAMPLES_AT_ONCE, count))
        ids, offsets = examples.unmasked(examples.shuffled(0, positions))
        text.append((ranks.take(ids, mode="clip"), offsets))
        tokens += len(ids)
        if tokens >= _MAX_CORPUS_TOKENS:
            break
    return text


def _neighbours(text: Text, vocab_size: int) -> Floats:
    """Compute each token's smoothed pointwise mutual information with the commonest tokens."""
    # The shape is [tokens, side, context tokens]; a last entry stands for all other tokens.
    table = np.zeros((vocab_size + 1, 2, min(_CONTEXT_TOKENS, vocab_size) + 1))
    for ranks, offsets in text:
        _count(table, ranks, offsets)
    contexts = table.sum(0) / np.maximum(table.sum((0, 2)), 1)[:, None]
    for part in np.array_split(table, -(-len(table) // 256)):  # A part fits the cache.
        part[:] = np.log((part + _SMOOTHING) / (part.sum(2)[..., None] * contexts + _SMOOTHING))
        part /= np.sqrt(np.square(part).sum((1, 2), keepdims=True)) + _DAMPING
    return table[:-1].reshape(vocab_size, -1)


@kernel
def _count(table: Floats, ranks: Ranks, offsets: Ints) -> None:
    other = table.shape[2] - 1
    for example in range(len(offsets) - 1):
        for left in range(offsets[example], offsets[example + 1]):
            for right in range(left + 1, min(left + 1 + len(_WEIGHTS), offsets[example + 1])):
                weight = _WEIGHTS[right - left - 1]
                table[ranks[right], 0, min(ranks[left], other)] += weight
                table[ranks[left], 1, min(ranks[right], other)] += weight


def _topics(text: Text, frequencies: Floats, rng: np.random.Generator) -> Floats:
    """Find each token's direction among the principal axes of the token-by-passage matrix, by a few
    rounds of subspace iteration. Tokens that occur everywhere get none."""
    weights = np.where(frequencies < _MAX_TOPICAL_FREQUENCY, frequencies**-0.5, 0)
    axes = rng.normal(size=(len(frequencies), _TOPICS + 1))
    for _ in range(_TOPIC_ROUNDS):
        products = axes.copy()  # This keeps the axes independent, however little text there is.
        for ranks, offsets in text:
            _add_passages(products, axes, np.append(weights, 0), ranks, offsets)
        axes = np.linalg.qr(products).Q
    topics = axes[:, 1:] * (weights > 0)[:, None]  # The first axis is only frequency.
    directions: Floats = topics / (np.linalg.norm(topics, axis=1, keepdims=True) + 1e-4)
    return _TOPIC_WEIGHT * directions


@kernel
def _add_passages(sums: Floats, axes: Floats, weights: Floats, ranks: Ranks, offsets: Ints) -> None:
    """Add the weighted sum of a passage's tokens to each token of that passage."""
    passage, members = np.empty(axes.shape[1]), np.empty(len(weights), np.int64)
    last_seen = np.full(len(weights), -1)
    for example in range(len(offsets) - 1):
        passage.fill(0)
        count = 0
        for token in ranks[offsets[example] : offsets[example + 1]]:
            if weights[token] and last_seen[token] != example:
                last_seen[token], members[count], count = example, token, count + 1
                for axis in range(len(passage)):
                    passage[axis] += weights[token] * axes[token, axis]
        for token in members[:count]:
            for axis in range(len(passage)):
                sums[token, axis] += weights[token] * passage[axis]


def principal_projection(rows: Floats, width: int, rng: np.random.Generator) -> Floats:
    """Project onto the rows' principal axes, partly whiten, and rotate into `width` dimensions. The
    rotation undoes the axes' arbitrary signs, which would vary with the number of threads."""
    variances, axes = np.linalg.eigh(rows.T @ rows)
    kept = np.flatnonzero(variances > max(_NEGLIGIBLE * variances[-1], _NEGLIGIBLE**2))[-width:]
    axes = axes[:, kept]
    left, _, right = np.linalg.svd(axes.T @ rng.normal(size=(len(axes), width)), False)
    projection: Floats = (axes / variances[kept] ** 0.25) @ left @ right
    return projection
