"""The errors that a user can mend, which are shown without a traceback."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input or a bad state of affairs, told as `path:line: cause`."""

    is_repeat = False  # whether another process of the job shows it on the same terminal

    def __init__(
        self, cause: str, path: str | os.PathLike[str] | None = None, line: int | None = None
    ) -> None:
        super().__init__(cause, path, line)  # all three, so that it crosses between processes
        self.cause, self.path, self.line = cause, path, line

    def __str__(self) -> str:
        if self.path is None:
            return self.cause
        place = os.fspath(self.path) + ("" if self.line is None else f":{self.line}")
        return f"{place}: {self.cause}"


class PeerFailure(UserError):
    """Another process of the job died, hangs or never came. Starting again may well mend it."""


def is_disk_full(error: BaseException | None) -> bool:
    """Tell whether this error, or one that it was raised from, is that of a full disk."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return error is not None and is_disk_full(error.__cause__)


def from_os_error(error: OSError, path: str | os.PathLike[str] | None = None) -> UserError:
    cause = (error.strerror or str(error)).lower()
    if is_disk_full(error):
        cause = "the disk is full; free some space and run the same command again"
    elif error.errno in (errno.EACCES, errno.EROFS):
        cause += "; change that, or choose another path"
    return UserError(cause, path or error.filename)


@contextmanager
def reporting_os_errors(path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, path) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return `; did you mean X?` for the nearest known word, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
