"""Keeps a run's folder for its job while the workers restart.

A folder's lock belongs to a worker, and is free from its death until the next attempt. So the
launchers share a second lock, on a file that names their job, and hold it until they end.
"""

import errno
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from forerun.cluster.machine import REPORT_FILE_VARIABLE, has_launcher
from forerun.files.lock import LOCK_NAME, in_use

if os.name == "posix":  # Elsewhere there are no launchers, and so no reservations.
    import fcntl

_RESERVATION = f"{LOCK_NAME}.job"
_REQUEST_SUFFIX = ".reserve"


def claim(folder: Path) -> None:
    """Refuse a folder that another job has reserved. The caller holds the folder's lock."""
    path = folder / _RESERVATION
    job = os.environ.get("TORCHELASTIC_RUN_ID", "") if has_launcher() else ""
    if os.name != "posix" or not (job or path.exists()):
        return
    with path.open("a+", encoding="ascii", errors="replace") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            if not job or file.read() != job:
                raise in_use(folder, "run") from None
        except OSError as error:
            # Lustre may be mounted without flock, and the folder's own lock has a way round that.
            if error.errno != errno.ENOSYS:
                raise
        else:
            _name_job(file, job)


def ask_launcher_to_reserve(folder: Path) -> None:
    """Call this in every worker once the job has claimed `folder`, since any node may be lost."""
    if has_launcher():
        requests = Path(os.environ[REPORT_FILE_VARIABLE]).parent
        with suppress(FileNotFoundError):  # A daemon of a worker's may outlive the launcher.
            request = requests / f"{secrets.token_hex(8)}{_REQUEST_SUFFIX}"
            request.symlink_to(folder.absolute() / _RESERVATION)


class Reservations:
    """A launcher's reservations. Its workers ask for them with links in the folder `requests`."""

    def __init__(self, requests: Path) -> None:
        self._requests = requests
        self._files: dict[Path, TextIO] = {}

    def grant_requests(self) -> None:
        for request in self._requests.glob(f"*{_REQUEST_SUFFIX}"):
            path = request.readlink()
            request.unlink()
            with suppress(OSError):  # Without the reservation, the worker's lock still holds.
                file = path.open("r+", encoding="ascii")
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # The file is opened anew each time, since the folder may have been replaced.
                if earlier := self._files.get(path):
                    earlier.close()
                self._files[path] = file

    def rename_job(self, job: str) -> None:
        """A job gets a new id when its first node is replaced."""
        for file in self._files.values():
            with suppress(OSError):
                _name_job(file, job)

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):
                file.close()


def _name_job(file: TextIO, job: str) -> None:
    file.seek(0)
    file.truncate()
    file.write(job)
    file.flush()
