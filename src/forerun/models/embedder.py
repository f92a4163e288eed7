"""An encoder that gives one vector for each text, and the losses that train it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import staged_files
from forerun.models.heads import PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.pretrained import WEIGHTS
from forerun.models.sentence_head import SentenceHead
from forerun.models.tensor_files import write_tensors
from forerun.models.tuned import TunedModel


@dataclass(frozen=True)
class EmbeddingTargets:
    texts: Tensor
    """[examples, columns] numbers that are equal where the texts are. The columns are an anchor,
    its positive and any negatives."""
    scores: Tensor | None
    """[examples] similarities, if the examples are scored pairs."""
    temperature: float

    def loss(self, vectors: Tensor) -> Tensor:
        """Return the mean loss of [examples, columns, width] vectors."""
        with torch.autocast(vectors.device.type, enabled=False):
            units = F.normalize(vectors.float(), dim=2)
            if self.scores is None:
                return in_batch_negatives_loss(units, self.texts, self.temperature)
            return cosent_loss(units, self.scores, self.temperature)


def in_batch_negatives_loss(units: Tensor, texts: Tensor, temperature: float) -> Tensor:
    """Each anchor must pick its positive from all positives and negatives of the batch, and each
    positive its anchor from all anchors. What the batch shows to be right is no wrong answer."""
    count, columns = texts.shape
    anchors, positives = texts[:, 0], texts[:, 1]
    candidates = texts[:, 1:].T.flatten()  # The positives come first.
    logits = units[:, 0] @ units[:, 1:].transpose(0, 1).flatten(0, 1).T / temperature
    is_right = (candidates == positives[:, None]) | (candidates == anchors[:, None])
    is_right |= F.pad(anchors == anchors[:, None], (0, count * (columns - 2)))
    is_own = torch.eye(*logits.shape, dtype=torch.bool, device=logits.device)
    logits = logits.masked_fill(is_right & ~is_own, -torch.inf)
    own = torch.arange(count, device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits[:, :count].T, own)) / 2


def cosent_loss(units: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """CoSENT: of any two pairs, the one with the higher score must have the higher cosine.
    Only the order of the scores counts, so they may be on any scale."""
    cosines = (units[:, 0] * units[:, 1]).sum(1) / temperature
    excesses = (cosines[:, None] - cosines).masked_fill(scores[:, None] >= scores, -torch.inf)
    return F.pad(excesses.flatten(), (1, 0)).logsumexp(0)


def pool_tokens(states: Tensor, rows: Tensor, positions: Tensor, count: int, mode: str) -> Tensor:
    """Reduce [tokens, hidden] states to [count, hidden]. `rows` names each token's sequence."""
    empty = states.new_zeros(count, states.shape[1])
    if mode == "cls":
        return empty.index_add(0, rows, states * (positions == 0)[:, None])
    if mode == "max":
        places = rows[:, None].expand_as(states)
        return empty.scatter_reduce(0, places, states, "amax", include_self=False)
    lengths = states.new_zeros(count).index_add(0, rows, torch.ones_like(states[:, 0]))
    divisors = lengths if mode == "mean" else lengths.sqrt()
    return empty.index_add(0, rows, states) / divisors.clamp(min=1)[:, None]


class Embedder(TunedModel):
    architecture = "Model"

    def __init__(self, encoder: PretrainingModel, head: SentenceHead) -> None:
        super().__init__(encoder)
        self.head = encoder.sentence_head = head
        self.starts_trained = True
        for unused in (encoder.head, encoder.pooler):
            if unused:
                unused.requires_grad_(False)

    def forward(self, inputs: EncoderInputs, targets: EmbeddingTargets | None) -> Tensor:
        """Return the loss. Without `targets` return the vectors, for a loss across ranks."""
        vectors = self.outputs(inputs)
        if targets is None:
            return vectors
        return targets.loss(vectors[: targets.texts.numel()].unflatten(0, targets.texts.shape))

    def outputs(self, inputs: EncoderInputs) -> Tensor:
        """Return [sequences, width] vectors, followed by rows of padding."""
        positions, count = inputs.position_ids, len(inputs.selected)
        states = self.encoder.encode_all(inputs).float()
        # Padding has position 0 too, and so falls into the rows past the last sequence.
        rows = ((positions == 0).cumsum(0) - 1).clamp(max=count)
        pooled = [pool_tokens(states, rows, positions, count + 1, m) for m in self.head.pooling]
        vectors = torch.cat(pooled, dim=1)[:count]
        return F.normalize(vectors, dim=1) if self.head.normalizes else vectors

    def tokenizer_length(self, trained_length: int) -> int:
        return trained_length

    def describe(self, folder: Path, vocabulary: Vocabulary, length: int) -> None:
        self.encoder.sentence_head = replace(self.head, max_seq_length=length)
        super().describe(folder, vocabulary, length)

    def export(
        self, folder: Path, weights: Mapping[str, Tensor], vocabulary: Vocabulary, length: int
    ) -> None:
        """Write a bare encoder, as sentence-transformers does, and its files."""
        prefix, tensors = f"{self.names.prefix}.", self.names.to_transformers(weights).items()
        bare = {
            name.removeprefix(prefix): each for name, each in tensors if name.startswith(prefix)
        }
        with staged_files(folder) as staging:
            self.describe(staging, vocabulary, length)
            write_tensors(staging / WEIGHTS, bare)
            head = replace(self.head, max_seq_length=length)
            head.write(staging, self.encoder.config.hidden_size)
