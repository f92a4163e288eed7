"""Arrays that are mapped from files with no header."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from forerun.files.atomic import atomic_file
from forerun.files.errors import UserError


def cached_array(
    path: Path, build: Callable[[], Iterable[NDArray[np.int64]]], *, writable: bool = True
) -> NDArray[np.int64]:
    """Memory-map `path`, first writing it from the parts that `build` gives if it is missing."""
    if not path.is_file():
        with atomic_file(path) if writable else tempfile.TemporaryFile() as file:
            file.writelines(part.astype("<i8").tobytes() for part in build())
            if not writable:
                file.flush()
                return np.asarray(np.memmap(file, "<i8", "r"))
    return np.asarray(np.memmap(path, "<i8", "r"))


def map_array(path: Path, dtype: DTypeLike, length: int, remedy: str) -> NDArray[Any]:
    expected = length * np.dtype(dtype).itemsize
    if not path.is_file() or path.stat().st_size != expected:
        raise UserError(f"is missing or not {expected:,} bytes long; {remedy}", path)
    # A plain array indexes faster, and an empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, "r")) if length else np.empty(0, dtype)
