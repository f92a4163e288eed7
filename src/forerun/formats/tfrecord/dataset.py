"""Random access to pre-training records, through an index that one validating pass builds.

`NAME.offsets` holds a little-endian int64 per record, and one for the end: positions in all the
files laid end to end. `NAME.json` holds the summary and is written last. The name is a digest of
the files' paths, sizes and times, so a changed file gets a new index.
"""

import json
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.console.progress import progress
from forerun.files.atomic import atomic_file, write_json
from forerun.files.errors import UserError, reporting_os_errors
from forerun.files.lock import write_lock
from forerun.files.structured import read_versioned_json
from forerun.formats.tfrecord.framing import BadRecord, is_intact, read_records
from forerun.formats.tfrecord.pretraining import PretrainingBatch, RecordLayout, decode_batch

FORMAT_VERSION = 1
LIMIT_FILES = 1_000_000
OFFSET = np.dtype("<i8")

_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class RecordFile:
    path: Path
    records: int
    digest: str  # This is the XXH3-128 of the file's bytes.


@dataclass(frozen=True)
class RecordSummary:
    files: tuple[RecordFile, ...]
    layout: RecordLayout
    largest_segment_id: int
    token_counts: NDArray[np.int64]  # [ids], before masking; special tokens count, padding does not

    @property
    def largest_token_id(self) -> int:
        return len(self.token_counts) - 1


class PretrainingRecords:
    """The records of `paths` are numbered from 0 through the files in the order given.

    The first use of a set of files checks every record and leaves an index in `index_folder`.
    No data file stays open between reads, so threads can share the object.
    """

    def __init__(self, paths: Sequence[Path], index_folder: Path) -> None:
        self.summary, self._offsets_path = ensure_index(paths, index_folder)
        self._first_numbers = np.cumsum([0, *(file.records for file in self.summary.files)])

    def __len__(self) -> int:
        return int(self._first_numbers[-1])

    def read(self, record_numbers: Sequence[int] | NDArray[np.integer[Any]]) -> PretrainingBatch:
        """Decode the records with these numbers, in the order given."""
        numbers = np.asarray(record_numbers, np.int64)
        if ((numbers < 0) | (numbers >= len(self))).any():
            raise IndexError(f"record numbers must be from 0 to {len(self) - 1}")
        files = np.searchsorted(self._first_numbers, numbers, side="right") - 1
        records = [b""] * len(numbers)
        try:
            for row, record in self._fetch(numbers, files):
                if not is_intact(record):
                    raise BadRecord("was damaged, cut off or rewritten since it was checked", row)
                records[row] = record
            return decode_batch(records, self.summary.layout)
        except BadRecord as error:
            file = files[error.row]
            number_in_file = int(numbers[error.row] - self._first_numbers[file])
            raise error.at(self.summary.files[file].path, number_in_file) from None

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        with reporting_os_errors(self._offsets_path):
            return np.asarray(np.memmap(self._offsets_path, OFFSET, mode="r"))

    def _fetch(
        self, numbers: NDArray[np.int64], files: NDArray[np.intp]
    ) -> Iterator[tuple[int, bytes]]:
        """Yield each row with its record, in the order on disk, so that a file is opened once."""
        starts = (self._offsets[numbers] - self._offsets[self._first_numbers[files]]).tolist()
        sizes = (self._offsets[numbers + 1] - self._offsets[numbers]).tolist()
        for file, rows in groupby(np.argsort(numbers).tolist(), key=files.item):
            path = self.summary.files[file].path
            with reporting_os_errors(path), path.open("rb", buffering=0) as stream:
                for row in rows:
                    stream.seek(starts[row])
                    yield row, stream.read(sizes[row])


def ensure_index(paths: Sequence[Path], folder: Path) -> tuple[RecordSummary, Path]:
    """Return the summary and the offsets file. One process builds them, and the others wait."""
    if not 1 <= len(paths) <= LIMIT_FILES:
        raise UserError(f"can read 1 to {LIMIT_FILES:,} TFRecord files, not {len(paths):,}")
    identities = [_identity(path) for path in paths]
    key = xxhash.xxh3_64_hexdigest(json.dumps([FORMAT_VERSION, identities]).encode())
    offsets_path = folder / f"tfrecords-{key}.offsets"
    total_bytes = sum(size for _, size, _ in identities)
    if summary := _load(paths, offsets_path):
        return summary, offsets_path
    with write_lock(offsets_path):
        summary = _load(paths, offsets_path) or _build(paths, offsets_path, total_bytes)
    return summary, offsets_path


