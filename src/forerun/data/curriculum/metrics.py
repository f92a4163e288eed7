"""How difficult each example is: its length, its words' rarity, or what a user's function says."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.data.curriculum.plan import Ints
from forerun.data.curriculum.ranking import Ranking
from forerun.files.errors import UserError
from forerun.settings.data_efficiency import RESHAPE, TRUNCATE
from forerun.settings.functions import Function

LENGTH, RARITY, BOTH = "length", "rarity", "length-and-rarity"
BUILT_IN = {
    **dict.fromkeys(("seqlen", TRUNCATE, RESHAPE), LENGTH),
    **dict.fromkeys(("voc", "vocab_rarity", "vocabularyrarity"), RARITY),
    **dict.fromkeys(("seqlenvocabrarity", "seqlen_vocab_rarity"), BOTH),
}
_EXAMPLES_AT_ONCE = 2048
_MOST_THREADS = 16

T = TypeVar("T")


@dataclass
class Measurer:
    count: int
    read: Callable[[Ints], tuple[Ints, Ints]]
    """From examples' numbers to their unmasked ids, end to end, and the offsets of each."""
    vocab_size: int = 0
    """Without it, the largest id that occurs is the last."""
    read_lengths: Callable[[Ints], Ints] | None = None
    """Where they are known without the tokens."""
    threads: int = min(os.cpu_count() or 1, _MOST_THREADS)

    def built_in(self, kind: str) -> Ranking:
        if kind == BOTH:
            return Ranking.by(self.lengths, ties=self.rarities)
        return Ranking.by(self.lengths if kind == LENGTH else self.rarities)

    @cached_property
    def lengths(self) -> Ints:
        measure = self.read_lengths or (lambda numbers: np.diff(self.read(numbers)[1]))
        return np.concatenate(list(self._each_chunk(measure)))

    @cached_property
    def rarities(self) -> Ints:
        """The whole part of the sum of -ln(frequency) over an example's tokens."""
        counts = np.zeros(self.vocab_size, np.int64)
        for more in self._each_chunk(lambda numbers: np.bincount(self.read(numbers)[0])):
            counts = np.pad(counts, (0, max(len(more) - len(counts), 0)))
            counts[: len(more)] += more
        counts = np.maximum(counts, 1)
        surprises = -np.log(counts / counts.sum())

        def summed(numbers: Ints) -> Ints:
            ids, offsets = self.read(numbers)
            sums = np.add.reduceat(np.append(surprises.take(ids), 0), offsets[:-1])
            return np.where(np.diff(offsets), sums, 0).astype(np.int64)

        return np.concatenate(list(self._each_chunk(summed)))

    def with_function(self, name: str, function: Function, numbers: Ints) -> NDArray[np.float64]:
        """On this thread alone, since a user's function need not be safe on several."""
        values = np.empty(len(numbers))
        for first in range(0, len(numbers), _EXAMPLES_AT_ONCE):
            ids, offsets = self.read(numbers[first : first + _EXAMPLES_AT_ONCE])
            for index, (start, end) in enumerate(pairwise(offsets.tolist()), first):
                values[index] = _called(name, function, ids[start:end], numbers[index])
        return values

    def _each_chunk(self, measure: Callable[[Ints], T]) -> Iterator[T]:
        def run(first: int) -> T:
            return measure(np.arange(first, min(first + _EXAMPLES_AT_ONCE, self.count)))

        firsts, in_flight = range(0, self.count, _EXAMPLES_AT_ONCE), 8 * self.threads
        with ThreadPoolExecutor(self.threads, thread_name_prefix="metrics") as pool:
            for start in range(0, len(firsts), in_flight):
                yield from pool.map(run, firsts[start : start + in_flight])


def _called(name: str, function: Function, ids: Ints, number: Any) -> float:
    try:
        value = float(function(ids))
    except Exception as error:
        cause = f"the metric {name} gives no number for example {number}: {error!r:.200}"
        raise UserError(cause) from error
    if math.isnan(value):
        raise UserError(f"the metric {name} gives NaN for example {number}")
    return value
