"""Reading `metrics.jsonl` and `evaluations.jsonl`, which may be huge and still growing."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from forerun.settings.blocks import leaves

Figures = dict[str, float]
"""A line's numbers, which include its `step`. A nested one is named `outer.inner`."""

_LONGEST_LINE_BYTES = 1 << 16
_LARGEST_FIGURE = 1e100


class Sample(NamedTuple):
    lines: list[Figures]
    is_thinned: bool


def numbers_in(content: Mapping[str, Any]) -> Figures:
    """Only the finite ones."""
    return {
        name: value
        for name, value in leaves(content)
        if type(value) in (int, float) and abs(value) < _LARGEST_FIGURE
    }


def parse_line(line: bytes) -> Figures | None:
    """None for one that is damaged, or not yet whole."""
    try:
        figures = numbers_in(json.loads(line)) if line.endswith(b"\n") else {}
    except (ValueError, AttributeError, RecursionError):
        return None
    return figures if "step" in figures else None


def sample_log(path: Path, most: int) -> Sample:
    """Every line; or, of a log with more than `most`, about that many, evenly spread and with the
    first and the last. The others are never read, so a log of any length takes the same time."""
    if not path.is_file():
        return Sample([], is_thinned=False)
    with path.open("rb") as file:
        lines = [file.readline(_LONGEST_LINE_BYTES) for _ in range(most + 1)]
        if is_thinned := bool(lines[-1]):
            size = path.stat().st_size
            spread = (_line_after(file, size * index // most) for index in range(1, most))
            lines = [lines[0], *spread, *_tail(file, size)[-2:]]
    by_step = {each["step"]: each for each in map(parse_line, lines) if each}
    return Sample([by_step[step] for step in sorted(by_step)], is_thinned)


def last_step(path: Path) -> int:
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        lines = map(parse_line, reversed(_tail(file, path.stat().st_size)))
        return next((int(each["step"]) for each in lines if each), 0)


class GrowingLog:
    """Each pass over it gives the lines that have been completed since the one before."""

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
    file.readline(_LONGEST_LINE_BYTES)
    return file.readline(_LONGEST_LINE_BYTES)


def _tail(file: BinaryIO, size: int) -> list[bytes]:
    file.seek(max(0, size - _LONGEST_LINE_BYTES))
    return file.read(_LONGEST_LINE_BYTES).splitlines(keepends=True)
