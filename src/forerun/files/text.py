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
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from forerun.files.compression import open_decompressed
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 20
_BAD_BYTE = re.compile("[\udc00-\udcff]")
# These words of a MIME type mark the files that people most often mistake for text.
_CONTAINERS = {
    "pdf": "a PDF; extract its text first",
    "zip": "a zip archive or an Office document; unpack it or save it as text first",
    "document": "an Office document; save it as text first",
    "x-tar": "a tar archive; unpack it first",
}


class NotTextError(UserError):
    """The file is binary."""


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Escape any byte, not only the high ones as `surrogateescape` does, to find its line later."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("forerun.mark", _mark_bad_bytes)


class TextFile:
    """A text file of any size, read in chunks. A reader of many files turns `warns` off, and
    reports together those whose encoding `is_guessed`."""

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        *,
        replace_bad_bytes: bool = False,
        keep_line_ends: bool = False,
        warns: bool = True,
    ) -> None:
        self.path = path
        self.bytes_read = 0  # of the file on disk, for progress
        self._replace_bad_bytes = replace_bad_bytes
        self._newline = "" if keep_line_ends else None
        with open_decompressed(path) as (stream, raw):
            if not raw.seekable():
                raise UserError("is a pipe, which can be read only once; give a file", path)
            self.encoding = _choose_encoding(stream.read(_HEAD_BYTES), encoding, path)
        self.is_guessed = not encoding and not self.encoding.startswith("utf")
        if self.is_guessed and warns:
            warn_of_guessed_encoding(path, self.encoding)

    def chunks(self, size: int = 1 << 20) -> Iterator[str]:
        """Yield the text, `size` characters at a time."""
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        line = 1
        with open_decompressed(self.path) as (stream, raw):
            text = io.TextIOWrapper(stream, encoding, "forerun.mark", self._newline)  # type: ignore[type-var]
            try:
                while chunk := text.read(size):
                    self.bytes_read = raw.tell()
                    yield chunk if chunk.isascii() else self._without_bad_bytes(chunk, line)
                    line += chunk.count("\n")
            except UnicodeError as error:
                raise UserError(f"is not {self.encoding} ({error})", self.path) from None

    def check_length(self, limit: int) -> None:
        """Refuse over `limit` decompressed characters, without holding them in memory."""
        if any(length > limit for length in accumulate(map(len, self.chunks()))):
            raise UserError(f"is larger than the limit of {limit:,} characters", self.path)

    def _without_bad_bytes(self, chunk: str, first_line: int) -> str:
        with suppress(UnicodeEncodeError):
            chunk.encode()  # This fails on any marked byte, and is much faster than a search.
            return chunk
        if self._replace_bad_bytes:
            return _BAD_BYTE.sub("\ufffd", chunk)
        if bad := _BAD_BYTE.search(chunk):
            cause = (
                f"byte 0x{ord(bad[0]) - 0xDC00:02x} is not valid {self.encoding}: the file is "
                "damaged or in another encoding; save it as UTF-8 or, for a corpus, set --encoding"
            )
            raise UserError(cause, self.path, first_line + chunk.count("\n", 0, bad.start()))
        return chunk


def _choose_encoding(head: bytes, named: str | None, path: Path) -> str:
    """Ask chardet about any file that is not UTF-8 text.

    UTF-8 is not left to chardet, which takes text that starts with "BM" for a bitmap, takes UTF-8
    with one damaged byte for a legacy encoding, and is slow to load.
    """
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * text.count("\ufffd") <= non_ascii and not _is_binary(text.replace("\0", "", 1)):
        return named or "utf-8"  # one stray NUL is allowed, however short the file is

    import chardet

    if "\0" not in text and not _is_binary(text):  # chardet scores only the first 16 KiB
        head = b"\n".join(line for line in head.split(b"\n") if not line.isascii())
    found = chardet.detect(head, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
    is_wide = codecs.lookup(named or "utf-8").name.startswith(("utf-16", "utf-32"))
    encoding = codecs.lookup(named or found["encoding"] or "utf-8").name
    if not (found["encoding"] or is_wide) or _is_binary(head.decode(encoding, "replace")):
        kinds = (kind for word, kind in _CONTAINERS.items() if word in str(found["mime_type"]))
        raise NotTextError(f"is {next(kinds, 'a binary file, not text')}", path)
    return encoding


def warn_of_guessed_encoding(path: Path | str, encoding: str) -> None:
    message = "%s is not UTF-8; reading it as %s. If that is wrong, save it as UTF-8"
    logger.warning(message, path, encoding)


def _is_binary(text: str) -> bool:
    """A small picture can be valid UTF-16, but unlike text it is full of NUL characters."""
    return text.startswith("%PDF-") or 100 * text.count("\0") > len(text)


def read_text(path: Path, *, limit: int, keep_line_ends: bool = False) -> str:
    """Return the whole text of a file of at most `limit` characters."""
    file = TextFile(path, keep_line_ends=keep_line_ends)
    file.check_length(limit)
    return "".join(file.chunks())


def whole_lines(chunks: Iterable[str], limit: int, path: Path) -> Iterator[tuple[str, int]]:
    """Cut the chunks again at line ends, and yield each with the number of its first line.
    `limit` bounds a line's length, and must be at least a chunk's."""
    pending: list[str] = []
    line = 1
    for chunk in chunks:
        head, newline, tail = chunk.rpartition("\n")
        if sum(map(len, pending)) + (chunk.index("\n") if newline else len(chunk)) > limit:
            cause = f"the line is longer than the limit of {limit:,} characters"
            raise UserError(cause, path, line)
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
