"""transformers' module for the encoder, under forerun's heads and behind its packed inputs."""

from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from forerun.models.config import EncoderConfig
from forerun.models.encoder import ACTIVATIONS
from forerun.models.heads import ClassificationHead, MaskedLMHead, PretrainingModel
from forerun.models.inputs import EncoderInputs
from forerun.models.names import WeightNames
from forerun.models.wrapped.anatomy import BODY, build
from forerun.models.wrapped.config import AlbertConfig, WrappedConfig


class Wrapped(PretrainingModel):
    config_class: ClassVar[type[EncoderConfig]] = WrappedConfig
    optional_heads: ClassVar[tuple[str, ...]] = ("pooler",)
    config: WrappedConfig

    def __init__(
        self, config: WrappedConfig, *, pooler: bool = False, pair_head: bool = False
    ) -> None:
        super().__init__(config)
        anatomy, width = config.anatomy, config.hidden_size
        self.names = self.names_for(config)
        self.body = build("AutoModel", config.to_transformers())
        if hasattr(self.body, "pooler"):
            self.body.pooler = None
        for name in anatomy.unused_parameters & dict(self.body.named_parameters()).keys():
            self.body.get_parameter(name).requires_grad_(False)
        self.head = MaskedLMHead(
            config, anatomy.head_activation, True, True, embedding_size=anatomy.embedding_size
        )
        self.pooler = nn.Linear(width, width) if pooler else None
        self.pair_head = ClassificationHead(width, 2) if pair_head else None

    @classmethod
    def names_for(cls, config: Any) -> WeightNames:
        names: WeightNames = config.anatomy.names
        return names

    @classmethod
    def empty(cls, config: Any, **heads: bool) -> Self:
        """The body has buffers that no file holds, so it cannot be made on the meta device."""
        return cls(config, **heads)

    @property
    def recompute_activations(self) -> bool:
        return bool(self.body.is_gradient_checkpointing)

    @recompute_activations.setter
    def recompute_activations(self, wanted: bool) -> None:
        if wanted:
            self.body.config.use_cache = False
            # transformers has renamed this method within version 5.
            enable = getattr(self.body, "activation_checkpointing_enable", None)
            (enable or self.body.gradient_checkpointing_enable)({"use_reentrant": False})

    @property
    def embeddings(self) -> Any:  # type: ignore[override]
        return SimpleNamespace(words=self.body.get_input_embeddings())

    @property
    def layers(self) -> nn.ModuleList:  # type: ignore[override]
        """Return the layers that FSDP may shard one by one. ALBERT's, being shared, are none."""
        for name, module in self.body.named_modules():
            if isinstance(module, nn.ModuleList) and name.endswith((".layer", "layers")):
                if len(module) == self.config.num_hidden_layers:
                    return module
                break
        return nn.ModuleList()

    def is_hidden_matrix(self, name: str) -> bool:
        owner = self.get_submodule(name.rpartition(".")[0])
        is_hidden = name.startswith((BODY, "head.dense")) and ".embeddings" not in name
        return is_hidden and isinstance(owner, nn.Linear) and name.endswith(".weight")

    @torch.no_grad()
    def initialize(self, generator: torch.Generator) -> None:
        """A table that is not trained, such as one of sinusoids, keeps its values."""
        std = self.config.initializer_range
        for name, parameter in self.named_parameters():
            if not parameter.requires_grad:
                continue
            if parameter.ndim > 1 and not name.endswith("bias"):
                nn.init.trunc_normal_(parameter, 0, std, -2 * std, 2 * std, generator)
            else:  # A weight of one dimension is a norm's.
                parameter.fill_(name.endswith("weight"))

    def encode(self, inputs: EncoderInputs) -> Tensor:
        """Pad the packed sequences to the longest, run them, and pack the states again."""
        positions = inputs.position_ids
        # Padding has position 0, and so has the first token of a sequence, which has a second.
        is_real = (positions > 0) | (positions.roll(-1) == 1)
        rows = ((positions == 0) & is_real).cumsum(0) - 1
        places = rows[is_real], positions[is_real]
        shape = int(rows[-1]) + 1, int(positions.max()) + 1

        def padded(values: Tensor, padding: int = 0) -> Tensor:
            return positions.new_full(shape, padding).index_put(places, values[is_real])

        arguments = {
            "input_ids": padded(inputs.input_ids, self.body.config.pad_token_id or 0),
            "attention_mask": padded(torch.ones_like(positions)),
        }
        if self.config.has_segments:
            arguments["token_type_ids"] = padded(inputs.segment_ids)
        states: Tensor = self.body(**arguments)[0]  # [sequences, longest, hidden]
        return states[rows[inputs.selected], positions[inputs.selected]]

    def pool(self, inputs: EncoderInputs) -> Tensor:
        assert self.pooler is not None
        activation = ACTIVATIONS[self.config.anatomy.pooler_activation]
        return activation(self.pooler(self.encode(inputs)))


class Albert(Wrapped):
    """ALBERT alone also has a head for the order of two sentences."""

    config_class = AlbertConfig
    optional_heads = ("pooler", "pair_head")

    @classmethod
    def names_for(cls, config: Any) -> WeightNames:
        names = super().names_for(config)
        return names._replace(modules={**names.modules, "pair_head": "sop_classifier.classifier"})
