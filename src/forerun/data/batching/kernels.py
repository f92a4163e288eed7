"""Loops over tokens, compiled by numba. They run without the GIL, beside the training step."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    try:
        return cast(Function, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:  # there is no writable folder to keep the compiled code in
        return cast(Function, numba.njit(function, nogil=True))
