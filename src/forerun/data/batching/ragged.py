"""Ragged arrays, whose rows lie end to end without padding, and compiled loops over them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])


def offsets_of(lengths: Ints) -> Ints:
    """Return where each row starts and where the last one ends, as `[rows + 1]`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints | int, lengths: Ints) -> Ints:
    """Concatenate `range(start, start + length)` over the rows."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def padded(values: NDArray[Any], lengths: Ints, width: int, padding: int = 0) -> NDArray[Any]:
    """Turn a ragged array into a padded one of the shape `[rows, width]`."""
    rows = np.full((len(lengths), width), padding, values.dtype)
    rows[np.arange(width) < lengths[:, np.newaxis]] = values
    return rows


def kernel(function: Function) -> Function:
    """Compile a loop with numba. It runs without the GIL, and so beside the training step."""
    import numba  # It is slow to import, and some users of this module compile nothing.

    try:
        return cast(Function, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:  # there is no writable folder to keep the compiled code in
        return cast(Function, numba.njit(function, nogil=True))
