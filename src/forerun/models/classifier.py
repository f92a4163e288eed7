"""An encoder with an output for each class, as transformers' sequence classifiers have it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import staged_files
from forerun.models.dropout import dropout
from forerun.models.heads import ClassificationHead, ClassificationTargets, PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.pretrained import CONFIG, WEIGHTS, write_description
from forerun.models.tensor_files import write_tensors


class Classifier(nn.Module):
    """The encoder's family decides the pooling. Without `classes`, it is a regression."""

    def __init__(
        self, encoder: PretrainingModel, classes: Sequence[str] | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        config = encoder.config
        self.encoder, self.classes, self.dropout_rate = encoder, classes, config.hidden_dropout_prob
        self.output = ClassificationHead(config.hidden_size, len(classes) if classes else 1)
        nn.init.normal_(self.output.weight, 0, config.initializer_range, generator)
        nn.init.zeros_(self.output.bias)
        encoder.pair_head = None
        (encoder.head if encoder.pooler else encoder.head.bias).requires_grad_(False)

    @property
    def layers(self) -> nn.ModuleList:
        return self.encoder.layers

    def forward(self, inputs: EncoderInputs, targets: ClassificationTargets) -> Tensor:
        """Return the loss, summed over the sequences."""
        return self.output.loss(self.logits(inputs)[: len(targets.labels)], targets.labels)

    def logits(self, inputs: EncoderInputs) -> Tensor:
        """Return [sequences, classes], followed by rows of padding."""
        pooled = dropout(self.encoder.pool(inputs), self.dropout_rate if self.training else 0.0)
        logits: Tensor = self.output(pooled)
        return logits.float()

    def weights(self) -> dict[str, Tensor]:
        """Return the parameters in use under the encoder's names, so a checkpoint is a model."""
        used = {
            name: parameter
            for name, parameter in self.encoder.named_parameters()
            if parameter.requires_grad or not name.startswith("head.")
        }
        return used | dict(self.output.named_parameters("classifier"))

    def describe(self, folder: Path, vocabulary: Vocabulary, length: int) -> None:
        write_description(folder, self.encoder, vocabulary, length)
        names = self.classes or ["score"]
        config = json.loads((folder / CONFIG).read_text()) | {
            "architectures": [f"{self.encoder.names.class_prefix}ForSequenceClassification"],
            "problem_type": "single_label_classification" if self.classes else "regression",
            **self.encoder.config.classifier_keys(),
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def export(
        self, folder: Path, weights: Mapping[str, Tensor], vocabulary: Vocabulary, length: int
    ) -> None:
        tensors = self.encoder.names.for_classifier().to_transformers(weights)
        with staged_files(folder) as staging:
            self.describe(staging, vocabulary, length)
            write_tensors(staging / WEIGHTS, tensors)
