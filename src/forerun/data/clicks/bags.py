"""The ids that a batch of clicks looks up.

Every rank maps the whole store, so it reads the ids for its own tables and none are exchanged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Key, fold_in, uniform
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


class IdDropout(NamedTuple):
    """An id of `tables[i]` is taken for an unseen one with the probability `rates[i]`, and then
    looks up `shared_rows[i]`. The draws depend on the key and the row, and not on the rank."""

    tables: Ints
    rates: NDArray[np.float64]
    shared_rows: Ints
    key: Key


def gather_bags(
    rows: ClickStore | ClickRows,
    numbers: Ints,
    shards: Sequence[Shard],
    dropout: IdDropout | None = None,
) -> Bags:
    """Return a bag for each row and shard, the shards varying fastest. The members count
    through the shards as if they lay end to end."""
    if not shards:
        return Bags(np.zeros(0, np.int64), np.zeros(1, np.int64))
    # Copying the scattered rows first, in tight loops, lets their cache misses overlap.
    ids, counts = _row_ids(rows.ids, rows.starts, numbers), rows.counts.take(numbers, axis=0)
    if dropout:
        _drop_ids(ids, counts, numbers, *dropout)
    return Bags(*_gather(counts, ids, np.array(shards, np.uint64)))


@kernel
def _drop_ids(
    ids: NDArray[np.uint32],
    counts: NDArray[np.uint16],
    numbers: Ints,
    tables: Ints,
    rates: NDArray[np.float64],
    shared_rows: Ints,
    key: Key,
) -> None:
    cells = np.zeros(counts.shape[1] + 1, np.int64)
    for row in range(len(numbers)):
        row_key, cells[0] = fold_in(key, numbers[row]), cells[-1]
        for column in range(counts.shape[1]):
            cells[column + 1] = cells[column] + counts[row, column]
        for index in range(len(tables)):
            for position in range(cells[tables[index]], cells[tables[index] + 1]):
                if uniform(row_key, position - cells[0]) < rates[index]:
                    ids[position] = shared_rows[index]


@kernel
def _row_ids(ids: NDArray[np.uint32], starts: Ints, numbers: Ints) -> NDArray[np.uint32]:
    firsts, ends = starts[numbers], starts[numbers + 1]
    copied, size = np.empty((ends - firsts).sum(), np.uint32), 0
    for index in range(len(numbers)):
        source, target = ids[firsts[index] : ends[index]], copied[size:]
        for position in range(len(source)):
            target[position] = source[position]
        size += len(source)
    return copied


@kernel
def _gather(
    counts: NDArray[np.uint16], ids: NDArray[np.uint32], shards: NDArray[np.uint64]
) -> tuple[Ints, Ints]:
    """Indices are unsigned here, which spares each access numba's test for a negative one."""
    members = np.empty(len(ids), np.int64)
    offsets = np.empty(len(counts) * len(shards) + 1, np.int64)
    cells = np.empty(counts.shape[1], np.uint64)
    offsets[0], one = 0, np.uint64(1)
    size = bag = read = np.uint64(0)
    for row in range(len(counts)):
        for column in range(counts.shape[1]):
            cells[column] = read
            read += np.uint64(counts[row, column])
        base = np.uint64(0)
        for index in range(len(shards)):
            table, first = shards[index, 0], shards[index, 1]
            shard_rows, position = shards[index, 2] - first, cells[table]
            end = position + np.uint64(counts[row, table])
            while position < end:
                within = np.uint64(ids[position]) - first  # An id below `first` wraps around.
                if within < shard_rows:
                    members[size] = base + within
                    size += one
                position += one
            base += shard_rows
            bag += one
            offsets[bag] = size
    return members[:size], offsets
