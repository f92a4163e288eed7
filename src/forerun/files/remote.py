"""Local copies of remote files, fetched through fsspec.

A remote input is mirrored into a folder and then read as any local one is. The copy of a file is
kept while the file's size and its ETag or time stay the same, and a download that breaks off goes
on from the bytes that it has.
"""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TypeVar

import xxhash

from forerun.console.progress import progress
from forerun.files.addresses import is_address, redacted
from forerun.files.errors import UserError, reporting_os_errors
from forerun.files.lock import exclusive
from forerun.files.remote_services import RemoteFile, Service, describe_failure, open_service

logger = logging.getLogger(__name__)

T = TypeVar("T")
DOWNLOADS = ".forerun-downloads"
_STATE = ".state"
_CHUNK_BYTES = 1 << 24
_RETRY_SECONDS = 1, 2, 4, 8, 16


def localized(patterns: Sequence[str], folder: Path) -> tuple[str, ...]:
    """Replace each address by the path of its copy below `folder`, which is brought up to date."""
    return tuple(
        str(_mirror(pattern, folder / DOWNLOADS)) if is_address(pattern) else pattern
        for pattern in patterns
    )


def identity_of(path: Path) -> Hashable:
    """Return what all paths to one file share, and all copies of one remote file. Addresses that
    differ only in their query may be one file or two, which the size tells."""
    parts = path.resolve().parts
    if DOWNLOADS not in parts:
        return parts
    return parts[parts.index(DOWNLOADS) + 2 :], path.stat().st_size


def _mirror(address: str, downloads: Path) -> Path:
    """Return the copy of the one file that `address` names, or a folder of exactly its files."""
    service = open_service(address)
    files = _list(service)
    root = downloads / _digest(service.identity)
    with reporting_os_errors(root), exclusive(root, "command", waits=True):
        stale = [file for file in files if not _is_current(root, file)]
        _remove_all_but(root, files, stale)
        if stale:
            _download_all(service, root, stale)
            if _list(open_service(address)) != files:
                cause = "changed while it was being downloaded; run the same command again"
                for file in stale:
                    _mark(root, file, "done").unlink()
                raise UserError(cause, service.name)
    return root / service.local_name


def _list(service: Service) -> list[RemoteFile]:
    files = retried(service.credentials_hint, service.name, service.files)
    if not files:
        raise UserError("matches no files", service.name)
    return files


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def _mark(root: Path, file: RemoteFile, kind: str) -> Path:
    """The name holds the file's version, so the bytes of two versions are never joined."""
    return root / _STATE / f"{_digest([file.local_name, file.size, file.version])}.{kind}"


def _is_current(root: Path, file: RemoteFile) -> bool:
    copy = root / file.local_name
    is_done = bool(file.version) and _mark(root, file, "done").exists() and copy.is_file()
    return is_done and file.size in (None, copy.stat().st_size)


def _remove_all_but(root: Path, files: Sequence[RemoteFile], stale: Sequence[RemoteFile]) -> None:
    """Drop the copies of files that have changed or gone, which would be read with the others."""
    kept = {_mark(root, file, "partial") for file in stale if file.version}
    for file in {*files} - {*stale}:
        kept |= {root / file.local_name, _mark(root, file, "done")}
    for path in sorted(root.glob("*/**/*"), reverse=True):
        # A store's own indexes are written beside it, and their names tell which store they fit.
        is_index = path.parent.name == "derived" and path.parent.with_name("store.json") in kept
        if path.is_file() and path not in kept and not is_index:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _download_all(service: Service, root: Path, files: Sequence[RemoteFile]) -> None:
    total, done = sum(file.size or 0 for file in files), 0
    amount = f"{len(files):,} {'file' if len(files) == 1 else 'files'} ({total:,} bytes)"
    logger.info("Downloading %s from %s to %s.", amount, service.name, root)
    (root / _STATE).mkdir(exist_ok=True)
    with progress("Downloading") as show:

        def report(file: RemoteFile, size: int) -> None:
            show(min(1, (done + size) / max(total, 1)), Path(file.local_name).name)

        for file in files:
            _download(service, root, file, report)
            done += file.size or 0


def _download(
    service: Service, root: Path, file: RemoteFile, report: Callable[[RemoteFile, int], None]
) -> None:
    partial, copy = _mark(root, file, "partial"), root / file.local_name
    with partial.open("ab") as sink:

        def attempt() -> None:
            if file.size is not None and sink.tell() == file.size:
                return
            source, start = service.open(file, sink.tell() if file.size else 0)
            with source:
                sink.truncate(sink.seek(start))
                while chunk := source.read(_CHUNK_BYTES):
                    with reporting_os_errors(partial):  # A full disk is not worth another try.
                        sink.write(chunk)
                        sink.flush()
                    report(file, sink.tell())
            if file.size not in (None, received := sink.tell()):
                if received > (file.size or 0):
                    sink.truncate(sink.seek(0))
                raise ConnectionError(f"got {received:,} of its {file.size:,} bytes")

        retried(service.credentials_hint, redacted(file.address), attempt, sink.tell)
        os.fsync(sink.fileno())
    copy.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(copy)
    _mark(root, file, "done").touch()


def retried(
    credentials_hint: str,
    name: str,
    action: Callable[[], T],
    position: Callable[[], int] = int,
    advice: str = "the same command goes on from here",
) -> T:
    """Only failures in a row count: one after which `position` is further starts them anew."""
    failures, furthest = 0, position()
    while True:
        try:
            return action()
        except UserError:
            raise
        except Exception as error:  # Each service's client has exceptions of its own.
            cause, is_lasting = describe_failure(error, credentials_hint)
        cause = re.sub(r"\w+://[^\s'\"]+", lambda found: redacted(found[0]), cause)
        if position() > furthest:
            failures, furthest = 0, position()
        if is_lasting:
            raise UserError(cause, name)
        if failures == len(_RETRY_SECONDS):
            outcome = f"failed {failures + 1} times in a row ({cause})"
            raise UserError(f"{outcome}; {advice}", name)
        logger.warning("%s: %s; trying again in %g s", name, cause, _RETRY_SECONDS[failures])
        time.sleep(_RETRY_SECONDS[failures])
        failures += 1
