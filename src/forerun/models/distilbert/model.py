"""DistilBERT is a BERT without segment embeddings, and with its own pooling and names."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from forerun.models.bert.model import Bert
from forerun.models.config import EncoderConfig
from forerun.models.inputs import EncoderInputs
from forerun.models.names import WeightNames

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(EncoderConfig):
    model_type: str = "distilbert"
    num_hidden_layers: int = 6
    type_vocab_size: int = 1
    sinusoidal_pos_embds: bool = False

    unwritten_fields = ("first_position", "type_vocab_size", "layer_norm_eps")
    renamed_keys: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }

    def classifier_keys(self) -> dict[str, Any]:
        return {"seq_classif_dropout": self.hidden_dropout_prob}


class DistilBert(Bert):
    config_class = DistilBertConfig
    optional_heads = ("pooler",)
    names = WeightNames(
        class_prefix="DistilBert",
        prefix="distilbert",
        modules={
            "embeddings.words": ".embeddings.word_embeddings",
            "embeddings.positions": ".embeddings.position_embeddings",
            "embeddings.norm": ".embeddings.LayerNorm",
            "head.dense": "vocab_transform",
            "head.norm": "vocab_layer_norm",
            "head": "vocab_projector",
            "pooler": "pre_classifier",
            "classifier": "classifier",
        },
        layers=".transformer.layer",
        layer_modules={
            "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            "mixer.attention_output": ("attention.out_lin",),
            "mixer.attention_norm": ("sa_layer_norm",),
            "mixer.expand": ("ffn.lin1",),
            "mixer.contract": ("ffn.lin2",),
            "mixer.output_norm": ("output_layer_norm",),
        },
    )
    config: DistilBertConfig

    def __init__(self, config: DistilBertConfig, *, pooler: bool = False) -> None:
        super().__init__(config, pooler=pooler)
        self.embeddings.segments = None
        layer: Any
        for layer in self.layers:  # There is no dropout after attention's output projection.
            layer.mixer.dropout_rates = 0.0, config.hidden_dropout_prob
        if config.sinusoidal_pos_embds:
            self.freeze_positions()

    def pool(self, inputs: EncoderInputs) -> Tensor:
        assert self.pooler is not None
        return torch.relu(self.pooler(self.encode(inputs)))

    def initialize(self, generator: torch.Generator) -> None:
        super().initialize(generator)
        if self.config.sinusoidal_pos_embds:
            table = self.embeddings.positions.weight.detach()
            length, width = table.shape
            exponents = torch.arange(width, dtype=torch.float64) // 2 * 2 / width
            angles = torch.arange(length)[:, None] / 10_000**exponents
            table[:, 0::2], table[:, 1::2] = angles[:, 0::2].sin(), angles[:, 1::2].cos()

    def aim_at_neighbours(self, generator: torch.Generator) -> int:
        if not self.config.sinusoidal_pos_embds:
            return super().aim_at_neighbours(generator)
        logger.warning("sinusoidal_pos_embds fixes the positions, so no head starts on a neighbour")
        return 0
