"""What every fine-tuned model shares: an encoder under a head, and its files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import staged_files
from forerun.models.heads import ClassificationHead, PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.names import WeightNames
from forerun.models.pretrained import CONFIG, WEIGHTS, write_description
from forerun.models.tensor_files import write_tensors


class TunedModel(nn.Module):
    """A subclass's `forward(inputs, targets)` returns a summed loss. It must use every parameter
    that requires a gradient, and make no shape depend on a tensor's values."""

    architecture: ClassVar[str]
    """How the name of transformers' class ends, as in "ForSequenceClassification"."""
    pools: ClassVar[bool] = False
    """Whether the last layer is computed for only one token of a sequence."""

    def __init__(self, encoder: PretrainingModel) -> None:
        super().__init__()
        self.encoder = encoder
        encoder.pair_head = encoder.sentence_head = None
        self.notes: dict[str, Any] = {}
        """What `config.json` gets under "forerun", for a resume and for `predict`."""
        self.kept_keys: dict[str, Any] = {}
        """The keys of `config.json` that came with a trained head."""
        self.output_scale = 1.0
        """The size of a regression's values, if it is far from 1. The loss is divided by its
        square, and the head's learning rate is multiplied by it."""
        self.starts_trained = False
        """Whether its outputs mean something before any fine-tuning."""
        self.table_scale = 1.0
        """The learning rate of the token embeddings is multiplied by this."""

    @property
    def layers(self) -> nn.ModuleList:
        return self.encoder.layers

    @property
    def names(self) -> WeightNames:
        """The names that transformers gives to `weights`."""
        return self.encoder.names

    def outputs(self, inputs: EncoderInputs) -> Tensor:
        """Return fp32 rows, one for each sequence or each token, followed by rows of padding.
        The inputs select each sequence's first token."""
        raise NotImplementedError

    def head_weights(self) -> dict[str, Tensor]:
        """Return the parameters that are not the encoder's."""
        return {}

    def config_keys(self) -> dict[str, Any]:
        """Return what the head adds to `config.json`."""
        return {}

    def tokenizer_length(self, trained_length: int) -> int:
        """Return where the exported tokenizer cuts a text if it is asked to."""
        return self.encoder.config.max_length

    def weights(self) -> dict[str, Tensor]:
        """Return the parameters in use under the encoder's names, so a checkpoint is a model."""
        used: dict[str, Tensor] = {
            name: parameter
            for name, parameter in self.encoder.named_parameters()
            if parameter.requires_grad or not name.startswith("head.")
        }
        return used | self.head_weights()

    def describe(self, folder: Path, vocabulary: Vocabulary, length: int) -> None:
        """Write all but the weights, for a checkpoint or an export. A subclass may add files."""
        write_description(folder, self.encoder, vocabulary, length, self.tokenizer_length(length))
        config = json.loads((folder / CONFIG).read_text()) | {
            "architectures": [self.encoder.names.class_prefix + self.architecture],
            **self.kept_keys,
            **self.config_keys(),
        }
        config["forerun"] |= self.notes
        if self.output_scale != 1:
            config["forerun"]["output_scale"] = self.output_scale
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def export(
        self, folder: Path, weights: Mapping[str, Tensor], vocabulary: Vocabulary, length: int
    ) -> None:
        tensors = self.names.to_transformers(weights)
        with staged_files(folder) as staging:
            self.describe(staging, vocabulary, length)
            write_tensors(staging / WEIGHTS, tensors)


class LinearHeadModel(TunedModel):
    """A family without a pooler has the masked-LM head's dense layer before the outputs."""

    def __init__(self, encoder: PretrainingModel, outputs: int, generator: torch.Generator) -> None:
        super().__init__(encoder)
        self.output = ClassificationHead(encoder.config.hidden_size, outputs)
        nn.init.normal_(self.output.weight, 0, encoder.config.initializer_range, generator)
        nn.init.zeros_(self.output.bias)
        (encoder.head if encoder.pooler else encoder.head.bias).requires_grad_(False)

    def head_weights(self) -> dict[str, Tensor]:
        return dict(self.output.named_parameters("classifier"))


def label_keys(names: Sequence[str]) -> dict[str, Any]:
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
    }
