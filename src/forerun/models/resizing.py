"""Giving a trained model more tokens and more positions."""

from collections.abc import Sequence

import torch

from forerun.models.config import EncoderConfig
from forerun.models.heads import PretrainingModel

_POSITIONS = "embeddings.positions.weight"
_BY_TOKEN = ("embeddings.words.weight", "head.bias")


@torch.no_grad()
def resized(
    model: PretrainingModel, config: EncoderConfig, first_new: int, pieces: Sequence[Sequence[int]]
) -> PretrainingModel:
    """Return the model with the tables of `config`. Token `first_new + i` starts as the mean of
    `pieces[i]`. New positions repeat the trained ones, as in Longformer (arXiv 2004.05150), which
    keeps the neighbourhood of every position but those at the seams."""
    weights = model.state_dict()
    for name in _BY_TOKEN:
        old = weights[name]
        new = torch.cat([old, old.new_zeros(config.vocab_size - len(old), *old.shape[1:])])
        for index, ids in enumerate(pieces, first_new):
            new[index] = old[list(ids)].mean(0)
        weights[name] = new
    if config.has_position_embeddings:
        first = config.first_position
        repeated = first + torch.arange(config.max_length) % model.config.max_length
        weights[_POSITIONS] = weights[_POSITIONS][torch.cat([torch.arange(first), repeated])]
    larger = type(model).empty(config, **model.heads)
    larger.load_state_dict(weights)
    larger.sentence_head = model.sentence_head
    return larger
