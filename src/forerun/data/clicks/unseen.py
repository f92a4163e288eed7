"""How many of a log's ids have no row of their own, and so share their table's."""

import logging
from collections.abc import Mapping

import numpy as np

from forerun.data.batching.ragged import Ints
from forerun.data.clicks.bags import Shard, gather_bags
from forerun.data.clicks.features import Features
from forerun.data.clicks.logs import format_names
from forerun.data.clicks.rows import ClickRows
from forerun.data.clicks.store import ClickStore

logger = logging.getLogger(__name__)

_SHARE_TO_LIST, _SHARE_TO_WARN_OF = 0.0005, 0.2


class UnseenIds:
    """A hashed table cannot tell a new id from an old one, so it is left out."""

    def __init__(self, features: Features) -> None:
        self._names = features.columns.tables
        shared_rows = enumerate(index.shared_row for index in features.indexes)
        self._shards = [Shard(table, row, row + 1) for table, row in shared_rows if row is not None]
        self._tables = [shard.table for shard in self._shards]
        self._unseen, self._all = np.zeros((2, len(self._shards)), np.int64)

    def add(self, rows: ClickStore | ClickRows, numbers: Ints) -> None:
        members = gather_bags(rows, numbers, self._shards).members
        self._unseen += np.bincount(members, minlength=len(self._shards))
        self._all += rows.counts.take(numbers, axis=0).sum(axis=0, dtype=np.int64)[self._tables]

    def by_table(self) -> dict[str, float]:
        counts = zip(self._tables, self._unseen.tolist(), self._all.tolist(), strict=True)
        return {self._names[table]: unseen / total for table, unseen, total in counts if total}

    def summary(self) -> dict[str, object]:
        if not self._all.any():
            return {}
        share = float(self._unseen.sum() / self._all.sum())
        return {"unseen_id_share": share, "unseen_ids": self.by_table()}

    def log(self, where: str) -> None:
        shares = self.by_table()
        if listed := format_shares(shares):
            level = logging.WARNING if max(shares.values()) > _SHARE_TO_WARN_OF else logging.INFO
            logger.log(level, "Ids %s that training never or rarely saw: %s.", where, listed)


def format_shares(shares: Mapping[str, float]) -> str:
    largest = sorted(
        (name for name in shares if shares[name] >= _SHARE_TO_LIST), key=shares.__getitem__
    )
    listed = [f"{shares[name]:.1%} of {name}" for name in reversed(largest)]
    return format_names(listed, most=8) if listed else ""
