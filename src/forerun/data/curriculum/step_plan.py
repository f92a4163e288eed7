"""What a step does to its examples and how much work that is, found from their lengths alone."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_STEPS_COUNTED = 1000
_SAMPLES_PER_RUN_SO_FAR = 100


def special_tokens(has_pairs: bool) -> int:
    return 3 if has_pairs else 2


class TokenCounts(NamedTuple):
    """This is the work of one step, or the sum over many."""

    examples: float
    tokens: float
    layer_tokens: float
    """Each token counts once for every layer that it goes through."""
    undropped_layer_tokens: float
    uncut_layer_tokens: float
    """These are the layer tokens without dropping or truncation."""

    def times(self, count: float) -> "TokenCounts":
        return TokenCounts(*(count * amount for amount in self))

    @property
    def compute_saved(self) -> float:
        return 1 - self.layer_tokens / max(self.uncut_layer_tokens, 1)


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """Lengths include special tokens, of which every piece of an example gets its own."""

    step: int
    """Steps are counted from 1."""
    difficulties: Mapping[str, int] = field(default_factory=dict)
    truncated: int
    """An example is cut off here."""
    length: int
    """What truncation leaves is cut into pieces of at most this length."""
    kept: int | None = None
    """This many of `length` tokens go through a dropping layer."""
    dropping_layers: tuple[int, ...] = ()
    depth: int = 1

    @property
    def drops(self) -> bool:
        return self.kept is not None and self.kept < self.length and bool(self.dropping_layers)

    def piece_counts(self, lengths: Ints, special_tokens: int) -> Ints:
        text = np.minimum(lengths, self.truncated) - special_tokens
        pieces: Ints = np.maximum(-(-text // (self.length - special_tokens)), 1)
        return pieces

    def cut_lengths(self, lengths: Ints, special_tokens: int) -> Ints:
        """Return the total length of each example's pieces."""
        added = special_tokens * (self.piece_counts(lengths, special_tokens) - 1)
        cut: Ints = np.minimum(lengths, self.truncated) + added
        return cut

    def packed_lengths(self, lengths: Ints, special_tokens: int, max_tokens: int) -> Ints:
        """An example that fits a pack is not lost for the special tokens that its pieces add."""
        room = np.maximum(np.minimum(lengths, self.truncated), max_tokens)
        packed: Ints = np.minimum(self.cut_lengths(lengths, special_tokens), room)
        return packed

    def kept_counts(self, lengths: Ints | int) -> Any:
        """Count the tokens that a dropping layer keeps of pieces with these lengths."""
        return -(-lengths * min(self.kept or self.length, self.length) // self.length)

    def work(self, lengths: Ints, special_tokens: int) -> TokenCounts:
        cut = self.cut_lengths(lengths, special_tokens)
        full_pieces = self.piece_counts(lengths, special_tokens) - 1
        kept = full_pieces * self.kept_counts(self.length)
        kept += self.kept_counts(cut - full_pieces * self.length)
        tokens = int(cut.sum())
        skipped = len(self.dropping_layers) * (tokens - int(kept.sum()))
        undropped, uncut = self.depth * tokens, self.depth * int(lengths.sum())
        return TokenCounts(len(lengths), tokens, undropped - skipped, undropped, uncut)

    def metrics(self, work: TokenCounts) -> dict[str, Any]:
        """Return the step's entries for `metrics.jsonl` and the preview."""
        metrics: dict[str, Any] = {}
        if self.difficulties:
            metrics["curriculum"] = dict(self.difficulties)
        if self.kept is not None:
            metrics["random_ltd"] = self.kept
        return metrics | {
            "batch_size": int(work.examples),
            "batch_tokens": int(work.tokens),
            "compute_saved": round(work.compute_saved, 6),
        }


def sampled_steps(last: int | None = None) -> Iterator[int]:
    """Yield each of the first thousand steps, and after that steps that are 1% apart."""
    step = 0
    while last is None or step < last:
        step += 1 if step < _STEPS_COUNTED else step // _SAMPLES_PER_RUN_SO_FAR
        yield min(step, last or step)


class Forecast:
    """A run's total work is interpolated from that of `sampled_steps`, which is read lazily."""

    def __init__(self, samples: Iterable[TokenCounts]) -> None:
        self._samples = zip(sampled_steps(), samples, strict=False)
        self._steps, self._totals = [0], [TokenCounts(0, 0, 0, 0, 0)]
        self._last_sample = self._totals[0]

    def total(self, steps: int) -> TokenCounts:
        while self._steps[-1] < max(steps, 1):
            self._extend()
        after = max(bisect_left(self._steps, steps), 1)
        first, last = self._steps[after - 1 : after + 1]
        share = (steps - first) / (last - first)
        pairs = zip(*self._totals[after - 1 : after + 1], strict=True)
        return TokenCounts(*(a + (b - a) * share for a, b in pairs))

    def _extend(self) -> None:
        step, sample = next(self._samples)
        skipped = step - self._steps[-1] - 1
        columns = zip(self._totals[-1], self._last_sample, sample, strict=True)
        self._totals.append(
            TokenCounts(*(total + b + skipped * (a + b) / 2 for total, a, b in columns))
        )
        self._steps.append(step)
        self._last_sample = sample
