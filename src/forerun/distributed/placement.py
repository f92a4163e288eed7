"""Which rank holds which rows of which embedding table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.console.quantities import format_memory
from forerun.data.clicks.bags import Shard
from forerun.files.errors import UserError

MAX_BYTES_TO_COPY = 64_000_000  # A checkpoint's copy of more would halve what a rank can hold.


class TableSpec(NamedTuple):
    name: str
    rows: int
    lookups: float  # This is the mean for one sample.


@dataclass(frozen=True)
class Placement:
    tables: Sequence[TableSpec]
    row_bytes: int  # This includes the optimizer's state.
    replicated: Sequence[Shard]
    """Whole tables that every rank has, and looks up for its own samples."""
    shards: Sequence[Sequence[Shard]]
    """Each rank has a list of the rows that it alone holds, and looks up for every sample."""
    replica_bytes: int = 0  # A replicated row needs this much more, for its gradient.

    def bytes_on(self, rank: int) -> int:
        replicated = (self.row_bytes + self.replica_bytes) * _rows(self.replicated)
        return replicated + self.row_bytes * _rows(self.shards[rank])

    def lookups_on(self, rank: int) -> float:
        """Return the rank's look-ups for each sample of the global batch."""
        shared = sum(map(self._lookups, self.replicated)) / len(self.shards)
        return shared + sum(map(self._lookups, self.shards[rank]))

    def describe(self) -> list[str]:
        lines = [
            f"rank {rank}: {format_memory(self.bytes_on(rank))}, {self.lookups_on(rank):.1f} "
            f"look-ups a sample: {self._names(shards) or 'no table of its own'}"
            for rank, shards in enumerate(self.shards)
        ]
        return [*lines, f"every rank: {self._names(self.replicated)}"] if self.replicated else lines

    def _lookups(self, shard: Shard) -> float:
        table = self.tables[shard.table]
        return table.lookups * shard.rows / table.rows

    def _names(self, shards: Sequence[Shard]) -> str:
        return ", ".join(
            f"{table.name} ({table.rows:,} rows)"
            if shard.rows == (table := self.tables[shard.table]).rows
            else f"{table.name} (rows {shard.first:,} to {shard.end - 1:,} of {table.rows:,})"
            for shard in shards
        )


def _rows(shards: Sequence[Shard]) -> int:
    return sum(shard.rows for shard in shards)


def place(
    tables: Sequence[TableSpec],
    nranks: int,
    *,
    row_bytes: int,
    rank_bytes: int,
    replicate_up_to: int,
    replica_bytes: int = 0,
) -> Placement:
    """Tables of up to `replicate_up_to` rows go to every rank, if there is room. The others are
    assigned heaviest first, and one that no rank has room for is split by rows. So the tables
    are refused only if all the ranks together cannot hold them."""

    def capacity(replicated_rows: int) -> int:
        """Return how many rows of its own each rank has room for."""
        return (rank_bytes - replicated_rows * (row_bytes + replica_bytes)) // row_bytes

    all_rows, copied_rows = sum(table.rows for table in tables), 0
    if nranks * capacity(0) < all_rows:
        raise UserError(_too_large(tables, nranks, row_bytes, rank_bytes))
    replicated = []
    for index, table in sorted(enumerate(tables), key=lambda item: item[1].rows):
        more = copied_rows + table.rows
        fits = nranks * capacity(more) >= all_rows - more
        if nranks > 1 and table.rows <= replicate_up_to and fits:
            replicated.append(Shard(index, 0, table.rows))
            copied_rows = more
    copied = {shard.table for shard in replicated}
    others = {index: table for index, table in enumerate(tables) if index not in copied}
    shards = _assign(others, nranks, capacity(copied_rows))
    return Placement(tables, row_bytes, sorted(replicated), shards, replica_bytes)


def _assign(tables: dict[int, TableSpec], nranks: int, capacity: int) -> list[list[Shard]]:
    """Rows and look-ups count alike, each as a share of its total. A table goes where it adds
    least to the sum of the squares of the ranks' shares."""
    all_rows = sum(table.rows for table in tables.values())
    all_lookups = sum(table.lookups for table in tables.values())
    rows, lookups = [0] * nranks, [0.0] * nranks
    shards: list[list[Shard]] = [[] for _ in range(nranks)]

    def weight(index: int) -> tuple[bool, float]:
        table = tables[index]
        return table.rows > capacity, table.rows / all_rows + table.lookups / all_lookups

    for index in sorted(tables, key=weight, reverse=True):
        table = tables[index]
        added_load = {
            rank: rows[rank] * table.rows / all_rows**2
            + lookups[rank] * table.lookups / all_lookups**2
            for rank in range(nranks)
            if rows[rank] + table.rows <= capacity
        }
        whole = {min(added_load, key=added_load.__getitem__): table.rows} if added_load else None
        first = 0
        for rank, count in (whole or _split_rows(rows, table.rows)).items():
            shards[rank].append(Shard(index, first, first + count))
            first += count
            rows[rank] += count
            lookups[rank] += table.lookups * count / table.rows
    return list(map(sorted, shards))


def _split_rows(held: Sequence[int], count: int) -> dict[int, int]:
    """Divide `count` rows among the ranks, so that the emptiest end up equally full."""
    ranks = sorted(range(len(held)), key=held.__getitem__)
    while held[ranks[-1]] * len(ranks) >= count + sum(held[rank] for rank in ranks):
        ranks.pop()
    level, more = divmod(count + sum(held[rank] for rank in ranks), len(ranks))
    counts = {rank: level + (turn < more) - held[rank] for turn, rank in enumerate(ranks)}
    return {rank: counts[rank] for rank in sorted(counts) if counts[rank]}


def _too_large(tables: Sequence[TableSpec], nranks: int, row_bytes: int, rank_bytes: int) -> str:
    largest = ", ".join(
        f"{table.name} with {table.rows:,} rows ({format_memory(table.rows * row_bytes)})"
        for table in sorted(tables, key=lambda table: -table.rows)[:3]
    )
    needed = row_bytes * sum(table.rows for table in tables)
    room = format_memory(rank_bytes) + (f" on each of {nranks} ranks" if nranks > 1 else "")
    return (
        f"the tables need {format_memory(needed)}, but there is room for {room}. The largest: "
        f"{largest}. Give them fewer rows or a lower --embedding_dim, use more machines, "
        "or raise --table_memory_gb"
    )
