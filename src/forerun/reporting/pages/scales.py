"""Axes with round ticks, and numbers as a page writes them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_ABOUT_TICKS = 5


class Scale(NamedTuple):
    low: float
    high: float
    step: float

    @classmethod
    def spanning(cls, values: Iterable[float], *, padded: bool = False) -> "Scale":
        """With `padded`, no value but 0 lies on an end."""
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
        """Each one's place in percent, and its label."""
        first, last = math.ceil(self.low / self.step), math.floor(self.high / self.step)
        values = (index * self.step for index in range(first, last + 1))
        return [(self.percent(value), short(value, digits=9)) for value in values]


def short(value: float, digits: int = 3) -> str:
    """`12.3k`, `0.25`, `3e-5`."""
    value = float(f"{value:.{digits}g}")
    for size, prefix in _PREFIXES:
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.{digits}g}{prefix}"
    return f"{value:.{digits}g}".replace("e-0", "e-")


def time_unit(seconds: float) -> tuple[float, str]:
    """The one that suits times of up to this."""
    units = (3600, "hours", 3), (60, "minutes", 3), (1, "seconds", 1), (1e-3, "ms", 1)
    fitting = ((size, name) for size, name, least in units if seconds >= least * size)
    return next(fitting, (1e-6, "µs"))
