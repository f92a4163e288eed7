"""A vocabulary with its tokenizer, and its files."""

import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.data.corpus.other_tokenizers import (
    SENTENCEPIECE_SUFFIX,
    albert_tokenizer,
    tokenizer_of_model,
)
from forerun.data.corpus.tokenizer_config import TokenizerConfig
from forerun.data.corpus.word_boundaries import Boundaries, Scheme, boundaries
from forerun.files.errors import UserError
from forerun.files.hub import TOKENIZER_FILES, ModelFiles
from forerun.files.structured import read_json
from forerun.files.text import read_text

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = PAD, UNK, CLS, SEP, MASK = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
_ROBERTA_SPECIAL_TOKENS = "<pad>", "<unk>", "<s>", "</s>", "<mask>"
_ALBERT_SPECIAL_TOKENS = "<pad>", "<unk>", CLS, SEP, MASK
_MPNET_SPECIAL_TOKENS = "<pad>", UNK, "<s>", "</s>", "<mask>"
_SPELLINGS = SPECIAL_TOKENS, _MPNET_SPECIAL_TOKENS, _ROBERTA_SPECIAL_TOKENS, _ALBERT_SPECIAL_TOKENS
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
        tokenizer.post_processor = _template(ids[CLS], ids[SEP], CLS, SEP)
        tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
        return cls(tokenizer.to_str())

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> Self:
        vocabulary = cls(tokenizer.to_str())
        vars(vocabulary)["tokenizer"] = tokenizer  # A large one takes a second to build again.
        return vocabulary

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
        present = [
            spellings
            for spellings in _SPELLINGS
            if None not in map(self.tokenizer.token_to_id, spellings)
        ]
        # MPNet's vocabulary also has BERT's tokens, and only its template tells which are used.
        used = (each for each in present if self.tokenizer.encode("").tokens == [*each[2:4]])
        spellings = next(used, present[0] if present else _ROBERTA_SPECIAL_TOKENS)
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
        """Hash the entries and the rules. Stores and runs record this, so it must not change."""
        parts: list[object] = [self.tokens, self._normalizer]
        if self.scheme != "wordpiece":
            parts += self._pipeline["pre_tokenizer"], self._pipeline["model"]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    @property
    def identity(self) -> object:
        """Return, as JSON, all that the ids of a text depend on."""
        return [self.digest, self._pipeline["added_tokens"], self._pipeline["pre_tokenizer"]]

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

    @property
    def strips_accents(self) -> bool:
        normalizer = self.tokenizer.normalizer
        return normalizer is not None and normalizer.normalize_str("é") == "e"

    @property
    def casing(self) -> tuple[bool, bool]:
        return self.lower_case, self.strips_accents

    @property
    def has_template(self) -> bool:
        """Tell whether the tokenizer makes `[CLS] text [SEP]`, the form that is trained on."""
        return bool(self.tokenizer.encode("").ids == [self.id_of(CLS), self.id_of(SEP)])

    def with_template(self) -> "Vocabulary":
        """Make fine-tuning and the export add the special tokens that pre-training adds."""
        if self.has_template:
            return self
        tokenizer = Tokenizer.from_str(self.definition)
        names = self.structural_tokens[CLS], self.structural_tokens[SEP]
        tokenizer.post_processor = _template(self.id_of(CLS), self.id_of(SEP), *names)
        return Vocabulary.from_tokenizer(tokenizer)

    @property
    def _has_bert_pipeline(self) -> bool:
        """Tell whether `BertTokenizer`, which builds a pipeline of its own, gives these ids."""
        model = self._pipeline["model"]
        return (
            self._normalizer.get("clean_text") is True
            and self._pipeline["pre_tokenizer"] == {"type": "BertPreTokenizer"}
            and model.get("continuing_subword_prefix") == "##"
            and model.get("max_input_chars_per_word") == 100
            and self.has_template
            and self.structural_tokens[CLS] == CLS
        )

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
        if self._has_bert_pipeline:
            config |= {
                "tokenizer_class": "BertTokenizer",
                "do_lower_case": self.lower_case,
                "strip_accents": self._normalizer.get("strip_accents"),
                "tokenize_chinese_chars": self._normalizer.get("handle_chinese_chars", True),
            }
        if self.scheme == "wordpiece":
            pieces = self.tokens[: self.tokenizer.get_vocab_size(with_added_tokens=False)]
            (folder / "vocab.txt").write_bytes("".join(f"{piece}\n" for piece in pieces).encode())
        (folder / "tokenizer.json").write_bytes(self.definition.encode())
        (folder / "tokenizer_config.json").write_bytes(json.dumps(config, indent=2).encode())


