"""How many rows a second the DLRM's batch thread makes on one core.

    python benchmarks/dlrm_batch_speed.py

The rows have the shape of Criteo's, and are shuffled and read from a click store as a run does it.
CUDA's layout is timed on the CPU, with a copy into a reused buffer where a run would pin memory.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from dlrm_speed import convert, settings_for
from measuring import machine, rates

from forerun import ParallelContext
from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.batches import RowSet, hold_out
from forerun.distributed.placement import Placement
from forerun.tasks.dlrm import batches
from forerun.tasks.dlrm.placement import placement_of, table_specs

TARGET = 3e6
CUDA, CPU = "CUDA's layout", "the CPU's layout"


@cache
def staging_buffer(shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
    return torch.from_numpy(np.zeros(shape, dtype))


def staged(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return staging_buffer(array.shape, array.dtype).copy_(torch.from_numpy(array))


def collating(
    rows: RowSet, placement: Placement, size: int, steps: int, layout: str
) -> Callable[[], int]:
    order, context = rows.shuffled(size, 0, Cursor()), ParallelContext()
    as_on_cuda = {"to_device": staged, "transposes_on_host": lambda device: False}
    changes = as_on_cuda if layout == CUDA else {"to_device": batches.to_device}

    def run() -> int:
        with patch.multiple(batches, **changes):
            for _ in range(steps):
                batches.collate(rows.store, next(order)[0], placement, context)
        return steps * size

    run()
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="far more than a cache holds")
    parser.add_argument("--batch_size", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=60, help="in each turn")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keep the converted rows here")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        arguments.folder, size = arguments.folder or Path(scratch), arguments.batch_size
        store = convert(settings := settings_for(arguments), arguments.rows)
        placement = placement_of(settings, table_specs(store), size, 1, 1 << 40)
        rows = hold_out(store, len(store) // 10, seed=0)[0]
        work = {
            layout: collating(rows, placement, size, arguments.steps, layout)
            for layout in (CUDA, CPU)
        }
        measured = rates(work, arguments.rounds)
    print(f"{machine()}; {len(store):,} rows, {size:,} in a batch")
    for layout, values in measured.items():
        median, low, high = (each(values) / 1e6 for each in (statistics.median, min, max))
        print(f"{layout}: {median:.2f}M rows/s ({low:.2f} to {high:.2f})")
    is_met = statistics.median(measured[CUDA]) >= TARGET
    print(f"at least {TARGET:,.0f} on {CUDA}: {'met' if is_met else 'MISSED'}")
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
