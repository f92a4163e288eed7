"""An encoder with an output for each class, as transformers' sequence classifiers have it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.models.dropout import dropout
from forerun.models.heads import ClassificationTargets, PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.names import WeightNames
from forerun.models.tuned import LinearHeadModel, label_keys


@dataclass(frozen=True)
class SigmoidTargets:
    chances: Tensor
    """[sequences * outputs] values from 0 to 1."""
    weights: Tensor
    """[sequences] 1, or 0 for padding."""


class Classifier(LinearHeadModel):
    """The encoder's family decides the pooling. Without `classes` it has one output. With
    `sigmoid`, each output is the logit of a yes or a no of its own."""

    architecture = "ForSequenceClassification"
    pools = True

    def __init__(
        self,
        encoder: PretrainingModel,
        classes: Sequence[str] | None,
        generator: torch.Generator,
        *,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(encoder, len(classes) if classes else 1, generator)
        self.classes, self.sigmoid = classes, sigmoid
        self.dropout_rate = encoder.config.hidden_dropout_prob

    @property
    def names(self) -> WeightNames:
        return self.encoder.names.for_classifier()

    def forward(
        self, inputs: EncoderInputs, targets: ClassificationTargets | SigmoidTargets
    ) -> Tensor:
        """Return the loss, summed over the sequences."""
        if isinstance(targets, ClassificationTargets):
            logits = self.outputs(inputs)[: len(targets.labels)]
            return self.output.loss(logits, targets.labels) / self.output_scale**2
        logits = self.outputs(inputs)[: len(targets.weights)]
        chances = targets.chances.view_as(logits)
        losses = F.binary_cross_entropy_with_logits(logits, chances, reduction="none")
        return (losses.mean(1) * targets.weights).sum()

    def outputs(self, inputs: EncoderInputs) -> Tensor:
        """Return [sequences, classes] logits, followed by rows of padding."""
        pooled = dropout(self.encoder.pool(inputs), self.dropout_rate if self.training else 0.0)
        # In 16 bits, a price would keep only its first two or three digits.
        with torch.autocast(pooled.device.type, enabled=False):
            logits: Tensor = self.output(pooled.float())
        return logits

    def tokenizer_length(self, trained_length: int) -> int:
        return trained_length

    def config_keys(self) -> dict[str, Any]:
        problem_type = "single_label_classification" if self.classes else "regression"
        return {
            "problem_type": "multi_label_classification" if self.sigmoid else problem_type,
            **self.encoder.config.classifier_keys(),
            **label_keys(self.classes or ["score"]),
        }
