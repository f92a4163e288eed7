"""Encoding text word by word, for tokenizers that never look across certain characters.

A megabyte of prose has some 200,000 words, of which only a few thousand are new. So numpy finds the
words, Arrow looks them up and gathers their ids, and the tokenizer gets only the new ones. All
three release the GIL, so threads can share one cache.
"""

import string
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray
from tokenizers import Tokenizer, pre_tokenizers

_ID_BYTES = 4
_WORDS_JOINED = 200
# These limits, for each process, keep memory flat however many words the corpus has.
_CACHED_WORDS, _CACHED_BYTES = 1 << 18, 1 << 23
# Each whitespace character beyond ASCII is here as the number that its UTF-8 bytes spell.
_WIDE_SPACES = np.array(
    [int.from_bytes(chr(code).encode()) for code in range(0x80, 0x3001) if chr(code).isspace()]
)


class _Lexicon(NamedTuple):
    """Both are binary arrays: each word in UTF-8, and its ids as packed 32-bit integers."""

    words: pa.Array
    ids: pa.Array

    def extended(self, other: "_Lexicon") -> "_Lexicon":
        return _Lexicon(*(pa.concat_arrays(pair) for pair in zip(self, other, strict=True)))

    def rows_of(self, words: pa.Array) -> NDArray[np.int64]:
        """Return the row of each of these distinct words, or -1. Arrow hashes the `value_set` anew
        in each call, so it is faster to look the lexicon up among the words."""
        from pyarrow import compute  # It is slow to import, and training seldom encodes text.

        rows = np.full(len(words), -1, np.int64)
        if len(self.words):
            places = compute.index_in(self.words, value_set=words)
            found = compute.indices_nonzero(places.is_valid())
            rows[_to_numpy(places.drop_null(), np.int32)] = _to_numpy(found, np.uint64)
        return rows


