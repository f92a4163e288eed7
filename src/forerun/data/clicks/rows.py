"""A click log as arrays, a block at a time."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.data.clicks.cells import Hashes, NumberReader, hash_column
from forerun.data.clicks.columns import Columns, find_column, open_log, require_column
from forerun.data.tabular import NoRowsError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClickRows:
    labels: NDArray[np.uint8] | None
    dense: NDArray[np.float32]
    """The shape is `[rows, dense columns]`."""
    counts: NDArray[np.uint16]
    """These count the ids in each cell, as `[rows, categorical columns]`."""
    ids: NDArray[np.uint32]
    """The ids lie cell after cell, in the order of `counts`."""

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Return where each row's ids start, and where the last row's end."""
        return np.append(0, self.counts.sum(axis=1, dtype=np.int64).cumsum())


def read_rows(
    path: Path, columns: Columns, *, needs_labels: bool = True
) -> Iterator[tuple[ClickRows, int]]:
    """Yield blocks whose ids are hashes, each with how many of the file's bytes have been read."""
    log, numbers = open_log(path, columns.names), NumberReader()
    label = require_column(log, columns.label) if needs_labels else find_column(log, columns.label)
    dense = [require_column(log, name) for name in columns.dense]
    categorical = [require_column(log, name) for name in columns.categorical]
    names = [*([label] if label else []), *dense, *categorical]
    block, skipped_rows = None, 0
    # Without a label, a row of bare separators is an example whose every feature is missing.
    for block in log.blocks(names, keep_empty_rows=not label):
        skipped_rows += block.skipped_rows
        labels = numbers.labels(block, label, required=needs_labels) if label else None
        features = numbers.dense(block, dense)
        hashes = [hash_column(block, name, columns.value_separator) for name in categorical]
        yield ClickRows(labels, features, *_row_by_row(hashes)), block.bytes_read
    if block is None:
        raise NoRowsError("has no rows", path)
    if skipped_rows and not needs_labels:
        logger.warning("%s: %d rows of empty cells get no probability", path, skipped_rows)


def read_logs(
    paths: Sequence[Path], columns: Columns, *, needs_labels: bool = True
) -> Iterator[tuple[ClickRows, float]]:
    """Yield the files' blocks in order, each with the fraction of all bytes read so far."""
    sizes, done = [path.stat().st_size for path in paths], 0
    total = max(sum(sizes), 1)
    empty: list[NoRowsError] = []
    for path, size in zip(paths, sizes, strict=True):
        try:
            for rows, read in read_rows(path, columns, needs_labels=needs_labels):
                yield rows, (done + read) / total
        except NoRowsError as error:
            empty.append(error)
        done += size
    if len(empty) == len(paths):
        raise empty[0]
    if empty:
        logger.warning("%s, and is skipped (%d such files)", empty[0], len(empty))


def _row_by_row(columns: list[Hashes]) -> tuple[NDArray[np.uint16], NDArray[np.uint32]]:
    counts = np.stack([column.counts for column in columns], axis=1)
    ids = np.empty(counts.sum(), np.uint32)
    for column, positions in zip(columns, positions_by_column(counts), strict=True):
        ids[positions] = column.values
    return counts, ids


def positions_by_column(counts: NDArray[np.uint16]) -> Iterator[NDArray[np.int64]]:
    """Yield, for each column, the positions of its ids among those of all the cells."""
    cell_ends = np.cumsum(counts, dtype=np.int64).reshape(counts.shape)
    for ends, lengths in zip(cell_ends.T, counts.T, strict=True):
        ends_in_column = np.cumsum(lengths, dtype=np.int64)
        yield np.arange(ends_in_column[-1]) + np.repeat(ends - ends_in_column, lengths)
