"""ModernBERT's config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, ClassVar, Literal, Self

from forerun.data.batching.ragged import Ints
from forerun.models.config import (
    MODEL_SIZES,
    Activation,
    EncoderConfig,
    ModelConfigError,
    checked_value,
)
from forerun.settings.batching import MAX_SEQ_LENGTH

_LAYER_TYPES = _FULL, _SLIDING = "full_attention", "sliding_attention"
_THETAS = {_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"}
_PERIOD = "global_attn_every_n_layers"
# These are the layers, width and intermediate size of the published models (arXiv 2412.13663).
PUBLISHED_SIZES = {"modernbert-base": (22, 768, 1152), "modernbert-large": (28, 1024, 2624)}
# This spends BERT-tiny's parameters on the three layers that the matching start needs.
_DEEP_TINY = "modernbert-tiny"
_NAMED_SIZES = {_DEEP_TINY: (3, 128, 224), **PUBLISHED_SIZES}
_MATCHING_THETA = 1e7


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    model_type: str = "modernbert"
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
    classifier_pooling: Literal["cls", "mean"] = "mean"
    local_attention: int = 128
    local_layers: tuple[bool, ...] = ()
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0

    supports_tpu = False
    has_position_embeddings = False
    has_gated_feed_forward = True
    unwritten_fields = ("first_position", "type_vocab_size", "local_layers")
    renamed_keys: ClassVar[Mapping[str, str]] = {
        "hidden_act": "hidden_activation",
        "hidden_dropout_prob": "mlp_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "layer_norm_eps": "norm_eps",
    }

    @classmethod
    def of_size(cls, size: str, vocab_size: int, max_seq_length: int = 512) -> Self:
        """At one of BERT's sizes the model has about as many parameters as that BERT, and an
        attention head for each of the four nearest tokens."""
        if size in _NAMED_SIZES:
            layers, width, inner = _NAMED_SIZES[size]
        else:
            layers, width = MODEL_SIZES[size]
            inner = 8 * width // 3 // 32 * 32
        return cls(
            vocab_size=vocab_size,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=max(4, width // 64),
            intermediate_size=inner,
            max_position_embeddings=max(cls.max_position_embeddings, max_seq_length),
            local_layers=tuple(i % 3 > 0 and size != _DEEP_TINY for i in range(layers)),
        )

    @property
    def size(self) -> str | None:
        shape = self.num_hidden_layers, self.hidden_size, self.intermediate_size
        return next((name for name, each in _NAMED_SIZES.items() if each == shape), super().size)

    def with_dropout(self, rate: float) -> Self:
        return replace(super().with_dropout(rate), embedding_dropout=rate)

    def for_neighbour_start(self) -> Self:
        return replace(self, attention_bias=True)

    @property
    def can_start_matching(self) -> bool:
        has_room = self.num_attention_heads >= 4 and self.head_size >= 16
        return has_room and self.num_hidden_layers >= 3

    @property
    def is_published(self) -> bool:
        return self.size in PUBLISHED_SIZES

    @classmethod
    def size_for_matching(cls, size: str) -> str:
        return _DEEP_TINY if size == "tiny" else size

    def for_matching_start(self) -> Self:
        """The first two layers must see all of a pair, and some dimensions must hardly rotate."""
        theta = max(self.global_rope_theta, _MATCHING_THETA)
        local_layers = False, False, *self.local_layers[2:]
        return replace(self, local_layers=local_layers, global_rope_theta=theta)

    @property
    def rotary_window(self) -> int:
        return self.local_attention // 2 if any(self.local_layers) else MAX_SEQ_LENGTH

    def is_local(self, layer: int) -> bool:
        return self.local_layers[layer]

    def layer_tensors(self, layer: int) -> list[int]:
        width, inner = self.hidden_size, self.intermediate_size
        norm = [width] * (1 + self.norm_bias)

        def linear(inputs: int, outputs: int, has_bias: bool) -> list[int]:
            return [inputs * outputs, outputs][: 1 + has_bias]

        return [
            *(norm if layer else ()),
            *linear(width, 3 * width, self.attention_bias),
            *linear(width, width, self.attention_bias),
            *norm,
            *linear(width, 2 * inner, self.mlp_bias),
            *linear(inner, width, self.mlp_bias),
        ]

    @property
    def layer_parameters(self) -> int:
        return super().layer_parameters + self.hidden_size * self.intermediate_size  # The gates.

    def layer_activations(self, length: int) -> int:
        return super().layer_activations(length) + 2 * self.intermediate_size  # The gates.

    def mean_keys(self, lengths: Ints) -> float:
        # A local layer scores a band around the diagonal, so two corners of the square are missing.
        corner = (lengths - 1 - self.rotary_window).clip(min=0)
        missing = float(corner @ (corner + 1) / lengths.sum())
        return super().mean_keys(lengths) - missing * fmean(self.local_layers)

    @classmethod
    def from_transformers(cls, content: Mapping[str, Any], **derived: Any) -> Self:
        if "ForSequenceClassification" in str(content.get("architectures")):
            content = {"classifier_pooling": "cls", **content}  # This is transformers' default.
        config = super().from_transformers({**content, **_rope_thetas(content)})
        if config.head_size % 2:
            cause = f"does not divide hidden_size {config.hidden_size} into heads of an even size"
            raise ModelConfigError("num_attention_heads", cause)
        return replace(config, local_layers=_local_layers(content, config.num_hidden_layers))

    def to_transformers(self) -> dict[str, Any]:
        kinds = [_SLIDING if is_local else _FULL for is_local in self.local_layers]
        # transformers 4 knows only a period, which serves wherever the layers have one.
        period = [*kinds[1:], _FULL].index(_FULL) + 1
        return super().to_transformers() | {"layer_types": kinds, _PERIOD: period}


def _rope_thetas(content: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten transformers 5's `rope_parameters`. A local theta of null means the global one."""
    nested, found = content.get("rope_parameters") or {}, {}
    for kind, key in _THETAS.items():
        rope = nested.get(kind) or {} if isinstance(nested, dict) else None
        if not isinstance(rope, dict) or rope.get("rope_type", "default") != "default":
            cause = "is not of the default type, the only one supported"
            raise ModelConfigError("rope_parameters", cause)
        if theta := rope.get("rope_theta"):
            found[key] = theta
        elif key in content and content[key] is None:
            found[key] = content.get(_THETAS[_FULL]) or ModernBertConfig.global_rope_theta
    return found


def _local_layers(content: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if (kinds := content.get("layer_types")) is None:
        period = checked_value({_PERIOD: 3, **content}, _PERIOD)
        return tuple(index % period > 0 for index in range(layers))
    is_complete = isinstance(kinds, list) and len(kinds) == layers
    if not is_complete or any(kind not in _LAYER_TYPES for kind in kinds):
        cause = f"must give {_FULL} or {_SLIDING} for each of {layers} layers"
        raise ModelConfigError("layer_types", cause)
    return tuple(kind == _SLIDING for kind in kinds)
