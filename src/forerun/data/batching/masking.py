"""Masking for the masked language model: choosing the tokens to predict, and corrupting them.

A *unit* is a token or a whole word. An example's units are visited in random order. At each, a
span of up to `ngram` units is drawn, shortened if it would pass the example's budget, and skipped
if it overlaps an earlier one. Every draw comes from the example's own key, so its masks do not
depend on what it is batched with.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Key, Keys, fold_in, randint, uniform
from forerun.data.batching.ragged import Flags, Ints, kernel, offsets_of
from forerun.data.batching.sequences import MaskedBatch, Sequences
from forerun.data.corpus.text_encoder import TextEncoder
from forerun.data.corpus.vocabulary import MASK, Vocabulary
from forerun.files.errors import UserError
from forerun.files.text import read_text
from forerun.settings.batching import MAX_SEQ_LENGTH, MaskSettings

MAX_FILE_CHARACTERS = 1 << 22
MAX_TOKENS_IN_ENTRY = 64

_CELLS = re.compile(r"\w[\"']?[,;\t]")
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_SHARE_MASKED, _SHARE_REPLACED = 0.8, 0.1
# These are an example's random streams.
_ORDER, _SPAN, _CORRUPTION, _REPLACEMENT, _SHUFFLE = range(5)


class _MaskRules(NamedTuple):
    probability: float
    max_predictions: int
    whole_words: bool
    span_thresholds: NDArray[np.float64]


class Masker:
    def __init__(self, vocabulary: Vocabulary, settings: MaskSettings) -> None:
        self._is_ordinary = ~vocabulary.is_special
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        self._mask_id = vocabulary.id_of(MASK)
        self._chinese_words = ChineseWords(vocabulary) if settings.do_whole_word_mask_cn else None
        path = settings.stop_words_file
        self._stop_words = StopWords(path, vocabulary) if path else None
        self._also_shuffle = settings.do_permutation
        weights = 1 / np.arange(1, settings.ngram + 1)
        weights = weights if settings.favor_shorter_ngram else weights[::-1]
        self._rules = _MaskRules(
            settings.masked_lm_prob,
            settings.max_predictions_per_seq or MAX_SEQ_LENGTH,
            settings.do_whole_word_mask or settings.do_whole_word_mask_cn,
            np.cumsum(weights / weights.sum())[:-1],
        )

    def __call__(self, sequences: Sequences) -> MaskedBatch:
        ids, segments, offsets = sequences.input_ids, sequences.segment_ids, sequences.offsets
        starts_word, keys = sequences.starts_word, sequences.keys
        maskable = self._is_ordinary.take(ids)
        if self._chinese_words:
            starts_word = self._chinese_words(ids, starts_word)
        if self._stop_words:
            maskable &= ~self._stop_words(ids, starts_word)
        chosen = _choose(maskable, starts_word, segments, offsets, keys, self._rules)
        positions = chosen.nonzero()[0]
        corrupted = _corrupt(ids, positions, offsets, keys, self._mask_id, self._ordinary_ids)
        if self._also_shuffle:
            more = _choose(maskable & ~chosen, starts_word, segments, offsets, ~keys, self._rules)
            _shuffle(corrupted, more.nonzero()[0], offsets, keys)
            positions = (chosen | more).nonzero()[0]
        return MaskedBatch(
            corrupted, segments, offsets, positions, ids.take(positions), sequences.pair_labels
        )


@kernel
def _choose(
    maskable: Flags,
    starts_word: Flags,
    segment_ids: Ints,
    offsets: Ints,
    keys: Keys,
    rules: _MaskRules,
) -> Flags:
    chosen = np.zeros(len(maskable), np.bool_)
    room = min(len(maskable), MAX_SEQ_LENGTH)
    firsts, ends = np.empty(room, np.int64), np.empty(room, np.int64)
    order = np.empty(room, np.int64)
    for example, key in enumerate(keys):
        start, stop = offsets[example], offsets[example + 1]
        count = _find_units(maskable, starts_word, start, stop, rules.whole_words, firsts, ends)
        budget = min(rules.max_predictions, max(1, round((stop - start) * rules.probability)))
        for unit in range(count):
            order[unit] = unit
        for visit in range(count):
            if budget == 0:
                break
            # A Fisher-Yates shuffle is carried only as far as the budget needs.
            pick = visit + randint(fold_in(key, _ORDER), visit, count - visit)
            unit, order[pick] = order[pick], order[visit]
            limit = min(unit + _span_length(key, visit, rules.span_thresholds), count)

            last, cost, overlaps = unit, 0, False
            while last < limit and segment_ids[firsts[last]] == segment_ids[firsts[unit]]:
                if cost + ends[last] - firsts[last] > budget:
                    break
                cost += ends[last] - firsts[last]
                overlaps |= chosen[firsts[last]]
                last += 1
            if not overlaps:
                budget -= cost
                for member in range(unit, last):
                    for token in range(firsts[member], ends[member]):
                        chosen[token] = True
    return chosen


@kernel
def _find_units(
    maskable: Flags,
    starts_word: Flags,
    start: int,
    stop: int,
    words: bool,
    firsts: Ints,
    ends: Ints,
) -> int:
    """Fill in where each of an example's units starts and ends, and return their number."""
    count = 0
    for token in range(start + 1, stop):  # The first token is [CLS].
        if maskable[token]:
            # This has no branch, since the processor cannot predict which tokens start words.
            firsts[count] = token
            count += starts_word[token] | (not maskable[token - 1]) | (not words)
            ends[count - 1] = token + 1
    return count


