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
"""An entry's files by their relative paths, each with its size and its time in seconds."""


@dataclass(frozen=True)
class FileSystemGroups:
    """The ranks in groups, each of which sees one copy of a folder. Ranks and groups ascend."""

    groups: tuple[tuple[int, ...], ...] = ((0,),)

    @classmethod
    def find(cls, comm: HostCommunicator, folder: Path | None) -> Self:
        """By leaving marks there, since paths and host names cannot tell. A rank that gives no
        folder is in no group."""
        if comm.size == 1:
            return cls() if folder else cls(())
        left = [rank for rank, has_folder in enumerate(comm.gather(bool(folder))) if has_folder]
        leaders: list[int | None] = [None] * comm.size
        # Mostly all see the first one's mark, and a shared file system is spared thousands more.
        for markers in (slice(1), slice(None)):
            if left:
                marks = _MarkerFiles(folder if comm.rank in left else None, _token(comm))
                seen = marks.lowest_seen(comm, left[markers])
                leaders = [
                    old if new is None else new for old, new in zip(leaders, seen, strict=True)
                ]
                left = [rank for rank in left if leaders[rank] is None]
        groups: dict[int, list[int]] = {}
        for rank, first in enumerate(leaders):
            if first is not None:
                groups.setdefault(first, []).append(rank)
        return cls(tuple(map(tuple, groups.values())))

    @property
    def leaders(self) -> list[int]:
        return [group[0] for group in self.groups]


def _token(comm: HostCommunicator) -> str:
    return str(comm.gather(os.urandom(4).hex())[0])


@dataclass(frozen=True)
class _MarkerFiles:
    folder: Path | None
    token: str

    def lowest_seen(self, comm: HostCommunicator, markers: Sequence[int]) -> list[int | None]:
        """For each rank, the first of `markers` whose mark it can see."""
        own = self._path(comm.rank) if comm.rank in markers else None
        try:
            comm.run_and_sync(lambda: self._leave(own))
            seen = (each for each in markers if (path := self._path(each)) and path.exists())
            return comm.gather(next(seen, None))
        finally:
            if own and own.exists():
                own.unlink()

    def _path(self, rank: int) -> Path | None:
        return self.folder and self.folder / f".rank-{rank}.{self.token}.partial"

    def _leave(self, mark: Path | None) -> None:
        if mark is None:
            return
        if mark.parent.exists() and not mark.parent.is_dir():
            raise UserError("is a file, where a folder is needed", mark.parent)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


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
    if wanted.keys() != {*entries} or any(map(_leads_out, names)):
        raise UserError(f"rank {source} offers files that do not belong in this folder", folder)
    stale = [
        entry for entry, files in wanted.items() if folder and files != _listing(folder, entry)
    ]
    all_stale = {entry for each in comm.gather(stale) for entry in each}
    if not all_stale:
        return
    leaders = FileSystemGroups.find(comm, folder if stale else None).leaders
    # A network file system may be slow to show a new file, which must not be copied onto itself.
    beside_source = _MarkerFiles(folder, _token(comm)).lowest_seen(comm, leaders)[source]
    chain = [source, *(rank for rank in leaders if rank != beside_source)]
    in_the_way = [folder / entry for entry in stale if folder and owner and _listing(folder, entry)]
    comm.run_and_sync(lambda: _make_room(in_the_way, owner), here=comm.rank in chain[1:])

    def relay_all() -> None:
        assert folder
        moved = {entry: files for entry, files in wanted.items() if entry in all_stale}
        names = [name for files in moved.values() for name in files]
        chunks = _passed_along(comm, chain, folder, names)
        try:
            for entry, files in moved.items():
                _take(chunks, folder, entry, files, keeps=entry in stale)
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                deque(chunks, maxlen=0)  # or a full disk here would leave the others waiting

    comm.run_and_sync(relay_all, here=comm.rank in chain and len(chain) > 1)


def broadcast_prepared(
    comm: HostCommunicator,
    folder: Path,
    spare: Path,
    entries: Sequence[str],
    manifest: str,
    identity: Callable[[Path], str],
) -> Path:
    """Where this rank finds what rank 0 prepared in its `folder`, of which `manifest` is the
    last entry. Something else that a user prepared under that name stays, and `spare` is used."""
    own = None
    with suppress(UserError):  # there is none, or a copy was cut short
        own = identity(folder)
    is_other = own not in (None, comm.gather(own)[0])
    target = spare if is_other else folder
    has_it = comm.rank > 0 and own is not None and not is_other
    copy_entries(comm, None if has_it else target, entries, owner=manifest)
    return target


def _leads_out(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts


def _listing(folder: Path, entry: str) -> Listing:
    path = folder / entry
    files = filter(Path.is_file, [path, *sorted(path.rglob("[!.]*"))])
    statuses = {file.relative_to(folder).as_posix(): file.stat() for file in files}
    return {name: [each.st_size, int(each.st_mtime)] for name, each in statuses.items()}


def _make_room(in_the_way: Sequence[Path], owner: str) -> None:
    """All at once, so that a copy which is cut short leaves no mix of old and new."""
    if in_the_way and not in_the_way[0].with_name(owner).exists():
        raise UserError("was not written by forerun, and is in the way", in_the_way[0])
    for path in in_the_way:
        remove_folder(path)


def _passed_along(
    comm: HostCommunicator, chain: Sequence[int], folder: Path, names: Sequence[str]
) -> Iterator[bytes | memoryview]:
    """The files' chunks, with an empty one after each. Each node passes a chunk on as it gets it,
    so many nodes take little longer than one."""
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
            comm.break_off(rank)
        raise


def _take(
    chunks: Iterator[bytes | memoryview], folder: Path, entry: str, files: Listing, *, keeps: bool
) -> None:
    with ExitStack() as stack:
        is_folder = keeps and files and entry not in files
        root = stack.enter_context(atomic_folder(folder / entry)) if is_folder else folder / entry
        for name, (_, time) in files.items():
            path, content = root / Path(name).relative_to(entry), takewhile(len, chunks)
            if keeps:
                with atomic_file(path) as file:
                    file.writelines(content)
                os.utime(path, (time, time))
            deque(content, maxlen=0)
    if keeps and not files:
        remove_folder(folder / entry)


def _read(path: Path) -> Iterator[bytes | memoryview]:
    """Like `_received`, it ends with an empty chunk."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
    yield b""


def _received(comm: HostCommunicator, sender: int) -> Iterator[bytes | memoryview]:
    while len(chunk := comm.receive(sender)):
        yield chunk
    yield b""
