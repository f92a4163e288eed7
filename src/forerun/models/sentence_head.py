"""How a model turns a text's states into one vector, and sentence-transformers' files for that."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from forerun.files.errors import UserError
from forerun.files.hub import SENTENCE_FILES, ModelFiles
from forerun.files.structured import read_json, read_json_array

logger = logging.getLogger(__name__)

_MODULES, _LENGTH, _OPTIONS, _POOLING = SENTENCE_FILES
_POOLING_FOLDER = Path(_POOLING).parent.name
# Older files have a flag for each mode, and concatenate the modes in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_SUPPORTED_POOLING = list(_POOLING_FLAGS)[:4]
_KEPT_OPTIONS = ("prompts", "similarity_fn_name")
_LIMIT = 1 << 24


@dataclass(frozen=True)
class SentenceHead:
    """The defaults are those of a new embedding model."""

    pooling: tuple[str, ...] = ("mean",)
    """The vectors of several modes are concatenated."""
    normalizes: bool = True
    max_seq_length: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Named prompts and the like, which only sentence-transformers reads."""
    unsupported: tuple[str, ...] = ()
    """What else the original does to a text or a vector, and forerun leaves out."""

    @classmethod
    def find(cls, files: ModelFiles, description: Mapping[str, Any]) -> Self | None:
        """Read sentence-transformers' files or, in a checkpoint, the key of `config.json`."""
        path = files.find(_MODULES)
        try:
            if path:
                return cls._from_files(files, read_json_array(path, limit=_LIMIT))
            return cls.from_json(description.get("forerun", {}).get("sentence_head"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"its pooling is not described as sentence-transformers does it ({error!r})"
            raise UserError(cause, path or files.name) from None

    @classmethod
    def _from_files(cls, files: ModelFiles, modules: list[Any]) -> Self | None:
        def read(name: str) -> dict[str, Any]:
            path = files.find(name)
            return read_json(path, limit=_LIMIT) if path else {}

        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if "Pooling" not in kinds:  # A reranker has these files too.
            return None
        folder = Path(modules[kinds.index("Pooling")]["path"]).name
        pooling = _pooling_modes(read_json(files.require(f"{folder}/config.json"), limit=_LIMIT))
        encoder, options = read(_LENGTH), read(_OPTIONS)
        length = encoder.get("max_seq_length") or read("tokenizer_config.json").get(
            "model_max_length"
        )
        usual = ("Transformer", "Pooling", "Normalize")
        unsupported = [f"a {kind} module" for kind in kinds if kind not in usual]
        unsupported += [f"{mode} pooling" for mode in pooling if mode not in _SUPPORTED_POOLING]
        if encoder.get("do_lower_case"):
            unsupported.append("lower-casing ahead of the tokenizer")
        if (options.get("prompts") or {}).get(options.get("default_prompt_name")):
            unsupported.append("a default prompt")
        return cls(
            pooling=tuple(mode for mode in pooling if mode in _SUPPORTED_POOLING) or ("mean",),
            normalizes="Normalize" in kinds,
            max_seq_length=int(length) if length else None,
            options={key: options[key] for key in _KEPT_OPTIONS if options.get(key)},
            unsupported=tuple(unsupported),
        )

    @classmethod
    def from_json(cls, content: Mapping[str, Any] | None) -> Self | None:
        return cls(**{**content, "pooling": tuple(content["pooling"])}) if content else None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "unsupported"}

    def __str__(self) -> str:
        normalized = "normalized" if self.normalizes else "not normalized"
        return f"{' and '.join(self.pooling)} pooling, {normalized}"

    def announce(self) -> None:
        """Say what a run that continues this model keeps of it."""
        length = f", for up to {self.max_seq_length} tokens" if self.max_seq_length else ""
        logger.info("The model comes with %s%s.", self, length)
        if self.unsupported:
            message = "the model also has %s, which this run and its export leave out"
            logger.warning(message, " and ".join(self.unsupported))

    def require_supported(self, model: str) -> None:
        """Refuse to give vectors that would not be the model's own."""
        if self.unsupported:
            cause = f"has {' and '.join(self.unsupported)}, which only sentence-transformers runs"
            raise UserError(cause, model)

    def write(self, folder: Path, hidden_size: int) -> None:
        """Write into a folder that is being staged, in the form that every version reads."""
        kinds = [("Transformer", ""), ("Pooling", _POOLING_FOLDER)]
        if self.normalizes:
            kinds.append(("Normalize", "2_Normalize"))
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(kinds)
        ]
        pooling: dict[str, Any] = {"word_embedding_dimension": hidden_size}
        if list(self.pooling) == [mode for mode in _POOLING_FLAGS if mode in self.pooling]:
            pooling |= {_POOLING_FLAGS[mode]: mode in self.pooling for mode in _SUPPORTED_POOLING}
        else:  # Only the newer form can give another order.
            pooling["pooling_mode"] = self.pooling
        length = {"max_seq_length": self.max_seq_length, "do_lower_case": False}
        (folder / _POOLING_FOLDER).mkdir()
        contents = modules, length, dict(self.options), pooling
        for name, content in zip(SENTENCE_FILES, contents, strict=True):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _pooling_modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named:
        return [named] if isinstance(named, str) else list(map(str, named))
    return [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)] or ["mean"]
