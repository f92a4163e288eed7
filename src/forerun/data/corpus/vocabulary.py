"""A vocabulary with its tokenizer, and its files."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.data.corpus.word_boundaries import Boundaries, Scheme, boundaries
from forerun.files.errors import UserError
from forerun.files.hub import TOKENIZER_FILES, ModelFiles
from forerun.files.structured import read_json
from forerun.files.text import read_text

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = PAD, UNK, CLS, SEP, MASK = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
_ROBERTA_SPECIAL_TOKENS = "<pad>", "<unk>", "<s>", "</s>", "<mask>"
MAX_FILE_CHARACTERS = 1 << 27
MAX_ENTRIES = 1 << 22
# GPT-2's pattern cuts a word at every vowel sign or tone mark, and lets a run of letters be any
# length. This one keeps marks with their letters, and bounds the runs of unspaced scripts.
BPE_WORD_PATTERN = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s+(?!\S)|\s+"
_BRACKETED = re.compile(r"\[.+\]|<.+>")


@dataclass(frozen=True)
class Vocabulary:
    definition: str
    """The definition is the content of a `tokenizer.json`."""

    @classmethod
    def from_tokens(cls, tokens: Sequence[str], *, lower_case: bool, **normalizing: Any) -> Self:
        ids = {token: index for index, token in enumerate(tokens) if token}
        # A blank or repeated line keeps its id, under a name that no text can produce.
        ids |= {f"[unused-{index}]": index for index in set(range(len(tokens))) - set(ids.values())}
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=UNK))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case, **normalizing)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{CLS} $A {SEP}",
            pair=f"{CLS} $A {SEP} $B:1 {SEP}:1",
            special_tokens=[(CLS, ids[CLS]), (SEP, ids[SEP])],
        )
        tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
        return cls(tokenizer.to_str())

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.definition)

    @cached_property
    def tokens(self) -> list[str]:
        by_id = {index: token for token, index in self.tokenizer.get_vocab().items()}
        return [by_id.get(index, f"[unused-{index}]") for index in range(max(by_id) + 1)]

    def id_of(self, token: str) -> int:
        """A special token may be asked for by BERT's name for it."""
        index = self.tokenizer.token_to_id(self.structural_tokens.get(token, token))
        if index is None:
            raise KeyError(token)
        return index

    @cached_property
    def structural_tokens(self) -> dict[str, str]:
        """Return how this vocabulary spells each of BERT's five special tokens."""
        has_bert_tokens = None not in map(self.tokenizer.token_to_id, SPECIAL_TOKENS)
        spellings = SPECIAL_TOKENS if has_bert_tokens else _ROBERTA_SPECIAL_TOKENS
        return dict(zip(SPECIAL_TOKENS, spellings, strict=True))

    @cached_property
    def scheme(self) -> Scheme | None:
        """Return how the tokens mark the start of a word, or None for an unknown scheme."""
        if isinstance(self.tokenizer.model, models.WordPiece):
            return "wordpiece"
        steps = json.dumps(self._pipeline["pre_tokenizer"])
        if '"ByteLevel"' in steps:
            return "bytes"
        return "metaspace" if '"Metaspace"' in steps else None

    @cached_property
    def digest(self) -> str:
        """Two vocabularies that give the same ids have the same digest."""
        parts: list[object] = [self.tokens, self._normalizer]
        if self.scheme != "wordpiece":
            parts += self._pipeline["pre_tokenizer"], self._pipeline["model"]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    @cached_property
    def _pipeline(self) -> dict[str, Any]:
        return dict(json.loads(self.definition))

    @property
    def _normalizer(self) -> dict[str, Any]:
        return dict(self._pipeline["normalizer"] or {})

    @property
    def lower_case(self) -> bool:
        normalizer = self.tokenizer.normalizer
        return normalizer is not None and normalizer.normalize_str("A") == "a"

    @cached_property
    def is_special(self) -> NDArray[np.bool_]:
        special = np.zeros(len(self), bool)
        special[[self.id_of(token) for token in SPECIAL_TOKENS]] = True
        for index, token in self.tokenizer.get_added_tokens_decoder().items():
            special[index] |= token.special
        return special

    @cached_property
    def boundaries(self) -> Boundaries:
        assert self.scheme
        prefix = getattr(self.tokenizer.model, "continuing_subword_prefix", "")
        return boundaries(self.tokens, self.scheme, prefix)

    def save(self, folder: Path, max_length: int | None = None, has_segments: bool = True) -> None:
        """Write the files that transformers reads, into a folder that is being staged."""
        segment_inputs = ["token_type_ids"] if has_segments else []
        config: dict[str, object] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{
                f"{key[1:-1].lower()}_token": token for key, token in self.structural_tokens.items()
            },
            **({"model_max_length": max_length} if max_length else {}),
            "model_input_names": ["input_ids", *segment_inputs, "attention_mask"],
        }
        if self.scheme == "wordpiece":
            config |= {
                "tokenizer_class": "BertTokenizer",
                "do_lower_case": self.lower_case,
                "strip_accents": self._normalizer.get("strip_accents"),
                "tokenize_chinese_chars": self._normalizer.get("handle_chinese_chars", True),
            }
            pieces = self.tokens[: self.tokenizer.get_vocab_size(with_added_tokens=False)]
            (folder / "vocab.txt").write_bytes("".join(f"{piece}\n" for piece in pieces).encode())
        (folder / "tokenizer.json").write_bytes(self.definition.encode())
        (folder / "tokenizer_config.json").write_bytes(json.dumps(config, indent=2).encode())


