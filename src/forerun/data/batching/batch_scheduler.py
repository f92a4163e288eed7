"""Steps under data-efficiency schedules. Like any batch, each is a function of a cursor."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from forerun.data.batching.curriculum_sampler import (
    DynamicBatchSampler,
    PackingSampler,
    PlainSampler,
    ScheduledSampler,
)
from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import BatchIndices, Cursor
from forerun.data.curriculum.schedules import (
    Schedules,
    learning_rate_factor,
    log_learning_rate_factors,
    warn_of_left_out,
)
from forerun.data.curriculum.step_plan import Forecast, StepPlan, Work, sampled_steps

logger = logging.getLogger(__name__)

_STEPS_SURVEYED_AT_ONCE = 1024
_STEPS_ANNOUNCED = 100


@dataclass(frozen=True)
class ScheduledStep:
    plan: StepPlan
    indices: BatchIndices
    lengths: Ints
    """Of each example, once it is cut."""
    pack_offsets: Ints
    work: Work
    rate_factor: float
    cursor: Cursor
    """Where the next step starts."""

    @property
    def numbers(self) -> Ints:
        return np.concatenate([numbers for _, numbers in self.indices])


class Epoch(NamedTuple):
    """One epoch of dynamic batches."""

    examples_per_step: Ints
    too_long: int
    in_small_packs: int


@dataclass(frozen=True)
class BatchScheduler:
    schedules: Schedules
    sampler: ScheduledSampler
    special_tokens: int

    def steps(self, cursor: Cursor) -> Iterator[ScheduledStep]:
        batching = self.schedules.efficiency.dynamic_batching
        for drawn in self.sampler.sample(cursor, map(self.schedules.at, count(cursor.step + 1))):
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
            factor = learning_rate_factor(batching, len(lengths), self.sampler.packs_per_step)
            yield ScheduledStep(
                plan, drawn.indices, lengths, drawn.pack_offsets, work, factor, cursor
            )

    def log_summary(self, cursor: Cursor) -> None:
        """What dynamic batching will do. It also finds a first step that cannot be made."""
        next(self.steps(cursor))
        if not (batching := self.schedules.efficiency.dynamic_batching):
            return
        assert isinstance(self.sampler, PackingSampler)
        if isinstance(self.sampler, DynamicBatchSampler):
            sizes, too_long, in_small_packs = self.first_epoch()
            drawn = f"an epoch's {self.sampler.count:,} examples"
        else:
            start = replace(cursor, too_long=0, in_small_packs=0)
            steps = list(islice(self.steps(start), _STEPS_ANNOUNCED))
            sizes = np.array([len(each.lengths) for each in steps])
            too_long, in_small_packs = steps[-1].cursor.too_long, steps[-1].cursor.in_small_packs
            drawn = f"the examples of the next {len(steps)} steps"
        log_learning_rate_factors(batching, sizes.min(), sizes.max(), self.sampler.packs_per_step)
        warn_of_left_out(batching, too_long, in_small_packs, drawn)

    def log_step(self, step: ScheduledStep) -> None:
        if (batching := self.schedules.efficiency.dynamic_batching) and batching.verbose:
            sizes = np.diff(step.pack_offsets).tolist()
            tokens = np.add.reduceat(step.lengths, step.pack_offsets[:-1]).tolist()
            logger.info(
                "step %d  packs of %s examples and %s tokens; learning rate × %.3g",
                *(step.plan.step, sizes, tokens, step.rate_factor),
            )

    def metrics(self, step: ScheduledStep) -> dict[str, Any]:
        """For `metrics.jsonl`."""
        if not self.schedules.efficiency:
            return {}
        metrics, cursor = step.plan.metrics(step.work), step.cursor
        if self.schedules.efficiency.token_dropping:
            metrics["layer_tokens"] = cursor.layer_tokens
        if self.schedules.efficiency.dynamic_batching:
            metrics["rate_factor"] = step.rate_factor
            metrics["left_out"] = {
                "too_long": cursor.too_long,
                "in_small_packs": cursor.in_small_packs,
            }
        return metrics

    def forecast(self) -> Forecast:
        sample = self.sampler.sample(Cursor(), map(self.schedules.at, sampled_steps()))
        return Forecast(each.plan.work(each.lengths, self.special_tokens) for each in sample)

    def steps_until(self, cursor: Cursor, epochs: float, most: int | None = None) -> int:
        """The steps from `cursor` until so many epochs' worth of examples are drawn, or `most`.
        Counted for a short run, and for a long one estimated along its whole length."""
        if isinstance(self.sampler, PlainSampler):
            return self.sampler.sampler.steps_until(self.sampler.examples, cursor, epochs)
        assert isinstance(self.sampler, PackingSampler)
        examples = self.sampler.count
        done, reached = 0, cursor.epoch + cursor.position / examples
        if reached >= epochs:
            return 0
        if not self.schedules.efficiency.schedules:
            return math.ceil((epochs - reached) * len(self.first_epoch().examples_per_step))
        plans = (self.schedules.at(cursor.step + steps) for steps in sampled_steps(most))
        for drawn in self.sampler.sample(cursor, plans):
            steps, now = drawn.plan.step - cursor.step, drawn.epoch + drawn.position / examples
            if now >= epochs:
                return done + math.ceil((steps - done) * (epochs - reached) / (now - reached))
            done, reached = steps, now
        return done

    def first_epoch(self) -> Epoch:
        """Of dynamic batches with no curriculum."""
        assert isinstance(self.sampler, DynamicBatchSampler)
        packs, first = self.sampler.packs_per_step, self.schedules.at(1)
        sampler = replace(self.sampler, packs_per_step=packs * _STEPS_SURVEYED_AT_ONCE)
        plans = (replace(first, step=step) for step in count(1))
        sizes, too_long, in_small_packs = [], 0, 0
        for drawn in sampler.sample(Cursor(), plans):
            firsts = drawn.pack_offsets[:-1:packs]
            sizes.append(np.diff(firsts, append=drawn.pack_offsets[-1]))
            too_long += drawn.too_long
            in_small_packs += drawn.in_small_packs
            if drawn.epoch:
                break
        return Epoch(np.concatenate(sizes), too_long, in_small_packs)
