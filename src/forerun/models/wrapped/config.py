"""The config of an encoder that runs as transformers' own module."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig, ModelConfigError
from forerun.models.wrapped.anatomy import (
    Anatomy,
    UnusualEncoder,
    anatomy_of,
    transformers_config,
)

_MAX_PROBED = 1 << 29
_DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_USED_KEYS = (
    *_DROPOUT_KEYS,
    *_SHAPE_KEYS,
    "vocab_size",
    "max_position_embeddings",
    "initializer_range",
    "layer_norm_eps",
)
# These describe a head or a file, and whoever writes the model again sets them anew.
_DROPPED_KEYS = {
    "architectures",
    "auto_map",
    "dtype",
    "forerun",
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
    "tokenizer_class",
    "torch_dtype",
    "transformers_version",
}


@dataclass(frozen=True, kw_only=True)
class WrappedConfig(EncoderConfig):
    """The usual fields serve the estimates of time and memory, and `original` builds the model."""

    original: str
    """The content of `config.json`."""

    is_native = False
    supports_tpu = False
    planning_caveat = "this family runs as transformers' module, but is planned as a packed BERT"

    @property
    def anatomy(self) -> Anatomy:
        return anatomy_of(self.original)

    @property
    def has_segments(self) -> bool:
        return self.type_vocab_size > 1

    @classmethod
    def from_transformers(cls, content: Mapping[str, Any], **derived: Any) -> Self:
        model_type = content["model_type"]
        # A key that names a kernel on the hub would have transformers fetch and run it.
        kept = {
            key: value
            for key, value in content.items()
            if key not in _DROPPED_KEYS and not key.startswith("_") and "implementation" not in key
        }
        try:
            with_defaults = transformers_config(kept).to_dict()
            used = {key: with_defaults[key] for key in _USED_KEYS if key in with_defaults}
            fixed = {key: content[key] for key in cls.fixed_keys if key in content}
            checked = EncoderConfig.from_transformers(used | fixed)
            if replace(checked, num_hidden_layers=1, vocab_size=1).parameter_count > _MAX_PROBED:
                raise UnusualEncoder(f"has more than {_MAX_PROBED:,} parameters in one layer")
            anatomy = anatomy_of(original := json.dumps(kept | used, sort_keys=True))
        except UnusualEncoder as error:
            raise ModelConfigError("model_type", f"is {model_type!r}, which {error}") from None
        except (ModelConfigError, UserError):
            raise
        except Exception as error:  # transformers refuses a config with errors of any type.
            reason = " ".join(str(error).split())[:200]
            cause = f"is {model_type!r}, but transformers cannot run this one ({reason})"
            raise ModelConfigError("model_type", cause) from None
        return cls(
            model_type=model_type,
            original=original,
            first_position=anatomy.first_position,
            type_vocab_size=with_defaults.get("type_vocab_size") or 1,
            **{key: getattr(checked, key) for key in _USED_KEYS},
        )

    def to_transformers(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self.original)
        return content | {key: getattr(self, key) for key in _USED_KEYS if key in content}

    def special_token_ids(self, vocabulary: Vocabulary | None) -> dict[str, int]:
        """The original's ids stay, since some families number positions by them."""
        return {}


@dataclass(frozen=True, kw_only=True)
class AlbertConfig(WrappedConfig):
    supports_pairs = True

    @classmethod
    def from_transformers(cls, content: Mapping[str, Any], **derived: Any) -> Self:
        if "model_type" not in content:  # In Google's code, `gelu` is the tanh form.
            content = {**content, "model_type": "albert"}
            if content.get("hidden_act", "gelu") == "gelu":
                content["hidden_act"] = "gelu_new"
        return super().from_transformers(content)
