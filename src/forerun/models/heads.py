"""The heads that turn hidden states into predictions, each with its targets and its loss.

A new task, such as tagging or question answering, adds a head and its targets here. It gives a
collator the tokens whose states it needs, and places its labels with `Collator.state_rows`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.data.batching.matching import PairedBatch
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models.config import EncoderConfig
from forerun.models.encoder import ACTIVATIONS, Encoder
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.losses import (
    NO_LABEL,
    NegativeSamples,
    chunked_cross_entropy,
    sampled_softmax_loss,
)
from forerun.models.names import WeightNames
from forerun.models.sentence_head import SentenceHead

_SIDE_WEIGHT = 0.2


class MatchingTargets(NamedTuple):
    """Both are [2 * tokens]: for the side that each token is on, then for its having a copy."""

    labels: Tensor
    weights: Tensor

    @classmethod
    def of(cls, batch: PairedBatch, size: int, weight: float, collate: Collator) -> Self:
        labels, weights = np.zeros((2, size), np.bool_), np.zeros((2, size), np.float32)
        real = slice(len(batch.input_ids))
        labels[:, real] = batch.is_second, batch.has_copy
        weights[0, real], weights[1, real] = _SIDE_WEIGHT * weight, batch.is_asked * weight
        return cls(collate.tensor(labels.ravel()), collate.tensor(weights.ravel()))

    def loss(self, first: Tensor, second: Tensor) -> Tensor:
        """The logits are two dimensions of the [tokens, hidden] states after the first two layers.
        That needs no parameters, and leaves the answers where later layers and heads find them."""
        logits = torch.cat([first[:, 1].float(), second[:, 0].float()])
        losses = F.binary_cross_entropy_with_logits(logits, self.labels.float(), reduction="none")
        return (losses * self.weights).sum()


@dataclass(frozen=True)
class MaskedLMTargets:
    labels: Tensor
    """[selected] true token ids, or NO_LABEL."""
    pair_rows: Tensor | None = None
    """[sequences] rows of the hidden states that belong to [CLS] tokens."""
    pair_labels: Tensor | None = None
    negatives: NegativeSamples | None = None
    """The tokens of a sampled softmax. Without them the softmax is over the whole vocabulary."""
    matching: MatchingTargets | None = None


def collate_masked(
    collate: Collator,
    batch: MaskedBatch,
    kept: KeptTokens | None = None,
    negatives: NegativeSamples | None = None,
    matching_weight: float = 1.0,
) -> tuple[EncoderInputs, MaskedLMTargets]:
    """Select the masked tokens and, where the sequences are pairs, each [CLS]."""
    selected, true_ids, starts = batch.masked_positions, batch.masked_labels, batch.offsets[:-1]
    if batch.pair_labels is not None:
        before = np.searchsorted(selected, starts)
        selected = np.insert(selected, before, starts)
        true_ids = np.insert(true_ids, before, NO_LABEL)
    inputs, rows = collate(batch, selected, kept), collate.state_rows(batch, selected)
    labels = np.full(len(inputs.selected), NO_LABEL)
    labels[rows] = true_ids
    pair_rows = pair_labels = None
    if batch.pair_labels is not None:
        pair_rows = collate.per_sequence(rows[np.searchsorted(selected, starts)], 0)
        pair_labels = collate.per_sequence(batch.pair_labels, NO_LABEL)
    matching = None
    if isinstance(batch, PairedBatch):
        matching = MatchingTargets.of(batch, len(inputs.input_ids), matching_weight, collate)
    targets = MaskedLMTargets(collate.tensor(labels), pair_rows, pair_labels, negatives, matching)
    return inputs, targets


class MaskedLMHead(nn.Module):
    """The projection to the vocabulary is tied to the token embeddings, [vocabulary, hidden]."""

    def __init__(
        self,
        config: EncoderConfig,
        activation: str,
        dense_bias: bool,
        norm_bias: bool,
        embedding_size: int | None = None,
    ) -> None:
        super().__init__()
        width = embedding_size or config.hidden_size
        self.dense = nn.Linear(config.hidden_size, width, dense_bias)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps, bias=norm_bias)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.activation = ACTIVATIONS[activation]

    def forward(self, states: Tensor) -> Tensor:
        result: Tensor = self.norm(self.activation(self.dense(states)))
        return result

    def loss(self, states: Tensor, embeddings: Tensor, targets: MaskedLMTargets) -> Tensor:
        states, labels = self(states), targets.labels
        if targets.negatives:
            return sampled_softmax_loss(states, embeddings, self.bias, labels, targets.negatives)
        return chunked_cross_entropy(states, embeddings, self.bias, labels)


@dataclass(frozen=True)
class ClassificationTargets:
    labels: Tensor
    """[sequences] class numbers, or a regression's values as floats. Padding has NO_LABEL, or
    NaN among floats."""


class ClassificationHead(nn.Linear):
    @staticmethod
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        """Sum the loss of [sequences, classes] logits, or of a regression's one output."""
        if labels.is_floating_point():
            values = logits[:, 0]
            return F.mse_loss(
                values, values.detach().where(labels.isnan(), labels), reduction="sum"
            )
        return F.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum")


