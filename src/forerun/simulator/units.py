"""Bandwidths and times as people write them."""

import re
from typing import NamedTuple

from forerun.files.errors import UserError

_QUANTITY = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*"
_BANDWIDTH_UNIT = r"([kKmMgGtT]?)(i?)((?i:bytes?|bits?|b))(?:/s|ps)?"
_NS_IN = {"ns": 1.0, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9}
SMALLEST, LARGEST = 1e-9, 1e12  # These bound every amount, so that no time overflows.


class Amount(NamedTuple):
    """Bytes a nanosecond or nanoseconds; or, if `relative`, a factor on what a file says."""

    value: float
    relative: bool = False

    def instead_of(self, original: float) -> float:
        return original * self.value if self.relative else self.value


def file_bandwidth(gigabytes_per_second: float) -> float:
    """Convert the "GB/s" of ASTRA-sim's and SimAI's files, which are GiB/s, to bytes per ns."""
    return gigabytes_per_second * 2**30 / 1e9


def parse_bandwidth(text: str) -> Amount:
    expected = "a bandwidth with its unit, such as 25GB/s, 25GiB/s or 200Gbit/s, or a factor (2x)"
    number, unit = _split(text, expected)
    if unit.lower() == "x":
        return _in_range(Amount(number, relative=True), text, SMALLEST)
    found = re.fullmatch(_BANDWIDTH_UNIT, unit)
    if not found:
        raise UserError(f"expected {expected}, got {text!r}")
    prefix, binary, symbol = found.groups()
    if symbol == "b" and prefix in ("g", "m", "t") and not unit.endswith("ps"):
        raise UserError(f"{text!r} could be bits or bytes; write GB/s or Gbit/s")
    is_bits = symbol == "b" or symbol.lower().startswith("bit")
    scale = (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    return _in_range(Amount(number * scale / (8 if is_bits else 1) / 1e9), text, SMALLEST)


def parse_latency(text: str) -> Amount:
    expected = "a time with its unit, such as 500ns, 2us or 0.1ms, or a factor (2x)"
    number, unit = _split(text, expected)
    if unit.lower() == "x":
        return _in_range(Amount(number, relative=True), text, 0)
    if number and unit.lower() not in _NS_IN:
        raise UserError(f"expected {expected}, got {text!r}")
    return _in_range(Amount(number * _NS_IN.get(unit.lower(), 0)), text, 0)


def scaled(text: str, factor: float) -> str:
    """Multiply a bandwidth, a time or a factor, and keep its unit."""
    number, unit = _split(text, "a number with its unit")
    return f"{number * factor!r}{unit}"


def _split(text: str, expected: str) -> tuple[float, str]:
    found = re.fullmatch(_QUANTITY, text) if len(text) < 100 else None
    if not found:
        raise UserError(f"expected {expected}, got {text[:100]!r}")
    return float(found[1]), found[2]


def _in_range(amount: Amount, text: str, least: float) -> Amount:
    if not least <= amount.value <= LARGEST:
        raise UserError(f"{text!r} is too {'small' if amount.value < least else 'large'}")
    return amount
