"""`[CLS] A [SEP] B [SEP]` for sentence-order and next-sentence prediction.

Sentences are gathered into a chunk of about a target length, and the chunk is cut into A and B.
Half the time the pair is made a negative, labelled 1: A and B are swapped (sentence order), or B
is taken from another document (next sentence).
"""

import tempfile
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.examples import (
    EVALUATION_MASKS,
    EVALUATION_SEED,
    SpanExamples,
    TextExamples,
)
from forerun.data.batching.keys import Key, Purpose, fold_in, make_key, randint, uniform
from forerun.data.batching.masking import Masker
from forerun.data.batching.ragged import Ints, kernel
from forerun.data.batching.sequences import Spans
from forerun.data.batching.spans import Selection
from forerun.data.corpus.store import TokenStore
from forerun.files.errors import UserError
from forerun.settings.batching import ExampleSettings
from forerun.settings.commands import BertSettings

_COLUMNS = 5  # A row holds the start and end of A, those of B, and the label.
_MAX_ROWS_IN_MEMORY = 1 << 16
_SHORT, _TARGET, _CHUNKS = range(3)  # These are a document's random streams.
_CUT, _LABEL, _PARTNER, _PARTNER_START, _TRIM = range(5)  # These are a chunk's.


class _Text(NamedTuple):
    sentence_starts: Ints
    document_starts: Ints
    word_bits: NDArray[Any]


class _PairRules(NamedTuple):
    room: int
    short_seq_prob: float
    random_next: bool


class PairExamples(TextExamples):
    def __init__(
        self,
        store: TokenStore,
        max_seq_length: int,
        masker: Masker,
        seed: int,
        settings: ExampleSettings,
    ) -> None:
        super().__init__(store, masker, seed, settings)
        self._text = _Text(store.sentence_starts, store.document_starts, store.word_bits)
        self._rules = _PairRules(
            max_seq_length - 3, settings.short_seq_prob, settings.random_next_sentence
        )
        self._usable = self._partners = Selection.everything(len(store.tokens))
        self._table = lru_cache(maxsize=2)(self._make_table)

    def keep(self, tokens: Selection) -> None:
        """Partners still come from all the text, since what is held out may be one document."""
        self._usable = tokens

    def leave_out(self, tokens: Selection) -> None:
        self._usable = self._partners = tokens.complement(len(self._store.tokens))

    def fix_cuts(self) -> None:
        """Fixed examples are read in any order, and so from any part."""
        super().fix_cuts()
        self._table = lru_cache(maxsize=None)(self._make_table)

    def _size(self, pass_index: int, window: int) -> int:
        return self._fill(pass_index, window, np.empty((0, _COLUMNS), np.int64))

    def _spans(self, pass_index: int, window: int, indices: Ints) -> Spans:
        rows = self._table(pass_index, window)[indices]
        starts, ends = np.ascontiguousarray(rows[:, 0:4:2]), np.ascontiguousarray(rows[:, 1:4:2])
        return Spans(starts, ends, indices + (window << 40), rows[:, 4])

    def _make_table(self, pass_index: int, window: int) -> Ints:
        shape = self._size(pass_index, window), _COLUMNS
        if shape[0] <= _MAX_ROWS_IN_MEMORY:
            table = np.empty(shape, np.int64)
        else:
            with tempfile.TemporaryFile() as file:
                table = np.asarray(np.memmap(file, np.int64, "w+", shape=shape))
        self._fill(pass_index, window, table)
        return table

    def _fill(self, pass_index: int, window: int, table: Ints) -> int:
        first, last = self._windows[window : window + 2]
        usable = self._usable.starts, self._usable.ends
        partners = self._partners.starts, self._partners.ends
        key = make_key(self._seed, Purpose.PAIRS, pass_index)
        count = _make_pairs(self._text, self._rules, first, last, usable, partners, key, table)
        if count < 0:
            raise UserError(
                "next-sentence pairs need two documents or more in each window of "
                "--random_queue_size; are there blank lines between the documents?"
            )
        return count


def evaluation_pairs(store: TokenStore, max_seq_length: int, *, random_next: bool) -> PairExamples:
    settings = ExampleSettings(random_next_sentence=random_next, short_seq_prob=0)
    masker = Masker(store.vocabulary, EVALUATION_MASKS)
    return PairExamples(store, max_seq_length, masker, EVALUATION_SEED, settings)


