"""Reading `metrics.jsonl` and `evaluations.jsonl`, which may be huge and still growing."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from forerun.settings.blocks import leaves

Figures = dict[str, float]
"""A line's numbers, which include its `step`. A nested one is named `outer.inner`."""

_MAX_LINE_BYTES = 1 << 16
_LARGEST_FIGURE = 1e100


class LogSample(NamedTuple):
    lines: list[Figures]
    is_thinned: bool


def numbers_in(content: Mapping[str, Any]) -> Figures:
    """Return the finite numbers of a JSON object, by their dotted names."""
    return {
        name: value
        for name, value in leaves(content)
        if type(value) in (int, float) and abs(value) < _LARGEST_FIGURE
    }


def parse_line(line: bytes) -> Figures | None:
    """Return a line's numbers, or None if it is damaged or not yet complete."""
    try:
        figures = numbers_in(json.loads(line)) if line.endswith(b"\n") else {}
    except (ValueError, AttributeError, RecursionError):
        return None
    return figures if "step" in figures else None


def sample_log(path: Path, limit: int) -> LogSample:
    """Read up to about `limit` lines, evenly spread and including the first and the last. The
    others are never read, so a log of any length takes the same time."""
    if not path.is_file():
        return LogSample([], is_thinned=False)
    with path.open("rb") as file:
        lines = [file.readline(_MAX_LINE_BYTES) for _ in range(limit + 1)]
        if is_thinned := bool(lines[-1]):
            size = path.stat().st_size
            spread = (_line_after(file, size * index // limit) for index in range(1, limit))
            lines = [lines[0], *spread, *_tail(file, size)[-2:]]
    by_step = {line["step"]: line for line in map(parse_line, lines) if line}
    return LogSample([by_step[step] for step in sorted(by_step)], is_thinned)


def last_step(path: Path) -> int:
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        lines = map(parse_line, reversed(_tail(file, path.stat().st_size)))
        return next((int(line["step"]) for line in lines if line), 0)


class GrowingLog:
    """Each iteration yields the lines that have been completed since the previous iteration."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def __iter__(self) -> Iterator[Figures]:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                if figures := parse_line(line):
                    yield figures


def _line_after(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    file.readline(_MAX_LINE_BYTES)
    return file.readline(_MAX_LINE_BYTES)


def _tail(file: BinaryIO, size: int) -> list[bytes]:
    file.seek(max(0, size - _MAX_LINE_BYTES))
    return file.read(_MAX_LINE_BYTES).splitlines(keepends=True)
