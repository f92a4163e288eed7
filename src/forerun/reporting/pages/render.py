"""A page as one file, with no script and nothing to fetch. Its charts are SVG from a template,
since importing a plotting library would take longer than all else that ends a run."""

from functools import cache
from pathlib import Path

import jinja2

from forerun.console.messages import printable
from forerun.files.atomic import write_text
from forerun.reporting.pages.parts import Chart, Line, Page
from forerun.reporting.pages.scales import Scale, short

_SIGNATURE = b'<meta name="generator" content="forerun">'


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
    environment.globals.update(Scale=Scale, scales=_scales, points=_points, zip=zip)
    environment.filters.update(short=short, kind=lambda part: type(part).__name__)
    return environment.get_template("page.html")


def _scales(chart: Chart) -> tuple[dict[str, Scale], Scale]:
    """One for each x axis, and that of y."""
    across = {
        axis: Scale.spanning([0, *(x for line in chart.lines for x in line.xs[axis])])
        for axis in chart.lines[0].xs
    }
    ys = [y for line in chart.lines for y in line.ys] + [level.y for level in chart.levels]
    return across, Scale.spanning(ys + [0] * chart.from_zero, padded=True)


def _points(line: Line, axis: str, across: Scale, up: Scale) -> list[tuple[float, float]]:
    """In percent, from the top left."""
    pairs = zip(line.xs[axis], line.ys, strict=True)
    return [(across.percent(x), round(100 - up.percent(y), 2)) for x, y in pairs]
