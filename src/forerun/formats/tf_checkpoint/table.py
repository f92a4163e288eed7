"""The LevelDB table in which a checkpoint keeps its index."""

from collections.abc import Iterator
from pathlib import Path

from forerun.files.errors import UserError, reporting_os_errors
from forerun.formats.tensorflow import masked_crc

LIMIT_BYTES = 1 << 26
"""This limit holds for the file, and again for its blocks and its keys once they are expanded."""

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_UNCOMPRESSED, _SNAPPY = 0, 1


def is_table(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_MAGIC)))
        return file.read() == _MAGIC


def read_table(path: Path) -> dict[bytes, bytes]:
    with reporting_os_errors(path), path.open("rb") as file:
        data = file.read(LIMIT_BYTES + 1)
    if len(data) > LIMIT_BYTES:
        raise UserError(f"is larger than the limit of {LIMIT_BYTES:,} bytes", path)
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise UserError("is cut off, or is not the index of a TensorFlow checkpoint", path)
    try:
        return dict(_TableReader(data).items())
    except _Unreadable as error:
        raise UserError(f"is damaged: {error}", path) from None


class _Unreadable(Exception):
    pass


class _ByteReader:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self._data, self._position = data, position

    def at_end(self) -> bool:
        return self._position >= len(self._data)

    def take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise _Unreadable("a size or an offset points past the end of its block or the file")
        return self._data[start : self._position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            [byte] = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise _Unreadable("a number has more than 64 bits")


class _TableReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._expanded_bytes = 0

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        footer = _ByteReader(self._data[-_FOOTER_BYTES:])
        footer.varint(), footer.varint()  # Skip the meta-index, which checkpoints leave empty.
        for _, handle in self._entries(self._block(footer)):
            yield from self._entries(self._block(_ByteReader(handle)))

    def _block(self, handle: _ByteReader) -> bytes:
        offset, size = handle.varint(), handle.varint()
        self._count_expanded(size)
        reader = _ByteReader(self._data, offset)
        stored = reader.take(size + 1)
        if masked_crc(stored) != int.from_bytes(reader.take(4), "little"):
            raise _Unreadable(f"the checksum of the block at byte {offset:,} does not match")
        block, compression = stored[:-1], stored[-1]
        if compression == _SNAPPY:
            return self._decompress(block)
        if compression != _UNCOMPRESSED:
            raise _Unreadable(f"the block at byte {offset:,} has unknown compression {compression}")
        return block

    def _decompress(self, block: bytes) -> bytes:
        import pyarrow

        size = _ByteReader(block).varint()
        self._count_expanded(size)
        try:
            return bytes(pyarrow.decompress(block, size, codec="snappy", asbytes=True))
        except (OSError, pyarrow.ArrowException):
            raise _Unreadable("a Snappy block does not decompress") from None

    def _entries(self, block: bytes) -> Iterator[tuple[bytes, bytes]]:
        restarts = int.from_bytes(block[-4:], "little")  # A scan needs no restart points.
        end = len(block) - 4 * (restarts + 1)
        if end < 0:
            raise _Unreadable("a block is shorter than its list of restart points")
        reader, key = _ByteReader(block[:end]), b""
        while not reader.at_end():
            shared, new, value_size = reader.varint(), reader.varint(), reader.varint()
            if shared > len(key):
                raise _Unreadable("a key shares more bytes than the one before it has")
            self._count_expanded(shared)
            key = key[:shared] + reader.take(new)
            yield key, reader.take(value_size)

    def _count_expanded(self, size: int) -> None:
        self._expanded_bytes += size
        if self._expanded_bytes > LIMIT_BYTES:
            raise _Unreadable(f"it expands past the limit of {LIMIT_BYTES:,} bytes")
