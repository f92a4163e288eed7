"""Telling whether files still hold what they held."""

import errno
import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import xxhash

from forerun.files.errors import UserError

CHECKSUMS = "checksums.xxh128"
_LINE = re.compile(r"([0-9a-f]{32})  (\w[\w.-]*)\n")  # as xxhsum writes and checks them
_LIMIT_BYTES = 1 << 25


class Damaged(UserError):
    """A file is no longer as forerun wrote it."""


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def content_digest(path: Path) -> str:
    """Digest a file, or the names and contents of a folder's files that are not hidden."""
    if not path.is_dir():
        return file_digest(path)
    names = sorted(each.relative_to(path) for each in path.rglob("*") if each.is_file())
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return xxhash.xxh3_128_hexdigest(
        repr([(str(n), file_digest(path / n)) for n in shown]).encode()
    )


def stamp_of(path: Path) -> str:
    """A stamp changes whenever the content may have: ctime, unlike mtime, cannot be set back."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@lru_cache(maxsize=1 << 12)
def digest_at(path: Path, stamp: str) -> str:
    """The file is read once for each stamp."""
    return file_digest(path)


def write_checksums(folder: Path, known: Mapping[str, str]) -> None:
    """List the digest of each file in a staging folder. Those in `known` are not read again."""
    files = sorted(folder.glob("[!.]*"))
    lines = [f"{known.get(file.name) or file_digest(file)}  {file.name}\n" for file in files]
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


def verify(folder: Path, prefix: str = "") -> None:
    """Raise `Damaged` for the first of the files with this prefix that is gone or has changed."""
    path = folder / CHECKSUMS
    try:
        for name, digest in listed_digests(path).items():
            if name.startswith(prefix):
                _require_file(path := folder / name)
                if digest_at(path, stamp_of(path)) != digest:
                    raise Damaged("is damaged: it has changed since it was written", path)
    except OSError as error:
        if error.errno != errno.EIO:
            raise  # a lack of permission, say, tells nothing of the content
        raise Damaged("is damaged: the disk cannot read it", path) from None


def listed_digests(path: Path) -> dict[str, str]:
    _require_file(path)
    with path.open("rb") as file:
        text = file.read(_LIMIT_BYTES).decode(errors="replace")
    lines = [_LINE.fullmatch(line) for line in text.splitlines(keepends=True)]
    if not lines or not all(lines):
        raise Damaged("is damaged: it is not a list of checksums", path)
    return {line[2]: line[1] for line in lines if line}


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise Damaged("is missing", path)
