"""The encoder families, by transformers' `model_type`.

Code outside a family's folder asks the config or the model what it can do, never which it is.
A type that is not listed runs as transformers' own module.
"""

import logging
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.files.errors import UserError
from forerun.files.structured import LIMIT_CHARACTERS, line_of_key, parse_mapping
from forerun.files.text import read_text
from forerun.models.config import EncoderConfig, ModelConfigError
from forerun.models.heads import PretrainingModel

logger = logging.getLogger(__name__)

FAMILIES = {
    "bert": "forerun.models.bert.model:Bert",
    "roberta": "forerun.models.bert.model:Roberta",
    "xlm-roberta": "forerun.models.bert.model:XlmRoberta",
    "modernbert": "forerun.models.modernbert.model:ModernBert",
    "distilbert": "forerun.models.distilbert.model:DistilBert",
    "albert": "forerun.models.wrapped.model:Albert",
}
_ANY_OTHER = "forerun.models.wrapped.model:Wrapped"
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def model_class(model_type: str) -> type[PretrainingModel]:
    family: type[PretrainingModel] = pkgutil.resolve_name(FAMILIES.get(model_type, _ANY_OTHER))
    return family


def config_class(model_type: str) -> type[EncoderConfig]:
    return model_class(model_type).config_class


def config_from_dict(values: Mapping[str, Any]) -> EncoderConfig:
    """Undo `dataclasses.asdict`, even after JSON has turned tuples into lists."""
    fields: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
    return config_class(values["model_type"])(**fields)


def empty_model(config: EncoderConfig, **heads: bool) -> PretrainingModel:
    return model_class(config.model_type).empty(config, **heads)


def read_model_config(path: Path, *, for_tensorflow: bool = False) -> EncoderConfig:
    """Read transformers' `config.json` or Google's `bert_config.json`."""
    text = read_text(path, limit=16 * LIMIT_CHARACTERS)
    content = parse_mapping(text, "json", path)
    is_googles_albert = "embedding_size" in content and "num_hidden_groups" in content
    model_type = content.get("model_type", "albert" if is_googles_albert else "bert")
    if for_tensorflow:  # Google's code reads neither key, and their absence marks its format.
        content = {k: v for k, v in content.items() if k not in ("model_type", "architectures")}
    try:
        if not isinstance(model_type, str):
            raise ModelConfigError("model_type", f"is {model_type!r}, which is no name")
        config = config_class(model_type).from_transformers(content)
    except ModelConfigError as error:
        key, cause = error.args
        raise UserError(f"{key} {cause}", path, line_of_key(text, key)) from None
    missing = [key for key in map(config.key_of, _SHAPE) if key not in content]
    if missing and config.is_native:
        logger.warning("%s has no %s; taking the base model's", path, ", ".join(missing))
    return config
