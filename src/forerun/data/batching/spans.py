"""Cutting documents into examples: stably numbered spans that cover every token once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints, kernel, offsets_of
from forerun.data.corpus.store import TokenStore

_LONGEST_WORD_KEPT_WHOLE = 16
_CUTS_AT_ONCE = 1 << 18

HELD_OUT_SHARE = 0.02
MAX_HELD_OUT_TOKENS = 200_000
MAX_HELD_OUT_DOCUMENTS = 10_000


def example_starts(store: TokenStore, room: int) -> Ints:
    """Cut the store between words into examples of at most `room` tokens of one document. Example
    `i` is `tokens[starts[i] : starts[i + 1]]`."""

    def parts() -> Iterator[Ints]:
        start = 0
        while start < len(store.tokens):
            starts, start = _cut(store.document_starts, store.word_bits, start, room)
            yield starts
        yield np.array([len(store.tokens)])

    return store.derived(f"examples-{room}", parts)


@kernel
def _cut(document_starts: Ints, word_bits: NDArray[Any], start: int, room: int) -> tuple[Ints, int]:
    """Return the starts of a chunk of examples from `start` on, and the start of the next."""
    starts, count = np.empty(_CUTS_AT_ONCE, np.int64), 0
    following = np.searchsorted(document_starts, start, "right")
    while count < len(starts) and following < len(document_starts):
        starts[count] = start
        count += 1
        start += room
        if start >= document_starts[following]:
            start = document_starts[following]
            following += 1
            continue
        for place in range(start, start - min(room, _LONGEST_WORD_KEPT_WHOLE), -1):
            if word_bits[place >> 3] >> (place & 7) & 1:
                start = place
                break
    return starts[:count], start


@dataclass(frozen=True)
class Selection:
    """A subset of `range(n)` is held as a few runs, and its members are numbered from 0."""

    starts: Ints
    ends: Ints

    @cached_property
    def _offsets(self) -> Ints:
        return offsets_of(self.ends - self.starts)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, numbers: Ints) -> Ints:
        run = np.searchsorted(self._offsets, numbers, "right") - 1
        return self.starts[run] + numbers - self._offsets[run]

    def count_below(self, values: Ints) -> Ints:
        """Count the members that are less than each value."""
        run = np.maximum(np.searchsorted(self.starts, values, "right") - 1, 0)
        sizes = self.ends[run] - self.starts[run]
        return np.asarray(self._offsets[run] + np.clip(values - self.starts[run], 0, sizes))

    @classmethod
    def everything(cls, size: int) -> "Selection":
        return cls(np.array([0]), np.array([size]))

    def complement(self, size: int) -> "Selection":
        return Selection(np.append(0, self.ends), np.append(self.starts, size))

    def among(self, starts: Ints) -> "Selection":
        """Turn a selection of tokens into that of the spans, given by `starts`, that touch it."""
        first = np.searchsorted(starts, self.starts, "right") - 1
        return Selection(first, np.searchsorted(starts, self.ends))


def held_out_tokens(store: TokenStore) -> tuple[Selection, bool]:
    """Choose the tokens to evaluate on as the first release did, for the runs that it started,
    and say whether they are whole documents. Newer runs are split in `held_out.py`."""
    total = len(store.tokens)
    target = min(MAX_HELD_OUT_TOKENS, HELD_OUT_SHARE * total)
    candidates = np.arange(min(len(store), MAX_HELD_OUT_DOCUMENTS))
    documents = permute(candidates, len(store), make_key(0, Purpose.HELD_OUT))
    lengths = store.document_starts[documents + 1] - store.document_starts[documents]
    taken, held = np.zeros(len(documents), bool), 0
    for index, length in enumerate(lengths.tolist()):
        if held < target and held + length <= min(2 * target, MAX_HELD_OUT_TOKENS):
            taken[index], held = True, held + length
    if held < target / 2 and not taken.all():  # That is too few, so add the smallest left.
        smallest = np.where(taken, total, lengths).argmin()
        if held + lengths[smallest] > min(total / 2, 5 * MAX_HELD_OUT_TOKENS):
            return Selection(np.array([int(total - target)]), np.array([total])), False
        taken[smallest] = True
    order = np.sort(documents[taken])
    return Selection(store.document_starts[order], store.document_starts[order + 1]), True
