"""The ids that a batch of clicks looks up.

Every rank maps the whole store, so it reads the ids for its own tables and none are exchanged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.ragged import Ints, kernel
from forerun.data.clicks.rows import ClickRows
from forerun.data.clicks.store import ClickStore


class Shard(NamedTuple):
    """A shard is rows `first` to `end` of an embedding table."""

    table: int
    first: int
    end: int

    @property
    def rows(self) -> int:
        return self.end - self.first


class Bags(NamedTuple):
    """Bag `i` is the sum of the vectors `members[offsets[i] : offsets[i + 1]]`."""

    members: Ints
    offsets: Ints

    def transposed(self) -> tuple[Ints, "Bags"]:
        """Return the distinct members and the bags that hold each. A member's gradient is the
        sum of those bags' gradients, so the backward pass is a look-up too."""
        bags = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        bits = len(self.offsets).bit_length()
        pairs = np.sort(self.members << bits | bags)  # several times as fast as an argsort
        members = pairs >> bits
        firsts = np.flatnonzero(np.diff(members, prepend=-1))
        return members[firsts], Bags(pairs & (1 << bits) - 1, np.append(firsts, len(pairs)))


def gather_bags(rows: ClickStore | ClickRows, numbers: Ints, shards: Sequence[Shard]) -> Bags:
    """Return a bag for each row and shard, the shards varying fastest. The members count
    through the shards as if they lay end to end."""
    bounds = np.array(shards, np.int64).reshape(-1, 3)
    return Bags(*_gather(rows.counts, rows.ids, rows.starts, numbers, bounds))


@kernel
def _gather(
    counts: NDArray[np.uint16], ids: NDArray[np.uint32], starts: Ints, numbers: Ints, shards: Ints
) -> tuple[Ints, Ints]:
    members = np.empty((starts[numbers + 1] - starts[numbers]).sum(), np.int64)
    offsets = np.zeros(len(numbers) * len(shards) + 1, np.int64)
    cells = np.empty(counts.shape[1] + 1, np.int64)
    size = bag = 0
    for number in numbers:
        cells[0] = starts[number]
        for column in range(counts.shape[1]):
            cells[column + 1] = cells[column] + counts[number, column]
        base = 0
        for index in range(len(shards)):
            table, first, end = shards[index, 0], shards[index, 1], shards[index, 2]
            for position in range(cells[table], cells[table + 1]):
                if first <= ids[position] < end:
                    members[size] = base + ids[position] - first
                    size += 1
            base += end - first
            bag += 1
            offsets[bag] = size
    return members[:size], offsets
