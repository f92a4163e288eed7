"""Where each record starts and what the check found, kept on disk for the next run.

`NAME.offsets` holds a little-endian int64 per record, and one for the end: positions in all the
files laid end to end. `NAME.json` holds the summary and is written last. The name is a digest of
the files' paths, sizes and times, so a changed file gets a new index.
"""

import json
import stat
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import xxhash

from forerun.console.progress import progress
from forerun.files.atomic import atomic_file, write_json
from forerun.files.errors import UserError, from_os_error
from forerun.files.lock import in_turn
from forerun.files.structured import read_versioned_json
from forerun.formats.tfrecord.check import RecordFile, Summary, check
from forerun.formats.tfrecord.pretraining import Layout

FORMAT_VERSION = 1
LIMIT_FILES = 1_000_000
OFFSET = np.dtype("<i8")


def ensure_index(paths: Sequence[Path], folder: Path) -> tuple[Summary, Path]:
    """The summary and the offsets file. Of several processes one builds them, and the rest wait."""
    if not 1 <= len(paths) <= LIMIT_FILES:
        raise UserError(f"can read 1 to {LIMIT_FILES:,} TFRecord files, not {len(paths):,}")
    identities = [_identity(path) for path in paths]
    key = xxhash.xxh3_64_hexdigest(json.dumps([FORMAT_VERSION, identities]).encode())
    offsets_path = folder / f"tfrecords-{key}.offsets"
    total_bytes = sum(size for _, size, _ in identities)
    if summary := _load(paths, offsets_path):
        return summary, offsets_path
    with in_turn(offsets_path):
        summary = _load(paths, offsets_path) or _build(paths, offsets_path, total_bytes)
    return summary, offsets_path


def _identity(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise from_os_error(error, path) from error
    if not stat.S_ISREG(status.st_mode):
        raise UserError("is a folder or a pipe, where a TFRecord file is needed", path)
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _build(paths: Sequence[Path], offsets_path: Path, total_bytes: int) -> Summary:
    with atomic_file(offsets_path) as file, progress("Checking TFRecords") as show:
        end = count = 0
        file.write(bytes(OFFSET.itemsize))

        def append(records: list[bytes]) -> None:
            nonlocal end, count
            ends = end + np.cumsum([len(record) for record in records])
            file.write(ends.astype(OFFSET).tobytes())
            end, count = int(ends[-1]), count + len(records)
            show(end / max(total_bytes, end), f"{count:,} records")

        summary = check(paths, append)
    content = {
        "format_version": FORMAT_VERSION,
        "files": [asdict(file) | {"path": file.path.resolve()} for file in summary.files],
        "layout": asdict(summary.layout),
        "largest_segment_id": summary.largest_segment_id,
        "token_counts": summary.token_counts.tolist(),
    }
    write_json(offsets_path.with_suffix(".json"), content)
    return summary


def _load(paths: Sequence[Path], offsets_path: Path) -> Summary | None:
    """None if the index is absent or damaged: it can always be built again."""
    try:
        content = read_versioned_json(offsets_path.with_suffix(".json"), FORMAT_VERSION)
        files = tuple(
            RecordFile(path, file["records"], file["digest"])
            for path, file in zip(paths, content["files"], strict=True)
        )
        records = sum(file.records for file in files)
        if offsets_path.stat().st_size != (records + 1) * OFFSET.itemsize:
            return None
        counts = np.array(content["token_counts"], np.int64)
        layout = Layout(**content["layout"])
        return Summary(files, layout, len(counts) - 1, content["largest_segment_id"], counts)
    except (UserError, OSError, KeyError, TypeError, ValueError):
        return None
