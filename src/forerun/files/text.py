"""The one way in which every reader opens a user's text.

Compression and encoding are recognised from the content, a byte-order mark is dropped and every
line end becomes `\\n`. So the characters, and the chunks they come in, do not depend on how the
file was saved.
"""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

from forerun.files.compression import open_decompressed
from forerun.files.encodings import container_kind, detect_encoding, guess_legacy_encoding
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 16
_BAD_BYTE = re.compile("[\udc00-\udcff]")


class NotTextError(UserError):
    """The file is binary."""


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, but for any byte, so that the line can be told afterwards."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("forerun.mark", _mark_bad_bytes)


class TextFile:
    """A text file of any size, read in chunks."""

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        *,
        replace_bad_bytes: bool = False,
        keep_line_ends: bool = False,
    ) -> None:
        self.path = path
        self.bytes_read = 0  # of the file on disk, for progress
        self._encoding_is_guessed = encoding is None
        self._replace_bad_bytes = replace_bad_bytes
        self._newline = "" if keep_line_ends else None
        self.encoding = self._detect(encoding)

    def chunks(self, size: int = 1 << 20) -> Iterator[str]:
        """The text, `size` characters at a time."""
        line, delivered, all_ascii = 1, 0, True
        source = self._decode(size)
        while chunk := next(source, ""):
            bad = None if chunk.isascii() else _BAD_BYTE.search(chunk)
            if bad and all_ascii and self._switch_encoding(chunk):
                source = self._decode(size, skip_chunks=delivered)
                continue
            if bad and not self._replace_bad_bytes:
                cause = (
                    f"byte 0x{ord(bad[0]) - 0xDC00:02x} is not valid {self.encoding}: "
                    "the file is damaged or mixes encodings"
                )
                raise UserError(cause, self.path, line + chunk.count("\n", 0, bad.start()))
            if bad:
                chunk = _BAD_BYTE.sub("\ufffd", chunk)
            yield chunk
            line += chunk.count("\n")
            delivered += 1
            all_ascii = all_ascii and chunk.isascii()

    def check_length(self, limit: int) -> None:
        """In characters, after decompression. Nothing is kept, so refusing takes no memory."""
        if any(length > limit for length in accumulate(map(len, self.chunks()))):
            raise UserError(f"is larger than the limit of {limit:,} characters", self.path)

    def _detect(self, named: str | None) -> str:
        with open_decompressed(self.path) as (stream, raw):
            if not raw.seekable():
                raise UserError("is a pipe, which can be read only once; give a file", self.path)
            head = stream.read(_HEAD_BYTES)
        if kind := container_kind(head):
            raise NotTextError(f"is {kind}", self.path)
        encoding = detect_encoding(head)
        is_wide = codecs.lookup(named or "utf-8").name.startswith(("utf-16", "utf-32"))
        if encoding is None and not is_wide:
            raise NotTextError("is a binary file, not text", self.path)
        return named or encoding or "utf-8"

    def _decode(self, size: int, skip_chunks: int = 0) -> Iterator[str]:
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        with open_decompressed(self.path) as (stream, raw):
            text = io.TextIOWrapper(stream, encoding, "forerun.mark", self._newline)  # type: ignore[type-var]
            for _ in range(skip_chunks):
                text.read(size)
            try:
                while chunk := text.read(size):
                    self.bytes_read = raw.tell()
                    yield chunk
            except UnicodeError as error:
                raise UserError(f"is not {self.encoding} ({error})", self.path) from None

    def _switch_encoding(self, chunk: str) -> bool:
        """A file that has been ASCII so far may still turn out to be in a legacy encoding."""
        if not self._encoding_is_guessed or self.encoding != "utf-8":
            return False
        encoding = guess_legacy_encoding(chunk.encode("utf-8", "surrogateescape"))
        if encoding is None or encoding == "utf-8":
            return False
        self.encoding = encoding
        message = "%s is not UTF-8; reading it as %s. If that is wrong, save it as UTF-8"
        logger.warning(message, self.path, encoding)
        return True


def read_text(path: Path, *, limit: int, keep_line_ends: bool = False) -> str:
    """The whole of a file of at most `limit` characters."""
    file = TextFile(path, keep_line_ends=keep_line_ends)
    file.check_length(limit)
    return "".join(file.chunks())


def whole_lines(chunks: Iterable[str], limit: int, path: Path) -> Iterator[tuple[str, int]]:
    """The chunks cut again at line ends, each with the number of its first line. `limit` is for
    a line, and no less than a chunk."""
    pending: list[str] = []
    line = 1
    for chunk in chunks:
        head, newline, tail = chunk.rpartition("\n")
        if sum(map(len, pending)) + (chunk.index("\n") if newline else len(chunk)) > limit:
            raise UserError(
                f"the line is longer than the limit of {limit:,} characters", path, line
            )
        if newline:
            yield "".join([*pending, head]), line
            line += chunk.count("\n")
            pending = []
        pending.append(tail)
    if last := "".join(pending):
        yield last, line


def split_lines(chunks: Iterable[str], limit: int, path: Path) -> Iterator[str]:
    for text, _ in whole_lines(chunks, limit, path):
        yield from text.split("\n")
