"""What a page can show. Each class has a macro of its name in `parts.html`, and every text is
plain: only the template makes markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Figure(NamedTuple):
    title: str
    value: str
    remark: str = ""


@dataclass(frozen=True)
class Tiles:
    figures: Sequence[Figure]


class ChartLine(NamedTuple):
    name: str
    colour: int
    xs: Mapping[str, Sequence[float]]
    """The x values on each axis that the chart can have."""
    ys: Sequence[float]
    style: Literal["solid", "faint", "dotted"] = "solid"
    """A dotted line has a dot on each point."""


class Level(NamedTuple):
    """A dashed line across a chart, to compare with."""

    name: str
    y: float


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[ChartLine]
    levels: Sequence[Level] = ()
    note: str = ""
    from_zero: bool = False
    is_main: bool = False


class Bar(NamedTuple):
    name: str
    amounts: Mapping[str, float]
    label: str

    @property
    def total(self) -> float:
        return sum(self.amounts.values())


@dataclass(frozen=True)
class Bars:
    """Stacked bars, all to one scale."""

    title: str
    colours: Mapping[str, int]
    bars: Sequence[Bar]
    note: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    alignment: str = ""
    """A < or > for each column; the last holds for any further ones."""
    note: str = ""
    is_folded: bool = False


class TimelineBar(NamedTuple):
    name: str
    kind: str
    start: float
    end: float


class Track(NamedTuple):
    name: str
    blocks: Sequence[TimelineBar]


@dataclass(frozen=True)
class Timeline:
    title: str
    colours: Mapping[str, int]
    tracks: Sequence[Track]
    end: float
    unit: str
    note: str = ""


class Guess(NamedTuple):
    token: str
    probability: float
    is_right: bool


class Blank(NamedTuple):
    answer: str
    guesses: Sequence[Guess]


@dataclass(frozen=True)
class Passages:
    title: str
    passages: Sequence[Sequence[str | Blank]]
    note: str = ""


class Span(NamedTuple):
    text: str
    labels: Sequence[str]
    wrong_labels: Sequence[str]
    is_right: bool


@dataclass(frozen=True)
class MarkedTexts:
    title: str
    texts: Sequence[Sequence[str | Span]]
    note: str = ""


@dataclass(frozen=True)
class Matrix:
    """Counts for each pair of labels, shaded by their share of the row."""

    title: str
    labels: Sequence[str]
    counts: Sequence[Sequence[int]]
    note: str = ""


@dataclass(frozen=True)
class Command:
    title: str
    text: str
    note: str = ""


Part = Tiles | Chart | Bars | Table | Timeline | Passages | MarkedTexts | Matrix | Command


class Section(NamedTuple):
    """A section without parts is left out of the page."""

    title: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    sections: Sequence[Section]
    axes: Sequence[str] = ()
    """The reader can plot every chart against each of these, of which there are up to three."""
