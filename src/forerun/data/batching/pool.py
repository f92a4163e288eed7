"""The examples that a curriculum admits, in the order in which they are drawn.

All examples are shuffled, again and again, into one endless order; a *place* counts along it.
Drawing walks that order and passes over what is not admitted. So draws are uniform over the pool,
none repeats before the walk has come round, and one integer says how far it has come.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forerun.data.batching.keys import Key, Purpose, make_key, permute, unpermute
from forerun.data.batching.ragged import Flags, Ints
from forerun.data.curriculum.ranking import Ranking

_MOST_AT_ONCE = 1 << 20


class EmptyPool(Exception):
    pass


def shuffle_key(seed: int, turn: int) -> Key:
    return make_key(seed, Purpose.SAMPLING, turn)


@dataclass(frozen=True)
class Pool:
    examples: int
    seed: int
    limits: Sequence[tuple[Ranking, int]] = ()
    """It holds the examples that are among the first so many of every ranking."""

    @property
    def most(self) -> int:
        """Its size is at most this."""
        return min((count for _, count in self.limits), default=self.examples)

    def members(self) -> Ints:
        if not self.limits:
            return np.arange(self.examples)
        ranking, count = min(self.limits, key=lambda limit: limit[1])
        return ranking.order[:count][self._admits(ranking.order[:count])]

    def upcoming(self, place: int, wanted: int) -> tuple[Ints, Ints]:
        """The places and numbers of the next `wanted` members from `place` on."""
        # Both give the same. A walk takes `wanted * examples / size` looks, and a lookup `size`.
        is_small = self.most**2 < wanted * self.examples
        places, numbers = (self._look_up if is_small else self._walk)(place, wanted)
        return np.concatenate(places)[:wanted], np.concatenate(numbers)[:wanted]

    def _walk(self, start: int, wanted: int) -> tuple[list[Ints], list[Ints]]:
        places, numbers = [], []
        place, found, stride = start, 0, wanted * self.examples // self.most
        while found < wanted:
            if not found and place >= start + 2 * self.examples:
                raise EmptyPool
            turn, first = divmod(place, self.examples)
            positions = np.arange(first, min(first + min(stride, _MOST_AT_ONCE), self.examples))
            drawn = permute(positions, self.examples, shuffle_key(self.seed, turn))
            admitted = self._admits(drawn)
            places.append(turn * self.examples + positions[admitted])
            numbers.append(drawn[admitted])
            place, found = place + len(positions), found + len(numbers[-1])
            stride = (wanted - found) * (place - start) // max(found, 1) + wanted // 8 + 1
        return places, numbers

    def _look_up(self, start: int, wanted: int) -> tuple[list[Ints], list[Ints]]:
        members = self.members()
        if not len(members):
            raise EmptyPool
        places, numbers = [], []
        turn, found = start // self.examples, 0
        while found < wanted:
            at = turn * self.examples + unpermute(
                members, self.examples, shuffle_key(self.seed, turn)
            )
            order = np.argsort(at)
            order = order[at[order] >= start]
            places.append(at[order])
            numbers.append(members[order])
            turn, found = turn + 1, found + len(order)
        return places, numbers

    def _admits(self, numbers: Ints) -> Flags:
        admitted = np.ones(len(numbers), np.bool_)
        for ranking, count in self.limits:
            if count < self.examples:
                admitted &= ranking.ranks[numbers] < count
        return admitted
