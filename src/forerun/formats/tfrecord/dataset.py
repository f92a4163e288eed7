"""Pre-training examples by number, from any amount of TFRecord files."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.files.errors import from_os_error
from forerun.formats.tfrecord.framing import BadRecord, is_intact
from forerun.formats.tfrecord.index import OFFSET, ensure_index
from forerun.formats.tfrecord.pretraining import PretrainingBatch, decode_batch


class PretrainingRecords:
    """The records of `paths`, numbered from 0 through the files in the order given.

    The first use of a set of files checks every record and leaves an index in `index_folder`.
    No data file stays open between reads, so threads can share the object.
    """

    def __init__(self, paths: Sequence[Path], index_folder: Path) -> None:
        self.summary, self._offsets_path = ensure_index(paths, index_folder)
        self._first_numbers = np.cumsum([0, *(file.records for file in self.summary.files)])

    def __len__(self) -> int:
        return int(self._first_numbers[-1])

    def read(self, record_numbers: Sequence[int] | NDArray[np.integer[Any]]) -> PretrainingBatch:
        """A row for each number, in the order given."""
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
        try:
            return np.asarray(np.memmap(self._offsets_path, OFFSET, mode="r"))
        except OSError as error:
            raise from_os_error(error, self._offsets_path) from error

    def _fetch(
        self, numbers: NDArray[np.int64], files: NDArray[np.intp]
    ) -> Iterator[tuple[int, bytes]]:
        """Each row with its record, in the order on disk, so that a file is opened once."""
        starts = (self._offsets[numbers] - self._offsets[self._first_numbers[files]]).tolist()
        sizes = (self._offsets[numbers + 1] - self._offsets[numbers]).tolist()
        for file, rows in groupby(np.argsort(numbers).tolist(), key=files.item):
            path = self.summary.files[file].path
            try:
                with path.open("rb", buffering=0) as stream:
                    for row in rows:
                        stream.seek(starts[row])
                        yield row, stream.read(sizes[row])
            except OSError as error:
                raise from_os_error(error, path) from error
