"""The batch of each step under the data-efficiency schedules, as a function of a cursor."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from forerun.data.batching.curriculum_sampler import (
    DynamicBatchSampler,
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
from forerun.data.curriculum.step_plan import Forecast, StepPlan, TokenCounts, sampled_steps

logger = logging.getLogger(__name__)

_STEPS_SURVEYED_AT_ONCE = 1024
_STEPS_SUMMARIZED = 100


@dataclass(frozen=True)
class ScheduledStep:
    plan: StepPlan
    indices: BatchIndices
    lengths: Ints
    """These are the examples' lengths after truncation."""
    pack_offsets: Ints
    work: TokenCounts
    rate_factor: float
    cursor: Cursor
    """The next step starts here."""

    @property
    def numbers(self) -> Ints:
        return np.concatenate([numbers for _, numbers in self.indices])


@dataclass(frozen=True)
class BatchScheduler:
    schedules: Schedules
    sampler: ScheduledSampler
    special_tokens: int

    def steps(self, cursor: Cursor) -> Iterator[ScheduledStep]:
        batching = self.schedules.efficiency.dynamic_batching
        for sampled in self.sampler.sample(cursor, map(self.schedules.at, count(cursor.step + 1))):
            plan, after = sampled.plan, sampled.after
            work = plan.work(sampled.lengths, self.special_tokens)
            cursor = Cursor(
                epoch=after.epoch,
                position=after.position,
                step=plan.step,
                passed_over=cursor.passed_over + after.passed_over,
                too_long=cursor.too_long + after.too_long,
                in_small_packs=cursor.in_small_packs + after.in_small_packs,
                layer_tokens=cursor.layer_tokens + int(work.layer_tokens),
            )
            lengths = plan.cut_lengths(sampled.lengths, self.special_tokens)
            factor = learning_rate_factor(batching, len(lengths), self.sampler.packs_per_step)
            yield ScheduledStep(
                plan, sampled.indices, lengths, sampled.pack_offsets, work, factor, cursor
            )

    def log_summary(self, cursor: Cursor) -> None:
        """Log what dynamic batching will do, and fail early if the first step cannot be made."""
        next(self.steps(cursor))
        if not (batching := self.schedules.efficiency.dynamic_batching):
            return
        if isinstance(self.sampler, DynamicBatchSampler):
            sizes, too_long, in_small_packs = self._first_epoch()
            scope = f"an epoch's {self.sampler.count:,} examples"
        else:
            start = replace(cursor, too_long=0, in_small_packs=0)
            steps = list(islice(self.steps(start), _STEPS_SUMMARIZED))
            sizes = np.array([len(step.lengths) for step in steps])
            too_long, in_small_packs = steps[-1].cursor.too_long, steps[-1].cursor.in_small_packs
            scope = f"the examples of the next {len(steps)} steps"
        log_learning_rate_factors(batching, sizes.min(), sizes.max(), self.sampler.packs_per_step)
        warn_of_left_out(batching, too_long, in_small_packs, scope)

    def log_step(self, step: ScheduledStep) -> None:
        if (batching := self.schedules.efficiency.dynamic_batching) and batching.verbose:
            sizes = np.diff(step.pack_offsets).tolist()
            tokens = np.add.reduceat(step.lengths, step.pack_offsets[:-1]).tolist()
            logger.info(
                f"step {step.plan.step}  packs of {sizes} examples and {tokens} tokens; "
                f"learning rate × {step.rate_factor:.3g}"
            )

    def metrics(self, step: ScheduledStep) -> dict[str, Any]:
        """Return the step's entries for `metrics.jsonl`."""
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
        steps = self.sampler.sample(Cursor(), map(self.schedules.at, sampled_steps()))
        return Forecast(step.plan.work(step.lengths, self.special_tokens) for step in steps)

    def steps_until(self, cursor: Cursor, epochs: float, max_steps: int | None = None) -> int:
        """Return the steps from `cursor` until `epochs` are done, up to `max_steps`. A short run is
        counted, and a long one is estimated from samples along its whole length."""
        if isinstance(self.sampler, PlainSampler):
            return self.sampler.batches.steps_until(self.sampler.examples, cursor, epochs)
        examples = self.sampler.count
        done, reached = 0, cursor.epoch + cursor.position / examples
        if reached >= epochs:
            return 0
        if not self.schedules.efficiency.schedules:
            return math.ceil((epochs - reached) * len(self._first_epoch()[0]))
        plans = (self.schedules.at(cursor.step + steps) for steps in sampled_steps(max_steps))
        for sampled in self.sampler.sample(cursor, plans):
            steps = sampled.plan.step - cursor.step
            now = sampled.after.epoch + sampled.after.position / examples
            if now >= epochs:
                return done + math.ceil((steps - done) * (epochs - reached) / (now - reached))
            done, reached = steps, now
        return done

    def steps_for_tokens(self, cursor: Cursor, tokens: int) -> int:
        """Return the steps from `cursor` until `tokens` more have been trained on. As above, a
        short run is counted and a long one is estimated."""
        plans = (self.schedules.at(cursor.step + steps) for steps in sampled_steps())
        samples = self.sampler.sample(cursor, plans)
        done, left = 0, float(tokens)
        while left > 0:
            sampled = next(samples)
            step_tokens = sampled.plan.work(sampled.lengths, self.special_tokens).tokens
            steps = min(sampled.plan.step - cursor.step - done, math.ceil(left / step_tokens))
            done, left = done + steps, left - steps * step_tokens
        return done

    def _first_epoch(self) -> tuple[Ints, int, int]:
        """Return each step's batch size, and the examples too long and in small packs."""
        assert isinstance(self.sampler, DynamicBatchSampler)
        packs, first = self.sampler.packs_per_step, self.schedules.at(1)
        sampler = replace(self.sampler, packs_per_step=packs * _STEPS_SURVEYED_AT_ONCE)
        plans = (replace(first, step=step) for step in count(1))
        sizes, too_long, in_small_packs = [], 0, 0
        for sampled in sampler.sample(Cursor(), plans):
            firsts = sampled.pack_offsets[:-1:packs]
            sizes.append(np.diff(firsts, append=sampled.pack_offsets[-1]))
            too_long += sampled.after.too_long
            in_small_packs += sampled.after.in_small_packs
            if sampled.after.epoch:
                break
        return np.concatenate(sizes), too_long, in_small_packs