def _template(cls_id: int, sep_id: int, cls: str, sep: str) -> processors.TemplateProcessing:
    return processors.TemplateProcessing(
        single=f"{cls} $A {sep}",
        pair=f"{cls} $A {sep} $B:1 {sep}:1",
        special_tokens=[(cls, cls_id), (sep, sep_id)],
    )


def pipeline_steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List the steps of a normalizer or pre-tokenizer, with sequences flattened."""
    if part is None or part.get("type") != "Sequence":
        return [part] if part else []
    members = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for member in members for step in pipeline_steps(member)]


def has_capitals(tokens: Sequence[str]) -> bool:
    """Tell whether these are the entries of a cased vocabulary."""
    words = [token for token in tokens if not _BRACKETED.fullmatch(token)]
    return sum(word != word.lower() for word in words) > len(words) / 100


def _has_marks(tokens: Sequence[str]) -> bool:
    """Tell whether these entries were learned from text that kept its accents."""
    decomposed = (unicodedata.normalize("NFD", token) for token in tokens if not token.isascii())
    marked = sum("Mn" in map(unicodedata.category, token) for token in decomposed)
    return marked > len(tokens) / 100


def vocabulary_of_model(
    name: str | Path, lower_case: bool | None = None, strip_accents: bool | None = None
) -> Vocabulary | None:
    """Load a model's vocabulary. A model that was trained on TFRecords may have none."""
    files = ModelFiles(name)
    if files.folder and not files.find(*TOKENIZER_FILES):
        return None
    return load_vocabulary(files.folder or name, lower_case, strip_accents)


def load_saved_vocabulary(folder: Path) -> Vocabulary:
    """Load what `Vocabulary.save` wrote, in any release, with just the ids that it gave then."""
    path = ModelFiles(folder).require("tokenizer.json")
    return _checked(_read_tokenizer_json(path)[0], path).with_template()


def load_vocabulary(
    name: str | Path, lower_case: bool | None = None, strip_accents: bool | None = None
) -> Vocabulary:
    """Load a vocabulary as transformers does, from its file, a model's folder or a name on the
    hub. `lower_case` and `strip_accents` override what the files say."""
    path = Path(name).expanduser()
    is_file = path.is_file()
    files = ModelFiles(path.parent if is_file else name)
    if is_file:
        files.folder = path.parent  # Even in a run's folder, the files beside it are meant.
    else:
        path = files.require(*TOKENIZER_FILES)
    config = TokenizerConfig(files.find)
    is_definition = path.suffix.lower() == ".json" and not _is_bpe_vocab(path, files)
    # A model of forerun's keeps the tokenizer that it was trained with.
    is_own = is_definition and "forerun" in config.model
    is_sentencepiece = path.suffix.lower() == SENTENCEPIECE_SUFFIX
    if is_file and is_sentencepiece:
        return _checked(albert_tokenizer(path, lower_case, strip_accents), path)
    if not (is_own or is_file) and (is_sentencepiece or config.is_left_to_transformers):
        files.download_tokenizer()
        tokenizer = tokenizer_of_model(path.parent, path)
        return _with_casing(tokenizer, lower_case, strip_accents, path).with_template()
    if not is_own and not (is_file and is_definition):
        config.refuse_unknown_class()

    if is_definition:
        tokenizer, steps = _read_tokenizer_json(path)
    elif path.suffix.lower() == ".json":
        tokenizer, steps = _read_bpe_files(path, files.require("merges.txt")), []
    else:
        tokenizer, steps = _read_wordpiece_file(path, config, lower_case), []
    if not is_own:
        config.rebuild(tokenizer, steps)
        config.add_tokens(tokenizer)
    vocabulary = _with_casing(tokenizer, lower_case, strip_accents, path)
    if vocabulary.has_template or (is_own and "problem_type" in config.model):
        return vocabulary  # A classifier expects the form that it was fine-tuned on.
    first, last = (vocabulary.structural_tokens[token] for token in (CLS, SEP))
    message = "%s does not put %s before a text and %s after it; training and the export will."
    logger.info(message, path, first, last)
    return vocabulary.with_template()


