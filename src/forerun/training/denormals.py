"""Flushing denormal floats, those below 1e-38, to zero.

Sharp attention and dead units make such floats, and Intel's processors take a hundred times as long
over each. Late in a run, that can slow a whole step severalfold.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_ENVIRONMENT_BYTES = 64  # This is more than a fenv_t takes.


@contextmanager
def flushed_to_zero() -> Iterator[None]:
    was_on = sys.float_info.min / 2 == 0
    _set(True)
    try:
        yield
    finally:
        _set(was_on)


def _set(flush: bool) -> None:
    """torch sets the flag only on the calling thread, so copy it to the OpenMP threads."""
    torch.set_flush_denormal(flush)
    if sys.platform == "linux" and hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        process.fegetenv(environment)
        process.GOMP_parallel(process.fesetenv, environment, torch.get_num_threads(), 0)
