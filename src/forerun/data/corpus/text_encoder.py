"""The ids that a tokenizer gives a whole document, and where the sentences lie among them.

Most tokenizers never look across a space. Their text can be cut there without changing an id, so
each distinct word is encoded only once. Any other tokenizer gets each document whole.
"""

import json
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from forerun.data.corpus.sentences import Document
from forerun.data.corpus.vocabulary import BPE_WORD_PATTERN, Vocabulary, pipeline_steps

_ID_BYTES = 4
_SPACE_AFTER_WORD = re.compile(r" (?<=\S )")
# These limits, for each worker, keep memory flat however many words the corpus has.
_CACHED_WORDS, _CACHED_CHARACTERS = 1 << 18, 1 << 22
_NANOTOKEN_CACHED_WORDS = 1 << 17
# These normalizers turn whitespace into whitespace, and nothing else into nothing.
_KEEP_SPACING = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}
# These may also delete characters, which is harmless where whitespace only separates words.
_KEEP_SEPARATORS = _KEEP_SPACING | {"BertNormalizer", "StripAccents", "Precompiled"}


class TextEncoder:
    """The ids are those of `tokenizers`, except that a structural token in the text, such as
    `[MASK]`, stays ordinary text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pipeline = json.loads(vocabulary.definition)
        structural = set(vocabulary.structural_tokens.values())
        added = [each for each in pipeline["added_tokens"] if each["content"] not in structural]
        self._separators = _separators(pipeline, added)
        self._nanotoken = None if added else _load_nanotoken(pipeline)
        self._tokenizer = Tokenizer.from_str(json.dumps(_hide_tokens(pipeline, structural)))
        self._first_words = _WordCache(self._tokenizer, "")
        self._later_words = _WordCache(self._tokenizer, " ")

    @property
    def releases_gil(self) -> bool:
        return self._nanotoken is not None

    def encode(self, texts: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Encode each text alone. Return the ids end to end, `[tokens]`, and the lengths."""
        if self._nanotoken is not None:
            ragged = self._nanotoken.encode_batch(texts, add_special_tokens=False, parallel=False)
            return np.asarray(ragged.ids), np.asarray(ragged.lengths, np.int64)
        packed = self._encode_by_word(texts) if self._separators else _pack(self._tokenizer, texts)
        lengths = np.fromiter(map(len, packed), np.int64, len(packed)) // _ID_BYTES
        return np.frombuffer(b"".join(packed), np.uint32), lengths

    def encode_documents(
        self, documents: Sequence[Document]
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Return the documents' ids end to end, `[tokens]`, and the length of each sentence."""
        texts: list[str] = []
        inseparable: dict[int, tuple[list[int], list[int]]] = {}
        for document in documents:
            text = document.text
            if all(self._can_cut(text, offset) for offset in document.breaks):
                texts += document.sentences
                continue
            cuts = [offset for offset in document.breaks if self._can_cut(text, offset)]
            for start, end in pairwise([0, *cuts, len(text)]):
                first, last = (bisect_left(document.breaks, at) for at in (start + 1, end))
                if inner := [offset - start for offset in document.breaks[first:last]]:
                    inseparable[len(texts)] = self._encode_whole(text[start:end], inner)
                texts += [""] * (len(inner) + 1) if inner else [text[start:end]]
        ids, lengths = self.encode(texts)
        if not inseparable:
            return ids, lengths
        parts = np.split(ids, np.cumsum(lengths)[list(inseparable)])
        merged = [parts[0]]
        for (index, (own_ids, own_lengths)), following in zip(
            inseparable.items(), parts[1:], strict=True
        ):
            lengths[index : index + len(own_lengths)] = own_lengths
            merged += np.array(own_ids, np.uint32), following
        return np.concatenate(merged), lengths

    def _can_cut(self, text: str, offset: int) -> bool:
        return text[offset] in self._separators and not text[offset - 1].isspace()

    def _encode_whole(self, text: str, breaks: list[int]) -> tuple[list[int], list[int]]:
        """Return the ids, and each sentence's length. A token that spans a break ends the first
        sentence."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        starts = [start for start, _ in encoding.offsets]
        edges = [0, *(bisect_left(starts, offset) for offset in breaks), len(starts)]
        return encoding.ids, [end - start for start, end in pairwise(edges)]

    def _encode_by_word(self, texts: list[str]) -> list[bytes]:
        rows = list(map(_SPACE_AFTER_WORD.split, texts))
        firsts = [row.pop(0) for row in rows]
        first_ids = self._first_words.covering(firsts)
        later_ids = self._later_words.covering(chain.from_iterable(rows)).__getitem__
        return [
            first_ids[first] + b"".join(map(later_ids, row))
            for first, row in zip(firsts, rows, strict=True)
        ]


class _WordCache:
    """The packed ids of words that follow `prefix`."""

    def __init__(self, tokenizer: Tokenizer, prefix: str) -> None:
        self._tokenizer, self._prefix = tokenizer, prefix
        self._ids: dict[str, bytes] = {}
        self._characters = 0

    def covering(self, words: Iterable[str]) -> dict[str, bytes]:
        if len(self._ids) > _CACHED_WORDS or self._characters > _CACHED_CHARACTERS:
            self._ids, self._characters = {}, 0  # Another thread may still read the old one.
        ids = self._ids
        missing = list(set(words).difference(ids))
        packed = _pack(self._tokenizer, [self._prefix + word for word in missing])
        ids.update(zip(missing, packed, strict=True))
        self._characters += sum(map(len, missing))
        return ids


def _pack(tokenizer: Tokenizer, texts: list[str]) -> list[bytes]:
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [array("I", encoding.ids).tobytes() for encoding in encodings]


def _separators(pipeline: dict[str, Any], added: list[dict[str, Any]]) -> str:
    """Return the characters before which, after a word, text can be cut without changing an id."""
    if any(token["rstrip"] or re.search(r"\S\s", token["content"]) for token in added):
        return ""
    normalizers = {step["type"] for step in pipeline_steps(pipeline["normalizer"])}
    match pipeline_steps(pipeline["pre_tokenizer"]):
        case [{"type": "BertPreTokenizer" | "Whitespace" | "WhitespaceSplit"}] | [
            {"type": "WhitespaceSplit"},
            {"type": "Metaspace", "prepend_scheme": "always"},
        ]:
            is_spaced = any(re.search(r"\s", token["content"]) for token in added)
            return " \t\r\n" if normalizers <= _KEEP_SEPARATORS and not is_spaced else ""
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": adds_space}]:
            separators = " " if adds_space else " \t\r\n"
            return separators if normalizers <= _KEEP_SPACING else ""
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ] if pattern == BPE_WORD_PATTERN:
            return " \t\r\n" if normalizers <= _KEEP_SPACING else ""
    return ""


def _hide_tokens(pipeline: dict[str, Any], tokens: set[str]) -> dict[str, Any]:
    """Give these tokens names that no text has. Dropping them from the added tokens would shift
    the ids after them, and a Unigram model would still find them among its pieces."""
    names = {token: f"\U0010fffe{token.encode().hex()}\U0010ffff" for token in tokens}
    model = pipeline["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    for token in pipeline["added_tokens"]:
        if token["content"] in names:
            token.update(content=names[token["content"]], normalized=False)
    return pipeline | {"post_processor": None}  # It would trim the spaces off the offsets.


def _load_nanotoken(pipeline: dict[str, Any]) -> Any:
    """Use nanotoken, if it is installed, for BERT's own pipeline. The tests compare the two on
    every character there, and nowhere else."""
    kinds = [
        (pipeline[part] or {}).get("type") for part in ("normalizer", "pre_tokenizer", "model")
    ]
    if kinds != ["BertNormalizer", "BertPreTokenizer", "WordPiece"]:
        return None
    try:
        import nanotoken
    except ImportError:
        return None
    nanotoken.set_cache_entries(_NANOTOKEN_CACHED_WORDS)
    bare: dict[str, Any] = pipeline | {"added_tokens": [], "post_processor": None, "decoder": None}
    return nanotoken.Tokenizer.from_json(json.dumps(bare))
