"""Starting weights."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from forerun.models.encoder import Encoder

KnownWords = Callable[[int], tuple[NDArray[np.int64], NDArray[np.float64]]]
"""From a width to some words' ids and their vectors."""

WORD_NORM = 1.5
_KNOWN_SHARE = 0.97
_ADDED_TO_THE_STATES = "attention_output.weight", "contract.weight"


@torch.no_grad()
def initialize(model: Encoder, generator: torch.Generator) -> None:
    """BERT's own start: a normal cut at two deviations. ModernBERT starts smaller what it adds
    to the states, since nothing normalises their sum."""
    config = model.config
    for name, parameter in model.named_parameters():
        deviation = config.initializer_range
        if config.model_type == "modernbert" and name.endswith(_ADDED_TO_THE_STATES):
            deviation /= (2 * config.num_hidden_layers) ** 0.5
        if parameter.ndim == 2:
            bound = 2 * deviation
            nn.init.trunc_normal_(parameter, 0, deviation, -bound, bound, generator)
        else:
            parameter.fill_(name.endswith("norm.weight"))


def unigram_log_probabilities(counts: NDArray[np.int64], size: int) -> NDArray[np.float64]:
    """With one added to each count, so that an unseen token is possible."""
    smoothed = np.ones(size)
    smoothed[: len(counts)] += counts
    return np.log(smoothed / smoothed.sum())  # type: ignore[no-any-return]


@torch.no_grad()
def start_at_unigram(model: Encoder, counts: NDArray[np.int64]) -> None:
    """Spare the model from learning how frequent each token is (arXiv 2212.09686)."""
    model.head.bias.copy_(torch.from_numpy(unigram_log_probabilities(counts, len(model.head.bias))))


@torch.no_grad()
def start_words(words: Tensor, generator: torch.Generator, known: KnownWords | None) -> None:
    """Larger than BERT's own, which the first updates would swamp; and `known` words mostly
    as they are given, with enough noise to tell apart those that keep the same company."""
    words.copy_(torch.randn(words.shape, generator=generator) * WORD_NORM / words.shape[1] ** 0.5)
    if known:
        ids, vectors = map(torch.from_numpy, known(words.shape[1]))
        noise = words[ids] * (1 - _KNOWN_SHARE**2) ** 0.5
        words[ids] = noise + vectors.to(words) * _KNOWN_SHARE * WORD_NORM
