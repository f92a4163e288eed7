"""A click log as arrays, a block at a time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.data.clicks.cells import Hashes, NumberReader, hash_column, hash_columns, hash_of
from forerun.data.clicks.logs import find_column, open_log, require_column
from forerun.data.clicks.readers import CellBlock
from forerun.data.clicks.schema import Columns
from forerun.data.clicks.times import read_times
from forerun.data.tabular import NoRowsError

logger = logging.getLogger(__name__)

NO_USER = hash_of("")


@dataclass(frozen=True)
class ClickRows:
    labels: NDArray[np.uint8] | None
    """In rows to score, a blank label is `UNLABELLED`."""
    dense: NDArray[np.float32]
    """The shape is `[rows, dense features]`."""
    counts: NDArray[np.uint16]
    """These count the ids in each cell, as `[rows, tables]`."""
    ids: NDArray[np.uint32]
    """The ids lie cell after cell, in the order of `counts`."""
    times: NDArray[np.float64] | None = None
    """A row without a time has minus infinity, so it is never among the latest."""
    weights: NDArray[np.float32] | None = None
    users: NDArray[np.uint32] | None = None
    """These are hashes, which tell apart even the users that share a table's row."""

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Return where each row's ids start, and where the last row's end."""
        return np.append(0, self.counts.sum(axis=1, dtype=np.int64).cumsum())


def encode_block(
    block: CellBlock,
    columns: Columns,
    spelled: Mapping[str, str],
    numbers: NumberReader,
    *,
    needs_labels: bool = False,
) -> ClickRows:
    """Turn cells into rows whose ids are hashes. Training, scoring and serving all come through
    here. `spelled` gives the block's name for each of the schema's columns that it has."""
    size = len(block.cells)
    labels = times = weights = users = None
    if label := spelled.get(columns.label):
        labels = numbers.labels(block, label, columns.label_threshold, required=needs_labels)
    widths = {spelled[name]: columns.vectors.get(name) for name in columns.dense}
    dense = numbers.dense(block, widths)
    separators = {spelled[name]: columns.separator_of(name) for name in columns.categorical}
    hashes = hash_columns(block, separators)
    if columns.time:
        times = np.full(size, -np.inf)
        if columns.time in spelled:
            found = read_times(block, spelled[columns.time], str(columns.time_format))
            hashes += map(found.feature, columns.time_features)
            times = np.where(np.isnan(found.utc), times, found.utc)
    if columns.weight:
        name = spelled.get(columns.weight)
        weights = numbers.weights(block, name, labels) if name else np.ones(size, np.float32)
    if columns.user:
        users = np.full(size, NO_USER, np.uint32)
        if columns.user in spelled and label:
            is_hashed = columns.user in columns.categorical
            counts, values = (
                hashes[columns.categorical.index(columns.user)]
                if is_hashed
                else hash_column(block, spelled[columns.user], None)
            )
            users = np.bitwise_xor.reduceat(values, np.cumsum(counts, dtype=np.int64) - counts)
    return ClickRows(labels, dense, *_row_by_row(hashes, size), times, weights, users)


def read_rows(
    path: Path, columns: Columns, *, needs_labels: bool = True
) -> Iterator[tuple[ClickRows, int]]:
    """Yield blocks whose ids are hashes, each with how many of the file's bytes have been read."""
    log, numbers = open_log(path, columns.names), NumberReader()
    required = [*([columns.label] if needs_labels else []), *columns.inputs]
    spelled = {name: require_column(log, name) for name in required}
    if label := find_column(log, columns.label):
        for name in columns.names:
            if found := find_column(log, name):
                spelled[name] = found
            else:
                logger.warning("%s has no column %r, and is read without it", path, name)
    block, skipped_rows = None, 0
    # Without a label, a row of bare separators is an example whose every feature is missing.
    for block in log.blocks(list(dict.fromkeys(spelled.values())), keep_empty_rows=not label):
        skipped_rows += block.skipped_rows
        rows = encode_block(block, columns, spelled, numbers, needs_labels=needs_labels)
        yield rows, block.bytes_read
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


def _row_by_row(columns: list[Hashes], rows: int) -> tuple[NDArray[np.uint16], NDArray[np.uint32]]:
    if not columns:
        return np.empty((rows, 0), np.uint16), np.empty(0, np.uint32)
    counts = np.stack([column.counts for column in columns], axis=1)
    ids = np.empty(counts.sum(), np.uint32)
    for column, positions in zip(columns, positions_by_column(counts), strict=True):
        ids[positions] = column.values
    return counts, ids


def positions_by_column(counts: NDArray[np.uint16]) -> Iterator[NDArray[np.int64]]:
    """Yield, for each column, the positions of its ids among those of all the cells."""
    if counts.max(initial=0) == counts.min(initial=1) == 1:  # Most logs have one id in each cell.
        yield from np.arange(counts.size).reshape(counts.shape).T
        return
    cell_ends = np.cumsum(counts, dtype=np.int64).reshape(counts.shape)
    for ends, lengths in zip(cell_ends.T, counts.T, strict=True):
        ends_in_column = np.cumsum(lengths, dtype=np.int64)
        yield np.arange(ends_in_column[-1]) + np.repeat(ends - ends_in_column, lengths)
