"""An encoder with an output for each class, as transformers' sequence classifiers have it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from forerun.models.dropout import dropout
from forerun.models.heads import ClassificationHead, ClassificationTargets, PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.names import WeightNames
from forerun.models.tuned import TunedModel


class Classifier(TunedModel):
    """The encoder's family decides the pooling. Without `classes`, it is a regression."""

    architecture = "ForSequenceClassification"
    pools = True

    def __init__(
        self, encoder: PretrainingModel, classes: Sequence[str] | None, generator: torch.Generator
    ) -> None:
        super().__init__(encoder)
        config = encoder.config
        self.classes, self.dropout_rate = classes, config.hidden_dropout_prob
        self.output = ClassificationHead(config.hidden_size, len(classes) if classes else 1)
        nn.init.normal_(self.output.weight, 0, config.initializer_range, generator)
        nn.init.zeros_(self.output.bias)
        (encoder.head if encoder.pooler else encoder.head.bias).requires_grad_(False)

    @property
    def names(self) -> WeightNames:
        return self.encoder.names.for_classifier()

    def forward(self, inputs: EncoderInputs, targets: ClassificationTargets) -> Tensor:
        """Return the loss, summed over the sequences."""
        return self.output.loss(self.outputs(inputs)[: len(targets.labels)], targets.labels)

    def outputs(self, inputs: EncoderInputs) -> Tensor:
        """Return [sequences, classes] logits, followed by rows of padding."""
        pooled = dropout(self.encoder.pool(inputs), self.dropout_rate if self.training else 0.0)
        logits: Tensor = self.output(pooled)
        return logits.float()

    def head_weights(self) -> dict[str, Tensor]:
        return dict(self.output.named_parameters("classifier"))

    def config_keys(self) -> dict[str, Any]:
        names = self.classes or ["score"]
        return {
            "problem_type": "single_label_classification" if self.classes else "regression",
            **self.encoder.config.classifier_keys(),
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
        }
