"""Which ranks see the same folder, and copying files to those that do not."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

from forerun.distributed.host_collectives import HostCommunicator, TransferAborted
from forerun.files.atomic import atomic_file, atomic_folder, remove_folder
from forerun.files.errors import UserError

_CHUNK_BYTES = 1 << 23

Listing = dict[str, list[int]]
"""A listing maps the relative paths of an entry's files to their size and mtime in seconds."""


@dataclass(frozen=True)
class FileSystemGroups:
    """The ranks in groups, each of which sees one copy of a folder. Ranks and groups ascend."""

    groups: tuple[tuple[int, ...], ...] = ((0,),)

    @classmethod
    def find(cls, comm: HostCommunicator, folder: Path | None) -> Self:
        """Find the groups through marker files, since paths and host names cannot tell. A rank
        that gives no folder is in no group."""
        if comm.size == 1:
            return cls() if folder else cls(())
        left = [rank for rank, has_folder in enumerate(comm.gather(bool(folder))) if has_folder]
        groups: dict[int, list[int]] = {}
        # Mostly all see the first rank's marker, and a shared file system is spared thousands more.
        for writers in (slice(1), slice(None)):
            if left:
                seen = _first_visible(comm, folder if comm.rank in left else None, left[writers])
                for rank, leader in enumerate(seen):
                    if leader is not None:
                        groups.setdefault(leader, []).append(rank)
                left = [rank for rank in left if seen[rank] is None]
        return cls(tuple(map(tuple, groups.values())))

    @property
    def leaders(self) -> list[int]:
        return [group[0] for group in self.groups]


def _first_visible(
    comm: HostCommunicator, folder: Path | None, writers: Sequence[int]
) -> list[int | None]:
    """Each of `writers` leaves a marker file. Return for each rank the first writer it sees."""
    token = comm.gather(os.urandom(4).hex())[0]
    markers = {rank: folder / f".rank-{rank}.{token}.partial" for rank in writers if folder}
    marker = markers.get(comm.rank)

    def write_marker() -> None:
        if marker:
            if marker.parent.exists() and not marker.parent.is_dir():
                raise UserError("is a file, where a folder is needed", marker.parent)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    try:
        comm.run_and_sync(write_marker)
        return comm.gather(next((rank for rank, path in markers.items() if path.exists()), None))
    finally:
        if marker and marker.exists():
            marker.unlink()


def copy_entries(
    comm: HostCommunicator,
    folder: Path | None,
    entries: Sequence[str],
    *,
    source: int = 0,
    owner: str = "",
) -> None:
    """Make these files and folders, below each rank's own `folder`, the same as rank `source`'s.

    Each is replaced as a whole and in order, and only where size or time differs. With `owner`,
    the name of a file that marks a folder as forerun's, nothing is replaced where it is absent.
    """
    if comm.size == 1:
        return
    wanted: dict[str, Listing] = comm.gather(
        {entry: _listing(folder, entry) for entry in entries}
        if folder and comm.rank == source
        else None
    )[source]
    names = [name for entry, files in wanted.items() for name in (entry, *files)]
    if wanted.keys() != {*entries} or any(map(_escapes_folder, names)):
        raise UserError(f"rank {source} offers files that do not belong in this folder", folder)
    stale = [
        entry for entry, files in wanted.items() if folder and files != _listing(folder, entry)
    ]
    all_stale = set().union(*comm.gather(stale))
    if not all_stale:
        return
    leaders = FileSystemGroups.find(comm, folder if stale else None).leaders
    # A network file system may be slow to show a new file, which must not be copied onto itself.
    beside_source = _first_visible(comm, folder, leaders)[source]
    chain = [source, *(rank for rank in leaders if rank != beside_source)]
    in_the_way = [folder / entry for entry in stale if folder and owner and _listing(folder, entry)]
    comm.run_and_sync(lambda: _make_room(in_the_way, owner), here=comm.rank in chain[1:])

    def relay_all() -> None:
        assert folder
        moved = {entry: files for entry, files in wanted.items() if entry in all_stale}
        names = [name for files in moved.values() for name in files]
        chunks = _relay_chunks(comm, chain, folder, names)
        try:
            for entry, files in moved.items():
                _write_entry(chunks, folder, entry, files, is_stale=entry in stale)
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                deque(chunks, maxlen=0)  # A full disk here must not leave the others waiting.

    comm.run_and_sync(relay_all, here=comm.rank in chain and len(chain) > 1)


def broadcast_prepared(
    comm: HostCommunicator,
    folder: Path,
    spare: Path,
    entries: Sequence[str],
    manifest: str,
    identity: Callable[[Path], str],
) -> Path:
    """Copy what rank 0 prepared in `folder` to every node, and return where this rank finds it.
    `manifest` is the last entry. If a user prepared something else there, `spare` is used."""
    found = None
    with suppress(UserError):  # There is none, or a copy was cut short.
        found = identity(folder)
    is_other = found not in (None, comm.gather(found)[0])
    target = spare if is_other else folder
    has_it = comm.rank > 0 and found is not None and not is_other
    copy_entries(comm, None if has_it else target, entries, owner=manifest)
    return target


def _escapes_folder(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts


def _listing(folder: Path, entry: str) -> Listing:
    path = folder / entry
    files = filter(Path.is_file, [path, *sorted(path.rglob("[!.]*"))])
    statuses = {file.relative_to(folder).as_posix(): file.stat() for file in files}
    return {name: [stat.st_size, int(stat.st_mtime)] for name, stat in statuses.items()}


def _make_room(in_the_way: Sequence[Path], owner: str) -> None:
    """Remove all first, so that a copy which is cut short leaves no mix of old and new."""
    if in_the_way and not in_the_way[0].with_name(owner).exists():
        raise UserError("was not written by forerun, and is in the way", in_the_way[0])
    for path in in_the_way:
        remove_folder(path)


def _relay_chunks(
    comm: HostCommunicator, chain: Sequence[int], folder: Path, names: Sequence[str]
) -> Iterator[bytes | memoryview]:
    """Yield the files' chunks, with an empty one after each file. Each node forwards a chunk as
    it arrives, so many nodes take little longer than one."""
    place = chain.index(comm.rank)
    onward = chain[place + 1 : place + 2]
    try:
        for name in names:
            for chunk in _received(comm, chain[place - 1]) if place else _read(folder / name):
                for rank in onward:
                    comm.send(chunk, rank)
                yield chunk
    except (OSError, TransferAborted):
        for rank in onward:
            comm.abort_transfer(rank)
        raise


def _write_entry(
    chunks: Iterator[bytes | memoryview],
    folder: Path,
    entry: str,
    files: Listing,
    *,
    is_stale: bool,
) -> None:
    with ExitStack() as stack:
        is_folder = is_stale and files and entry not in files
        root = stack.enter_context(atomic_folder(folder / entry)) if is_folder else folder / entry
        for name, (_, time) in files.items():
            path, content = root / Path(name).relative_to(entry), takewhile(len, chunks)
            if is_stale:
                with atomic_file(path) as file:
                    file.writelines(content)
                os.utime(path, (time, time))
            deque(content, maxlen=0)
    if is_stale and not files:
        remove_folder(folder / entry)


def _read(path: Path) -> Iterator[bytes | memoryview]:
    """Yield a file's chunks and then an empty one, as `_received` does."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
    yield b""


def _received(comm: HostCommunicator, sender: int) -> Iterator[bytes | memoryview]:
    while len(chunk := comm.receive(sender)):
        yield chunk
    yield b""
