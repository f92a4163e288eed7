"""Steps under data-efficiency schedules. Like any batch, each is a function of a cursor."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from forerun.data.batching.drawing import Drawer, EpochDrawer, OrdinaryDrawer, PackingDrawer
from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import Cursor, Draw
from forerun.data.curriculum.forecast import Forecast, sampled_steps
from forerun.data.curriculum.notices import tell_of_rate_factors, warn_of_left_out
from forerun.data.curriculum.plan import StepPlan, Work
from forerun.data.curriculum.schedules import Schedules, rate_factor

logger = logging.getLogger(__name__)

_STEPS_SURVEYED_AT_ONCE = 1024
_STEPS_ANNOUNCED = 100


@dataclass(frozen=True)
class PlannedStep:
    plan: StepPlan
    draw: Draw
    lengths: Ints
    """Of each example, once it is cut."""
    pack_offsets: Ints
    work: Work
    rate_factor: float
    cursor: Cursor
    """Where the next step starts."""

    @property
    def numbers(self) -> Ints:
        return np.concatenate([numbers for _, numbers in self.draw])


class Epoch(NamedTuple):
    """One epoch of dynamic batches."""

    examples_per_step: Ints
    too_long: int
    in_small_packs: int


@dataclass(frozen=True)
class Planner:
    schedules: Schedules
    drawer: Drawer
    special_tokens: int

    def steps(self, cursor: Cursor) -> Iterator[PlannedStep]:
        batching = self.schedules.techniques.dynamic_batching
        for drawn in self.drawer.draws(cursor, map(self.schedules.at, count(cursor.step + 1))):
            plan = drawn.plan
            work = plan.work(drawn.lengths, self.special_tokens)
            cursor = Cursor(
                epoch=drawn.epoch,
                position=drawn.position,
                step=plan.step,
                passed_over=cursor.passed_over + drawn.passed_over,
                too_long=cursor.too_long + drawn.too_long,
                in_small_packs=cursor.in_small_packs + drawn.in_small_packs,
                layer_tokens=cursor.layer_tokens + int(work.layer_tokens),
            )
            lengths = plan.cut_lengths(drawn.lengths, self.special_tokens)
            factor = rate_factor(batching, len(lengths), self.drawer.packs_per_step)
            yield PlannedStep(plan, drawn.draw, lengths, drawn.pack_offsets, work, factor, cursor)

    def announce(self, cursor: Cursor) -> None:
        """What dynamic batching will do. It also finds a first step that cannot be made."""
        next(self.steps(cursor))
        if not (batching := self.schedules.techniques.dynamic_batching):
            return
        assert isinstance(self.drawer, PackingDrawer)
        if isinstance(self.drawer, EpochDrawer):
            sizes, too_long, in_small_packs = self.first_epoch()
            drawn = f"an epoch's {self.drawer.count:,} examples"
        else:
            start = replace(cursor, too_long=0, in_small_packs=0)
            steps = list(islice(self.steps(start), _STEPS_ANNOUNCED))
            sizes = np.array([len(each.lengths) for each in steps])
            too_long, in_small_packs = steps[-1].cursor.too_long, steps[-1].cursor.in_small_packs
            drawn = f"the examples of the next {len(steps)} steps"
        tell_of_rate_factors(batching, sizes.min(), sizes.max(), self.drawer.packs_per_step)
        warn_of_left_out(batching, too_long, in_small_packs, drawn)

    def tell_of(self, step: PlannedStep) -> None:
        if (batching := self.schedules.techniques.dynamic_batching) and batching.verbose:
            sizes = np.diff(step.pack_offsets).tolist()
            tokens = np.add.reduceat(step.lengths, step.pack_offsets[:-1]).tolist()
            logger.info(
                "step %d  packs of %s examples and %s tokens; learning rate × %.3g",
                *(step.plan.step, sizes, tokens, step.rate_factor),
            )

    def figures(self, step: PlannedStep) -> dict[str, Any]:
        """For `metrics.jsonl`."""
        if not self.schedules.techniques:
            return {}
        figures, cursor = step.plan.figures(step.work), step.cursor
        if self.schedules.techniques.token_dropping:
            figures["layer_tokens"] = cursor.layer_tokens
        if self.schedules.techniques.dynamic_batching:
            figures["rate_factor"] = step.rate_factor
            figures["left_out"] = {
                "too_long": cursor.too_long,
                "in_small_packs": cursor.in_small_packs,
            }
        return figures

    def forecast(self) -> Forecast:
        draws = self.drawer.draws(Cursor(), map(self.schedules.at, sampled_steps()))
        return Forecast(each.plan.work(each.lengths, self.special_tokens) for each in draws)

    def steps_until(self, cursor: Cursor, epochs: float, most: int | None = None) -> int:
        """The steps from `cursor` until so many epochs' worth of examples are drawn, or `most`.
        Counted for a short run, and for a long one estimated along its whole length."""
        if isinstance(self.drawer, OrdinaryDrawer):
            return self.drawer.sampler.steps_until(self.drawer.examples, cursor, epochs)
        assert isinstance(self.drawer, PackingDrawer)
        examples = self.drawer.count
        done, reached = 0, cursor.epoch + cursor.position / examples
        if reached >= epochs:
            return 0
        if not self.schedules.techniques.schedules:
            return math.ceil((epochs - reached) * len(self.first_epoch().examples_per_step))
        plans = (self.schedules.at(cursor.step + steps) for steps in sampled_steps(most))
        for drawn in self.drawer.draws(cursor, plans):
            steps, now = drawn.plan.step - cursor.step, drawn.epoch + drawn.position / examples
            if now >= epochs:
                return done + math.ceil((steps - done) * (epochs - reached) / (now - reached))
            done, reached = steps, now
        return done

    def first_epoch(self) -> Epoch:
        """Of dynamic batches with no curriculum."""
        assert isinstance(self.drawer, EpochDrawer)
        packs, first = self.drawer.packs_per_step, self.schedules.at(1)
        drawer = replace(self.drawer, packs_per_step=packs * _STEPS_SURVEYED_AT_ONCE)
        plans = (replace(first, step=step) for step in count(1))
        sizes, too_long, in_small_packs = [], 0, 0
        for drawn in drawer.draws(Cursor(), plans):
            firsts = drawn.pack_offsets[:-1:packs]
            sizes.append(np.diff(firsts, append=drawn.pack_offsets[-1]))
            too_long += drawn.too_long
            in_small_packs += drawn.in_small_packs
            if drawn.epoch:
                break
        return Epoch(np.concatenate(sizes), too_long, in_small_packs)
