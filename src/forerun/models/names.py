"""Translation from forerun's parameter names to those of transformers' models."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class WeightNames(NamedTuple):
    """A family's names in transformers. A name that starts with a dot follows `prefix`."""

    class_prefix: str
    prefix: str
    modules: Mapping[str, str]
    layers: str
    layer_modules: Mapping[str, tuple[str, ...]]
    classifier_modules: Mapping[str, str] = {}
    """The modules that have another name in a sequence classifier."""
    answer_module: str = "qa_outputs"

    def of(self, name: str) -> list[str]:
        """Name the tensors that make up a parameter: three for BERT's query, key and value."""
        module, _, kind = name.rpartition(".")
        if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
            start = f"{self.prefix}{self.layers}.{layer[1]}"
            return [f"{start}.{part}.{kind}" for part in self.layer_modules[layer[2]]]
        full = f"{self.modules[module]}.{kind}"
        return [self.prefix + full if full.startswith(".") else full]

    def are_foreruns(self, tensors: Mapping[str, Tensor]) -> bool:
        """Tell a checkpoint from an export, in which no name starts as these do."""
        return any(name.startswith(("embeddings.words.", "body.")) for name in tensors)

    def for_classifier(self) -> "WeightNames":
        return self._replace(modules={**self.modules, **self.classifier_modules})

    def to_transformers(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted = {}
        for name, tensor in tensors.items():
            parts = self.of(name)
            for part, piece in zip(parts, tensor.chunk(len(parts)), strict=True):
                converted[part] = piece.detach().to("cpu", torch.float32, copy=True)
        return converted

    def normalize(self, name: str) -> str:
        """Older files say gamma and beta, those of a bare encoder have no prefix, and the output
        bias may be under its decoder."""
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        name = re.sub(r"\.decoder\.bias$", ".bias", name)
        is_bare = f".{name}".startswith((self.layers, ".embeddings.", *self.modules.values()))
        return f"{self.prefix}.{name}" if is_bare else name
