"""Initializations beyond BERT's own, which spare a new model its first plateau."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from forerun.models.encoder import Encoder

KnownVectors = Callable[[int], tuple[NDArray[np.int64], NDArray[np.float64]]]
"""Given a width, it returns some tokens' ids and their [tokens, width] vectors."""

EMBEDDING_NORM = 1.5
_KNOWN_SHARE = 0.97
_VALUE_GAIN = 0.8


@torch.no_grad()
def start_on_neighbours(model: Encoder, generator: torch.Generator) -> int:
    """Start attention on the nearest tokens; return how many hidden dimensions hold positions.

    A masked position knows nothing of its own token, so from a random start a model guesses by
    frequency until it finds its neighbours. Only values are set: the model remains a plain one.
    """
    reserved = model.aim_at_neighbours(generator)
    # What the heads find is passed on at nearly its own size, and leaves the positions alone.
    output_gain = _VALUE_GAIN * min(1, 2 / len(model.layers)) ** 0.5
    layer: Any
    for layer in model.layers:
        values, output = layer.qkv.weight.chunk(3)[2], layer.mixer.attention_output.weight
        nn.init.orthogonal_(values, _VALUE_GAIN, generator)[:, :reserved] = 0
        nn.init.orthogonal_(output, output_gain, generator)[:reserved] = 0
    return reserved


def neighbour_offsets(layer: int) -> tuple[int, ...]:
    """Return where a layer's first heads look. The others start as usual, free to look further."""
    return (-1, 1) if layer else (-1, 1, -2, 2)


def unigram_log_probabilities(counts: NDArray[np.int64], size: int) -> NDArray[np.float64]:
    """One is added to each count, so that an unseen token is possible."""
    smoothed = np.ones(size)
    smoothed[: len(counts)] += counts
    return np.log(smoothed / smoothed.sum())  # type: ignore[no-any-return]


@torch.no_grad()
def start_at_unigram(bias: Tensor, counts: NDArray[np.int64]) -> None:
    """Spare the model from learning how frequent each token is (arXiv 2212.09686)."""
    bias.copy_(torch.from_numpy(unigram_log_probabilities(counts, len(bias))))


@torch.no_grad()
def start_embeddings(table: Tensor, generator: torch.Generator, known: KnownVectors | None) -> None:
    """Draw token embeddings larger than BERT's own, which the first updates would swamp. `known`
    tokens get their vectors, with enough noise to tell apart those that have the same contexts."""
    scaled = torch.randn(table.shape, generator=generator) * EMBEDDING_NORM
    table.copy_(scaled / table.shape[1] ** 0.5)
    if known:
        ids, vectors = map(torch.from_numpy, known(table.shape[1]))
        noise = table[ids] * (1 - _KNOWN_SHARE**2) ** 0.5
        table[ids] = noise + vectors.to(table) * _KNOWN_SHARE * EMBEDDING_NORM
