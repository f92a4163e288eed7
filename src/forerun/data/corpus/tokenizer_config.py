"""What transformers makes of the files beside a vocabulary: the tokenizer's class, its options,
and the tokens that were added to it.

Since version 5, a class such as `BertTokenizer` takes only the entries from `tokenizer.json` and
builds the rest from its options. So a class has to be known here for its ids to be reproduced.
"""

import base64
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from forerun.files.errors import UserError
from forerun.files.structured import read_json

logger = logging.getLogger(__name__)

Family = Literal["bert", "roberta", "sentencepiece", "generic"]

_MAX_CHARACTERS = 1 << 25
_BERT_CLASSES = ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
_FAMILIES: dict[str, Family] = {
    **{f"{name}Tokenizer": "bert" for name in _BERT_CLASSES},
    **{f"{name}Tokenizer": "roberta" for name in ("Roberta", "Bart", "Longformer")},
    **{f"{name}Tokenizer": "sentencepiece" for name in ("XLMRoberta", "Camembert")},
    "PreTrainedTokenizer": "generic",
    "TokenizersBackend": "generic",
}
_FAMILIES_BY_MODEL: dict[str, Family] = {
    "roberta": "roberta",
    "xlm-roberta": "sentencepiece",
    "camembert": "sentencepiece",
}
_MODELS = {"bert": models.WordPiece, "roberta": models.BPE, "sentencepiece": models.Unigram}
_NATIVE_MODELS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig:
    def __init__(self, find: Callable[[str], Path | None]) -> None:
        """`find` gives the path of a file beside the vocabulary, if there is one."""
        self._find = find
        self.path = find("tokenizer_config.json")
        self.options = self._read("tokenizer_config.json")
        # A config.json that is no model's may well lie beside a vocabulary.
        try:
            self.model = self._read("config.json")
        except UserError:
            self.model = {}
        name = self.options.get("tokenizer_class") or self.model.get("tokenizer_class")
        self.class_name = str(name) if name else None

    @property
    def family(self) -> Family | None:
        """Return how the tokenizer is built, or None if nothing says so or the class is unknown."""
        model_type = str(self.model.get("model_type"))
        if model_type == "modernbert":  # transformers disregards the class that these name.
            return "generic"
        if self.options.get("auto_map"):
            return None
        if self.class_name:
            return _FAMILIES.get(self.class_name.removesuffix("Fast"))
        return _FAMILIES_BY_MODEL.get(model_type)

    @property
    def is_left_to_transformers(self) -> bool:
        """A family that runs as transformers' module gets its tokenizer from there too."""
        is_native = self.model.get("model_type", "bert") in _NATIVE_MODELS
        return not (is_native or self.family or self.options.get("auto_map"))

    def refuse_unknown_class(self) -> None:
        if self.family or not self.class_name:
            return
        cause = f"names the class {self.class_name}, whose token ids forerun cannot reproduce"
        if definition := self._find("tokenizer.json"):
            cause += f"; --vocab_file {definition} takes that file just as it is"
        raise UserError(cause, self.path or self._find("config.json"))

    def flag(self, key: str) -> bool | None:
        value = self.options.get(key)
        if not isinstance(value, bool | None):
            raise UserError(f"{key} is {value!r}, but must be true or false", self.path)
        return value

    def rebuild(self, tokenizer: Tokenizer, normalizer_steps: list[dict[str, Any]]) -> None:
        """Give the tokenizer the normalizer and pre-tokenizer that its class would."""
        family, normalizer = self.family, tokenizer.normalizer
        if self.class_name is None and isinstance(normalizer, normalizers.BertNormalizer):
            lower_case = self.flag("do_lower_case")
            normalizer.lowercase = normalizer.lowercase if lower_case is None else lower_case
        if family not in _MODELS or not isinstance(tokenizer.model, _MODELS[family]):
            return
        if family == "bert":
            tokenizer.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=self.flag("tokenize_chinese_chars") is not False,
                strip_accents=self.flag("strip_accents"),
                lowercase=self.flag("do_lower_case") is not False,
            )
            tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            assert isinstance(tokenizer.model, models.WordPiece)
            tokenizer.model.max_input_chars_per_word = 100
        elif family == "roberta":
            tokenizer.normalizer = None
            adds_space = bool(self.flag("add_prefix_space"))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
        else:
            maps = [each for each in normalizer_steps if each.get("type") == "Precompiled"]
            table = base64.b64decode(maps[0]["precompiled_charsmap"]) if maps else None
            tokenizer.normalizer = normalizers.Precompiled(table) if table else None
            scheme = "never" if self.flag("add_prefix_space") is False else "always"
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
            )

    def add_tokens(self, tokenizer: Tokenizer) -> None:
        """Add the tokens that the files list by id, and then the special ones that they name."""
        try:
            special = self._special_tokens()
            listed = self._listed_tokens(tokenizer, {token.content for token in special})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"its added or special tokens are not in transformers' format ({error!r})"
            raise UserError(cause, self.path or self._find("added_tokens.json")) from None
        tokenizer.add_tokens([listed[index] for index in sorted(listed)])
        for index, token in listed.items():
            if (actual := tokenizer.token_to_id(token.content)) != index:
                message = "the added token %r is listed with id %d but gets %s, as in transformers"
                logger.warning(message, token.content, index, actual)
                break
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([token for token in special if token.content not in present])

    def _listed_tokens(self, tokenizer: Tokenizer, special: set[str]) -> dict[int, AddedToken]:
        if "added_tokens_decoder" in self.options:
            listed = self.options["added_tokens_decoder"].items()
            return {int(index): _added_token(token) for index, token in listed}
        present = tokenizer.get_added_tokens_decoder()
        return {
            int(index): AddedToken(text, special=text in special, normalized=text not in special)
            for text, index in self._read("added_tokens.json").items()
            if index not in present
        }

    def _special_tokens(self) -> list[AddedToken]:
        """The order is that in which transformers gives ids to those that have none."""
        named = dict(self.options)
        extra = named.get("extra_special_tokens") or named.get("additional_special_tokens") or []
        if "added_tokens_decoder" not in named:
            named |= (older := self._read("special_tokens_map.json"))
            extra = extra or older.get("additional_special_tokens") or []
            if isinstance(extra, list) and isinstance(older.get("extra_special_tokens"), list):
                extra = extra + older["extra_special_tokens"]
        usual = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
        keys = [*usual, *(key for key in named if key.endswith("_token") and key not in usual)]
        tokens = [named[key] for key in keys if isinstance(named.get(key), str | dict)]
        tokens += extra.values() if isinstance(extra, dict) else extra
        return [_added_token(token, special=True) for token in tokens]

    def _read(self, name: str) -> dict[str, Any]:
        path = self._find(name)
        return read_json(path, limit=_MAX_CHARACTERS) if path else {}


def _added_token(token: str | dict[str, Any], **overrides: bool) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, **overrides)
    flags = {key: token[key] for key in _ADDED_TOKEN_FLAGS if key in token}
    return AddedToken(token["content"], **flags | overrides)
