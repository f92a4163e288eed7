"""This process's cores, address space, GPUs and launcher, found without importing torch."""

import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS: list[int] = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
REPORT_FILE_VARIABLE = "FORERUN_REPORT_FILE"  # A worker writes why it failed to this file.


def has_launcher() -> bool:
    """Return whether forerun's own launcher started this process."""
    return REPORT_FILE_VARIABLE in os.environ


def core_ids() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores(*, physical: bool = True) -> int:
    """Count the cores within this process's binding and its container's quota."""
    try:
        import loky
    except ImportError:  # `make gpu` runs with whatever interpreter a GPU machine has.
        return len(core_ids())
    return int(loky.cpu_count(only_physical_cores=physical))


class AddressSpace(NamedTuple):
    """The limit of `ulimit -v`, and what is left of it, in bytes."""

    limit: int
    free: int

    def __str__(self) -> str:
        return f"`ulimit -v` allows {self.limit / 1e6:,.0f} MB, with {self.free / 1e6:,.0f} MB left"


def limited_address_space() -> AddressSpace | None:
    if sys.platform != "linux":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return AddressSpace(limit, limit - pages * resource.getpagesize())


def visible_gpus() -> int:
    """Count the GPUs through NVIDIA's driver, so that CUDA_VISIBLE_DEVICES applies."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
