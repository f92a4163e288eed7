"""Choosing each step's examples under a curriculum or with dynamic batching.

All examples are shuffled, again and again, into one endless order; a *place* counts along it.
A curriculum walks that order and skips what it does not admit. So samples are uniform over the
pool, none repeats before the walk has come round, and one integer says how far it has come.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from forerun.data.batching.examples import Examples
from forerun.data.batching.keys import Key, Purpose, make_key, permute, unpermute
from forerun.data.batching.packing import NO_LIMIT, PackRules, Packs, cut_packs, cut_sorted_packs
from forerun.data.batching.ragged import Flags, Ints
from forerun.data.batching.sampling import BatchIndices, BatchSampler, Cursor
from forerun.data.curriculum.difficulty import Difficulties, Ranking
from forerun.data.curriculum.step_plan import StepPlan
from forerun.files.errors import UserError
from forerun.settings.data_efficiency import (
    BATCHING_PATH,
    METRICS_PATH,
    EfficiencyConfig,
)

_MAX_STRIDE = 1 << 20
_INITIAL_LOOKAHEAD = 64  # This many examples are tried first; the steps do not depend on it.


class SampledStep(NamedTuple):
    plan: StepPlan
    indices: BatchIndices
    lengths: Ints
    """These are the examples' lengths before truncation."""
    pack_offsets: Ints
    after: Cursor
    """The next step starts at this position. The counts are those of this step alone."""


