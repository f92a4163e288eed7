"""Reading and writing TFRecord files.

A record is a length, the length's checksum, a payload and the payload's checksum.
"""

import functools
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from forerun.files.atomic import staging_path, sync
from forerun.files.compression import open_decompressed
from forerun.files.errors import UserError, reporting_os_errors
from forerun.formats.tensorflow import masked_crc

LIMIT_PAYLOAD_BYTES = 1 << 28

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
PAYLOAD = slice(_HEADER.size, -_FOOTER.size)

LIMIT_FILES = 100_000
BUFFER_BYTES = 1 << 25


class BadRecord(Exception):
    """One record of a batch is faulty. Code that does not know the file raises this."""

    def __init__(self, cause: str, row: int = 0) -> None:
        super().__init__(cause)
        self.cause, self.row = cause, row

    def at(self, path: Path, number: int) -> UserError:
        """`number` counts from 0, and the message from 1, like the lines of a text."""
        return UserError(f"record {number + 1} {self.cause}", path)


def frame(payload: bytes) -> bytes:
    return _header(len(payload)) + payload + _FOOTER.pack(masked_crc(payload))


def is_intact(record: bytes) -> bool:
    return record == frame(record[PAYLOAD])


def is_tfrecord(path: Path) -> bool:
    """Judge by the content. A compressed file counts, so that its reader can say what to do."""
    with reporting_os_errors(path):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return _is_header(file.read(_HEADER.size)) or _compression(path) is not None


def read_records(path: Path) -> Iterator[bytes]:
    """Yield each record with its framing, after verifying its checksums."""
    number = 0
    try:
        with reporting_os_errors(path), path.open("rb", buffering=1 << 20) as file:
            while header := file.read(_HEADER.size):
                if number == 0 and not _is_header(header):
                    raise UserError(_why_unreadable(path), path)
                length = _payload_length(header)
                record = header + file.read(length + _FOOTER.size)
                if missing := _HEADER.size + length + _FOOTER.size - len(record):
                    raise BadRecord(f"is cut off: the file ends {missing:,} bytes too early")
                if not is_intact(record):
                    raise BadRecord("is damaged: its checksum does not match")
                yield record
                number += 1
    except BadRecord as error:
        raise error.at(path, number) from None


@functools.lru_cache(maxsize=4096)  # A file's records have few different lengths.
def _header(length: int) -> bytes:
    return _HEADER.pack(length, masked_crc(length.to_bytes(8, "little")))


def _is_header(data: bytes) -> bool:
    """A length has a zero among its eight bytes, so most text needs no checksum to be told."""
    return 0 in data[:8] and data == _header(int.from_bytes(data[:8], "little"))


def _payload_length(header: bytes) -> int:
    if len(header) < _HEADER.size:
        raise BadRecord("is cut off: the file ends inside its header")
    length: int = _HEADER.unpack(header)[0]
    if header != _header(length):
        raise BadRecord("is damaged: the checksum of its length does not match")
    if length > LIMIT_PAYLOAD_BYTES:
        raise BadRecord(f"has {length:,} bytes, over the limit of {LIMIT_PAYLOAD_BYTES:,}")
    return length


def _why_unreadable(path: Path) -> str:
    if compression := _compression(path):
        return (
            f"is a {compression} TFRecord file; decompress it first, "
            "since records are read at their offsets"
        )
    return "is not a TFRecord file, or record 1 is damaged or cut off"


def _compression(path: Path) -> str | None:
    """Name the compression of a file that holds records but does not start with one."""
    if not path.is_file():  # A pipe cannot be read a second time.
        return None
    try:
        with open_decompressed(path) as (stream, raw):
            start = raw.peek(1 << 12)
            if _is_header(stream.read(_HEADER.size)):
                return "gzip-compressed" if start.startswith(b"\x1f\x8b") else "compressed"
        if _is_header(zlib.decompressobj().decompress(start, _HEADER.size)):
            return "zlib-compressed"
    except (UserError, zlib.error):
        pass
    return None


@contextmanager
def record_writer(paths: Sequence[Path]) -> Iterator[Callable[[Iterable[bytes]], None]]:
    """Yield a function that writes framed records, record n to file `n % len(paths)`.

    No path is touched until the block has ended without an error and every file is on disk.
    """
    _check_targets(paths)
    writer = _RoundRobinWriter(paths)
    try:
        writer.flush()  # A folder that cannot be written fails now, before any work is done.
        yield writer.write
        writer.publish()
    finally:
        writer.discard()


class _RoundRobinWriter:
    """Records are buffered, so that only one of the files is open at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._staging = {path: staging_path(path) for path in paths}
        self._pending: list[bytes] = []
        self._pending_bytes = 0
        self._written = 0

    def write(self, records: Iterable[bytes]) -> None:
        for record in records:
            self._pending.append(record)
            self._pending_bytes += len(record)
            if self._pending_bytes >= BUFFER_BYTES:
                self.flush()

    def flush(self) -> None:
        files = len(self._staging)
        for number, (path, staging) in enumerate(self._staging.items()):
            with reporting_os_errors(path):
                if not self._written:
                    path.parent.mkdir(parents=True, exist_ok=True)
                with staging.open("r+b" if self._written else "wb") as file:
                    file.seek(0, os.SEEK_END)
                    file.write(b"".join(self._pending[(number - self._written) % files :: files]))
        self._written += len(self._pending)
        self._pending, self._pending_bytes = [], 0

    def publish(self) -> None:
        self.flush()
        for path, staging in self._staging.items():
            with reporting_os_errors(path):
                sync(staging)
        for path, staging in self._staging.items():
            with reporting_os_errors(path):
                staging.replace(path)
        for folder in {path.parent for path in self._staging}:
            with reporting_os_errors(folder):
                sync(folder)

    def discard(self) -> None:
        for staging in self._staging.values():
            with suppress(OSError):
                staging.unlink()


def _check_targets(paths: Sequence[Path]) -> None:
    if not 1 <= len(paths) <= LIMIT_FILES:
        raise UserError(f"can write 1 to {LIMIT_FILES:,} TFRecord files, not {len(paths):,}")
    seen = set()
    for path in paths:
        with reporting_os_errors(path):
            if path.exists() and not path.is_file():
                raise UserError("is a folder or a device, where a file is to be written", path)
        if (real := os.path.realpath(path)) in seen:
            raise UserError("is named twice among the files to write", path)
        seen.add(real)
