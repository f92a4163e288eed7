"""Examples as a model reads them: special tokens added, end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Keys
from forerun.data.batching.ragged import Flags, Ints, kernel, offsets_of, ranges
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.vocabulary import CLS, SEP


@dataclass(frozen=True)
class Spans:
    """Examples as places in a token store: a row for each example, a column for each segment."""

    starts: Ints
    ends: Ints
    names: Ints
    """Numbers that tell the examples of an epoch apart, and so key their masks."""
    pair_labels: Ints | None = None

    @property
    def lengths(self) -> Ints:
        lengths: Ints = (self.ends - self.starts + 1).sum(axis=1) + 1
        return lengths


@dataclass(frozen=True)
class Sequences:
    """Packed sequences before masking, with what masking needs to know of them."""

    input_ids: Ints
    segment_ids: Ints
    offsets: Ints
    starts_word: Flags
    keys: Keys
    """Each example's key, from which all of its random draws come."""
    pair_labels: Ints | None = None


@dataclass(frozen=True)
class PackedBatch:
    """Sequences end to end, with no targets: `i` is `input_ids[offsets[i] : offsets[i + 1]]`."""

    input_ids: Ints
    segment_ids: Ints
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def positions(self) -> Ints:
        """Each token's position in its own sequence."""
        return ranges(0, np.diff(self.offsets))

    def slice(self, first: int, last: int) -> Self:
        start, end = self.offsets[[first, last]]
        return replace(
            self,
            input_ids=self.input_ids[start:end],
            segment_ids=self.segment_ids[start:end],
            offsets=self.offsets[first : last + 1] - start,
        )

    def split(self, parts: int) -> list[Self]:
        """Return at most `parts` batches of whole sequences, with about as many tokens each."""
        shares = np.arange(parts + 1) * self.offsets[-1] / parts
        middles = (self.offsets[:-1] + self.offsets[1:]) / 2
        bounds = np.unique(np.searchsorted(middles, shares))
        return [self.slice(first, last) for first, last in pairwise(bounds.tolist())]


@dataclass(frozen=True)
class MaskedBatch(PackedBatch):
    masked_positions: Ints
    """Ascending indices into `input_ids`."""
    masked_labels: Ints
    pair_labels: Ints | None = None
    """A sequence's label is 1 if its segments are swapped or come from two documents."""

    @property
    def prediction_counts(self) -> Ints:
        return np.diff(np.searchsorted(self.masked_positions, self.offsets))

    def slice(self, first: int, last: int) -> Self:
        masked = slice(*np.searchsorted(self.masked_positions, self.offsets[[first, last]]))
        return replace(
            super().slice(first, last),
            masked_positions=self.masked_positions[masked] - self.offsets[first],
            masked_labels=self.masked_labels[masked],
            pair_labels=None if self.pair_labels is None else self.pair_labels[first:last],
        )

    def take(self, order: Ints) -> "MaskedBatch":
        """Return the sequences in this order."""
        lengths, counts = np.diff(self.offsets)[order], self.prediction_counts
        offsets, tokens = offsets_of(lengths), ranges(self.offsets[order], lengths)
        masked = ranges(offsets_of(counts)[order], counts[order])
        shifts = np.repeat(offsets[:-1] - self.offsets[order], counts[order])
        return MaskedBatch(
            self.input_ids[tokens],
            self.segment_ids[tokens],
            offsets,
            self.masked_positions[masked] + shifts,
            self.masked_labels[masked],
            None if self.pair_labels is None else self.pair_labels[order],
        )

    @staticmethod
    def join(batches: Sequence["MaskedBatch"]) -> "MaskedBatch":
        if len(batches) == 1:
            return batches[0]
        shifts = offsets_of(np.array([len(batch.input_ids) for batch in batches]))
        pair_labels = [batch.pair_labels for batch in batches if batch.pair_labels is not None]
        return MaskedBatch(
            np.concatenate([batch.input_ids for batch in batches]),
            np.concatenate([batch.segment_ids for batch in batches]),
            offsets_of(np.concatenate([np.diff(batch.offsets) for batch in batches])),
            np.concatenate([batch.masked_positions + shifts[i] for i, batch in enumerate(batches)]),
            np.concatenate([batch.masked_labels for batch in batches]),
            np.concatenate(pair_labels) if pair_labels else None,
        )


def read_sequences(store: TokenStore, spans: Spans, keys: Keys) -> Sequences:
    """Read each example as `[CLS] A [SEP]`, or `[CLS] A [SEP] B [SEP]`."""
    special = store.vocabulary.id_of(CLS), store.vocabulary.id_of(SEP)
    arrays = _read(store.tokens, store.word_bits, spans.starts, spans.ends, *special)
    return Sequences(*arrays, keys, spans.pair_labels)


@kernel
def _read(
    tokens: NDArray[Any], word_bits: NDArray[Any], starts: Ints, ends: Ints, cls: int, sep: int
) -> tuple[Ints, Ints, Ints, Flags]:
    examples, segments = starts.shape
    total = (ends - starts).sum() + examples * (segments + 1)
    ids, segment_ids = np.empty(total, np.int64), np.zeros(total, np.int64)
    offsets, starts_word = np.zeros(examples + 1, np.int64), np.ones(total, np.bool_)
    at = 0
    for example in range(examples):
        ids[at] = cls
        at += 1
        for segment in range(segments):
            first = at
            for place in range(starts[example, segment], ends[example, segment]):
                ids[at] = tokens[place]
                starts_word[at] = word_bits[place >> 3] >> (place & 7) & 1
                at += 1
            ids[at] = sep
            at += 1
            segment_ids[first:at] = segment
        offsets[example + 1] = at
    return ids, segment_ids, offsets, starts_word
