"""Reading the times of a click log, and finding how they are written."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from forerun.data.clicks.cells import MISSING_WORDS, Hashes, as_floats, as_text, hash_of
from forerun.data.clicks.readers import CellBlock
from forerun.files.errors import UserError

ISO, NUMBER = "iso", "number"  # A plain number, such as a day's, orders rows but has no calendar.
_UNITS = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_PLAUSIBLE_SECONDS = 6e8, 2.5e9  # 1989 to 2049
_MAX_SECONDS = 1e10  # A larger number is in a finer unit than the format says.
_BY_DIGITS = {
    8: ["%Y%m%d", "%y%m%d%H"],
    10: ["%Y%m%d%H"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
    17: ["%Y%m%d%H%M%S%f"],
}
_WRITTEN = [
    date + clock
    for date in ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%Y", "%m/%d/%Y")
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_HOUR, _DAY = 3600, 86_400
_HASHES = np.array([*(hash_of(str(number)) for number in range(24)), hash_of("")], np.uint32)


class Times(NamedTuple):
    """Both are seconds since 1970 as `[rows]`, with NaN where a row has no time."""

    utc: NDArray[np.float64]
    local: NDArray[np.float64]
    """The clock as it is written, since people click by their own time of day."""

    def feature(self, part: str) -> Hashes:
        """Return the `hour` from 0 to 23, or the `weekday` from 0 for Monday, as a category."""
        values = self.local // _HOUR % 24 if part == "hour" else (self.local // _DAY + 3) % 7
        indices = np.where(np.isnan(values), -1, values).astype(np.int64)
        return Hashes(np.ones(len(values), np.uint16), _HASHES[indices])

    def features(self, time_format: str) -> list[str]:
        """List the features that such times have."""
        if time_format == NUMBER:
            return []
        has_clock = "%H" in time_format or bool(np.nan_to_num(self.local % _DAY).any())
        return ["hour", "weekday"] if has_clock else ["weekday"]


def check_format(time_format: str) -> None:
    if time_format not in (ISO, NUMBER, *_UNITS) and "%" not in time_format:
        known = ", ".join([ISO, *_UNITS, NUMBER])
        cause = f"expected one of {known}, or a pattern such as %d/%m/%Y, got {time_format!r:.40}"
        raise UserError(f"the time's format: {cause}")


def read_times(block: CellBlock, name: str, time_format: str) -> Times:
    cells, utc = block.column(name), None
    if time_format in (*_UNITS, NUMBER) and not pa.types.is_temporal(cells.type):
        with suppress(pa.ArrowException):
            utc = local = as_floats(cells) / _UNITS.get(time_format, 1)
    if utc is None:
        try:
            distinct = as_text(cells).dictionary_encode()
        except pa.ArrowException:
            raise block.error(0, name, "which is not a time; see --time_column") from None
        parsed = np.array([_parse(text, time_format) for text in distinct.dictionary.to_pylist()])
        utc, local = parsed[distinct.indices.to_numpy()].T
    limit = _MAX_SECONDS if time_format in _UNITS else np.finfo(float).max
    if len(wrong := np.flatnonzero(np.abs(utc) > limit)):
        fault = f"which is not a time in the format {time_format!r}; see --time_format"
        raise block.error(int(wrong[0]), name, fault)
    return Times(utc, local)


def _parse(text: str, time_format: str) -> tuple[float, float]:
    """Return NaN for a missing time, and infinity for a wrong one. ISO 8601 is never ambiguous,
    and is how Parquet's and Python's times are spelled, so it is taken under any format."""
    text = text.strip().removesuffix(" UTC")
    if text.lower() in (*MISSING_WORDS, "nat"):
        return math.nan, math.nan
    with suppress(ValueError, OverflowError, re.error):
        if "%" in time_format and not (time_format in _WRITTEN and _ISO_DATE.match(text)):
            with suppress(ValueError):
                return _seconds(datetime.strptime(text.removesuffix(".0"), time_format))
        if _ISO_DATE.match(text) and time_format != NUMBER:
            with suppress(ValueError):
                return _seconds(datetime.fromisoformat(text))
            return _seconds(datetime.strptime(text, time_format))
        if time_format in (*_UNITS, NUMBER):
            seconds = float(text) / _UNITS.get(time_format, 1)
            return seconds, seconds
    return math.inf, math.inf


def _seconds(moment: datetime) -> tuple[float, float]:
    local = moment.replace(tzinfo=UTC).timestamp()
    return moment.timestamp() if moment.tzinfo else local, local


def find_formats(texts: Sequence[str], *, names_an_hour: bool) -> list[str]:
    """Return the formats in which these distinct values are plausible times. There are two if the
    day and the month cannot be told apart. A stray value is left for the reader to name."""
    if not texts or not re.match(r"\d", usual := sorted(texts, key=len)[len(texts) // 2]):
        return []

    def share_read(time_format: str) -> float:
        low, high = _PLAUSIBLE_SECONDS if is_numeric else (-math.inf, math.inf)
        if not low < _parse(usual, time_format)[0] < high:
            return 0
        return sum(low < _parse(text, time_format)[0] < high for text in texts) / len(texts)

    if is_numeric := re.fullmatch(r"[\d.]+(e\+?\d+)?", usual) and usual.count(".") < 2:
        compact = _BY_DIGITS.get(len(usual.removesuffix(".0")), [])
        formats = [*(reversed(compact) if names_an_hour else compact), *_UNITS]
        return [each for each in formats if share_read(each) > 0.9][:1]
    if share_read(ISO) > 0.9:
        return [ISO]
    shares = {each: share_read(each) for each in _WRITTEN}
    best = max(shares.values())
    return [each for each, share in shares.items() if share == best > 0.9]
