"""The checksum that TFRecords and TensorFlow checkpoints share."""

from collections.abc import Callable
from functools import cache


@cache
def _crc32c() -> Callable[[bytes], int]:
    import google_crc32c  # A run that reads no TensorFlow file can do without the package.

    checksum: Callable[[bytes], int] = google_crc32c.value
    return checksum


def masked_crc(data: bytes) -> int:
    """Compute CRC-32C, rotated and offset so that data which holds checksums is still guarded."""
    crc = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
