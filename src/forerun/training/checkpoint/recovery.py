"""Going back to the checkpoint before, when a run's newest is damaged."""

import logging
import os
import socket
from itertools import count
from pathlib import Path

from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.errors import UserError
from forerun.training.checkpoint.manager import Survey, survey
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def newest_whole_checkpoint(run: RunFolder, comm: HostCommunicator, *, holds: bool) -> Path | None:
    """For the rank that `holds` a disk's folder, that disk's. Newer ones there are set aside."""
    found = comm.run_and_sync(lambda: survey(run.path), here=holds) or Survey(None, {})
    view = bool(found.newest_whole), run.is_finished, bool(found.damaged)
    any_whole, any_finished, any_damaged = map(any, zip(*comm.gather(view), strict=True))
    # People thin out a finished run's checkpoints, and nothing is trained from those.
    if any_damaged and not any_finished:
        news = comm.run_and_sync(lambda: _set_aside(found) if any_whole else _refuse(found, run))
        for rank, (host, lines) in enumerate(comm.gather([socket.gethostname(), news])):
            for line in lines:
                logger.warning("%s%s", f"on {host}, " * bool(rank), line)
    return found.newest_whole


def _set_aside(found: Survey) -> list[str]:
    """Under a name that is never resumed from, written to or cleared away."""
    news = []
    for checkpoint, error in found.damaged.items():
        places = (checkpoint.with_suffix(".damaged" + f"-{n}" * (n > 1)) for n in count(1))
        place = checkpoint.rename(next(each for each in places if not os.path.lexists(each)))
        news.append(f"{error}. That checkpoint is kept as {place.name}, and another is used")
    return news


def _refuse(found: Survey, run: RunFolder) -> None:
    """Starting afresh is for the user to decide."""
    for error in found.damaged.values():
        way = f"Restore it, or move {run.checkpoints} away to start afresh"
        raise UserError(f"{error.cause}, and no other checkpoint is whole. {way}", error.path)