@kernel
def _span_length(key: Key, visit: int, thresholds: NDArray[np.float64]) -> int:
    chance, length = uniform(fold_in(key, _SPAN), visit), 1
    while length <= len(thresholds) and chance >= thresholds[length - 1]:
        length += 1
    return length


@kernel
def _corrupt(
    ids: Ints, positions: Ints, offsets: Ints, keys: Keys, mask_id: int, ordinary_ids: Ints
) -> Ints:
    corrupted, example = ids.copy(), 0
    for position in positions:
        while position >= offsets[example + 1]:
            example += 1
        key, place = keys[example], position - offsets[example]
        chance = uniform(fold_in(key, _CORRUPTION), place)
        if chance < _SHARE_MASKED:
            corrupted[position] = mask_id
        elif chance < _SHARE_MASKED + _SHARE_REPLACED:
            pick = randint(fold_in(key, _REPLACEMENT), place, len(ordinary_ids))
            corrupted[position] = ordinary_ids[pick]
    return corrupted


@kernel
def _shuffle(ids: Ints, positions: Ints, offsets: Ints, keys: Keys) -> None:
    """Within each example, shuffle the tokens at these positions among themselves."""
    bounds = np.searchsorted(positions, offsets)
    for example, key in enumerate(keys):
        places = positions[bounds[example] : bounds[example + 1]]
        for visit in range(1, len(places)):
            here, there = places[visit], places[randint(fold_in(key, _SHUFFLE), visit, visit + 1)]
            ids[here], ids[there] = ids[there], ids[here]


class ChineseWords:
    """Chinese has no spaces, so tokens are joined back into text for jieba to segment. A `##` piece
    always stays with its word, and two words in other scripts are never joined."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.scheme != "wordpiece":
            raise UserError("--do_whole_word_mask_cn needs a WordPiece vocabulary")
        spellings = [
            "\n" if special else token if starts else token[2:]
            for token, starts, special in zip(
                vocabulary.tokens, vocabulary.boundaries.starts, vocabulary.is_special, strict=True
            )
        ]
        self._is_han = np.array([bool(_HAN.match(spelling)) for spelling in spellings])
        # The table has each spelling, and then each again after a space.
        self._spellings = np.array([*spellings, *(f" {text}" for text in spellings)], object)
        self._lengths = np.array([len(text) for text in self._spellings])

    def __call__(self, ids: Ints, starts_word: Flags) -> Flags:
        """Mark the tokens that start both a WordPiece word and one of jieba's."""
        import rjieba

        is_han = self._is_han[ids]
        spaced = starts_word & ~is_han & ~np.roll(is_han, 1)
        spellings = ids + len(self._is_han) * spaced
        text = "".join(self._spellings[spellings].tolist())
        is_cut = np.zeros(len(text) + 1, bool)
        is_cut[offsets_of(np.fromiter(map(len, rjieba.cut(text)), np.int64))] = True
        at_cut: Flags = is_cut[offsets_of(self._lengths[spellings])[:-1]]
        return np.asarray(spaced | (starts_word & at_cut))


class StopWords:
    """Stop words are never masked. An entry is tokenized like the corpus and matches whole words
    only: `the` does not match in `the ##ory`. An entry may be several words, as `don't` is."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        lines = [line.strip() for line in read_text(path, limit=MAX_FILE_CHARACTERS).split("\n")]
        words = list(dict.fromkeys(filter(None, lines)))
        if not words:
            raise UserError("is empty: it holds no stop words", path)
        rows = list(filter(_CELLS.search, words))
        if 2 * len(rows) > len(words):
            cause = "is a list or a table; the file must have a word per line"
            raise UserError(cause, path, lines.index(rows[0]) + 1)
        spellings = list(words)
        if vocabulary.scheme == "bytes":  # Byte-level BPE has other tokens after a space.
            spellings += [f" {word}" for word in words]
        ids, lengths = TextEncoder(vocabulary).encode(spellings)
        self._longest = int(lengths.max())
        if self._longest > MAX_TOKENS_IN_ENTRY:
            cause = f"has over {MAX_TOKENS_IN_ENTRY} tokens; the file must have a word per line"
            raise UserError(cause, path, lines.index(words[lengths.argmax() % len(words)]) + 1)
        if not self._longest:
            raise UserError("is empty: it holds no stop words", path)
        entries = np.split(ids.astype(np.int64), np.cumsum(lengths)[:-1])
        self._digests = np.unique(np.array([_digest(ids) for ids in entries if len(ids)], Key))

    def __call__(self, ids: Ints, starts_word: Flags) -> Flags:
        """Mark the tokens that are part of a stop word."""
        return _find_stop_words(ids, starts_word, self._digests, self._longest)


@kernel
def _digest(ids: Ints) -> Key:
    digest = Key(0)
    for token in ids:
        digest = fold_in(digest, token)
    return digest


@kernel
def _find_stop_words(ids: Ints, starts_word: Flags, digests: Keys, longest: int) -> Flags:
    found = np.zeros(len(ids), np.bool_)
    for start in range(len(ids)):
        if not starts_word[start]:
            continue
        digest = Key(0)
        for end in range(start + 1, min(start + longest + 1, len(ids))):  # The last is [SEP].
            digest = fold_in(digest, ids[end - 1])
            if not starts_word[end]:
                continue
            if digests[np.searchsorted(digests, digest) % len(digests)] == digest:
                found[start:end] = True
    return found