class WordEncoder:
    """A word begins at each of the `separators` that follows anything but whitespace.

    `first_pieces`, `[vocabulary]`, is for BERT's own pipeline alone, and tells which entries begin
    a word. Each ASCII punctuation mark is then a word too, which halves the distinct words.
    """

    def __init__(
        self, tokenizer: Tokenizer, separators: str, first_pieces: NDArray[np.bool_] | None
    ) -> None:
        self._tokenizer, self._first_pieces = tokenizer, first_pieces
        self._separators = _byte_table(separators)
        self._punctuation = _byte_table(string.punctuation)
        self._cache = self._encode_each([])
        normalizer = tokenizer.normalizer if first_pieces is not None else None
        self._lowers_case = normalizer is not None and normalizer.normalize_str("A") == "a"
        self._plain_tokenizer = Tokenizer(tokenizer.model)
        self._plain_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    def encode(self, texts: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Encode each text alone. Return the ids end to end, `[tokens]`, and the lengths.

        Every call goes through the whole cache, so it should bring some hundred kilobytes.
        """
        data, text_offsets = _concatenate(list(map(str.encode, texts)))
        if not data:
            return np.zeros(0, np.uint32), np.zeros(len(texts), np.int64)
        if self._lowers_case:
            data = data.lower()  # This changes only ASCII, and just as the normalizer would.
        word_offsets = self._word_offsets(data, text_offsets)
        words = _binary_array(data, word_offsets).dictionary_encode()
        _, id_offsets, ids = self._ids_of(words.dictionary).take(words.indices).buffers()
        edges = np.frombuffer(id_offsets, np.int64, len(word_offsets))
        edges = edges[np.searchsorted(word_offsets, text_offsets)] // _ID_BYTES  # [texts + 1]
        return np.frombuffer(ids, np.uint32, edges[-1]), np.diff(edges)

    def _word_offsets(self, data: bytes, text_offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return where each word of this UTF-8 begins and where the last ends, `[words + 1]`."""
        codes = np.frombuffer(data, np.uint8)
        is_separator = np.frombuffer(data.translate(self._separators), bool)
        is_cut = np.zeros(len(data) + 1, bool)
        is_cut[1:-1] = is_separator[1:] & (codes[:-1] > ord(" "))
        if not data.isascii():
            cuts = np.flatnonzero(is_cut[1:] & (codes >= 0x80)) + 1
            last_two = codes[cuts - 2].astype(np.int64) << 8 | codes[cuts - 1]
            last_three = codes[cuts - 3].astype(np.int64) << 16 | last_two
            is_cut[cuts] = ~(np.isin(last_two, _WIDE_SPACES) | np.isin(last_three, _WIDE_SPACES))
        if self._first_pieces is not None:
            is_punctuation = np.frombuffer(data.translate(self._punctuation), bool)
            is_cut[:-1] |= is_punctuation
            is_cut[1:] |= is_punctuation
        is_cut[text_offsets] = True
        return np.flatnonzero(is_cut)

    def _ids_of(self, words: pa.Array) -> pa.Array:
        """Return the packed ids of each word. The words must be distinct."""
        if len(self._cache.words) > _CACHED_WORDS or self._cache.words.nbytes > _CACHED_BYTES:
            self._cache = self._encode_each([])
        known = self._cache
        rows = known.rows_of(words)
        is_new = rows < 0
        new_words = words.take(_index_array(np.flatnonzero(is_new)))
        new = self._encode_new(new_words.to_pylist())
        # Another thread may have changed the cache meanwhile, so the rows refer to `known`. A race
        # can only lose or repeat entries, and neither changes an id.
        self._cache = self._cache.extended(new)
        rows[is_new] = len(known.words) + new.rows_of(new_words)
        return pa.concat_arrays([known.ids, new.ids]).take(_index_array(rows))

    def _encode_new(self, words: list[bytes]) -> _Lexicon:
        """The tokenizer is three times as fast on long texts as on single words. Under BERT's
        pipeline a run of ASCII letters and digits needs no normalizing and has exactly one first
        piece, so such words can be encoded together and told apart afterwards."""
        if self._first_pieces is None:
            return self._encode_each(words)
        plain: list[bytes] = []
        others: list[bytes] = []
        for word in words:
            (plain if word.lstrip().isalnum() else others).append(word)
        starts = range(0, len(plain), _WORDS_JOINED)
        texts = [b" ".join(plain[start : start + _WORDS_JOINED]).decode() for start in starts]
        ids, _ = encode_whole(self._plain_tokenizer, texts)
        edges = np.append(np.flatnonzero(self._first_pieces[ids]), len(ids))
        return _lexicon(plain, ids, edges).extended(self._encode_each(others))

    def _encode_each(self, words: list[bytes]) -> _Lexicon:
        ids, lengths = encode_whole(self._tokenizer, list(map(bytes.decode, words)))
        return _lexicon(words, ids, np.append(0, np.cumsum(lengths)))


def encode_whole(
    tokenizer: Tokenizer, texts: list[str]
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """Give the tokenizer each text whole. Return the ids end to end, and the lengths."""
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False) if texts else []
    ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.uint32)
    return ids, np.fromiter(map(len, encodings), np.int64)


def _lexicon(words: list[bytes], ids: NDArray[np.uint32], edges: NDArray[np.int64]) -> _Lexicon:
    """The ids of word `i` are `ids[edges[i] : edges[i + 1]]`."""
    packed = _binary_array(ids.tobytes(), edges * _ID_BYTES)
    return _Lexicon(_binary_array(*_concatenate(words)), packed)


def _byte_table(characters: str) -> bytes:
    """Return the table with which `bytes.translate` marks these ASCII characters."""
    return bytes(chr(code) in characters for code in range(256))


def _concatenate(parts: list[bytes]) -> tuple[bytes, NDArray[np.int64]]:
    """Return the parts end to end, and their offsets, `[parts + 1]`."""
    offsets = np.zeros(len(parts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts)), out=offsets[1:])
    return b"".join(parts), offsets


# Unlike `pa.array` and `Array.to_numpy`, these three do not import pandas, which takes longer than
# encoding several megabytes.
def _to_numpy(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))


def _index_array(indices: NDArray[np.int64]) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices)])


def _binary_array(data: bytes, offsets: NDArray[np.int64]) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
