"""The output of NVIDIA's nccl-tests, as printed or as a CSV table of its columns."""

import csv
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from forerun.files.errors import UserError
from forerun.files.text import read_text
from forerun.planning.profile import Links, Point, Profile

LIMIT_CHARACTERS = 16 << 20
GPUS_PER_NODE = 8

_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_PROGRAM = re.compile(r"\b([a-z_]{1,30})_perf\b")
_RANK = re.compile(r"Rank\s+(\d{1,6})\s+(?:Group\s+(\d{1,6})\s+)?Pid\s+\d+\s+on\s+(\S+)(.*)")
_COMMUNICATOR = re.compile(r"\bnRanks (\d{1,6}) nNodes (\d{1,6})\b")
_LAUNCHERS_PREFIX = re.compile(r"^\s*(\[\d+,\d+\]<stdout>:|\d+:\s)")  # mpirun and srun add these.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)(?!\d{3}\b)")  # 1,234 is left, to be refused
_SIZE = re.compile(r"\d+([.,]\d{3})*|[\d.]+e\+\d+")  # also as a spreadsheet spoils one
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}


@dataclass
class NcclTable:
    """The table that one program of nccl-tests printed."""

    path: Path
    program: str = ""
    hosts: dict[int, str] = field(default_factory=dict)
    logged_ranks: int = 0
    """This and the nodes are what NCCL's own messages say, under `NCCL_DEBUG=INFO`."""
    logged_nodes: int = 0
    device: str = ""
    columns: Sequence[str] = ()
    separator: str = ""
    reduces: bool = False
    seconds: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The times that were printed for each size of the largest buffer."""
    bus_factor: float | None = None
    """The ratio of the bus bandwidth to size over time, in the last row."""

    @property
    def nodes(self) -> int:
        """Without rank lines, NCCL's own messages may tell. Otherwise nodes are taken as full."""
        return len(set(self.hosts.values())) or self.logged_nodes or -(-self.ranks // GPUS_PER_NODE)

    @property
    def kind(self) -> str:
        """Older releases do not name their program, so the file's name or the table must tell."""
        if self.program:
            if (kind := _KINDS.get(self.program.replace("_", ""))) is None:
                cause = f"is of {self.program}_perf; use one of {', '.join(_KINDS.values())}"
                raise UserError(cause, self.path)
            return kind
        name = re.sub("[^a-z]", "", self.path.name.lower())
        if named := [kind for word, kind in _KINDS.items() if word in name]:
            return named[0]
        ranks = len(self.hosts) or self.logged_ranks
        ring_share = 1 - 1 / max(ranks, 2)  # an all-reduce goes round twice
        if self.bus_factor and self.bus_factor > (1.5 * ring_share if ranks else 0.99):
            return "all_reduce"
        return "reduce_scatter" if self.reduces else "all_gather"

    @property
    def ranks(self) -> int:
        """Without a list of devices, the count follows from the bus bandwidth, which is
        (n - 1) / n of size over time, or twice that for an all-reduce."""
        ranks = len(self.hosts) or self.logged_ranks
        if not ranks and self.bus_factor:
            share = self.bus_factor / (2 if self.kind == "all_reduce" else 1)
            ranks = round(1 / (1 - share)) if share < 0.95 else 0
        if ranks < 2:
            cause = "must list two or more ranks under `Using devices`; give the whole output"
            raise UserError(cause, self.path)
        return ranks

    def points(self) -> list[Point]:
        parts = self.ranks if self.kind == "all_gather" else 1
        by_size = {size // parts: times for size, times in sorted(self.seconds.items())}
        return [Point(size, statistics.median(times)) for size, times in by_size.items() if size]


def read_tests(path: Path) -> list[NcclTable]:
    return parse_tests(read_text(path, limit=LIMIT_CHARACTERS), path)


def parse_tests(text: str, path: Path) -> list[NcclTable]:
    tests = [test for test in _tests(text, path) if test.seconds]
    usable = [test for test in tests if test.program.replace("_", "") in ("", *_KINDS)]
    tests = [test for test in usable or tests if test.points()]  # a whole suite has others too
    if not tests:
        cause = "has no table of nccl-tests, with columns for size, count and time"
        raise UserError(cause, path)
    return tests


def _tests(text: str, path: Path) -> Iterator[NcclTable]:
    test, logged = NcclTable(path), (0, 0)
    for number, line in enumerate(text.split("\n"), 1):
        line = _LAUNCHERS_PREFIX.sub("", _COLOUR.sub("", line[:1000]))
        separator = test.separator or next((mark for mark in ";\t" if mark in line), ",")
        words = _words(line, separator)
        program, rank = _PROGRAM.search(line), _RANK.search(line)
        is_header = len(words) > 3 and {"size", "count"} <= set(map(_name, words))
        if test.seconds and (program or rank or is_header):
            yield test
            test = NcclTable(path)
        if program:
            test.program = program[1]
        elif rank and int(rank[2] or 0) == 0:
            test.hosts[int(rank[1])], test.device = rank[3], rank[4].rpartition("]")[2].strip()
        elif is_header:
            test.columns, test.separator = words, separator
        elif "NCCL INFO" in line:  # It is no row, even if it has landed in the middle of one.
            if communicator := _COMMUNICATOR.search(line):
                logged = int(communicator[1]), int(communicator[2])
        elif _is_row(words, test.columns):
            if not test.seconds:  # A message after the first row belongs to the next table.
                (test.logged_ranks, test.logged_nodes), logged = logged, (0, 0)
            try:
                _add_row(test, words)
            except (ValueError, IndexError, StopIteration, OverflowError):
                cause = "is cut short, or its cells are not the plain numbers of its header"
                raise UserError(f"this row {cause}", path, number) from None
    yield test


def _words(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.lower()], delimiter=separator, skipinitialspace=True), [])
    text = _DECIMAL_COMMA.sub(".", " ".join(cells)).replace(" (", "(")
    return [word.removesuffix(".0") for word in text.split() if word.strip("#")]


