"""The checksum that TFRecords and TensorFlow checkpoints share."""

import google_crc32c


def masked_crc(data: bytes) -> int:
    """Compute CRC-32C, rotated and offset so that data which holds checksums is still guarded."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
