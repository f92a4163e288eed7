"""The tables of integer rows that DeepSpeed's data analyzer writes, as NAME.idx and NAME.bin."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.files.errors import UserError

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<u2", "<u4", "<u8"), 1))


@dataclass(frozen=True)
class IndexedRows:
    values: NDArray[Any]
    """The rows lie end to end in a memory-mapped array."""
    lengths: NDArray[np.int64]


def table_files(name: str) -> tuple[Path, Path]:
    """Return the paths of the index and the values. The name of either serves as the table's."""
    stem = name[:-4] if name.endswith((".idx", ".bin")) else name
    return Path(f"{stem}.idx").expanduser(), Path(f"{stem}.bin").expanduser()


def read_indexed_rows(name: str) -> IndexedRows:
    """Nothing is read that the files' sizes do not bear out."""
    index_file, values_file = table_files(name)
    for path in (index_file, values_file):
        if not path.is_file():
            raise UserError("no such file; the analyzer writes a .idx and a .bin", path)
    with index_file.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise UserError("is not an index of DeepSpeed's data analyzer", index_file)
        _, version, code, rows, marks = _HEADER.unpack(header)
        if version != _VERSION or code not in _TYPES:
            cause = f"has version {version} and element type {code}; only 1, with 1 to 8, is known"
            raise UserError(cause, index_file)
        if index_file.stat().st_size < _HEADER.size + 12 * rows + 8 * marks:
            raise UserError(f"is cut short: it should list {rows:,} rows", index_file)
        lengths = np.fromfile(file, "<i4", rows).astype(np.int64)
        offsets = np.fromfile(file, "<i8", rows)

    dtype = np.dtype(_TYPES[code])
    if (lengths < 0).any() or (offsets != (lengths.cumsum() - lengths) * dtype.itemsize).any():
        raise UserError("is damaged: its rows do not lie end to end", index_file)
    expected = int(lengths.sum()) * dtype.itemsize
    if values_file.stat().st_size != expected:
        raise UserError(f"is not the {expected:,} bytes that its index describes", values_file)
    values = np.memmap(values_file, dtype, "r") if expected else np.empty(0, dtype)
    return IndexedRows(np.asarray(values), lengths)
