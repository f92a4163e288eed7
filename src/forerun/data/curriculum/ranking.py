"""Examples in order of difficulty, and how many of them a difficulty admits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.data.curriculum.plan import Ints
from forerun.files.errors import UserError
from forerun.formats.indexed_rows import read_indexed_rows, table_files
from forerun.settings.blocks import LARGEST
from forerun.settings.data_efficiency import Metric


@dataclass(frozen=True)
class Ranking:
    order: Ints
    """The examples' numbers, by difficulty and then by number."""
    ranks: Ints
    """Each example's place in `order`."""
    values: Ints
    """Along `order`. Rounded up, which changes no comparison with a whole difficulty."""

    @classmethod
    def by(cls, values: NDArray[Any], ties: NDArray[Any] | None = None) -> "Ranking":
        order = np.argsort(values, kind="stable") if ties is None else np.lexsort((ties, values))
        return cls.in_order(order, values[order])

    @classmethod
    def in_order(cls, order: Ints, values: NDArray[Any]) -> "Ranking":
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return cls(
            order, ranks, np.ceil(values, dtype=float).clip(-LARGEST, 2 * LARGEST).astype(np.int64)
        )

    def values_of(self, numbers: Ints) -> Ints:
        return self.values[self.ranks[numbers]]

    def admitted(self, metric: Metric, difficulty: int) -> int:
        """How many, from the start of the order."""
        count = len(self.order)
        if metric.difficulty_type == "percentile":
            return min(max(count * difficulty // metric.max_difficulty, 0), count)
        return int(np.searchsorted(self.values, difficulty, "right"))


def index_tables(metric: Metric) -> list[str]:
    """The analyzer's tables that the metric reads, or none if it names none that exists."""
    by_value = metric.difficulty_type == "value"
    names = [metric.index_to_sample_path, *([metric.index_to_metric_path] if by_value else [])]
    if not any(path.exists() for name in names if name for path in table_files(name)):
        return []
    if None in names:
        cause = "a metric by value needs both index_to_sample_path and index_to_metric_path"
        raise UserError(cause, next(filter(None, names)))
    return list(filter(None, names))


def read_ranking(tables: list[str], examples: int) -> Ranking:
    """From `index_to_sample` and, for a metric by value, `index_to_metric`."""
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
    if (
        "percentile_merged" not in Path(tables[0]).name
    ):  # in which a row holds several values, in order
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
