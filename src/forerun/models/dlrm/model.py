"""The DLRM of Naumov et al. (2019): a bottom MLP for the dense features, a bag of embeddings for
each categorical one, the dot product of every pair of those vectors, and a top MLP.
DLRM-DCNv2 has the cross network of Wang et al. (2020) in place of the dot products."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from forerun.data.batching.keys import Key, Purpose, make_key, uniform
from forerun.data.batching.ragged import kernel

_EMBEDDING_BOUND = 0.02
_BOTTOM_SCALE = 0.1  # The bottom MLP's output starts about as long as an embedding.
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class DlrmConfig:
    dense_features: int
    table_rows: Sequence[int]
    embedding_dim: int
    bottom_mlp: Sequence[int]
    """The hidden widths. A last layer of width `embedding_dim` follows, and of 1 in `top_mlp`."""
    top_mlp: Sequence[int]
    cross_layers: int = 0
    """With none, the interaction is the dot products."""
    cross_rank: int = 0

    @property
    def vectors(self) -> int:
        return 1 + len(self.table_rows)

    @property
    def bottom_widths(self) -> list[int]:
        return [self.dense_features, *self.bottom_mlp, self.embedding_dim]

    @property
    def cross_width(self) -> int:
        return self.vectors * self.embedding_dim

    @property
    def top_widths(self) -> list[int]:
        products = self.embedding_dim + self.vectors * (self.vectors - 1) // 2
        return [self.cross_width if self.cross_layers else products, *self.top_mlp, 1]

    @property
    def layer_names(self) -> list[str]:
        """The layers in the order of the forward pass, as plans and traces call them."""
        counts = len(self.bottom_mlp) + 1, self.cross_layers, len(self.top_mlp) + 1
        parts = zip(("bottom", "cross", "top"), counts, strict=True)
        return ["tables", *(f"{part}_{n}" for part, count in parts for n in range(count))]

    @property
    def cross_layer_parameters(self) -> int:
        return (2 * self.cross_rank + 1) * self.cross_width

    @property
    def dense_parameters(self) -> int:
        shapes = *pairwise(self.bottom_widths), *pairwise(self.top_widths)
        in_mlps = sum((inputs + 1) * outputs for inputs, outputs in shapes)
        return in_mlps + self.cross_layers * self.cross_layer_parameters

    @property
    def training_flops_per_row(self) -> int:
        """Count the multiplies of the layers and the dot products, forward and backward."""
        products = 0 if self.cross_layers else 4 * self.vectors**2 * self.embedding_dim
        return 6 * self.dense_parameters + products


class LowRankCross(nn.Module):
    """One layer of the cross network. All its tensors are [samples, width]."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width)

    def forward(self, first: Tensor, hidden: Tensor) -> Tensor:
        """`first` is the input of the whole network, and `hidden` that of this layer."""
        return torch.addcmul(hidden, first, self.up(self.down(hidden)))


class Interaction(nn.Module):
    """The output is the first vector, then each vector's dot product with every earlier one."""

    pairs: Tensor
    pair_at: Tensor

    def __init__(self, vectors: int) -> None:
        super().__init__()
        later, earlier = torch.tril_indices(vectors, vectors, -1, device="cpu")
        pair_at = torch.zeros(vectors, vectors, dtype=torch.int64, device="cpu")
        pair_at[later, earlier] = pair_at[earlier, later] = torch.arange(len(later), device="cpu")
        self.register_buffer("pairs", later * vectors + earlier, persistent=False)
        self.register_buffer("pair_at", pair_at.flatten(), persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Map [samples, vectors, dim] to [samples, dim + pairs]."""
        products = (vectors @ vectors.mT).flatten(1)
        return torch.cat([vectors[:, 0], products.index_select(1, self.pairs)], dim=1)

    def input_gradient(self, vectors: Tensor, gradient: Tensor) -> Tensor:
        """With the pairs' gradients in a symmetric matrix this takes one product; autograd, two."""
        samples, count, dim = vectors.shape
        if count == 1:  # A log of only dense features has no pairs.
            return gradient[:, None]
        by_pair = gradient.index_select(1, self.pair_at + dim).view(samples, count, count)
        by_pair.diagonal(dim1=1, dim2=2).zero_()
        result = by_pair @ vectors
        result[:, 0] += gradient[:, :dim]
        return result


class DenseLayers(nn.Module):
    """The layers other than the embedding tables, which every rank has in full."""

    def __init__(self, config: DlrmConfig) -> None:
        super().__init__()
        self.config = config
        self.bottom, self.top = _linears(config.bottom_widths), _linears(config.top_widths)
        self.interaction = Interaction(config.vectors)
        self.cross = nn.ModuleList(
            LowRankCross(config.cross_width, config.cross_rank) for _ in range(config.cross_layers)
        )

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(int(make_key(seed, Purpose.WEIGHTS)))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                std = (2 / (layer.in_features + layer.out_features)) ** 0.5
                for each in layer.parameters():  # The draws are the CPU's on any device.
                    each.copy_(std * torch.randn(each.shape, generator=generator))
        for each in self.bottom[-1].parameters():
            each.mul_(_BOTTOM_SCALE)
        for cross in cast(Sequence[LowRankCross], self.cross):
            cross.up.bias.zero_()
        if not self.cross:
            self._pass_products_through()

    def _pass_products_through(self) -> None:
        """Start as a factorization machine: two units of each top layer carry the sum of the dot
        products to the logit, one for each sign. Under random weights alone, the pairs pull an
        embedding in different directions, and many weak interactions go unlearnt."""
        *hidden, last = cast(Sequence[nn.Linear], self.top)
        if any(layer.out_features < 2 for layer in hidden):
            return
        incoming = torch.ones(self.config.top_widths[0])
        incoming[: self.config.embedding_dim] = 0
        for layer in hidden:
            layer.weight[:2], layer.bias[:2] = torch.stack([incoming, -incoming]), 0
            incoming = torch.zeros(layer.out_features)
            incoming[0], incoming[1] = 1, -1
        last.weight[0] = torch.where(incoming != 0, incoming, last.weight[0].cpu())

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """Map [samples, dense features] and [samples, tables, dim] to [samples] logits."""
        for layer in self.bottom:
            dense = layer(dense).relu()
        vectors = torch.cat([dense[:, None], pooled], dim=1)
        first = hidden = vectors.flatten(1) if self.cross else self.interaction(vectors)
        for cross in self.cross:
            hidden = cross(first, hidden)
        *hidden_layers, last = self.top
        for layer in hidden_layers:
            hidden = layer(hidden).relu()
        logits: Tensor = last(hidden)
        return logits[:, 0]


def _linears(widths: Sequence[int]) -> nn.ModuleList:
    with warnings.catch_warnings():  # Without dense features, a layer has no input.
        warnings.filterwarnings("ignore", "Initializing zero-element")
        return nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))


def table_name(table: int) -> str:
    return f"tables.{table}.weight"


def initialize_rows(rows: Tensor, seed: int, table: int, first: int) -> None:
    """A weight is a function of its place in its table, so each rank can make its own alone."""
    key, start = make_key(seed, Purpose.WEIGHTS, table), first * rows.shape[1]
    for part in rows.view(-1).split(_ELEMENTS_AT_ONCE):
        part.copy_(torch.from_numpy(_uniform(key, start, len(part), _EMBEDDING_BOUND)))
        start += len(part)


@kernel
def _uniform(key: Key, start: int, count: int, bound: float) -> NDArray[np.float32]:
    values = np.empty(count, np.float32)
    for index in range(count):
        values[index] = (2 * uniform(key, start + index) - 1) * bound
    return values
