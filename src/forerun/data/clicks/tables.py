"""From a category's hash to its row in an embedding table.

Hashing alone makes values share rows even in a roomy table: a fifth of them at four rows a value.
So a column whose values fit gets a row for each, and only a larger one is hashed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]


@dataclass(frozen=True)
class TableIndex:
    rows: int
    known: Ids | None = None
    """The sorted hashes that have a row each. The last row is then for every other."""

    def rows_of(self, hashes: Ids) -> Ids:
        if self.known is None:
            return (hashes % np.uint64(self.rows)).astype(np.uint32)
        distinct, inverse = np.unique(hashes, return_inverse=True)  # sorted keys search faster
        found = np.searchsorted(self.known, distinct)
        found[self.known.take(found, mode="clip") != distinct] = len(self.known)
        return found.astype(np.uint32)[inverse]


class DistinctHashes:
    """Collects one column's hashes, and gives up once they need more than `max_rows`."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._parts: list[Ids] | None = [np.empty(0, np.uint32)]
        self._unmerged = 0

    def add(self, hashes: Ids) -> None:
        if self._parts is not None:
            self._parts.append(hashes)
            self._unmerged += len(hashes)
            if self._unmerged > len(self._parts[0]):  # so that merging takes n log n in all
                self._merge()

    def index(self) -> TableIndex:
        self._merge()
        if self._parts is None:
            return TableIndex(self._max_rows)
        return TableIndex(len(self._parts[0]) + 1, self._parts[0])

    def _merge(self) -> None:
        if self._parts is not None:
            hashes = np.sort(np.concatenate(self._parts))
            distinct = hashes[np.append(True, hashes[1:] != hashes[:-1])]
            self._parts = [distinct] if len(distinct) < self._max_rows else None
            self._unmerged = 0
