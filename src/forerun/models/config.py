"""The shape of an encoder."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "tanh", "linear", "silu"]

ModelType = Literal["bert", "roberta", "xlm-roberta", "modernbert"]

# Layers and width, as in "Well-Read Students Learn Better" (arXiv 1908.08962).
MODEL_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The names, and the meaning of `hidden_act`, are those of transformers."""

    model_type: ModelType = "bert"
    vocab_size: int
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    first_position: int = 0
    """The row of the position embeddings that the first token takes."""

    @classmethod
    def of_size(cls, size: str, vocab_size: int, max_seq_length: int = 512) -> Self:
        layers, width = MODEL_SIZES[size]
        return cls(
            vocab_size=vocab_size,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
            max_position_embeddings=max(512, max_seq_length),
        )

    def with_dropout(self, rate: float) -> Self:
        return dataclasses.replace(
            self, hidden_dropout_prob=rate, attention_probs_dropout_prob=rate
        )

    @property
    def size(self) -> str | None:
        shape = self.num_hidden_layers, self.hidden_size
        return next((name for name, each in MODEL_SIZES.items() if each == shape), None)

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def reach(self) -> int | None:
        """Under rotary positions, how far a local layer looks to each side."""
        return None

    @property
    def has_segments(self) -> bool:
        """Whether the second text of a pair is marked as such."""
        return self.model_type == "bert" and self.type_vocab_size > 1

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def layer_weights(self) -> int:
        """In one layer's matrices."""
        return self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    @property
    def weights(self) -> int:
        """In all the matrices."""
        positions = self.max_position_embeddings if self.reach is None else 0
        rows = self.vocab_size + positions + self.hidden_size
        return self.num_hidden_layers * self.layer_weights + rows * self.hidden_size

    def training_flops_per_token(self, length: int, masked_share: float, words: int = 0) -> float:
        """Of the matrix multiplies that forerun really does, forward and backward, with a sample
        of so many `words` or else the whole vocabulary."""
        width = self.hidden_size
        layer, keys_and_values = self.layer_weights + 2 * length * width, 2 * width**2
        at_masks = layer - keys_and_values + width * (width + (words or self.vocab_size))
        return 6 * (
            (self.num_hidden_layers - 1) * layer + keys_and_values + masked_share * at_masks
        )


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(BertConfig):
    """What it shares with BERT goes by BERT's names."""

    model_type: ModelType = "modernbert"
    num_hidden_layers: int = 22
    intermediate_size: int = 1152
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    max_position_embeddings: int = 8192
    layer_norm_eps: float = 1e-5
    embedding_dropout: float = 0.0
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"
    local_attention: int = 128
    local_layers: tuple[bool, ...]
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0

    @classmethod
    def of_size(cls, size: str, vocab_size: int, max_seq_length: int = 512) -> Self:
        """With about as many weights as the BERT of that size, and a head for each of the four
        nearest tokens."""
        layers, width = MODEL_SIZES[size]
        return cls(
            vocab_size=vocab_size,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=max(4, width // 64),
            intermediate_size=8 * width // 3 // 32 * 32,
            max_position_embeddings=max(cls.max_position_embeddings, max_seq_length),
            local_layers=tuple(index % 3 > 0 for index in range(layers)),
        )

    def with_dropout(self, rate: float) -> Self:
        return dataclasses.replace(super().with_dropout(rate), embedding_dropout=rate)

    @property
    def reach(self) -> int:
        return self.local_attention // 2

    @property
    def layer_weights(self) -> int:
        return super().layer_weights + self.hidden_size * self.intermediate_size  # the gates'


def config_class(model_type: str) -> type[BertConfig]:
    return ModernBertConfig if model_type == "modernbert" else BertConfig
