"""A checkpoint's variables: an index that describes them, and shards of raw bytes."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from forerun.files.errors import UserError, reporting_os_errors, suggestion
from forerun.formats.protobuf import Field, message_classes
from forerun.formats.tensorflow import masked_crc
from forerun.formats.tf_checkpoint.table import read_table

_MESSAGES = message_classes(
    {
        "Header": [Field(1, "shards", "int32"), Field(2, "big_endian", "bool")],
        "Entry": [
            Field(1, "dtype", "int32"),
            Field(2, "shape", "Shape"),
            Field(3, "shard", "int32"),
            Field(4, "offset", "int64"),
            Field(5, "size", "int64"),
            Field(6, "checksum", "fixed32"),
            Field(7, "slices", "bytes", repeated=True),
        ],
        "Shape": [Field(2, "dimensions", "Dimension", repeated=True)],
        "Dimension": [Field(1, "size", "int64")],
    }
)
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    19: "float16",
}
_SLICE_KEY_START = b"\0"


@dataclass(frozen=True)
class Variable:
    dtype: str | None  # This is None for what is not a plain number, such as a string.
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    is_partitioned: bool


class TFCheckpoint:
    """Opening a checkpoint reads only its index; `read` fetches a variable."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self._index_path = Path(f"{prefix}.index")
        table = read_table(self._index_path)
        try:
            header = _MESSAGES["Header"].FromString(table.pop(b"", b""))
            self.variables = {
                key.decode(): _variable(value)
                for key, value in table.items()
                if not key.startswith(_SLICE_KEY_START)
            }
        except (DecodeError, UnicodeDecodeError):
            raise self._error("is damaged: an entry does not describe a variable") from None
        if header.shards < 1:
            raise self._error("has no header, so it is not the index of a TensorFlow checkpoint")
        if header.big_endian:
            raise self._error("is big-endian, and only little-endian checkpoints can be read")
        self._shards: int = header.shards

    def read(self, name: str) -> NDArray[Any]:
        """Return a new, writable array. numpy has no bfloat16, so that is widened to float32."""
        variable = self.variables.get(name)
        if variable is None:
            raise self._error(f"has no variable {name}{suggestion(name, self.variables)}")
        if variable.is_partitioned:
            raise self._error(f"{name} is partitioned; save it as one variable first")
        if variable.dtype is None:
            raise self._error(f"{name} does not hold plain numbers")
        is_bfloat16 = variable.dtype == "bfloat16"
        stored = np.dtype("uint16" if is_bfloat16 else variable.dtype).newbyteorder("<")
        if (
            min(variable.offset, variable.shard, *variable.shape) < 0
            or variable.shard >= self._shards
            or variable.size != math.prod(variable.shape) * stored.itemsize
        ):
            raise self._error(f"is damaged: the shape, size or place of {name} is impossible")
        values = np.frombuffer(self._read_bytes(name, variable), stored)
        values = (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values.copy()
        try:
            return values.reshape(variable.shape)
        except ValueError:
            raise self._error(f"is damaged: no array has the shape of {name}") from None

    def _read_bytes(self, name: str, variable: Variable) -> bytes:
        path = Path(f"{self.prefix}.data-{variable.shard:05}-of-{self._shards:05}")
        with reporting_os_errors(path), path.open("rb") as file:
            if variable.offset + variable.size > os.fstat(file.fileno()).st_size:
                raise UserError(f"is cut off: it ends before {name} does", path)
            file.seek(variable.offset)
            data = file.read(variable.size)
        if masked_crc(data) != variable.checksum:
            cause = f"the checksum of {name} does not match: damaged, or of another checkpoint"
            raise UserError(cause, path)
        return data

    def _error(self, cause: str) -> UserError:
        return UserError(cause, self._index_path)


def _variable(encoded: bytes) -> Variable:
    entry = _MESSAGES["Entry"].FromString(encoded)
    return Variable(
        dtype=_DTYPES.get(entry.dtype),
        shape=tuple(dimension.size for dimension in entry.shape.dimensions),
        shard=entry.shard,
        offset=entry.offset,
        size=entry.size,
        checksum=entry.checksum,
        is_partitioned=bool(entry.slices),
    )
