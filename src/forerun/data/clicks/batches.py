"""Batches of clicks. Which rows a step has is a function of the seed and a cursor."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.store import ClickStore

_MAX_HELD_OUT_ROWS = 1_000_000
_ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class RowSet:
    """The set is rows `first` to `end` of a store, which is shuffled first if there is a seed."""

    store: ClickStore
    first: int
    end: int
    seed: int | None = None

    def __len__(self) -> int:
        return self.end - self.first

    def numbers(self, positions: Ints) -> Ints:
        if self.seed is None:
            return positions + self.first
        key = make_key(self.seed, Purpose.HELD_OUT)
        return permute(positions + self.first, len(self.store), key)

    def clicks(self) -> int:
        return sum(
            int(self.store.labels[numbers].sum()) for numbers in self.in_order(_ROWS_AT_ONCE)
        )

    def in_order(self, size: int) -> Iterator[Ints]:
        for first in range(0, len(self), size):
            yield self.numbers(np.arange(first, min(first + size, len(self))))

    def shuffled(self, size: int, seed: int, cursor: Cursor) -> Iterator[tuple[Ints, Cursor]]:
        """Yield batches forever, each with the cursor after it. A batch may span two epochs."""
        epoch, position = cursor.epoch, cursor.position
        while True:
            parts, wanted = [], size
            while wanted:
                positions = np.arange(position, min(position + wanted, len(self)))
                parts.append(permute(positions, len(self), make_key(seed, Purpose.ORDER, epoch)))
                wanted -= len(positions)
                epoch, position = divmod(epoch * len(self) + position + len(positions), len(self))
            yield self.numbers(np.concatenate(parts)), Cursor(epoch, position)


@dataclass(frozen=True, kw_only=True)
class SplitRowSet(RowSet):
    """The same for a store that is ordered as its sorted `held_out` rows, then all the others."""

    held_out: Ints

    @cached_property
    def _others_before(self) -> Ints:
        return self.held_out - np.arange(len(self.held_out))

    def numbers(self, positions: Ints) -> Ints:
        if self.end <= len(self.held_out):
            return self.held_out[positions]
        return positions + np.searchsorted(self._others_before, positions, side="right")


def held_out_count(rows: int, share: float) -> int:
    return min(int(share * rows), _MAX_HELD_OUT_ROWS)


def latest_rows(times: NDArray[np.float64], count: int) -> Ints:
    """Return, sorted, the `count` latest rows. Among equal times, a later row is the later."""
    kept = np.empty(0, np.int64)
    for first in range(0, len(times) if count else 0, _ROWS_AT_ONCE):
        numbers = np.append(kept, np.arange(first, min(first + _ROWS_AT_ONCE, len(times))))
        kept = np.sort(numbers[np.argsort(times[numbers], kind="stable")[-count:]])
    return kept


def hold_out_latest(store: ClickStore, count: int) -> tuple[RowSet, RowSet]:
    """Return the rows to train on, and the `count` that come after them in time."""
    assert store.times is not None
    latest = latest_rows(store.times, count)
    training = SplitRowSet(store, count, len(store), held_out=latest)
    return training, SplitRowSet(store, 0, count, held_out=latest)


def hold_out(store: ClickStore, count: int, seed: int) -> tuple[RowSet, RowSet]:
    """Return the rows to train on, and `count` others drawn at random."""
    return RowSet(store, count, len(store), seed), RowSet(store, 0, count, seed)


def rank_slices(size: int, nranks: int) -> list[slice]:
    """Return each rank's slice of a batch."""
    bounds = (size * rank // nranks for rank in range(nranks + 1))
    return [slice(first, end) for first, end in pairwise(bounds)]