def _with_casing(
    tokenizer: Tokenizer, lower_case: bool | None, strip_accents: bool | None, path: Path
) -> Vocabulary:
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        if lower_case is not None:
            normalizer.lowercase = lower_case
        if strip_accents is not None:
            normalizer.strip_accents = strip_accents
    vocabulary = _checked(tokenizer, path)
    asked = {"do_lower_case": lower_case, "strip_accents": strip_accents}
    for (flag, wanted), actual in zip(asked.items(), vocabulary.casing, strict=True):
        if wanted not in (None, actual):
            raise UserError(f"has a normalizer of its own, which {flag} cannot change", path)
    return vocabulary


def _read_wordpiece_file(path: Path, config: TokenizerConfig, asked: bool | None) -> Tokenizer:
    """What the config leaves open is told from the entries. Asking for lower case gives Google's
    kind, which also strips accents."""
    tokens, lower_case = _entries(path), config.flag("do_lower_case")
    strip_accents = config.flag("strip_accents")
    if lower_case is None:
        lower_case = not has_capitals(tokens)
        if lower_case and asked is None and strip_accents is None and _has_marks(tokens):
            strip_accents = False
    return Vocabulary.from_tokens(
        tokens,
        lower_case=lower_case,
        strip_accents=strip_accents,
        handle_chinese_chars=config.flag("tokenize_chinese_chars") is not False,
    ).tokenizer


def _is_bpe_vocab(path: Path, files: ModelFiles) -> bool:
    return path.name == "vocab.json" and files.find("merges.txt") is not None


def _read_bpe_files(path: Path, merges_path: Path) -> Tokenizer:
    ids = read_json(path, limit=MAX_FILE_CHARACTERS)
    lines = read_text(merges_path, limit=MAX_FILE_CHARACTERS).split("\n")
    merges = [
        line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")
    ]
    try:
        tokenizer = Tokenizer(models.BPE(ids, merges))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"and {merges_path.name} are not a BPE ({error})", path) from None
    if not ids.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise UserError("is not a byte-level BPE; give its tokenizer.json instead", path)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    structural = (*SPECIAL_TOKENS, *_ROBERTA_SPECIAL_TOKENS)
    tokenizer.add_special_tokens([token for token in structural if token in ids])
    if ids.keys() >= set(_ROBERTA_SPECIAL_TOKENS):
        sep, cls = ("</s>", ids["</s>"]), ("<s>", ids["<s>"])
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=False)
    return tokenizer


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


def _read_tokenizer_json(path: Path) -> tuple[Tokenizer, list[dict[str, Any]]]:
    """Return the tokenizer, and the steps of its normalizer."""
    content = read_json(path, limit=MAX_FILE_CHARACTERS) | {"truncation": None, "padding": None}
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # tokenizers raises nothing narrower
        cause = str(error).partition(" at line 1 column")[0]  # a place in what was dumped here
        raise UserError(f"is not a tokenizer.json ({cause})", path) from None
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None  # or the same text would get other ids each time
    return tokenizer, pipeline_steps(content.get("normalizer"))


def _checked(tokenizer: Tokenizer, path: Path) -> Vocabulary:
    ids = tokenizer.get_vocab()
    if max(ids.values(), default=0) >= MAX_ENTRIES:  # before to_str(), which visits every id
        raise UserError(f"has ids past the limit of {MAX_ENTRIES:,}", path)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    if vocabulary.scheme is None:
        cause = "only WordPiece, byte-level BPE and SentencePiece's kinds are supported"
        raise UserError(f"is a {type(tokenizer.model).__name__} tokenizer; {cause}", path)
    others = _SPELLINGS[1:2] if vocabulary.scheme == "wordpiece" else _SPELLINGS[1:]
    if not any(ids.keys() >= set(spellings) for spellings in others):
        _check_special_tokens(list(ids), path)
    return vocabulary


def _check_special_tokens(tokens: Sequence[str], path: Path) -> None:
    if missing := [token for token in SPECIAL_TOKENS if token not in tokens]:
        cause = f"the vocabulary lacks {', '.join(missing)}; it needs {' '.join(SPECIAL_TOKENS)}"
        raise UserError(cause, path)
    if len(set(tokens) - {""}) == len(SPECIAL_TOKENS):
        raise UserError("the vocabulary has nothing but special tokens", path)