class PretrainingModel(Encoder):
    """An encoder with its pre-training heads, and the class that a family derives from.
    It extends the encoder instead of wrapping it, because checkpoints pin the flat names."""

    config_class: ClassVar[type[EncoderConfig]]
    names: WeightNames
    optional_heads: ClassVar[tuple[str, ...]] = ()
    """The keywords of `__init__` that add a head: "pooler", "pair_head", or both."""

    head: MaskedLMHead
    pooler: nn.Linear | None
    pair_head: ClassificationHead | None
    sentence_head: SentenceHead | None = None
    """The pooling of an embedding model, which stays with it through any further training."""

    @classmethod
    def empty(cls, config: Any, **heads: bool) -> Self:
        """Allocate the parameters, but spend no time on values that will be overwritten."""
        with torch.device("meta"):
            model = cls(config, **heads)
        return model.to_empty(device="cpu")

    @classmethod
    def names_for(cls, config: Any) -> WeightNames:
        return cls.names

    def is_hidden_matrix(self, name: str) -> bool:
        """Tell whether this parameter is one of those that Muon is for."""
        return name.startswith(("layers.", "head.dense")) and self.get_parameter(name).ndim == 2

    @property
    def heads(self) -> dict[str, bool]:
        return {name: getattr(self, name) is not None for name in self.optional_heads}

    def forward(
        self, inputs: EncoderInputs, targets: MaskedLMTargets
    ) -> tuple[Tensor, Tensor | float]:
        """Return the cross-entropies of the masked tokens and of the pairs, each summed. The
        matching loss adds only its gradient, so that the logged loss stays a masked-LM loss."""
        if targets.matching:
            states, early = self.encode_with_early(inputs)
            matching_loss = targets.matching.loss(*early)
        else:
            states = self.encode(inputs)
        token_loss = self.head.loss(states, self.embeddings.words.weight, targets)
        if targets.matching:
            token_loss = token_loss + (matching_loss - matching_loss.detach())
        if targets.pair_labels is None:
            return token_loss, 0.0
        logits = self.pair_logits(states[targets.pair_rows]).float()
        return token_loss, ClassificationHead.loss(logits, targets.pair_labels)

    def logits(self, states: Tensor) -> Tensor:
        """Map [tokens, hidden] states to [tokens, vocabulary] logits."""
        return F.linear(self.head(states), self.embeddings.words.weight, self.head.bias)

    def pair_logits(self, cls_states: Tensor) -> Tensor:
        assert self.pooler is not None and self.pair_head is not None
        logits: Tensor = self.pair_head(self.pooler(cls_states).tanh())
        return logits

    def pool(self, inputs: EncoderInputs) -> Tensor:
        """Return [sequences, hidden] to classify. The inputs select each sequence's first token."""
        raise NotImplementedError
