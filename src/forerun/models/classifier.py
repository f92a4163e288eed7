"""An encoder with an output for each class, as transformers' sequence classifiers have it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import staged_files
from forerun.models.dropout import dropout
from forerun.models.encoder import Encoder
from forerun.models.inputs import EncoderInputs
from forerun.models.names import NAMINGS, to_transformers
from forerun.models.pretrained import CONFIG, WEIGHTS, write_description
from forerun.models.tensor_files import write_tensors


class Classifier(nn.Module):
    """The first token's state goes through the pooler or, in ModernBERT, the mean of all states
    through the prediction head. With no `classes` its one output is a regression's."""

    def __init__(
        self, encoder: Encoder, classes: Sequence[str] | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        config = encoder.config
        self.encoder, self.classes, self.dropout_rate = encoder, classes, config.hidden_dropout_prob
        self.output = nn.Linear(config.hidden_size, len(classes) if classes else 1)
        nn.init.normal_(self.output.weight, 0, config.initializer_range, generator)
        nn.init.zeros_(self.output.bias)
        encoder.pair_head = None
        (encoder.head if encoder.pooler else encoder.head.bias).requires_grad_(False)

    def forward(self, inputs: EncoderInputs) -> Tensor:
        encoder = self.encoder
        if encoder.pooler:
            pooled = encoder.pooler(encoder.encode(inputs)).tanh()
        else:
            pooled = encoder.head(_mean_states(encoder, inputs))
        logits: Tensor = self.output(dropout(pooled, self.dropout_rate * self.training))
        return logits.float()

    def weights(self) -> dict[str, Tensor]:
        """Those that it uses, under the encoder's own names, so that a checkpoint is a model."""
        used = {name: each for name, each in self.encoder.named_parameters() if each.requires_grad}
        return used | dict(self.output.named_parameters("classifier"))

    def describe(self, folder: Path, vocabulary: Vocabulary, length: int) -> None:
        write_description(folder, self.encoder, vocabulary, length)
        names = self.classes or ["score"]
        config = json.loads((folder / CONFIG).read_text()) | {
            "architectures": [
                f"{NAMINGS[self.encoder.config.model_type].stem}ForSequenceClassification"
            ],
            "problem_type": "single_label_classification" if self.classes else "regression",
            **({} if self.encoder.pooler else {"classifier_pooling": "mean"}),
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def export(
        self, folder: Path, weights: Mapping[str, Tensor], vocabulary: Vocabulary, length: int
    ) -> None:
        tensors = to_transformers(weights, self.encoder.config.model_type)
        tensors = {k.replace("roberta.pooler.", "classifier."): v for k, v in tensors.items()}
        with staged_files(folder) as staging:
            self.describe(staging, vocabulary, length)
            write_tensors(staging / WEIGHTS, tensors)


def _mean_states(encoder: Encoder, inputs: EncoderInputs) -> Tensor:
    """A row for each selected token, which is the first of an example."""
    rows, places = len(inputs.selected), inputs.position_ids
    everyone = torch.arange(len(places), device=places.device)
    states = encoder.encode(replace(inputs, selected=everyone, selected_layout=inputs.layout))
    # Padding has position 0 too, and so falls into the rows past the last example.
    members = (places == 0).cumsum(0) == torch.arange(1, rows + 1, device=places.device)[:, None]
    return (members / members.sum(1, keepdim=True).clamp(min=1)).to(states) @ states
