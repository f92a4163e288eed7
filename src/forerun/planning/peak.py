"""The peak FLOP/s of the device at hand, of which a run's MFU is a share."""

from functools import cache
from typing import Any, NamedTuple

import torch

from forerun.distributed.context import ParallelContext
from forerun.planning.hardware import GPUS, gpu_named
from forerun.training import hardware

_LONG_ENOUGH_SECONDS, _TIMINGS = 4e-3, 5
_SIDES = [1 << power for power in range(8, 14)]


class Peak(NamedTuple):
    flops_per_second: float
    source: str


def utilization(
    flops_per_second: float | None, precision: str, context: ParallelContext
) -> dict[str, Any]:
    """Return a summary's keys on MFU, given the model FLOP/s of all ranks. This is a collective."""
    peak = device_peak(context.device, precision) if flops_per_second else None
    unknown = {"mfu": None, "peak_flops_per_second": None, "peak_source": None}
    if not (peak and flops_per_second):
        return unknown
    rates, sources = zip(*context.comm.gather(list(peak)), strict=True)
    if flops_per_second > sum(rates):
        return unknown  # Other work on the machine slowed the multiplies that were timed.
    return {
        "mfu": flops_per_second / sum(rates),
        "peak_flops_per_second": sum(rates),
        "peak_source": sources[0],
    }


def device_peak(device: torch.device, precision: str) -> Peak | None:
    """Take a known GPU's data sheet, and time any other device. XLA runs lazily and so cannot be
    timed like this."""
    if device.type == "xla":
        return None
    name = gpu_named(hardware.device_name(device)) if device.type == "cuda" else None
    if name and precision in ("fp32", "fp16", GPUS[name].precision):
        sheet = GPUS[name]
        teraflops = sheet.fp32_teraflops if precision == "fp32" else sheet.teraflops
        return Peak(1e12 * teraflops, f"the {sheet.name} data sheet for {precision}")
    rate = _matmul_flops_per_second(device, precision, torch.get_num_threads())
    return Peak(rate, f"a timed {precision} matrix multiply")


@cache
def _matmul_flops_per_second(device: torch.device, precision: str, threads: int) -> float:
    """Return the best rate of square multiplies that grow until the calls' overhead is small.
    `threads` is here to key the cache."""
    best = 0.0
    for side in _SIDES:
        matrix = torch.ones(side, side, dtype=hardware.DTYPES[precision], device=device)
        seconds = []
        for _ in range(_TIMINGS):
            started = hardware.now(device)
            with hardware.tf32_matmuls(enabled=precision == "tf32"):
                torch.mm(matrix, matrix)
            seconds.append(hardware.now(device) - started)
        best = max(best, 2 * side**3 / min(seconds))
        if min(seconds) > _LONG_ENOUGH_SECONDS:
            break
    return best
