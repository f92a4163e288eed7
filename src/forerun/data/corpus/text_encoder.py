"""The ids that a tokenizer gives a whole document, and where the sentences lie among them.

Most tokenizers never look across a space. Their text can be cut there without changing an id, so
each distinct word is encoded only once. Any other tokenizer gets each document whole.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from forerun.data.corpus.sentences import Document
from forerun.data.corpus.vocabulary import BPE_WORD_PATTERN, Vocabulary, pipeline_steps
from forerun.data.corpus.word_encoder import WordEncoder, encode_whole

# These normalizers turn whitespace into whitespace, and nothing else into nothing.
_KEEP_SPACING = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}
# These may also delete characters, which is harmless where whitespace only separates words.
_KEEP_SEPARATORS = _KEEP_SPACING | {"BertNormalizer", "StripAccents", "Precompiled"}
# These never join an ASCII character to another, as NFC joins "=" and a slash over it.
_KEEP_ASCII = {"BertNormalizer", "NFD", "NFKD", "StripAccents", "Lowercase"}


class TextEncoder:
    """The ids are those of `tokenizers`, except that a structural token in the text, such as
    `[MASK]`, stays ordinary text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pipeline = json.loads(vocabulary.definition)
        structural = set(vocabulary.structural_tokens.values())
        added = [each for each in pipeline["added_tokens"] if each["content"] not in structural]
        self._separators = _separators(pipeline, added)
        self._tokenizer = Tokenizer.from_str(json.dumps(_hide_tokens(pipeline, structural)))
        first_pieces = vocabulary.boundaries.starts if not added and _is_bert(pipeline) else None
        self._words = WordEncoder(self._tokenizer, self._separators, first_pieces)

    def encode(self, texts: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Encode each text alone. Return the ids end to end, `[tokens]`, and the lengths."""
        if self._separators:
            return self._words.encode(texts)
        return encode_whole(self._tokenizer, texts)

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
                    inseparable[len(texts)] = self._encode_with_breaks(text[start:end], inner)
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

    def _encode_with_breaks(self, text: str, breaks: list[int]) -> tuple[list[int], list[int]]:
        """Return the ids, and each sentence's length. A token that spans a break ends the first
        sentence."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        starts = [start for start, _ in encoding.offsets]
        edges = [0, *(bisect_left(starts, offset) for offset in breaks), len(starts)]
        return encoding.ids, [end - start for start, end in pairwise(edges)]


def _is_bert(pipeline: dict[str, Any]) -> bool:
    """Tell whether punctuation always stands alone, and an id shows whether it begins a word."""
    model = pipeline["model"]
    return (
        {step["type"] for step in pipeline_steps(pipeline["normalizer"])} <= _KEEP_ASCII
        and pipeline_steps(pipeline["pre_tokenizer"]) == [{"type": "BertPreTokenizer"}]
        and (model.get("type"), model.get("continuing_subword_prefix")) == ("WordPiece", "##")
        and len(set(model["vocab"].values())) == len(model["vocab"])
    )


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
