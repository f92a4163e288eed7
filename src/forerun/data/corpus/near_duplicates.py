"""Finding near-duplicate documents with MinHash and locality-sensitive hashing (Broder, 1997).

A document is the set of its shingles, which are runs of five words. Its signature holds the
smallest shingle under each of 128 hash functions, and two signatures agree in about the share of
places that is the sets' Jaccard similarity. Documents that agree in a whole band of eight places
are compared. The MinHash libraries want a Python string for each shingle and keep their index in
memory, so both parts are written here on arrays.
"""

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

SHINGLE_WORDS = 5
PERMUTATIONS, BANDS = 128, 16
THRESHOLD = 0.75
"""A pair with a similarity of 0.85 shares a band and passes this 99 times in 100."""

Signatures = NDArray[np.uint32]  # [documents, PERMUTATIONS]

# In Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, each character counts as a word.
_UNSPACED = ((0xE00, 0x10A0), (0x1780, 0x1800), (0x3001, 0xA000), (0xF900, 0xFB00))
_SPACE, _LETTER, _WHOLE_WORD = range(3)
_ELEMENTS_IN_CACHE = 1 << 17
_SIGNATURE_BYTES = 2 * PERMUTATIONS
_REINDEXED_AT_ONCE = 1 << 13
_LOW_HALF = np.uint64(0xFFFFFFFF)


def _odd_constants(name: str, count: int) -> NDArray[np.uint64]:
    """These come from a hash, since a random generator's stream may change with its version."""
    digests = [xxhash.xxh3_64_intdigest(f"{name}{index}".encode()) for index in range(count)]
    return np.array(digests, np.uint64) | np.uint64(1)


_MULTIPLIERS = _odd_constants("permutation", PERMUTATIONS).astype(np.uint32)[:, None]
_WORD_WEIGHTS = _odd_constants("word", SHINGLE_WORDS)
_BAND_WEIGHTS = _odd_constants("band", 2 * BANDS).reshape(BANDS, 2)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Spread each bit over the whole word, as SplitMix64 does."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@cache
def _character_classes() -> NDArray[np.uint8]:
    classes = np.full(0x110000, _LETTER, np.uint8)
    for start, end in _UNSPACED:
        classes[start:end] = _WHOLE_WORD
    classes[[code for code in range(0x3001) if chr(code).isspace()]] = _SPACE
    return classes


def _word_hashes(text: str) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """Return each word's hash and offset. `text` must start with a space."""
    codes = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    classes = _character_classes().take(codes)
    goes_on = (classes[1:] == _LETTER) & (classes[:-1] == _LETTER)
    is_visible = classes[1:] != _SPACE
    starts = np.flatnonzero(is_visible & ~goes_on)
    # A word is hashed as the sum over its pairs of neighbouring characters.
    pairs = (codes[:-1] * goes_on * np.uint32(0x9E3779B1) + codes[1:]) * is_visible
    pairs *= np.uint32(0x85EBCA6B)
    pairs ^= pairs >> np.uint32(15)
    pairs *= np.uint32(0xC2B2AE35)
    pairs ^= pairs >> np.uint32(13)
    return np.add.reduceat(pairs, starts, dtype=np.uint32).astype(np.uint64), starts + 1


