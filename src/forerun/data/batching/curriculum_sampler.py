"""Choosing each step's examples under a curriculum or with dynamic batching.

All examples are shuffled, again and again, into one endless order; a *place* counts along it.
A curriculum walks that order and skips what it does not admit. So samples are uniform over the
pool, none repeats before the walk has come round, and one integer says how far it has come.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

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
    DynamicBatching,
    EfficiencyConfig,
)

_MOST_AT_ONCE = 1 << 20

_FIRST_LOOK = 64  # examples, which has no effect on the steps


class SampledStep(NamedTuple):
    plan: StepPlan
    indices: BatchIndices
    lengths: Ints
    """Before they are cut."""
    pack_offsets: Ints
    epoch: int
    position: int
    passed_over: int = 0
    too_long: int = 0
    in_small_packs: int = 0


class ScheduledSampler(Protocol):
    @property
    def packs_per_step(self) -> int: ...

    def sample(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[SampledStep]:
        """One for each plan. Where the plans skip steps, as for a forecast, what follows is only
        like the real thing."""


@dataclass(frozen=True)
class PlainSampler:
    """Truncating and token dropping leave the choice of examples as it is."""

    examples: Examples
    sampler: BatchSampler
    by_length: Ranking | None = None
    """For examples that do not know their true lengths."""
    packs_per_step: int = 1

    def sample(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[SampledStep]:
        sample = self.sampler.sample(self.examples, cursor)
        for plan, (indices, after) in zip(plans, sample, strict=False):
            lengths = np.concatenate([self._lengths(*each) for each in indices])
            yield SampledStep(
                plan, indices, lengths, np.array([0, len(lengths)]), after.epoch, after.position
            )

    def _lengths(self, epoch: int, numbers: Ints) -> Ints:
        ranking = self.by_length
        return ranking.values_of(numbers) if ranking else self.examples.lengths(epoch, numbers)


@dataclass(frozen=True, kw_only=True)
class PackingSampler(ABC):
    """Cuts an endless order of the examples into packs. Without dynamic batching, a step is one
    pack of so many examples or tokens."""

    efficiency: EfficiencyConfig
    by_length: Ranking
    rules: PackRules
    packs_per_step: int
    special_tokens: int

    @property
    def count(self) -> int:
        return len(self.by_length.order)

    def sample(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[SampledStep]:
        drawn = cursor.epoch * self.count + cursor.position
        place, step, used = drawn + cursor.passed_over, cursor.step, _FIRST_LOOK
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
            numbers, turns = numbers[packs.members], places[packs.members] // self.count
            taken = len(numbers) + too_long + in_small_packs
            drawn += skipped + taken
            yield SampledStep(
                *(plan, _by_turn(turns, numbers), self.by_length.values_of(numbers), packs.offsets),
                *divmod(drawn, self.count),
                *(place - start - taken, too_long, in_small_packs),
            )

    @abstractmethod
    def _next_packs(self, place: int, plan: StepPlan, wanted: int) -> tuple[Ints, Ints, Packs]:
        """The places and numbers of `wanted` examples or more, and a step's packs from them."""

    def _packed_lengths(self, numbers: Ints, plan: StepPlan) -> Ints:
        """A dynamic batch holds more of what is cut short; any other has fewer tokens."""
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
    """Every example once an epoch, in the picking order. An epoch's last step may be short."""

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
    """It holds the examples that are among the first so many of every ranking."""

    @property
    def most(self) -> int:
        """Its size is at most this."""
        return min((count for _, count in self.limits), default=self.examples)

    def members(self) -> Ints:
        if not self.limits:
            return np.arange(self.examples)
        ranking, count = min(self.limits, key=lambda limit: limit[1])
        return ranking.order[:count][self._admits(ranking.order[:count])]

    def upcoming(self, place: int, wanted: int) -> tuple[Ints, Ints]:
        """The places and numbers of the next `wanted` members from `place` on."""
        # Both give the same. A walk takes `wanted * examples / size` looks, and a lookup `size`.
        is_small = self.most**2 < wanted * self.examples
        places, numbers = (self._look_up if is_small else self._walk)(place, wanted)
        return np.concatenate(places)[:wanted], np.concatenate(numbers)[:wanted]

    def _walk(self, start: int, wanted: int) -> tuple[list[Ints], list[Ints]]:
        places, numbers = [], []
        place, found, stride = start, 0, wanted * self.examples // self.most
        while found < wanted:
            if not found and place >= start + 2 * self.examples:
                raise EmptyPool
            turn, first = divmod(place, self.examples)
            positions = np.arange(first, min(first + min(stride, _MOST_AT_ONCE), self.examples))
            drawn = permute(positions, self.examples, shuffle_key(self.seed, turn))
            admitted = self._admits(drawn)
            places.append(turn * self.examples + positions[admitted])
            numbers.append(drawn[admitted])
            place, found = place + len(positions), found + len(numbers[-1])
            stride = (wanted - found) * (place - start) // max(found, 1) + wanted // 8 + 1
        return places, numbers

    def _look_up(self, start: int, wanted: int) -> tuple[list[Ints], list[Ints]]:
        members = self.members()
        if not len(members):
            raise EmptyPool
        places, numbers = [], []
        turn, found = start // self.examples, 0
        while found < wanted:
            at = turn * self.examples + unpermute(
                members, self.examples, shuffle_key(self.seed, turn)
            )
            order = np.argsort(at)
            order = order[at[order] >= start]
            places.append(at[order])
            numbers.append(members[order])
            turn, found = turn + 1, found + len(order)
        return places, numbers

    def _admits(self, numbers: Ints) -> Flags:
        admitted = np.ones(len(numbers), np.bool_)
        for ranking, count in self.limits:
            if count < self.examples:
                admitted &= ranking.ranks[numbers] < count
        return admitted


def shuffle_key(seed: int, turn: int) -> Key:
    return make_key(seed, Purpose.SAMPLING, turn)


@dataclass(frozen=True, kw_only=True)
class CurriculumSampler(PackingSampler):
    """Uniformly from the step's pool. `seqlen` sorts what one step has drawn."""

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
            if not packs.size and wanted > 4 * (pool.most + self.rules.min_examples):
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


def packing_sampler(
    efficiency: EfficiencyConfig,
    difficulties: Difficulties,
    size: int,
    whole: PackRules,
    specials: int,
) -> PackingSampler:
    """A step has `size` dynamic packs, or else one pack by the rules `whole`."""
    batching = efficiency.dynamic_batching
    rankings = {
        name: difficulties.ranking(name, metric)
        for name, metric in efficiency.selecting_metrics.items()
    }
    kind = (
        DynamicBatchSampler
        if batching and not efficiency.metrics
        else partial(CurriculumSampler, rankings=rankings)
    )
    return kind(
        efficiency=efficiency,
        by_length=difficulties.by_length(),
        rules=_dynamic_rules(batching) if batching else whole,
        packs_per_step=size if batching else 1,
        special_tokens=specials,
    )


def _dynamic_rules(config: DynamicBatching) -> PackRules:
    return PackRules(
        config.max_tokens, config.min_batch_size or 1, config.max_batch_size or NO_LIMIT
    )


def _by_turn(turns: Ints, numbers: Ints) -> BatchIndices:
    """Each turn through the order has masks of its own, as an epoch has."""
    bounds = [0, *(np.flatnonzero(np.diff(turns)) + 1).tolist(), len(turns)]
    return [(int(turns[first]), numbers[first:last]) for first, last in pairwise(bounds)]