def _identity(path: Path) -> tuple[str, int, int]:
    with reporting_os_errors(path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError("is a folder or a pipe, where a TFRecord file is needed", path)
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _build(paths: Sequence[Path], offsets_path: Path, total_bytes: int) -> RecordSummary:
    with atomic_file(offsets_path) as file, progress("Checking TFRecords") as show:
        end = count = 0
        file.write(bytes(OFFSET.itemsize))

        def append(records: list[bytes]) -> None:
            nonlocal end, count
            ends = end + np.cumsum([len(record) for record in records])
            file.write(ends.astype(OFFSET).tobytes())
            end, count = int(ends[-1]), count + len(records)
            show(end / max(total_bytes, end), f"{count:,} records")

        summary = check(paths, append)
    content = {
        "format_version": FORMAT_VERSION,
        "files": [asdict(file) | {"path": file.path.resolve()} for file in summary.files],
        "layout": asdict(summary.layout),
        "largest_segment_id": summary.largest_segment_id,
        "token_counts": summary.token_counts.tolist(),
    }
    write_json(offsets_path.with_suffix(".json"), content)
    return summary


def _load(paths: Sequence[Path], offsets_path: Path) -> RecordSummary | None:
    """Return None if the index is absent or damaged, since it can always be built again."""
    try:
        content = read_versioned_json(offsets_path.with_suffix(".json"), FORMAT_VERSION)
        files = tuple(
            RecordFile(path, file["records"], file["digest"])
            for path, file in zip(paths, content["files"], strict=True)
        )
        records = sum(file.records for file in files)
        if offsets_path.stat().st_size != (records + 1) * OFFSET.itemsize:
            return None
        counts = np.array(content["token_counts"], np.int64)
        layout = RecordLayout(**content["layout"])
        return RecordSummary(files, layout, content["largest_segment_id"], counts)
    except (UserError, OSError, KeyError, TypeError, ValueError):
        return None


def check(paths: Sequence[Path], on_records: Callable[[list[bytes]], None]) -> RecordSummary:
    """Decode every record, and pass each valid block of them to `on_records`, in order."""
    files, statistics = [], _RecordStatistics()
    layout: RecordLayout | None = None
    for path in paths:
        records, digest = 0, xxhash.xxh3_128()
        for block in _blocks(path):
            try:
                layout = layout or RecordLayout.of(block[0])
                statistics.add(decode_batch(block, layout))
            except BadRecord as error:
                raise error.at(path, records + error.row) from None
            records += len(block)
            digest.update(b"".join(block))
            on_records(block)
        files.append(RecordFile(path, records, digest.hexdigest()))
    if layout is None:
        others = ", nor do the other TFRecord files" if len(paths) > 1 else ""
        raise UserError(f"holds no records{others}", paths[0])
    layout = replace(layout, prediction_slots=statistics.prediction_slots)
    return RecordSummary(
        tuple(files), layout, statistics.largest_segment_id, statistics.token_counts
    )


class _RecordStatistics:
    def __init__(self) -> None:
        self.token_counts = np.zeros(0, np.int64)
        self.largest_segment_id = 0
        self.prediction_slots = 0

    def add(self, batch: PretrainingBatch) -> None:
        ids = 1 + int(max(batch.input_ids.max(), batch.masked_ids.max(initial=0)))
        if ids > len(self.token_counts):
            self.token_counts = np.pad(self.token_counts, (0, ids - len(self.token_counts)))
        np.add.at(self.token_counts, batch.original_tokens(), 1)
        self.largest_segment_id = max(self.largest_segment_id, int(batch.segment_ids.max()))
        self.prediction_slots = max(self.prediction_slots, batch.masked_ids.shape[1])


def _blocks(path: Path) -> Iterator[list[bytes]]:
    block, size = [], 0
    for record in read_records(path):
        block.append(record)
        size += len(record)
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block
