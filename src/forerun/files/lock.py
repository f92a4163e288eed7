"""One writer per folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from forerun.files.errors import UserError, from_os_error, reporting_os_errors

logger = logging.getLogger(__name__)

LOCK_NAME = ".lock"


@contextmanager
def exclusive(
    folder: Path, holder: str, *, name: str = LOCK_NAME, waits: bool = False
) -> Iterator[None]:
    """Make `folder` and hold it. The system lets go of it when the process dies."""
    if folder.exists() and not folder.is_dir():
        raise UserError("is a file, where a folder is needed", folder)
    lock = filelock.FileLock(folder / name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not waits:
            raise in_use(folder, holder) from None
        logger.info("Waiting for another %s, which is using %s.", holder, folder)
        lock.acquire()
    except OSError as error:
        raise from_os_error(error, folder) from error
    try:
        yield
    finally:
        lock.release()


def in_use(folder: Path, holder: str) -> UserError:
    cause = f"another {holder} is using this folder; wait for it, or choose another folder"
    return UserError(cause, folder)


@contextmanager
def write_lock(path: Path) -> Iterator[None]:
    """Wait until no other process is making `path`."""
    lock = filelock.FileLock(path.with_name(f".{path.name}{LOCK_NAME}"))
    with reporting_os_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
