"""Replicating a run when its nodes may not share a file system.

Each disk that the ranks see has a folder for the run. Two of them get every log and checkpoint,
so that either can be lost; and a run starts by bringing the newest to all.
"""

import logging
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from forerun.cluster.reservation import ask_launcher_to_reserve
from forerun.distributed.file_sync import FileSystemGroups, copy_entries
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.training.checkpoint.manager import read_state
from forerun.training.checkpoint.recovery import recover_checkpoint
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

REPLICAS = 2
_LOCAL_FILE_SYSTEMS = re.compile(
    "ext[234]|xfs|btrfs|zfs|f2fs|overlay|tmpfs|apfs|ntfs", re.IGNORECASE
)


@dataclass(frozen=True)
class RunStorage:
    run: RunFolder
    """Its `writes` is true on the first rank of each of `groups`."""
    groups: tuple[tuple[int, ...], ...] = ((0,),)
    """The ranks that see each disk with a replica of the run."""
    has_lock: bool = True
    """Whether this rank has locked the folder on its disk, which need not have a replica."""


@contextmanager
def open_run_dir(path: Path, comm: HostCommunicator) -> Iterator[RunStorage]:
    """Lock the run's folder on every disk, and bring the newest intact checkpoint to each."""
    disks = FileSystemGroups.find(comm, path)
    hosts = comm.gather(socket.gethostname())
    first, *others = disks.groups
    groups = first, *sorted(others, key=lambda group: hosts[group[0]] == hosts[0])[: REPLICAS - 1]
    run = RunFolder(path, writes=any(comm.rank == group[0] for group in groups))
    with ExitStack() as stack:
        has_lock = comm.rank in disks.leaders
        comm.run_and_sync(lambda: stack.enter_context(run.locked()), here=has_lock)
        ask_launcher_to_reserve(path)
        newest = recover_checkpoint(run, comm, has_lock=has_lock)
        if len(disks.groups) > 1:
            _sync_replicas(run, comm, newest)
        yield RunStorage(run, groups, has_lock)


def _sync_replicas(run: RunFolder, comm: HostCommunicator, newest: Path | None) -> None:
    state = comm.run_and_sync(lambda: read_state(newest) if newest else None) or TrainingState()
    digest = file_digest(run.manifest_file) if newest or run.model.exists() else None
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
    files = run.manifest_file, run.clock_file, run.metrics_file, run.evaluations_file
    copy_entries(comm, run.path, [file.name for file in (*files, run.attempts_file)], source=source)
    for checkpoint in map(run.checkpoint, filter(None, (best_steps[source], steps[source]))):
        takes_part = comm.rank == source or not checkpoint.exists()
        copy_entries(
            comm, run.checkpoints if takes_part else None, [checkpoint.name], source=source
        )


def share_checkpoint(
    checkpoint: Path, run: RunFolder, comm: HostCommunicator, *, is_own: bool
) -> Path:
    """Return where this rank finds rank 0's `checkpoint`. A run's own is on every disk already.
    A parent's is copied to the nodes that do not see it."""
    if is_own:
        return run.checkpoints / checkpoint.name
    is_visible = checkpoint.is_dir()
    folder = checkpoint.parent if is_visible else run.stores / "parent"
    copy_entries(comm, folder if comm.rank == 0 or not is_visible else None, [checkpoint.name])
    return folder / checkpoint.name


def log_replication(storage: RunStorage, comm: HostCommunicator) -> None:
    """Say whether the checkpoints would survive the loss of a node."""
    if comm.size == 1:
        return
    views = comm.gather([socket.gethostname(), _is_local(storage.run.path)])
    replica_hosts = [views[group[0]][0] for group in storage.groups]
    owners = [host for host, is_local in views if is_local]
    if len(replica_hosts) > 1:
        places = [
            f"{host} (rank {each[0]})"
            for host, each in zip(replica_hosts, storage.groups, strict=True)
        ]
        caveat = " If those are one machine, they would not survive its loss."
        logger.info(
            "The nodes share no folder, so checkpoints go to both %s.%s",
            " and ".join(places),
            caveat if len(set(replica_hosts)) == 1 else "",
        )
    elif owners:
        logger.log(
            logging.WARNING if len({host for host, _ in views}) > 1 else logging.INFO,
            "%s is on a disk of %s alone, so the checkpoints would not survive that node's loss.",
            storage.run.path,
            owners[0],
        )


def _is_local(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(True) if path.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return innermost is None or bool(_LOCAL_FILE_SYSTEMS.fullmatch(innermost.fstype))
