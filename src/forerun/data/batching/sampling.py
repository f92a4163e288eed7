"""Filling batches with examples. A batch is a function of the examples and a cursor."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from forerun.data.batching.examples import ExampleOrder, Examples
from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.batching.sequences import MaskedBatch

_WINDOW = 1 << 14  # Examples are looked up this many at a time; the batches are unaffected.
_STEPS_COUNTED, _EPOCHS_COUNTED = 2000, 100
_ALL = slice(None)

T = TypeVar("T")


@dataclass(frozen=True)
class Cursor:
    """The position, in an epoch's order, of the next example. Checkpoints store these fields."""

    epoch: int = 0
    position: int = 0
    # The rest serve the data-efficiency schedules, and count from the start of the run.
    step: int = 0
    passed_over: int = 0
    """A curriculum skipped this many examples of the order. They count towards no epoch."""
    too_long: int = 0
    in_small_packs: int = 0
    layer_tokens: int = 0

    def at_epoch(self, epoch: int) -> "Cursor":
        return replace(self, epoch=epoch, position=0, passed_over=0)


BatchIndices = list[tuple[int, Ints]]
"""A batch is a list of `(epoch, example numbers)`, since it may span two epochs."""


@dataclass(frozen=True)
class TokenBudgetSampler:
    """A batch takes as many examples as fit. They are packed without padding, so only its last few
    positions go unused. A batch that reaches the end of an epoch is filled from the next."""

    tokens: int

    def sample(
        self, examples: ExampleOrder, cursor: Cursor
    ) -> Iterator[tuple[BatchIndices, Cursor]]:
        indices: BatchIndices = []
        room = self.tokens
        for start, numbers in _windows(examples, cursor):
            offsets = offsets_of(examples.lengths(start.epoch, numbers))
            first = 0
            while True:
                last = int(np.searchsorted(offsets, offsets[first] + room, "right")) - 1
                if last > first:
                    indices.append((start.epoch, numbers[first:last]))
                room -= int(offsets[last] - offsets[first])
                if last == len(numbers):
                    break
                yield indices, Cursor(start.epoch, start.position + last)
                indices, room, first = [], self.tokens, last

    def steps_until(self, examples: ExampleOrder, cursor: Cursor, epochs: float) -> int:
        """The steps of a short run are counted, and those of a long one estimated from its
        start."""

        def epochs_at(cursor: Cursor) -> float:
            return cursor.epoch + cursor.position / examples.count(cursor.epoch)

        start = reached = epochs_at(cursor)
        batches = self.sample(examples, cursor)
        for steps in range(_STEPS_COUNTED):
            if reached >= epochs:
                return steps
            reached = epochs_at(next(batches)[1])
        return math.ceil(_STEPS_COUNTED * (epochs - start) / (reached - start))


@dataclass(frozen=True)
class FixedSizeSampler:
    """A batch has `size` examples, as in the classic scripts. An epoch's last partial batch is
    dropped; the next epoch is shuffled anew, so it drops other examples."""

    size: int

    def sample(
        self, examples: ExampleOrder, cursor: Cursor
    ) -> Iterator[tuple[BatchIndices, Cursor]]:
        epoch, first = cursor.epoch, cursor.position
        while True:
            count = examples.count(epoch)
            for start in range(first, count - self.size + 1, self.size):
                end = start + self.size
                after = Cursor(epoch, end) if end + self.size <= count else Cursor(epoch + 1)
                yield [(epoch, examples.shuffled(epoch, np.arange(start, end)))], after
            epoch, first = epoch + 1, 0

    def steps_until(self, examples: ExampleOrder, cursor: Cursor, epochs: float) -> int:
        counted = range(cursor.epoch, min(math.ceil(epochs), cursor.epoch + _EPOCHS_COUNTED))
        steps = [examples.count(epoch) // self.size for epoch in counted]
        beyond = (epochs - counted.stop) * steps[-1] if steps else 0  # A partial epoch subtracts.
        return max(0, math.ceil(sum(steps) + beyond) - cursor.position // self.size)


BatchSampler = TokenBudgetSampler | FixedSizeSampler
"""`sample` yields batches without end, each with the cursor after it. `steps_until` counts the
steps from a cursor until that many epochs are done."""


def load_batch(examples: Examples, indices: BatchIndices) -> MaskedBatch:
    return MaskedBatch.join([examples.load(epoch, numbers) for epoch, numbers in indices])


def shard_for_rank(indices: BatchIndices, lengths: Ints, rank: int, nranks: int) -> BatchIndices:
    """Give a rank consecutive examples, possibly none, with an even share of the tokens."""
    if nranks == 1:
        return indices
    # An example goes to the rank whose share of the tokens holds its middle.
    owners = (2 * np.cumsum(lengths) - lengths) * nranks // (2 * lengths.sum())
    masks = np.split(owners == rank, np.cumsum([len(numbers) for _, numbers in indices[:-1]]))
    pairs = zip(indices, masks, strict=True)
    return [(epoch, numbers[mask]) for (epoch, numbers), mask in pairs if mask.any()]


def _windows(examples: ExampleOrder, cursor: Cursor) -> Iterator[tuple[Cursor, Ints]]:
    epoch, first = cursor.epoch, cursor.position
    while True:
        count = examples.count(epoch)
        for position in range(first, count, _WINDOW):
            positions = np.arange(position, min(position + _WINDOW, count))
            yield Cursor(epoch, position), examples.shuffled(epoch, positions)
        epoch, first = epoch + 1, 0


def batches_in_order(
    examples: Examples, batch_size: int, which: slice = _ALL, stride: int = 1
) -> Iterator[MaskedBatch]:
    """Yield every example once, for evaluation. `which` selects among the batches, and `stride`
    among the examples."""
    count, span = examples.count(0), batch_size * stride
    for first in range(0, count, span)[which]:
        yield examples.load(0, np.arange(first, min(first + span, count), stride))


def prefetched(items: Iterator[T], ahead: int) -> Generator[T, None, None]:
    """Make the items ahead on a thread. One is enough, as numpy and torch release the GIL."""
    if not ahead:
        yield from items
        return
    pool = ThreadPoolExecutor(1, thread_name_prefix="batches")
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
