"""gzip, bzip2, xz and zstd, recognised by content and read as streams."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from forerun.files.errors import UserError, reporting_os_errors

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_ZSTD_WINDOW_LOG = 31  # what `zstd --long=31` writes, as large public dumps do


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[io.BufferedIOBase, io.BufferedReader]]:
    """Yield the decompressed stream and the raw file, whose position shows the progress."""
    with reporting_os_errors(path), path.open("rb") as raw:
        stream, damage = _decompressor(raw)
        try:
            yield stream, raw
        except damage as error:
            cause = f"the compressed data is damaged or cut off ({error})"
            raise UserError(cause, path) from error


def _decompressor(raw: io.BufferedReader) -> tuple[io.BufferedIOBase, tuple[type[Exception], ...]]:
    magic = raw.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        import gzip
        import zlib

        return gzip.GzipFile(fileobj=raw), (EOFError, gzip.BadGzipFile, zlib.error)
    if magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        import bz2

        return bz2.BZ2File(raw), (EOFError, OSError)
    if magic.startswith(b"\xfd7zXZ\x00"):
        import lzma

        return lzma.LZMAFile(raw), (EOFError, lzma.LZMAError)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        zstd = import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
        return zstd.ZstdFile(raw, options=options), (EOFError, zstd.ZstdError)
    return raw, ()