@dataclass(frozen=True)
class PlainSampler:
    """Truncation and token dropping keep the ordinary order of examples, which this samples."""

    examples: Examples
    batches: BatchSampler
    by_length: Ranking | None = None
    """This gives the lengths where the examples know only their padded ones."""
    packs_per_step: int = 1

    def sample(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[SampledStep]:
        batches = self.batches.sample(self.examples, cursor)
        for plan, (indices, after) in zip(plans, batches, strict=False):
            lengths = np.concatenate([self._lengths(epoch, numbers) for epoch, numbers in indices])
            yield SampledStep(plan, indices, lengths, np.array([0, len(lengths)]), after)

    def _lengths(self, epoch: int, numbers: Ints) -> Ints:
        ranking = self.by_length
        return ranking.values_of(numbers) if ranking else self.examples.lengths(epoch, numbers)


@dataclass(frozen=True)
class PackingSampler(ABC):
    """This cuts an endless order of the examples into packs. Without dynamic batching, a step is
    one pack with a fixed budget of examples or tokens."""

    efficiency: EfficiencyConfig
    by_length: Ranking
    rules: PackRules
    packs_per_step: int
    special_tokens: int

    @property
    def count(self) -> int:
        return len(self.by_length.order)

    def sample(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[SampledStep]:
        consumed = cursor.epoch * self.count + cursor.position
        place, step, used = consumed + cursor.passed_over, cursor.step, _INITIAL_LOOKAHEAD
        for plan in plans:
            skipped = (plan.step - step - 1) * used
            start, too_long, in_small_packs = place + skipped, 0, 0
            place, step, packs = start, plan.step, None
            while not (packs and packs.size):
                if too_long + in_small_packs > 2 * (self.count + self.rules.min_examples):
                    raise self._nothing_to_pack(plan, in_small_packs)
                places, numbers, packs = self._next_packs(place, plan, used + used // 4 + 1)
                place, used = int(places[packs.used - 1]) + 1, packs.used
                too_long += packs.too_long
                in_small_packs += packs.in_small_packs
            numbers, cycles = numbers[packs.members], places[packs.members] // self.count
            taken = len(numbers) + too_long + in_small_packs
            consumed += skipped + taken
            indices, lengths = _by_cycle(cycles, numbers), self.by_length.values_of(numbers)
            epoch, position = divmod(consumed, self.count)
            passed_over = place - start - taken
            after = Cursor(epoch, position, plan.step, passed_over, too_long, in_small_packs)
            yield SampledStep(plan, indices, lengths, packs.offsets, after)

    @abstractmethod
    def _next_packs(self, place: int, plan: StepPlan, wanted: int) -> tuple[Ints, Ints, Packs]:
        """Return the places and numbers of at least `wanted` examples, and one step's packs."""

    def _packed_lengths(self, numbers: Ints, plan: StepPlan) -> Ints:
        """Truncation lets a dynamic batch hold more examples; any other just has fewer tokens."""
        lengths = self.by_length.values_of(numbers)
        if self.efficiency.dynamic_batching is None:
            return lengths
        return plan.packed_lengths(lengths, self.special_tokens, self.rules.max_tokens)

    def _nothing_to_pack(self, plan: StepPlan, in_small_packs: int) -> UserError:
        if not in_small_packs:
            cause = f"max_tokens: every example is longer than {self.rules.max_tokens}"
        else:
            cause = f"min_batch_size: no pack has {self.rules.min_examples} examples"
        return UserError(f"{BATCHING_PATH}.{cause} at step {plan.step}")


class DynamicBatchSampler(PackingSampler):
    """An epoch has every example once, in the picking order. Its last step may be short."""

    def _next_packs(self, place: int, plan: StepPlan, wanted: int) -> tuple[Ints, Ints, Packs]:
        epoch, first = divmod(place, self.count)
        while True:
            positions = np.arange(first, min(first + wanted, self.count))
            numbers = self._in_order(epoch, positions)
            packs = cut_packs(self._packed_lengths(numbers, plan), self.rules, self.packs_per_step)
            if packs.used < wanted:
                return epoch * self.count + positions, numbers, packs
            wanted *= 2

    def _in_order(self, epoch: int, positions: Ints) -> Ints:
        assert self.efficiency.dynamic_batching
        order = self.efficiency.dynamic_batching.sequence_picking_order
        if order == "random":
            key = shuffle_key(self.efficiency.data_efficiency.seed, epoch)
            return permute(positions, self.count, key)
        return self.by_length.order[positions] if order == "seqlen" else positions


class EmptyPool(Exception):
    pass


@dataclass(frozen=True)
class Pool:
    examples: int
    seed: int
    limits: Sequence[tuple[Ranking, int]] = ()
    """The pool holds the examples that are among the first `count` of each `(ranking, count)`."""

    @property
    def max_size(self) -> int:
        return min((count for _, count in self.limits), default=self.examples)

    def members(self) -> Ints:
        if not self.limits:
            return np.arange(self.examples)
        ranking, count = min(self.limits, key=lambda limit: limit[1])
        return ranking.order[:count][self._admits(ranking.order[:count])]

    def upcoming(self, place: int, wanted: int) -> tuple[Ints, Ints]:
        """Return the places and numbers of the next `wanted` members from `place` on."""
        # The results agree. A walk costs `wanted * examples / size`, and a lookup `size`.
        is_small = self.max_size**2 < wanted * self.examples
        places, numbers = (self._look_up if is_small else self._walk)(place, wanted)
        return np.concatenate(places)[:wanted], np.concatenate(numbers)[:wanted]

    def _walk(self, start: int, wanted: int) -> tuple[list[Ints], list[Ints]]:
        places, numbers = [], []
        place, found, stride = start, 0, wanted * self.examples // self.max_size
        while found < wanted:
            if not found and place >= start + 2 * self.examples:
                raise EmptyPool
            cycle, first = divmod(place, self.examples)
            positions = np.arange(first, min(first + min(stride, _MAX_STRIDE), self.examples))
            shuffled = permute(positions, self.examples, shuffle_key(self.seed, cycle))
            admitted = self._admits(shuffled)
            places.append(cycle * self.examples + positions[admitted])
            numbers.append(shuffled[admitted])
            place, found = place + len(positions), found + len(numbers[-1])
            stride = (wanted - found) * (place - start) // max(found, 1) + wanted // 8 + 1
        return places, numbers

    def _look_up(self, start: int, wanted: int) -> tuple[list[Ints], list[Ints]]:
        members = self.members()
        if not len(members):
            raise EmptyPool
        places, numbers = [], []
        cycle, found = start // self.examples, 0
        while found < wanted:
            key = shuffle_key(self.seed, cycle)
            member_places = cycle * self.examples + unpermute(members, self.examples, key)
            order = np.argsort(member_places)
            order = order[member_places[order] >= start]
            places.append(member_places[order])
            numbers.append(members[order])
            cycle, found = cycle + 1, found + len(order)
        return places, numbers

    def _admits(self, numbers: Ints) -> Flags:
        admitted = np.ones(len(numbers), np.bool_)
        for ranking, count in self.limits:
            if count < self.examples:
                admitted &= ranking.ranks[numbers] < count
        return admitted


def shuffle_key(seed: int, cycle: int) -> Key:
    return make_key(seed, Purpose.SAMPLING, cycle)


@dataclass(frozen=True)
class CurriculumSampler(PackingSampler):
    """Examples are sampled uniformly from the step's pool. `seqlen` sorts within one step."""

    rankings: Mapping[str, Ranking]

    def pool(self, plan: StepPlan) -> Pool:
        limits = [
            (ranking, ranking.admitted(self.efficiency.metrics[name], plan.difficulties[name]))
            for name, ranking in self.rankings.items()
        ]
        return Pool(self.count, self.efficiency.data_efficiency.seed, limits)

    def _next_packs(self, place: int, plan: StepPlan, wanted: int) -> tuple[Ints, Ints, Packs]:
        pool, batching = self.pool(plan), self.efficiency.dynamic_batching
        is_sorted = batching and batching.sequence_picking_order == "seqlen"
        cut = cut_sorted_packs if is_sorted else cut_packs
        while True:
            try:
                places, numbers = pool.upcoming(place, wanted)
            except EmptyPool:
                raise self._empty(plan) from None
            packs = cut(self._packed_lengths(numbers, plan), self.rules, self.packs_per_step)
            if packs.used < wanted:
                return places, numbers, packs
            if not packs.size and wanted > 4 * (pool.max_size + self.rules.min_examples):
                raise self._nothing_to_pack(plan, packs.in_small_packs)
            wanted *= 2

    def _empty(self, plan: StepPlan) -> UserError:
        counts = ", ".join(
            f"{name} admits {count:,} at {plan.difficulties[name]}"
            for name, (_, count) in zip(self.rankings, self.pool(plan).limits, strict=True)
        )
        return UserError(
            f"{METRICS_PATH}: no example is admitted at step {plan.step} ({counts}); "
            "raise min_difficulty"
        )


ScheduledSampler = PlainSampler | PackingSampler
"""`sample` yields a step for each plan. If the plans skip steps, as in a forecast, the later
samples only resemble those of the real run."""


def packing_sampler(
    efficiency: EfficiencyConfig,
    difficulties: Difficulties,
    batch_size: int,
    rules: PackRules,
    special_tokens: int,
) -> PackingSampler:
    """A step has `batch_size` packs under dynamic batching, and otherwise one pack by `rules`."""
    rankings = {
        name: difficulties.ranking(name, metric)
        for name, metric in efficiency.selecting_metrics.items()
    }
    by_length, packs = difficulties.by_length(), 1
    if batching := efficiency.dynamic_batching:
        max_examples, packs = batching.max_batch_size or NO_LIMIT, batch_size
        rules = PackRules(batching.max_tokens, batching.min_batch_size or 1, max_examples)
        if not efficiency.metrics:
            return DynamicBatchSampler(efficiency, by_length, rules, packs, special_tokens)
    return CurriculumSampler(efficiency, by_length, rules, packs, special_tokens, rankings)


def _by_cycle(cycles: Ints, numbers: Ints) -> BatchIndices:
    """Each cycle through the order gets fresh masks, as an epoch does."""
    bounds = [0, *(np.flatnonzero(np.diff(cycles)) + 1).tolist(), len(cycles)]
    return [(int(cycles[first]), numbers[first:last]) for first, last in pairwise(bounds)]
