"""Where a run is kept when its nodes may not share a file system.

Each disk that the ranks see has a folder for the run. Two of them get every log and checkpoint,
so that either can be lost; and a run starts by bringing the newest to all.
"""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from forerun.distributed.file_sync import FileSystemGroups, copy_entries
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.training.checkpoint.manager import read_state
from forerun.training.checkpoint.recovery import newest_whole_checkpoint
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

COPIES = 2
_LOCAL_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs", "apfs", "ntfs")
}


@dataclass(frozen=True)
class RunStorage:
    run: RunFolder
    """It writes only on the first rank of each of `groups`."""
    groups: tuple[tuple[int, ...], ...] = ((0,),)
    """For each disk that keeps the run, the ranks that see it."""
    holds: bool = True
    """Whether this rank holds the folder for its disk, be that a keeping one or not."""


@contextmanager
def open_run_dir(path: Path, comm: HostCommunicator) -> Iterator[RunStorage]:
    """Hold the run's folder on every disk, with the same newest whole checkpoint in each."""
    disks = FileSystemGroups.find(comm, path)
    hosts = comm.gather(socket.gethostname())
    first, *others = disks.groups
    groups = first, *sorted(others, key=lambda group: hosts[group[0]] == hosts[0])[: COPIES - 1]
    run = RunFolder(path, writes=any(comm.rank == group[0] for group in groups))
    with ExitStack() as stack:
        holds = comm.rank in disks.leaders
        comm.run_and_sync(lambda: stack.enter_context(run.held()), here=holds)
        newest = newest_whole_checkpoint(run, comm, holds=holds)
        if len(disks.groups) > 1:
            _level(run, comm, newest)
        yield RunStorage(run, groups, holds)


def _level(run: RunFolder, comm: HostCommunicator, newest: Path | None) -> None:
    state = comm.run_and_sync(lambda: read_state(newest) if newest else None) or TrainingState()
    digest = file_digest(run.record_file) if newest or run.model.exists() else None
    view = state.step, state.best_step, digest, socket.gethostname()
    steps, best_steps, digests, hosts = zip(*comm.gather(view), strict=True)
    source = steps.index(max(steps))
    for digest, host in zip(digests, hosts, strict=True):
        if digest not in (None, digests[source]):
            cause = f"holds one run on {hosts[source]} and another on {host}; move one of them away"
            raise UserError(cause, run.path)
    if not steps[source]:
        return
    if source:
        logger.info("The newest checkpoint, of step %d, is on %s.", steps[source], hosts[source])
    files = run.record_file, run.clock_file, run.metrics_file, run.evaluations_file
    copy_entries(comm, run.path, [file.name for file in (*files, run.attempts_file)], source=source)
    for checkpoint in map(run.checkpoint, filter(None, (best_steps[source], steps[source]))):
        takes_part = comm.rank == source or not checkpoint.exists()
        copy_entries(
            comm, run.checkpoints if takes_part else None, [checkpoint.name], source=source
        )


def log_replication(storage: RunStorage, comm: HostCommunicator) -> None:
    """Whether the checkpoints outlive any one node."""
    if comm.size == 1:
        return
    views = comm.gather([socket.gethostname(), _is_local(storage.run.path)])
    keepers = [views[group[0]][0] for group in storage.groups]
    owners = [host for host, is_local in views if is_local]
    if len(keepers) > 1:
        places = [
            f"{host} (rank {each[0]})" for host, each in zip(keepers, storage.groups, strict=True)
        ]
        caveat = " If those are one machine, they would not survive its loss."
        logger.info(
            "The nodes share no folder, so checkpoints go to both %s and %s.%s",
            *(*places, caveat * (len(set(keepers)) == 1)),
        )
    elif owners:
        logger.log(
            logging.WARNING if len({host for host, _ in views}) > 1 else logging.INFO,
            "%s is on a disk of %s alone, so the checkpoints would not survive that node's loss.",
            *(storage.run.path, owners[0]),
        )


def _is_local(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(True) if path.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return innermost is None or innermost.fstype.lower() in _LOCAL_FILE_SYSTEMS
