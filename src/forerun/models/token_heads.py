"""Encoders with outputs for each token, as transformers' taggers and extractive QA models have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.models.dropout import dropout
from forerun.models.heads import ClassificationHead, ClassificationTargets, PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.losses import NO_LABEL
from forerun.models.names import WeightNames
from forerun.models.tuned import LinearHeadModel, label_keys


class _TokenModel(LinearHeadModel):
    """Every token gets outputs, wanted or not, so that their count adds no padded shape."""

    def __init__(
        self, encoder: PretrainingModel, outputs: int, generator: torch.Generator, rate: float
    ) -> None:
        super().__init__(encoder, outputs, generator)
        self.dropout_rate = rate
        self._runs_through_head, encoder.pooler = encoder.pooler is None, None

    def outputs(self, inputs: EncoderInputs) -> Tensor:
        """Return [tokens, outputs] logits, followed by rows of padding."""
        states = self.encoder.encode_all(inputs)
        states = self.encoder.head(states) if self._runs_through_head else states
        logits: Tensor = self.output(dropout(states, self.dropout_rate if self.training else 0.0))
        return logits.float()

    def _named(self, module: str) -> WeightNames:
        names = self.encoder.names
        return names._replace(modules={**names.modules, "classifier": module})


class Tagger(_TokenModel):
    architecture = "ForTokenClassification"

    def __init__(
        self, encoder: PretrainingModel, tags: Sequence[str], generator: torch.Generator
    ) -> None:
        super().__init__(encoder, len(tags), generator, encoder.config.hidden_dropout_prob)
        self.tags = tags

    @property
    def names(self) -> WeightNames:
        return self._named("classifier")

    def forward(self, inputs: EncoderInputs, targets: ClassificationTargets) -> Tensor:
        """Return the loss, summed over the tokens. The labels are [tokens], with the padding."""
        return ClassificationHead.loss(self.outputs(inputs), targets.labels)

    def config_keys(self) -> dict[str, Any]:
        return label_keys(self.tags)


@dataclass(frozen=True)
class AnswerTargets:
    """Each tensor is [sequences]. A sequence of padding has one token, and NO_LABEL."""

    firsts: Tensor
    """The index of each sequence's first token."""
    lengths: Tensor
    starts: Tensor
    """The position of the answer's first token, or 0 if the sequence holds no answer."""
    ends: Tensor
    max_length: int


class Answerer(_TokenModel):
    """Its two outputs score a token as the start of the answer, and as its end."""

    architecture = "ForQuestionAnswering"

    def __init__(self, encoder: PretrainingModel, generator: torch.Generator) -> None:
        super().__init__(encoder, 2, generator, rate=0.0)

    @property
    def names(self) -> WeightNames:
        return self._named(self.encoder.names.answer_module)

    def forward(self, inputs: EncoderInputs, targets: AnswerTargets) -> Tensor:
        """Return the mean of the start's loss and the end's, summed over the sequences."""
        positions = torch.arange(targets.max_length, device=targets.firsts.device)
        is_real = positions < targets.lengths[:, None]  # [sequences, max_length]
        tokens = (targets.firsts[:, None] + positions) * is_real
        logits = self.outputs(inputs).index_select(0, tokens.flatten()).view(*tokens.shape, 2)
        logits = logits.masked_fill(~is_real[:, :, None], -torch.inf)
        labels = torch.stack([targets.starts, targets.ends], dim=1)
        # torch's loss for more than two dimensions has no deterministic kernel on CUDA.
        rows = logits.transpose(1, 2).flatten(0, 1)
        return F.cross_entropy(rows, labels.flatten(), ignore_index=NO_LABEL, reduction="sum") / 2
