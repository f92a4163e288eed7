"""Starting attention on the nearest tokens.

A masked position knows nothing of its own token, so from a random start a model guesses by
frequency for a long time, until it finds its neighbours. Only the weights' values are set here:
the model remains a plain one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from forerun.models import rotary
from forerun.models.bert import Bert
from forerun.models.encoder import Encoder
from forerun.models.initialization import WORD_NORM

_VALUE_GAIN = 0.8
_POSITION_DIMENSIONS = 32
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 0.15, 3.0
_SCORE = 6.6  # how far a head's score for its neighbour starts above the average
_ROTARY_LEAD = 2.0  # and, under rotary positions, above that for the next token


@torch.no_grad()
def start_on_neighbours(model: Encoder, generator: torch.Generator) -> int:
    """Gives how many of the first hidden dimensions now hold positions, and no word."""
    reserved = 0
    if isinstance(model, Bert):
        reserved = _aim_by_embeddings(model, generator)
    else:
        _aim_by_biases(model)
    # What the heads find is passed on at nearly its own size, and leaves the positions alone.
    output_gain = _VALUE_GAIN * min(1, 2 / len(model.layers)) ** 0.5
    layer: Any
    for layer in model.layers:
        values, output = layer.qkv.weight.chunk(3)[2], layer.mixer.attention_output.weight
        nn.init.orthogonal_(values, _VALUE_GAIN, generator)[:, :reserved] = 0
        nn.init.orthogonal_(output, output_gain, generator)[:reserved] = 0
    return reserved


def _offsets(layer: int) -> tuple[int, ...]:
    """Where the first heads look. The others start as usual, free to look further."""
    return (-1, 1) if layer else (-1, 1, -2, 2)


def _aim_by_biases(model: Encoder) -> None:
    """Under rotary positions, the fastest-turning dimensions of a head hold only biases, and the
    queries' are turned ahead by the head's offset."""
    size, width = model.config.head_size, model.config.hidden_size
    layer: Any
    for index, layer in enumerate(model.layers):
        rates = rotary.frequencies(layer.theta, size)[: size // 8 or 1]
        gain = (_ROTARY_LEAD * size**0.5 / (1 - rates.cos()).sum()) ** 0.5
        shape = 3, -1, 2, size // 2
        weights, biases = layer.qkv.weight.view(*shape, width), layer.qkv.bias.view(shape)
        for head, offset in zip(range(layer.heads), _offsets(index), strict=False):
            weights[:2, head, :, : len(rates)] = 0
            angles = torch.stack([rates * offset, torch.zeros_like(rates)])
            biases[:2, head, :, : len(rates)] = gain * torch.stack([angles.cos(), angles.sin()], 1)


def _aim_by_embeddings(model: Bert, generator: torch.Generator) -> int:
    """Some hidden dimensions hold only sinusoids of the position. Keys copy them, and queries
    copy them turned by the head's offset."""
    config, embeddings = model.config, model.embeddings
    pairs = min(_POSITION_DIMENSIONS, config.head_size, config.hidden_size // 2) // 2
    if not pairs:
        return 0
    frequencies = torch.linspace(_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY, pairs)
    # Evenly spaced frequencies would all come back into phase some positions further on.
    spacing = (_HIGHEST_FREQUENCY - _LOWEST_FREQUENCY) / pairs
    frequencies += spacing * (torch.rand(pairs, generator=generator) - 0.5) * 0.8

    reserved = 2 * pairs
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    embeddings.positions.weight.zero_()[:, :reserved] = waves * WORD_NORM / pairs**0.5
    embeddings.words.weight[:, :reserved] = 0
    embeddings.segments.weight.zero_()

    # After the LayerNorm, the position's half of the state has a squared norm of width / 2.
    gain = (_SCORE * config.head_size**0.5 / (config.hidden_size / 2)) ** 0.5
    layer: Any
    for index, layer in enumerate(model.layers):
        queries, keys, _ = layer.qkv.weight.view(3, -1, config.head_size, config.hidden_size)
        for query, key, offset in zip(queries, keys, _offsets(index), strict=False):
            key[:reserved].zero_()[:, :reserved] = gain * torch.eye(reserved)
            query[:reserved].zero_()[:, :reserved] = gain * _rotation(frequencies * offset)
    return reserved


def _rotation(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    blocks = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
    rotation: Tensor = torch.block_diag(*blocks)
    return rotation