@kernel
def _make_pairs(
    text: _Text,
    rules: _PairRules,
    first: int,
    last: int,
    usable: tuple[Ints, Ints],
    partners: tuple[Ints, Ints],
    pass_key: Key,
    table: Ints,
) -> int:
    """Count the pairs of documents `first` to `last`, and write those that `table` has room for.
    Return -1 if a document has no partner."""
    count = 0
    for document in range(first, last):
        start, end = _usable_range(text, document, usable)
        key, target = fold_in(pass_key, document), rules.room
        if uniform(key, _SHORT) < rules.short_seq_prob:
            target = 2 + randint(key, _TARGET, rules.room - 1)
        while end - start >= 2:
            chunk_key = fold_in(fold_in(key, _CHUNKS), start)
            stop = _chunk_end(text, start, max(target, 2), end, rules.room)
            cut = _choose_cut(text, start, stop, chunk_key)
            label = randint(chunk_key, _LABEL, 2)
            a_start, a_end, b_start, b_end = start, cut, cut, stop
            if label and rules.random_next:
                b_start, b_end = _partner(text, document, first, last, partners, chunk_key)
                if b_start == b_end:
                    return -1
                b_end = _chunk_end(text, b_start, max(target - (cut - start), 1), b_end, rules.room)
                stop = cut  # The sentences that B displaced begin the next chunk.
            elif label:
                a_start, a_end, b_start, b_end = cut, stop, start, cut
            if count < len(table):
                row = table[count]
                row[0], row[1], row[2], row[3], row[4] = a_start, a_end, b_start, b_end, label
                _trim(row, rules.room, fold_in(chunk_key, _TRIM))
            count, start = count + 1, stop
    return count


@kernel
def _usable_range(text: _Text, document: int, runs: tuple[Ints, Ints]) -> tuple[int, int]:
    """Return the range, possibly empty, of a document's tokens that lie in one of the runs."""
    start, end = text.document_starts[document], text.document_starts[document + 1]
    run = np.searchsorted(runs[1], start, "right")
    if run == len(runs[0]) or runs[0][run] >= end:
        return start, start
    return max(start, runs[0][run]), min(end, runs[1][run])


@kernel
def _chunk_end(text: _Text, start: int, wanted: int, end: int, room: int) -> int:
    """Find the end of the first sentence that reaches the wanted length. A sentence far past the
    room would be nearly all trimmed away, so there the chunk ends within it, between words."""
    if start + wanted >= end:
        return end
    stop = min(text.sentence_starts[np.searchsorted(text.sentence_starts, start + wanted)], end)
    return stop if stop - start <= 2 * room else _word_start(text, start + 1, start + room)


@kernel
def _choose_cut(text: _Text, start: int, stop: int, key: Key) -> int:
    """Cut between two of the chunk's sentences or, if it has only one, between words."""
    first = np.searchsorted(text.sentence_starts, start, "right")
    inner = int(np.searchsorted(text.sentence_starts, stop) - first)
    if inner:
        return int(text.sentence_starts[first + randint(key, _CUT, inner)])
    return _word_start(text, start, start + 1 + randint(key, _CUT, stop - start - 1))


@kernel
def _word_start(text: _Text, after: int, place: int) -> int:
    """Return the start of the word at `place` if that is past `after`, or else `place` itself."""
    for start in range(place, after, -1):
        if text.word_bits[start >> 3] >> (start & 7) & 1:
            return start
    return place


@kernel
def _partner(
    text: _Text, document: int, first: int, last: int, runs: tuple[Ints, Ints], key: Key
) -> tuple[int, int]:
    """Pick another document of the window, and return it from a random sentence to its end."""
    others = last - first - 1
    pick = randint(key, _PARTNER, others)
    for attempt in range(others):
        other = first + (pick + attempt) % others
        start, end = _usable_range(text, other + (other >= document), runs)
        if end > start:
            sentence = np.searchsorted(text.sentence_starts, start)
            sentences = int(np.searchsorted(text.sentence_starts, end) - sentence)
            sentence += randint(key, _PARTNER_START, sentences)
            return int(text.sentence_starts[sentence]), end
    return 0, 0


@kernel
def _trim(row: Ints, room: int, key: Key) -> None:
    """Drop tokens from the longer of A and B, from either end, until they fit."""
    for drop in range(row[1] - row[0] + row[3] - row[2] - room):
        longer = 0 if row[1] - row[0] > row[3] - row[2] else 2
        if randint(key, drop, 2):
            row[longer] += 1
        else:
            row[longer + 1] -= 1


def text_examples(
    store: TokenStore, masker: Masker, settings: BertSettings, index: int = 0
) -> TextExamples:
    """Training and the TFRecord writer both get their examples here. `index` numbers the stores
    of one corpus, so that each has its own order and masks."""
    seed = int(make_key(settings.seed, Purpose.MIXTURE, index)) if index else settings.seed
    kind = PairExamples if settings.has_pairs else SpanExamples
    return kind(store, settings.max_seq_length, masker, seed, settings)