def pipeline_steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List the steps of a normalizer or pre-tokenizer, with sequences flattened."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    members = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for member in members for step in pipeline_steps(member)]


def has_capitals(tokens: Sequence[str]) -> bool:
    """Tell whether these are the entries of a cased vocabulary."""
    words = [token for token in tokens if not _BRACKETED.fullmatch(token)]
    return sum(word != word.lower() for word in words) > len(words) / 100


def vocabulary_of_model(name: str | Path, lower_case: bool | None = None) -> Vocabulary | None:
    """Load a model's vocabulary. A model that was trained on TFRecords may have none."""
    files = ModelFiles(name)
    if files.folder and not files.find(*TOKENIZER_FILES):
        return None
    return load_vocabulary(files.folder or name, lower_case)


def load_vocabulary(name: str | Path, lower_case: bool | None = None) -> Vocabulary:
    """Load a vocabulary from its file, a model's folder or a name on the hub."""
    path = Path(name).expanduser()
    if path.is_file():
        config_path: Path | None = path.with_name("tokenizer_config.json")
    else:
        files = ModelFiles(name)
        path = files.require(*TOKENIZER_FILES)
        config_path = files.find("tokenizer_config.json")
    config = read_json(config_path, limit=1 << 25) if config_path and config_path.is_file() else {}
    if lower_case is None and isinstance(config.get("do_lower_case"), bool):
        lower_case = config["do_lower_case"]

    if path.suffix.lower() == ".json":
        return _from_tokenizer_json(path, lower_case)
    tokens = _entries(path)
    return Vocabulary.from_tokens(
        tokens,
        lower_case=not has_capitals(tokens) if lower_case is None else lower_case,
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )


def _entries(path: Path) -> list[str]:
    """Only the file's own line end ends an entry: real ones hold U+2028, and a stray CR."""
    text = read_text(path, limit=MAX_FILE_CHARACTERS, keep_line_ends=True).rstrip("\r\n \t")
    line_end = "\r" if text.count("\r") > 2 * text.count("\n") else "\n"
    if text.count(line_end) >= MAX_ENTRIES:
        raise UserError(f"has more than the limit of {MAX_ENTRIES:,} entries", path)
    tokens = [line.strip("\r\n \t").replace("\r", " ") for line in text.split(line_end)]
    _check_special_tokens(tokens, path)
    if '""""' in tokens and '"' not in tokens:
        cause = "was saved by a spreadsheet, which quotes and alters entries; use the original"
        raise UserError(cause, path, tokens.index('""""') + 1)
    odd = [line for line, token in enumerate(tokens, 1) if not token or " " in token]
    if odd[:1] == [1] or len(odd) >= len(tokens) // 2:
        cause = "ids are line numbers, so a title or blank lines would shift them all; remove those"
        raise UserError(cause, path, odd[0])
    if odd:
        logger.warning(
            "%s:%d: this line is blank or has a space in it (%d such lines). Ids are line "
            "numbers, so it takes one; remove it if it is not part of the vocabulary",
            path,
            odd[0],
            len(odd),
        )
    return tokens


def _from_tokenizer_json(path: Path, lower_case: bool | None) -> Vocabulary:
    content = read_json(path, limit=MAX_FILE_CHARACTERS) | {"truncation": None, "padding": None}
    normalizer = content.get("normalizer")
    if lower_case is not None and isinstance(normalizer, dict) and "lowercase" in normalizer:
        normalizer["lowercase"] = lower_case
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # tokenizers raises nothing narrower
        cause = str(error).partition(" at line 1 column")[0]  # a place in what was dumped here
        raise UserError(f"is not a tokenizer.json ({cause})", path) from None
    ids = tokenizer.get_vocab()
    if max(ids.values(), default=0) >= MAX_ENTRIES:  # before to_str(), which visits every id
        raise UserError(f"has ids past the limit of {MAX_ENTRIES:,}", path)
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None  # or the same text would get other ids each time
    vocabulary = Vocabulary(tokenizer.to_str())
    vars(vocabulary)["tokenizer"] = tokenizer  # a large one takes a second to build again
    if vocabulary.scheme is None:
        cause = "only WordPiece, byte-level BPE and SentencePiece's kinds are supported"
        raise UserError(f"is a {type(tokenizer.model).__name__} tokenizer; {cause}", path)
    if vocabulary.scheme == "wordpiece" or not ids.keys() >= set(_ROBERTA_SPECIAL_TOKENS):
        _check_special_tokens(list(ids), path)
    if lower_case not in (None, vocabulary.lower_case):
        raise UserError("has a normalizer of its own, which do_lower_case cannot change", path)
    return vocabulary


def _check_special_tokens(tokens: Sequence[str], path: Path) -> None:
    if missing := [token for token in SPECIAL_TOKENS if token not in tokens]:
        cause = f"the vocabulary lacks {', '.join(missing)}; it needs {' '.join(SPECIAL_TOKENS)}"
        raise UserError(cause, path)
    if len(set(tokens) - {""}) == len(SPECIAL_TOKENS):
        raise UserError("the vocabulary has nothing but special tokens", path)
