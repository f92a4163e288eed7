"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forerun.console.progress import progress
from forerun.data.batching.keys import Key, Purpose, fold_in, make_key
from forerun.distributed.context import ParallelContext
from forerun.distributed.timing import Phase, PhaseTimer
from forerun.files.errors import UserError
from forerun.settings.training import RunSettings
from forerun.training.checkpoint.manager import are_sound
from forerun.training.checkpoint.replication import RunStorage
from forerun.training.checkpoint.writer import CheckpointWriter
from forerun.training.denormals import flushed_to_zero
from forerun.training.intervals import Intervals
from forerun.training.metrics import MetricsLogger
from forerun.training.optim.lr_scheduler import Schedule
from forerun.training.optim.step_budget import StepBudget
from forerun.training.optim.updater import Outcome, Updater
from forerun.training.signals import Interrupted, StopRequest
from forerun.training.state import TrainingState
from forerun.training.step_sync import StepSync
from forerun.training.task import StepBatch, Task

logger = logging.getLogger(__name__)

MAX_SKIPPED_STEPS, SKIP_WINDOW_STEPS = 5, 100


def train_step(
    task: Task[Any],
    updater: Updater,
    batch: StepBatch[Any],
    rate: float,
    key: Key,
    during: Callable[[Phase], AbstractContextManager[object]] = nullcontext,
) -> tuple[Tensor, Outcome]:
    """One update, from a global batch. It gives this rank's share of the loss."""
    losses = []
    for index, micro_batch in enumerate(batch.micro_batches):
        with updater.accumulating(more_to_come=index + 1 < len(batch.micro_batches)):
            with during("forward"):
                loss = task.loss(micro_batch, int(fold_in(key, index)))
            with during("backward"):
                updater.backward(loss)
        losses.append(loss.detach())
    with during("update"):
        return torch.stack(losses).sum(), updater.step(rate)


@dataclass
class Loop:
    """Every rank runs it, and takes the same turns: nothing here depends on the rank's own clock,
    signals or share of the loss."""

    task: Task[Any]
    updater: Updater
    schedule: Schedule
    budget: StepBudget
    storage: RunStorage
    state: TrainingState
    settings: RunSettings
    context: ParallelContext
    steps_between_readings: int = 1
    unit: str = "tokens"
    """What the display calls the things that a batch counts."""
    saves_in_background: bool = True

    def train(self, timer: PhaseTimer, on_start: Callable[[], None]) -> dict[str, float] | None:
        """Train to the end and give the last evaluation; or None, if told to stop before it.
        `on_start` is called once the logs hold only what will not be done again."""
        state, signal_number, self._during = self.state, None, timer.during
        with self._set_up() as batches:
            on_start()
            cadence, agreement = self._cadence, self._agreement
            while not (cadence.finished or cadence.paused or signal_number):
                asked_at = time.monotonic()
                with self._during("data"):
                    batch = next(batches)

                rate = self.schedule(state.step, batch.cursor.layer_tokens) * batch.rate_factor
                key = make_key(self.settings.seed, Purpose.DROPOUT, state.step, self.context.rank)
                share, outcome = train_step(self.task, self.updater, batch, rate, key, self._during)
                loss, reading = agreement.stepped(share, time.monotonic() - asked_at)
                step_seconds, state.seconds, signal_number = reading
                state.step, state.cursor = state.step + 1, batch.cursor
                state.tokens += batch.tokens
                self.budget.observe(state.step, step_seconds, state.seconds)
                self._reporter.stepped(loss, rate, batch.tokens, batch.figures)
                cadence.stepped(updated=outcome is Outcome.APPLIED)

                self._writer.raise_any_failure()
                if outcome is Outcome.NOT_FINITE:
                    self._count_skipped_step()
                if cadence.evaluation_is_due:
                    self._evaluate()
                if cadence.checkpoint_is_due:
                    self._save()

            if cadence.has_unsaved_steps:
                self._save()
            with self._during("saving"):
                self._writer.wait()
            signal_number = agreement.now().signal_number
        if signal_number:
            raise Interrupted(signal_number, state.step)
        if cadence.stopped_early:
            logger.info("Stopping early: %s has stopped rising.", self.task.goal)
            return state.best_metrics
        return self._evaluate() if cadence.finished else None

    @contextmanager
    def _set_up(self) -> Iterator[Iterator[StepBatch[Any]]]:
        run, state, settings = self.storage.run, self.state, self.settings
        keep, comm = settings.keep_checkpoint_max, self.context.new_comm()
        writer = CheckpointWriter(self.storage, comm, keep, in_background=self.saves_in_background)
        with (
            flushed_to_zero(),
            StopRequest() as stop,
            progress("Training") as show,
            writer as self._writer,
            closing(self.task.batches(state.cursor)) as batches,
        ):
            self._agreement = StepSync(self.context.comm, stop, state.seconds)
            state.seconds = self._agreement.now().seconds
            self._cadence = cadence = Intervals(settings, self.budget, state, self.task.goal)
            run.rewind(state.step, finished=cadence.finished and not cadence.stopped_early)
            intervals = settings.print_steps, self.steps_between_readings, self._agreement.lag
            self._reporter = MetricsLogger(run, self.budget, state, show, *intervals, self.unit)
            yield batches

    def _evaluate(self) -> dict[str, float]:
        self.updater.flush()
        self._reporter.catch_up()
        with self._during("evaluation"):
            metrics = self.task.evaluate()
        if metrics:
            self._reporter.evaluated(metrics)
            self._cadence.evaluated(metrics)
        return metrics

    def _save(self) -> None:
        self.updater.flush()
        self._reporter.catch_up()
        with self._during("saving"):
            weights = self.task.weights()
            if self.context.comm.sum([not are_sound(weights)])[0]:
                raise self._diverged("the weights have blown up")
            self.state.seconds = self._agreement.now().seconds
            self._writer.save(weights, self.updater.state(), self.state, self.task.describe)
        self._cadence.saved()

    def _count_skipped_step(self) -> None:
        step, skipped = self.state.step, self.state.skipped_steps
        skipped.append(step)
        logger.warning("step %d was skipped: its gradient is not finite", step)
        recent = sum(earlier > step - SKIP_WINDOW_STEPS for earlier in skipped)
        if recent > MAX_SKIPPED_STEPS:
            raise self._diverged(f"{recent} recent steps had gradients that are not finite")

    def _diverged(self, sign: str) -> UserError:
        self._writer.wait()
        checkpoint = self.storage.run.newest_checkpoint()
        way = f"--resume_from {checkpoint}" if self.settings.can_branch else "again"
        way = f"{way} in a new folder, with" if checkpoint else "again with"
        cause = f"diverged at step {self.state.step}: {sign}. Try {way} a lower --learning_rate"
        return UserError(cause, self.storage.run.path)