def _name(title: str) -> str:
    return title.lstrip("#").partition("(")[0]


def _is_row(words: Sequence[str], columns: Sequence[str]) -> bool:
    numbers = {
        _name(title) for title, word in zip(columns, words, strict=False) if _SIZE.fullmatch(word)
    }
    return {"size", "count"} <= numbers


def _add_row(test: NcclTable, words: list[str]) -> None:
    """Record a row's first time, which is that of the out-of-place collective."""
    columns = [each for each in test.columns if each != "redop"]
    if "redop" in test.columns and words[at := test.columns.index("redop")].isalpha():
        test.reduces = words.pop(at) != "none"  # the column may be blank
    if "type" in columns and words[columns.index("type")].isdecimal():
        raise ValueError  # a number in groups of digits has shifted the cells
    if len(words) < len(columns):
        raise IndexError
    cells = list(zip(columns, words, strict=False))
    title, time = next(each for each in cells if each[0].startswith(("time", "cputime")))
    seconds = float(time) * _SECONDS_IN.get(title.partition("(")[2].rstrip(")"), 1e-6)
    size = int(next(cell for title, cell in cells if _name(title) == "size"))
    if not (math.isfinite(seconds) and 0 < seconds < 1e6 and size < 1 << 60):
        raise ValueError
    if size:
        test.seconds[size].append(seconds)
        bus = next((float(cell) for title, cell in cells if title.startswith("busbw")), 0.0)
        test.bus_factor = bus * 1e9 * seconds / size if math.isfinite(bus) else None


def with_tests(profile: Profile, tests: Sequence[NcclTable]) -> Profile:
    """Replace the profile's links: tests on one node give those within it, and the others
    those between nodes. In each set, only the tests on the most ranks count."""
    for place, spans_nodes in (("within", False), ("between", True)):
        if not (matching := [test for test in tests if (test.nodes > 1) == spans_nodes]):
            continue
        largest = max(matching, key=lambda test: test.ranks)
        curves = {test.kind: test.points() for test in matching if test.ranks == largest.ranks}
        links = Links(source="nccl-tests", measured=True, ranks=largest.ranks, curves=curves)
        profile = replace(
            profile,
            nodes=largest.nodes,
            ranks_per_node=max(1, *(test.ranks // test.nodes for test in tests)),
            within=links if place == "within" else profile.within,
            between=links if place == "between" else profile.between,
        )
    return profile
