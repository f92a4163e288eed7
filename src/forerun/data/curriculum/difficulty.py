"""Ranking examples by difficulty, for a curriculum.

A ranking comes from a user's function, from the files of DeepSpeed's data analyzer, or from a
built-in metric: the length of an example, the rarity of its tokens, or both.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.curriculum.step_plan import Ints
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError, suggestion
from forerun.formats.indexed_rows import read_indexed_rows, table_files
from forerun.settings.blocks import LARGEST
from forerun.settings.data_efficiency import METRICS_PATH, RESHAPE, TRUNCATE, Metric
from forerun.settings.functions import Function

logger = logging.getLogger(__name__)

LENGTH, RARITY, BOTH = "length", "rarity", "length-and-rarity"
BUILT_IN = {
    **dict.fromkeys(("seqlen", TRUNCATE, RESHAPE), LENGTH),
    **dict.fromkeys(("voc", "vocab_rarity", "vocabularyrarity"), RARITY),
    **dict.fromkeys(("seqlenvocabrarity", "seqlen_vocab_rarity"), BOTH),
}
_EXAMPLES_AT_ONCE = 2048
_MAX_THREADS = 16

T = TypeVar("T")

Build = Callable[[], "Ranking"]
_EXAMPLES_PROBED = 256


@dataclass(frozen=True)
class Ranking:
    order: Ints
    """These are the examples' numbers, sorted by difficulty and then by number."""
    ranks: Ints
    """This is each example's index in `order`."""
    values: Ints
    """The difficulties follow `order`. Rounding them up changes no comparison with an integer."""

    @classmethod
    def by(cls, values: NDArray[Any], ties: NDArray[Any] | None = None) -> "Ranking":
        order = np.argsort(values, kind="stable") if ties is None else np.lexsort((ties, values))
        return cls.in_order(order, values[order])

    @classmethod
    def in_order(cls, order: Ints, values: NDArray[Any]) -> "Ranking":
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        rounded = np.ceil(values, dtype=float).clip(-LARGEST, 2 * LARGEST)
        return cls(order, ranks, rounded.astype(np.int64))

    def values_of(self, numbers: Ints) -> Ints:
        return self.values[self.ranks[numbers]]

    def admitted(self, metric: Metric, difficulty: int) -> int:
        """Count the examples, from the start of the order, that this difficulty admits."""
        count = len(self.order)
        if metric.difficulty_type == "percentile":
            return min(max(count * difficulty // metric.max_difficulty, 0), count)
        return int(np.searchsorted(self.values, difficulty, "right"))


@dataclass
class DifficultyAnalyzer:
    count: int
    read: Callable[[Ints], tuple[Ints, Ints]]
    """This maps example numbers to their unmasked ids `[tokens]` and offsets `[examples + 1]`."""
    vocab_size: int = 0
    """If this is 0, the vocabulary ends at the largest id that occurs."""
    read_lengths: Callable[[Ints], Ints] | None = None
    """This is given where the lengths are known without reading the tokens."""
    threads: int = min(os.cpu_count() or 1, _MAX_THREADS)

    def built_in(self, kind: str) -> Ranking:
        if kind == BOTH:
            return Ranking.by(self.lengths, ties=self.rarities)
        return Ranking.by(self.lengths if kind == LENGTH else self.rarities)

    @cached_property
    def lengths(self) -> Ints:
        measure = self.read_lengths or (lambda numbers: np.diff(self.read(numbers)[1]))
        return np.concatenate(list(self._map_chunks(measure)))

    @cached_property
    def rarities(self) -> Ints:
        """An example's rarity is the floor of the sum of -ln(frequency) over its tokens."""
        counts = np.zeros(self.vocab_size, np.int64)
        for more in self._map_chunks(lambda numbers: np.bincount(self.read(numbers)[0])):
            counts = np.pad(counts, (0, max(len(more) - len(counts), 0)))
            counts[: len(more)] += more
        counts = np.maximum(counts, 1)
        surprisals = -np.log(counts / counts.sum())

        def summed(numbers: Ints) -> Ints:
            ids, offsets = self.read(numbers)
            sums = np.add.reduceat(np.append(surprisals.take(ids), 0), offsets[:-1])
            return np.where(np.diff(offsets), sums, 0).astype(np.int64)

        return np.concatenate(list(self._map_chunks(summed)))

    def with_function(self, name: str, function: Function, numbers: Ints) -> NDArray[np.float64]:
        """Apply a user's metric on this thread alone, since it need not be thread-safe."""
        values = np.empty(len(numbers))
        for first in range(0, len(numbers), _EXAMPLES_AT_ONCE):
            ids, offsets = self.read(numbers[first : first + _EXAMPLES_AT_ONCE])
            for index, (start, end) in enumerate(pairwise(offsets.tolist()), first):
                values[index] = _call_metric(name, function, ids[start:end], numbers[index])
        return values

    def _map_chunks(self, measure: Callable[[Ints], T]) -> Iterator[T]:
        def run(first: int) -> T:
            return measure(np.arange(first, min(first + _EXAMPLES_AT_ONCE, self.count)))

        firsts, in_flight = range(0, self.count, _EXAMPLES_AT_ONCE), 8 * self.threads
        with ThreadPoolExecutor(self.threads, thread_name_prefix="metrics") as pool:
            for start in range(0, len(firsts), in_flight):
                yield from pool.map(run, firsts[start : start + in_flight])


@dataclass(frozen=True)
class Difficulties:
    analyzer: DifficultyAnalyzer
    functions: Mapping[str, Function]
    cache: Callable[[str, Build], Ranking] = lambda source, build: build()
    """The cache returns the ranking that it has from a source, and otherwise builds it."""
    sources: dict[str, str] = field(default_factory=dict)
    """Each metric gets, on first use, a fingerprint that differs if its ranking does."""

    def by_length(self) -> Ranking:
        return self.cache(LENGTH, partial(self.analyzer.built_in, LENGTH))

    def ranking(self, name: str, metric: Metric) -> Ranking:
        if name not in self.sources:
            self.sources[name] = self._source(name, metric)
        return self.cache(self.sources[name], partial(self._build, name, metric))

    def _source(self, name: str, metric: Metric) -> str:
        if name in self.functions:  # A function is recognised by its values on a few examples.
            probes = np.arange(0, self.analyzer.count, -(-self.analyzer.count // _EXAMPLES_PROBED))
            values = self.analyzer.with_function(name, self.functions[name], probes)
            return f"function-{xxhash.xxh3_64_hexdigest(name.encode() + values.tobytes())}"
        if tables := index_tables(metric):
            logger.info("The metric %s is read from %s.", name, tables[0])
            files = [path for table in tables for path in table_files(table) if path.is_file()]
            return f"index-{xxhash.xxh3_64_hexdigest(''.join(map(file_digest, files)).encode())}"
        if name not in BUILT_IN:
            raise UserError(
                f"{METRICS_PATH}.{name}: has no index files, and is not built in"
                f"{suggestion(name, BUILT_IN) or '.'} "
                f"For your own, give --metric_functions {name}=FILE.py:FUNCTION"
            )
        missing = metric.index_to_sample_path
        reason = f", as there is no {missing}.idx" if missing else ""
        logger.info("The metric %s is computed from the examples%s.", name, reason)
        return BUILT_IN[name]

    def _build(self, name: str, metric: Metric) -> Ranking:
        if self.sources[name] == BUILT_IN.get(name):
            return self.analyzer.built_in(self.sources[name])
        if name in self.functions:
            everything = np.arange(self.analyzer.count)
            return Ranking.by(self.analyzer.with_function(name, self.functions[name], everything))
        return read_ranking(index_tables(metric), self.analyzer.count)


def index_tables(metric: Metric) -> list[str]:
    """List the analyzer's tables that the metric reads, or none if it names none that exists."""
    by_value = metric.difficulty_type == "value"
    names = [metric.index_to_sample_path, *([metric.index_to_metric_path] if by_value else [])]
    if not any(path.exists() for name in names if name for path in table_files(name)):
        return []
    if None in names:
        cause = "a metric by value needs both index_to_sample_path and index_to_metric_path"
        raise UserError(cause, next(filter(None, names)))
    return list(filter(None, names))


def read_ranking(tables: list[str], examples: int) -> Ranking:
    """Read the table `index_to_sample` and, for a metric by value, `index_to_metric`."""
    samples = read_indexed_rows(tables[0])
    if len(samples.values) != examples:
        raise UserError(
            f"numbers {len(samples.values):,} examples, but the training data has {examples:,}, "
            "so it was made for other ones",
            tables[0],
        )
    order = samples.values.astype(np.int64)
    if not np.array_equal(np.sort(order), np.arange(examples)):
        cause = f"is no index_to_sample: it does not list each of the {examples:,} examples once"
        raise UserError(cause, tables[0])
    rows = np.repeat(np.arange(len(samples.lengths)), samples.lengths)
    # A row of a merged table holds several values, and is already in their order.
    if "percentile_merged" not in Path(tables[0]).name:
        order = order[np.lexsort((order, rows))]
    if len(tables) == 1:
        return Ranking.in_order(order, rows)

    metric = read_indexed_rows(tables[1])
    if len(metric.lengths) != len(samples.lengths):
        raise UserError(
            f"has {len(metric.lengths):,} rows, and {tables[0]} has {len(samples.lengths):,}; "
            "a percentile_merged file serves only for percentiles",
            tables[1],
        )
    if (metric.lengths != 1).any() or (metric.values[1:] <= metric.values[:-1]).any():
        raise UserError("is no index_to_metric: its rows are not single rising values", tables[1])
    return Ranking.in_order(order, metric.values[rows])


def _call_metric(name: str, function: Function, ids: Ints, number: Any) -> float:
    try:
        value = float(function(ids))
    except Exception as error:
        cause = f"the metric {name} gives no number for example {number}: {error!r:.200}"
        raise UserError(cause) from error
    if math.isnan(value):
        raise UserError(f"the metric {name} gives NaN for example {number}")
    return value
