"""Which examples a step gets under a curriculum or with dynamic batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from forerun.data.batching.examples import Examples
from forerun.data.batching.keys import permute
from forerun.data.batching.packs import NO_LIMIT, PackRules, Packs, cut_packs, cut_sorted_packs
from forerun.data.batching.pool import EmptyPool, Pool, shuffle_key
from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import Cursor, Draw, Sampler
from forerun.data.curriculum.difficulties import Difficulties
from forerun.data.curriculum.plan import StepPlan
from forerun.data.curriculum.ranking import Ranking
from forerun.files.errors import UserError
from forerun.settings.data_efficiency import (
    BATCHING_PATH,
    METRICS_PATH,
    DynamicBatching,
    Techniques,
)

_FIRST_LOOK = 64  # examples, which has no effect on the steps


class Drawn(NamedTuple):
    plan: StepPlan
    draw: Draw
    lengths: Ints
    """Before they are cut."""
    pack_offsets: Ints
    epoch: int
    position: int
    passed_over: int = 0
    too_long: int = 0
    in_small_packs: int = 0


class Drawer(Protocol):
    @property
    def packs_per_step(self) -> int: ...

    def draws(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[Drawn]:
        """One for each plan. Where the plans skip steps, as for a forecast, what follows is only
        like the real thing."""


@dataclass(frozen=True)
class OrdinaryDrawer:
    """Truncating and token dropping leave the choice of examples as it is."""

    examples: Examples
    sampler: Sampler
    by_length: Ranking | None = None
    """For examples that do not know their true lengths."""
    packs_per_step: int = 1

    def draws(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[Drawn]:
        draws = self.sampler.draws(self.examples, cursor)
        for plan, (draw, after) in zip(plans, draws, strict=False):
            lengths = np.concatenate([self._lengths(*each) for each in draw])
            yield Drawn(
                plan, draw, lengths, np.array([0, len(lengths)]), after.epoch, after.position
            )

    def _lengths(self, epoch: int, numbers: Ints) -> Ints:
        ranking = self.by_length
        return ranking.values_of(numbers) if ranking else self.examples.lengths(epoch, numbers)


def _dynamic_rules(config: DynamicBatching) -> PackRules:
    return PackRules(
        config.max_tokens, config.min_batch_size or 1, config.max_batch_size or NO_LIMIT
    )


@dataclass(frozen=True, kw_only=True)
class PackingDrawer(ABC):
    """Cuts an endless order of the examples into packs. Without dynamic batching, a step is one
    pack of so many examples or tokens."""

    techniques: Techniques
    by_length: Ranking
    rules: PackRules
    packs_per_step: int
    special_tokens: int

    @property
    def count(self) -> int:
        return len(self.by_length.order)

    def draws(self, cursor: Cursor, plans: Iterable[StepPlan]) -> Iterator[Drawn]:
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
            yield Drawn(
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
        if self.techniques.dynamic_batching is None:
            return lengths
        return plan.packed_lengths(lengths, self.special_tokens, self.rules.max_tokens)

    def _nothing_to_pack(self, plan: StepPlan, in_small_packs: int) -> UserError:
        if not in_small_packs:
            cause = f"max_tokens: every example is longer than {self.rules.max_tokens}"
        else:
            cause = f"min_batch_size: no pack has {self.rules.min_examples} examples"
        return UserError(f"{BATCHING_PATH}.{cause} at step {plan.step}")


class EpochDrawer(PackingDrawer):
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
        assert self.techniques.dynamic_batching
        order = self.techniques.dynamic_batching.sequence_picking_order
        if order == "random":
            key = shuffle_key(self.techniques.data_efficiency.seed, epoch)
            return permute(positions, self.count, key)
        return self.by_length.order[positions] if order == "seqlen" else positions


@dataclass(frozen=True, kw_only=True)
class CurriculumDrawer(PackingDrawer):
    """Uniformly from the step's pool. `seqlen` sorts what one step has drawn."""

    rankings: Mapping[str, Ranking]

    def pool(self, plan: StepPlan) -> Pool:
        limits = [
            (ranking, ranking.admitted(self.techniques.metrics[name], plan.difficulties[name]))
            for name, ranking in self.rankings.items()
        ]
        return Pool(self.count, self.techniques.data_efficiency.seed, limits)

    def _next_packs(self, place: int, plan: StepPlan, wanted: int) -> tuple[Ints, Ints, Packs]:
        pool, batching = self.pool(plan), self.techniques.dynamic_batching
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


def packing_drawer(
    techniques: Techniques, difficulties: Difficulties, size: int, whole: PackRules, specials: int
) -> PackingDrawer:
    """A step has `size` dynamic packs, or else one pack by the rules `whole`."""
    batching = techniques.dynamic_batching
    rankings = {
        name: difficulties.ranking(name, metric)
        for name, metric in techniques.selecting_metrics.items()
    }
    kind = (
        EpochDrawer
        if batching and not techniques.metrics
        else partial(CurriculumDrawer, rankings=rankings)
    )
    return kind(
        techniques=techniques,
        by_length=difficulties.by_length(),
        rules=_dynamic_rules(batching) if batching else whole,
        packs_per_step=size if batching else 1,
        special_tokens=specials,
    )


def _by_turn(turns: Ints, numbers: Ints) -> Draw:
    """Each turn through the order has masks of its own, as an epoch has."""
    bounds = [0, *(np.flatnonzero(np.diff(turns)) + 1).tolist(), len(turns)]
    return [(int(turns[first]), numbers[first:last]) for first, last in pairwise(bounds)]
