"""Going back to the checkpoint before, when a run's newest is damaged."""

import logging
import os
import socket
from itertools import count
from pathlib import Path

from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.errors import UserError
from forerun.training.checkpoint.manager import CheckpointScan, scan_checkpoints
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def recover_checkpoint(run: RunFolder, comm: HostCommunicator, *, has_lock: bool) -> Path | None:
    """Return the newest intact checkpoint on the disk that this rank has locked, if any.
    Damaged ones that are newer are set aside."""
    found = comm.run_and_sync(lambda: scan_checkpoints(run.path), here=has_lock) or CheckpointScan(
        None, {}
    )
    view = bool(found.newest_intact), run.is_finished, bool(found.damaged)
    any_intact, any_finished, any_damaged = map(any, zip(*comm.gather(view), strict=True))
    # People thin out a finished run's checkpoints, and nothing is trained from those.
    if any_damaged and not any_finished:
        messages = comm.run_and_sync(
            lambda: _set_aside(found) if any_intact else _refuse(found, run)
        )
        for rank, (host, lines) in enumerate(comm.gather([socket.gethostname(), messages])):
            for line in lines:
                logger.warning("%s%s", f"on {host}, " if rank else "", line)
    return found.newest_intact


def _set_aside(found: CheckpointScan) -> list[str]:
    """Rename the damaged checkpoints, so that they are never resumed from or deleted."""
    messages = []
    for checkpoint, error in found.damaged.items():
        places = (
            checkpoint.with_suffix(f".damaged-{n}" if n > 1 else ".damaged") for n in count(1)
        )
        place = checkpoint.rename(next(each for each in places if not os.path.lexists(each)))
        messages.append(f"{error}. That checkpoint is kept as {place.name}, and another is used")
    return messages


def _refuse(found: CheckpointScan, run: RunFolder) -> None:
    """Starting afresh is for the user to decide."""
    for error in found.damaged.values():
        hint = f"Restore it, or move {run.checkpoints} away to start afresh"
        raise UserError(f"{error.cause}, and no other checkpoint is whole. {hint}", error.path)
