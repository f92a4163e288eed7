"""The configs of BERT, RoBERTa and XLM-R."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forerun.data.corpus.vocabulary import PAD, Vocabulary
from forerun.models.config import EncoderConfig, checked_value


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    model_type: str = "bert"
    supports_pairs = True
    fixed_keys = {"position_embedding_type": "absolute", **EncoderConfig.fixed_keys}  # noqa: RUF012

    @property
    def has_segments(self) -> bool:
        return self.type_vocab_size > 1

    @classmethod
    def from_transformers(cls, content: Mapping[str, Any], **derived: Any) -> Self:
        if not content.keys() & {"model_type", "architectures"}:  # This is Google's format.
            content = {"type_vocab_size": 16, **content}
            if content.get("hidden_act", "gelu") == "gelu":
                content["hidden_act"] = "gelu_new"  # In Google's code, `gelu` is the tanh form.
        return super().from_transformers(content, **derived)

    def special_token_ids(self, vocabulary: Vocabulary | None) -> dict[str, int]:
        return {"pad": vocabulary.id_of(PAD) if vocabulary else 0}


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(EncoderConfig):
    """Positions count on from the padding token's id."""

    model_type: str = "roberta"
    fixed_keys = BertConfig.fixed_keys

    @classmethod
    def from_transformers(cls, content: Mapping[str, Any], **derived: Any) -> Self:
        padding = checked_value({"pad_token_id": 1, **content}, "pad_token_id")
        return super().from_transformers(content, first_position=padding + 1)

    def special_token_ids(self, vocabulary: Vocabulary | None) -> dict[str, int]:
        return super().special_token_ids(vocabulary) | {"pad": self.first_position - 1}


@dataclass(frozen=True, kw_only=True)
class XlmRobertaConfig(RobertaConfig):
    model_type: str = "xlm-roberta"
