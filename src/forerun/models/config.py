"""What every encoder's config has: its shape, its capabilities, its costs and its file format."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from forerun.data.batching.ragged import Ints
from forerun.data.corpus.vocabulary import CLS, PAD, SEP, Vocabulary
from forerun.settings.values import convert

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "tanh", "linear", "silu"]

MAX_LAYERS = 1000
# Layers and width, as in "Well-Read Students Learn Better" (arXiv 1908.08962).
MODEL_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


class ModelConfigError(Exception):
    """A mistake in a config file. The arguments are the key and the cause."""


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Fields have the names and meanings of transformers' BERT, and `run.json` stores them.
    The defaults here describe a plain transformer; a family overrides what differs."""

    model_type: str = ""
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

    supports_pairs: ClassVar[bool] = False
    """Whether it can be pre-trained on next-sentence or sentence-order prediction."""
    supports_tpu: ClassVar[bool] = True
    is_native: ClassVar[bool] = True
    """Whether the layers are forerun's own, which every fast path needs, or transformers'."""
    has_position_embeddings: ClassVar[bool] = True
    has_gated_feed_forward: ClassVar[bool] = False
    renamed_keys: ClassVar[Mapping[str, str]] = {}
    """The key in `config.json` of each field that has another name there."""
    unwritten_fields: ClassVar[tuple[str, ...]] = ("first_position",)
    fixed_keys: ClassVar[Mapping[str, object]] = {
        "tie_word_embeddings": True,
        "is_decoder": False,
        "decoder_bias": True,
        "rope_scaling": None,
    }
    """The keys of `config.json` for which only one value is supported."""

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

    def for_neighbour_start(self) -> Self:
        """Return the config with any parameters that the neighbour start needs."""
        return self

    @property
    def can_start_matching(self) -> bool:
        """Tell whether the model has the layers and the heads to spare for the matching start."""
        return False

    @property
    def is_published(self) -> bool:
        """Tell whether this is a published model's shape, which a default must not change."""
        return False

    @classmethod
    def size_for_matching(cls, size: str) -> str:
        """Return a size with as many parameters that can have the matching start, if any can."""
        return size

    def for_matching_start(self) -> Self:
        return self

    @property
    def size(self) -> str | None:
        shape = self.num_hidden_layers, self.hidden_size
        return next((name for name, each in MODEL_SIZES.items() if each == shape), None)

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def rotary_window(self) -> int | None:
        """How far a local layer looks to each side, if the layers take a `RotaryLayout`."""
        return None

    @property
    def has_segments(self) -> bool:
        """Whether the second text of a pair gets segment id 1."""
        return False

    def is_local(self, layer: int) -> bool:
        """Tell whether this layer attends only within `rotary_window`."""
        return False

    def layer_tensors(self, layer: int) -> list[int]:
        """List the sizes of a layer's parameters, in the order in which they are declared."""
        width, inner = self.hidden_size, self.intermediate_size
        attention = [3 * width**2, 3 * width, width**2, width, width, width]
        return [*attention, width * inner, inner, inner * width, width, width, width]

    @property
    def layer_parameters(self) -> int:
        """The number of parameters in one layer's matrices."""
        return self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    @property
    def parameter_count(self) -> int:
        """The number of parameters in all matrices; biases and norms are left out."""
        positions = self.max_position_embeddings if self.has_position_embeddings else 0
        rows = self.vocab_size + positions + self.hidden_size
        return self.num_hidden_layers * self.layer_parameters + rows * self.hidden_size

    def layer_activations(self, length: int) -> int:
        """Count the floats per token that one layer saves for the backward pass."""
        floats = 16 * self.hidden_size + 2 * self.intermediate_size
        if self.attention_probs_dropout_prob:  # Dropout also keeps the attention scores.
            floats += 2 * self.hidden_size + 3 * self.num_attention_heads * length
        return floats

    def training_flops_per_token(
        self, length: float, masked_share: float, sampled: int = 0
    ) -> float:
        """Count the matrix multiplies that forerun really does, forward and backward, with a
        softmax over `sampled` tokens or else over the whole vocabulary."""
        width = self.hidden_size
        layer, keys_and_values = self.layer_parameters + 2 * length * width, 2 * width**2
        at_masks = layer - keys_and_values + width * (width + (sampled or self.vocab_size))
        return 6 * (
            (self.num_hidden_layers - 1) * layer + keys_and_values + masked_share * at_masks
        )

    def mean_keys(self, lengths: Ints) -> float:
        """Count the keys that a query attends to, over the layers and these sequences' tokens."""
        return float(lengths @ lengths / lengths.sum())

    def training_flops(self, lengths: Ints, selected: float, outputs: int = 0) -> float:
        """Count a batch's model FLOPs, for its MFU. `selected` of its tokens reach the head, which
        has `outputs` logits or else one for each token of the vocabulary."""
        tokens = int(lengths.sum())
        keys = self.mean_keys(lengths)
        return tokens * self.training_flops_per_token(keys, selected / tokens, outputs)

    @classmethod
    def key_of(cls, field: str) -> str:
        return cls.renamed_keys.get(field, field)

    @classmethod
    def from_transformers(cls, content: Mapping[str, Any], **derived: Any) -> Self:
        """Check and read a `config.json`. A family passes the fields that it has `derived`."""
        for key, supported in cls.fixed_keys.items():
            if content.get(key, supported) != supported:
                raise ModelConfigError(key, f"is {content[key]!r}; only {supported!r} is supported")
        if "vocab_size" not in content:
            raise ModelConfigError("vocab_size", "is missing")
        values = {
            field.name: checked_value(content, cls.key_of(field.name), field.type)
            for field in dataclasses.fields(cls)
            if cls.key_of(field.name) in content and field.name not in cls.unwritten_fields
        }
        config = cls(**values | derived)
        if config.num_hidden_layers > MAX_LAYERS:
            cause = f"is wrong: the limit is {MAX_LAYERS}, got {config.num_hidden_layers}"
            raise ModelConfigError(cls.key_of("num_hidden_layers"), cause)
        if config.hidden_size % config.num_attention_heads:
            cause = f"does not divide {cls.key_of('hidden_size')} {config.hidden_size}"
            raise ModelConfigError(cls.key_of("num_attention_heads"), cause)
        return config

    def to_transformers(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {self.key_of(name): v for name, v in fields if name not in self.unwritten_fields}

    def special_token_ids(self, vocabulary: Vocabulary | None) -> dict[str, int]:
        """Return the ids that `config.json` gives as `pad_token_id` and the like."""
        if not vocabulary:
            return {"pad": 0}
        tokens = {"pad": PAD, "bos": CLS, "cls": CLS, "eos": SEP, "sep": SEP}
        return {name: vocabulary.id_of(token) for name, token in tokens.items()}

    def classifier_keys(self) -> dict[str, Any]:
        """Return what a sequence classifier adds to `config.json`."""
        return {}


def checked_value(content: Mapping[str, Any], key: str, kind: Any = int) -> Any:
    try:
        value = convert(content[key], kind)
        if key.endswith(("_prob", "dropout")):
            if not 0 <= value < 1:
                raise ValueError(f"expected at least 0 and less than 1, got {value}")
        elif not isinstance(value, str | bool) and value + key.endswith("_id") <= 0:
            raise ValueError(f"expected more than 0, got {value}")
    except ValueError as error:
        raise ModelConfigError(key, f"is wrong: {error}") from None
    return value
