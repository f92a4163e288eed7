"""The examples of several token stores as one set: joined, or mixed in given proportions.

Both take from their parts in a fixed, even rotation and leave the shuffling to the parts. So the
example at a position is still computed from that position alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from forerun.data.batching.examples import FixedExamples, TextExamples
from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints, offsets_of, ranges
from forerun.data.batching.sequences import MaskedBatch

_LENGTHS_SAMPLED = 1 << 16

Located = Iterator[tuple[Ints, FixedExamples, int, Ints]]
"""Each item says which of some numbers belong to a part, and gives the part, its epoch and its own
numbers for them."""


def interleave(positions: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Spread sequences of these lengths evenly through each other. Return, for each position, the
    sequence that supplies it and the index in that sequence.

    The sequences are halved again and again, and two halves take turns as in Bresenham's line.
    """
    offsets = offsets_of(counts)
    # Past this size the products below would overflow, so they are taken as Python's integers.
    indices = positions.astype(object) if offsets[-1] >= 1 << 31 else positions
    low, high = np.zeros(len(positions), np.int64), np.full(len(positions), len(counts))
    while (high - low > 1).any():
        middle = (low + high) // 2
        left, total = offsets[middle] - offsets[low], offsets[high] - offsets[low]
        taken = indices * left // total
        goes_left = (indices + 1) * left // total > taken
        indices = np.where(goes_left, taken, indices - taken)
        low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
    return low, indices.astype(np.int64)


class _CombinedExamples(ABC):
    """A part is asked once for all its examples of a batch, which are then put back in order."""

    @abstractmethod
    def _locate(self, epoch: int, numbers: Ints) -> Located: ...

    def _locate_unmasked(self, numbers: Ints) -> Located:
        return self._locate(0, numbers)

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        lengths = np.empty(len(numbers), np.int64)
        for where, part, part_epoch, own in self._locate(epoch, numbers):
            lengths[where] = part.lengths(part_epoch, own)
        return lengths

    def load(self, epoch: int, numbers: Ints) -> MaskedBatch:
        located = list(self._locate(epoch, numbers))
        batch = MaskedBatch.join([part.load(at, own) for _, part, at, own in located])
        return batch.take(np.argsort(np.concatenate([where for where, *_ in located])))

    def unmasked(self, numbers: Ints) -> tuple[Ints, Ints]:
        located = list(self._locate_unmasked(numbers))
        ids, offsets = zip(*(part.unmasked(own) for _, part, _, own in located), strict=True)
        order = np.argsort(np.concatenate([where for where, *_ in located]))
        lengths = np.concatenate([np.diff(each) for each in offsets])
        tokens = ranges(offsets_of(lengths)[order], lengths[order])
        return np.concatenate(ids)[tokens], offsets_of(lengths[order])


class JoinedExamples(_CombinedExamples):
    """An epoch has every example of every part once. They are numbered part by part."""

    def __init__(self, parts: Sequence[TextExamples]) -> None:
        self._parts = parts
        self._offsets = lru_cache(maxsize=4)(self._count_parts)

    def count(self, epoch: int) -> int:
        return int(self._offsets(epoch)[-1])

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        offsets = self._offsets(epoch)
        parts, numbers = interleave(positions, np.diff(offsets))
        for part, where in _groups(parts):
            numbers[where] = offsets[part] + self._parts[part].shuffled(epoch, numbers[where])
        return numbers

    def fix_cuts(self) -> None:
        for part in self._parts:
            part.fix_cuts()
        self._offsets.cache_clear()

    def _count_parts(self, epoch: int) -> Ints:
        return offsets_of(np.array([part.count(epoch) for part in self._parts]))

    def _locate(self, epoch: int, numbers: Ints) -> Located:
        offsets = self._offsets(epoch)
        for part, where in _groups(np.searchsorted(offsets, numbers, "right") - 1):
            yield where, self._parts[part], epoch, numbers[where] - offsets[part]


def joined(parts: Sequence[TextExamples]) -> FixedExamples:
    return parts[0] if len(parts) == 1 else JoinedExamples(parts)


class MixedExamples(_CombinedExamples):
    """Each part supplies its share of the tokens, and an epoch has as many as all parts together.

    A part is an endless stream of its own epochs, from which an epoch of the mixture takes the next
    so many examples. None of a part's examples is thus repeated before all have been used. A number
    names a place in that stream, and not a text, so a curriculum cannot rank these examples.
    """

    def __init__(self, parts: Sequence[FixedExamples], shares: Sequence[float]) -> None:
        self._parts = parts
        self._epoch_starts = [np.array([0, part.count(0)]) for part in parts]
        counts = np.array([starts[1] for starts in self._epoch_starts])
        lengths = np.array([_mean_length(part) for part in parts])
        self._tokens = float(counts @ lengths)
        wanted = np.array(shares) * self._tokens / lengths
        self._quotas = np.maximum(np.rint(wanted), wanted > 0).astype(np.int64)
        self._offsets = offsets_of(self._quotas)
        self.repeats: list[float] = (self._quotas / counts).tolist()
        """How many of its own epochs each part goes through in an epoch of the mixture."""

    def epochs_in(self, sequences: float, length: int | None) -> float:
        """Count the epochs in so many examples or, with a length, in so many full sequences."""
        return sequences * length / self._tokens if length else sequences / self.count(0)

    def count(self, epoch: int) -> int:
        return int(self._offsets[-1])

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        parts, indices = interleave(positions, self._quotas)
        return self._offsets[parts] + indices

    def _locate(self, epoch: int, numbers: Ints) -> Located:
        for index, where, places in self._places(epoch, numbers):
            part, starts = self._parts[index], self._starts_up_to(index, int(places.max()))
            for part_epoch, some in _groups(np.searchsorted(starts, places, "right") - 1):
                own = part.shuffled(part_epoch, places[some] - starts[part_epoch])
                yield where[some], part, part_epoch, own

    def _locate_unmasked(self, numbers: Ints) -> Located:
        """Only a part's first epoch can be read unmasked, so that one is gone through again."""
        for index, where, places in self._places(0, numbers):
            part = self._parts[index]
            yield where, part, 0, part.shuffled(0, places % part.count(0))

    def _places(self, epoch: int, numbers: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each part's index, which numbers are its own, and their places in its stream."""
        for index, where in _groups(np.searchsorted(self._offsets, numbers, "right") - 1):
            yield index, where, epoch * self._quotas[index] + numbers[where] - self._offsets[index]

    def _starts_up_to(self, index: int, place: int) -> Ints:
        """Return where a part's epochs start in its stream. Those of pairs differ in size. The
        array is replaced whole, since the prefetching thread reads it too."""
        starts = self._epoch_starts[index]
        more: list[int] = []
        end = int(starts[-1])
        while end <= place:
            end += self._parts[index].count(len(starts) - 1 + len(more))
            more.append(end)
        if more:
            self._epoch_starts[index] = starts = np.append(starts, more)
        return starts


def _mean_length(examples: FixedExamples) -> float:
    """The mean is exact for a small set, and otherwise that of a large random sample."""
    count = examples.count(0)
    sample = permute(np.arange(min(count, _LENGTHS_SAMPLED)), count, make_key(0, Purpose.MIXTURE))
    return float(examples.lengths(0, np.sort(sample)).mean())


def _groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each label with the ascending indices at which it stands."""
    order = np.argsort(labels, kind="stable")
    for where in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield int(labels[where[0]]), where
