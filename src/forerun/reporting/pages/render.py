"""A page as one file, with no script and nothing to fetch. Its charts are SVG from a template,
since importing a plotting library would take longer than all else that ends a run."""

import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from forerun.console.messages import printable
from forerun.files.atomic import write_text
from forerun.reporting.pages.parts import Chart, ChartLine, Page

_SIGNATURE = b'<meta name="generator" content="forerun">'
_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_ABOUT_TICKS = 5


def write_page(path: Path, page: Page) -> None:
    text = _template().render(page=page)
    write_text(path, printable(text).encode(errors="backslashreplace").decode())


def is_own_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(256)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(AxisScale=AxisScale, scales=_scales, points=_points, zip=zip)
    environment.filters.update(short=short, kind=lambda part: type(part).__name__)
    return environment.get_template("page.html")


class AxisScale(NamedTuple):
    low: float
    high: float
    step: float

    @classmethod
    def spanning(cls, values: Iterable[float], *, padded: bool = False) -> "AxisScale":
        """Fit a scale to the values. With `padded`, no value but 0 lies on an end."""
        listed = list(values)
        low, high = min(listed, default=0), max(listed, default=0)
        if high - low <= max(1e-6 * abs(high), 1e-100):
            margin = abs(high) / 10 if abs(high) > 1e-100 else 1
            low, high = low and low - margin, high + margin
        elif padded:
            margin = (high - low) / 25
            low, high = max(low - margin, 0 if low >= 0 else -math.inf), high + margin
        rough = (high - low) / _ABOUT_TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= 0.8 * rough)
        return cls(low, high, step)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's place in percent, and its label."""
        first, last = math.ceil(self.low / self.step), math.floor(self.high / self.step)
        values = (index * self.step for index in range(first, last + 1))
        return [(self.percent(value), short(value, digits=9)) for value in values]


def short(value: float, digits: int = 3) -> str:
    """Format a number compactly, as in `12.3k`, `0.25` or `3e-5`."""
    value = float(f"{value:.{digits}g}")
    for size, prefix in _PREFIXES:
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.{digits}g}{prefix}"
    return f"{value:.{digits}g}".replace("e-0", "e-")


def time_unit(seconds: float) -> tuple[float, str]:
    """Choose the unit, as its seconds and its name, that suits times of up to `seconds`."""
    units = (3600, "hours", 3), (60, "minutes", 3), (1, "seconds", 1), (1e-3, "ms", 1)
    fitting = ((size, name) for size, name, least in units if seconds >= least * size)
    return next(fitting, (1e-6, "µs"))


def _scales(chart: Chart) -> tuple[dict[str, AxisScale], AxisScale]:
    """Return a scale for each x axis, and the scale of y."""
    x_scales = {
        axis: AxisScale.spanning([0, *(x for line in chart.lines for x in line.xs[axis])])
        for axis in chart.lines[0].xs
    }
    ys = [y for line in chart.lines for y in line.ys] + [level.y for level in chart.levels]
    return x_scales, AxisScale.spanning([*ys, 0] if chart.from_zero else ys, padded=True)


def _points(
    line: ChartLine, axis: str, x_scale: AxisScale, y_scale: AxisScale
) -> list[tuple[float, float]]:
    """Place a line's points, in percent from the top left."""
    pairs = zip(line.xs[axis], line.ys, strict=True)
    return [(x_scale.percent(x), round(100 - y_scale.percent(y), 2)) for x, y in pairs]