def signatures_of(texts: Sequence[str]) -> Signatures:
    """Letter case and the kind of whitespace make no difference. The signature of a document in
    several parts is the minimum of theirs, but for the few shingles that span a cut."""
    signatures = np.full((len(texts), PERMUTATIONS), 0xFFFFFFFF, np.uint32)
    texts = [f" {text.lower()}" for text in texts]
    words, offsets = _word_hashes("".join(texts))
    if not len(words):
        return signatures
    counts = np.diff(np.searchsorted(offsets, np.cumsum([0, *map(len, texts)])))
    places = np.arange(len(words)) - np.repeat(np.cumsum(counts) - counts, counts)
    remaining = np.repeat(counts, counts) - places
    sums = np.zeros(len(words), np.uint64)
    for ahead, weight in enumerate(_WORD_WEIGHTS):
        sums[: max(len(words) - ahead, 0)] += (
            words[ahead:] * weight * (remaining > ahead)[: max(len(words) - ahead, 0)]
        )
    # A document of fewer than five words is one shingle.
    shingles = _mixed(sums[(remaining >= SHINGLE_WORDS) | (places == 0)]).astype(np.uint32)
    filled = np.flatnonzero(counts)
    sizes = np.maximum(counts[filled] - SHINGLE_WORDS + 1, 1)
    firsts = np.cumsum(sizes) - sizes
    step = max(_ELEMENTS_IN_CACHE // len(shingles), 1)
    minima = [
        np.minimum.reduceat(_MULTIPLIERS[first : first + step] * shingles, firsts, axis=1)
        for first in range(0, PERMUTATIONS, step)
    ]
    signatures[filled] = np.concatenate(minima).T
    return signatures


class NearDuplicateIndex:
    """The signatures of all documents so far, and a hash table from each band to the first
    document that had it. Both are memory-mapped files, so the process's own memory stays flat.

    Only the signatures outlive the process. The table is made again from them when a build goes
    on, and when it is half full.
    """

    def __init__(self, file: BinaryIO, folder: Path, count: int) -> None:
        """`file` is open for appending and reading, and its first `count` signatures are valid."""
        self._file, self._folder, self.count = file, folder, count
        file.truncate(count * _SIGNATURE_BYTES)
        self._reindex(count)

    def add(self, signatures: Signatures) -> NDArray[np.bool_]:
        """Add these documents, and tell which of them resemble any earlier one."""
        short = signatures.astype(np.uint16)  # 16 bits are enough to tell minima apart.
        first, count = self.count, self.count + len(short)
        if 2 * BANDS * count > len(self._table):
            self._reindex(count)
        self._file.write(short.tobytes())
        self._file.flush()
        self.count = count
        owners = self._claim_bands(short, first)  # [documents, BANDS]
        found = np.zeros(len(short), bool)
        is_earlier = owners < np.arange(first, count)[:, None]
        if is_earlier.any():
            stored = self._stored()
            for band in np.flatnonzero(is_earlier.any(axis=0)):
                rows = np.flatnonzero(is_earlier[:, band] & ~found)
                agreeing = (stored[owners[rows, band]] == short[rows]).sum(axis=1)
                found[rows] = agreeing >= THRESHOLD * PERMUTATIONS
        return found

    def _stored(self) -> NDArray[np.uint16]:
        return np.asarray(np.memmap(self._file, np.uint16, "r", shape=(self.count, PERMUTATIONS)))

    def _reindex(self, documents: int) -> None:
        slots = 1 << max((3 * BANDS * documents).bit_length(), 16)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            # Writing the zeros makes a full disk an error here, and no SIGBUS later.
            file.writelines(bytes(8 << 16) for _ in range(slots >> 16))
            file.flush()
            self._table = np.asarray(np.memmap(file, np.uint64, "r+", shape=slots))
        for first in range(0, self.count, _REINDEXED_AT_ONCE):
            self._claim_bands(self._stored()[first : first + _REINDEXED_AT_ONCE], first)

    def _claim_bands(self, short: NDArray[np.uint16], first: int) -> NDArray[np.int64]:
        """Return the first document to have had each band, which may be the document itself.
        A slot holds half of a band's hash above the document's number plus one, or else zero."""
        halves = _mixed(short.view(np.uint64)).reshape(-1, BANDS, 2) * _BAND_WEIGHTS
        keys = _mixed(halves[..., 0] + halves[..., 1]).ravel()
        numbers = np.repeat(np.arange(len(short), dtype=np.uint64) + np.uint64(first + 1), BANDS)
        entries = (keys & ~_LOW_HALF) | numbers
        table, last = self._table, len(self._table) - 1
        # Of several writes to one slot the last stays, so the earliest document goes last.
        pending = np.arange(len(keys))[::-1]
        slots = (keys.view(np.int64) & last)[::-1]
        owners = np.empty(len(keys), np.int64)
        while len(pending):
            wanted = entries[pending]
            is_free = table[slots] == 0
            table[slots[is_free]] = wanted[is_free]
            held = table[slots]
            owners[pending] = (held & _LOW_HALF).view(np.int64) - 1
            is_other = (held ^ wanted) > _LOW_HALF
            pending, slots = pending[is_other], (slots[is_other] + 1) & last
        return owners.reshape(-1, BANDS)
