"""The training loop: batch, forward, backward, update, and when to log, evaluate and save."""

import logging
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from forerun.console.progress import progress
from forerun.data.batching.keys import Key, Purpose, fold_in, make_key
from forerun.distributed.context import ParallelContext
from forerun.distributed.timing import Phase
from forerun.files.errors import UserError
from forerun.settings.training import RunSettings
from forerun.training import hardware
from forerun.training.checkpoint.manager import are_healthy
from forerun.training.checkpoint.replication import RunStorage
from forerun.training.checkpoint.writer import CheckpointWriter
from forerun.training.fallbacks import Fallbacks, RetryStep
from forerun.training.intervals import Intervals, evaluation_interval, log_interval
from forerun.training.job import StepBatch, Task
from forerun.training.metrics import MetricsLogger, StepTimes
from forerun.training.optim.lr_scheduler import LRScheduler
from forerun.training.optim.step_budget import StepBudget
from forerun.training.optim.updater import LateOutcome, Outcome, Updater
from forerun.training.signals import Interrupted, StopRequest
from forerun.training.state import TrainingState
from forerun.training.step_sync import StepSync
from forerun.training.time_limit import JobEnd

logger = logging.getLogger(__name__)

MAX_SKIPPED_STEPS, SKIP_WINDOW_STEPS = 5, 100


def train_step(
    task: Task[Any],
    updater: Updater,
    batch: StepBatch[Any],
    learning_rate: float,
    dropout_key: Key,
    span: Callable[[Phase], AbstractContextManager[object]] = nullcontext,
) -> tuple[Tensor, LateOutcome]:
    """Take one optimizer step on a global batch, and return this rank's share of the loss."""
    losses = []
    for index, micro_batch in enumerate(batch.micro_batches):
        with task.recovering(), updater.accumulating(no_sync=index + 1 < len(batch.micro_batches)):
            with span("forward"):
                loss = task.loss(micro_batch, int(fold_in(dropout_key, index)))
            with span("backward"):
                updater.backward(loss)
        losses.append(loss.detach())
    with span("update"):
        loss, outcome = torch.stack(losses).sum(), updater.step(learning_rate)
    return loss, outcome if callable(outcome) else lambda: outcome


@dataclass
class Loop:
    """Every rank runs the loop and takes the same branches, since no decision here depends on a
    rank's own clock, signals or share of the loss."""

    task: Task[Any]
    updater: Updater
    lr_scheduler: LRScheduler
    budget: StepBudget
    storage: RunStorage
    state: TrainingState
    settings: RunSettings
    context: ParallelContext
    planned_steps: int
    job_end: JobEnd | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._span = self.context.timer.during
        task, settings = self.task, self.settings
        every = evaluation_interval(settings, self.planned_steps, task.evaluation_cost)
        self._intervals = Intervals(settings, self.budget, self.state, task.target_metric, every)
        self._reads_late = hardware.reads_late(self.context.device)
        self._unread_outcomes: deque[tuple[int, LateOutcome]] = deque()
        self.step_times = StepTimes(self.settings.predicted_step_seconds)

    def rewind_logs(self) -> None:
        """Drop what an earlier attempt logged after the checkpoint that this one starts from."""
        evaluates_again = self._intervals.finished and not self._intervals.stopped_early
        self.storage.run.rewind(self.state.step, finished=evaluates_again)

    def train(self) -> dict[str, float] | None:
        """Train to the end and return the last evaluation, or None after `--stop_after_step`."""
        with self.context.timer.running(self.state.phase_seconds):
            with self._resources():
                if self.task.starts_trained and not self.state.step:
                    self._evaluate()
                signal_number = self._take_steps()
            if signal_number:
                raise Interrupted(signal_number, self.state.step)
            if self._intervals.stopped_early:
                logger.info("Stopping early: %s has stopped rising.", self.task.target_metric)
                return self.state.best_metrics
            return self._evaluate() if self._intervals.finished else None

    def _take_steps(self) -> int | None:
        """Step until the end, a pause or a signal, and save. Return the signal, if any."""
        state, intervals, signal_number = self.state, self._intervals, None
        while not (intervals.finished or intervals.paused or signal_number):
            started_at = time.monotonic()
            with self._span("data"):
                batch = next(self._batches)

            lr = self.lr_scheduler(state.step, batch.cursor.layer_tokens) * batch.lr_factor
            key = make_key(self.settings.seed, Purpose.DROPOUT, state.step, self.context.rank)
            try:
                loss, outcome = train_step(self.task, self.updater, batch, lr, key, self._span)
            except RetryStep:
                self._reopen_batches()
                continue
            # The loss is read later, and the clock is that of rank 0.
            read_loss, clock = self._sync.after_step(loss, started_at)

            step_seconds, state.seconds, signal_number = clock
            state.step, state.cursor = state.step + 1, batch.cursor
            state.tokens += batch.tokens
            self.budget.observe(state.step, step_seconds, state.seconds)
            self.step_times.after_step(batch.tokens, batch.flops)
            self._metrics.log_step(read_loss, lr, batch.tokens, batch.log_fields)

            self._writer.raise_any_failure()
            self._after_update(outcome)
            self._stop_if_the_job_ends(step_seconds)
            if intervals.evaluation_is_due and self.budget.has_time_to_evaluate(state.step):
                self._evaluate()
            if intervals.checkpoint_is_due:
                self._save()

        if intervals.has_unsaved_steps:
            self._save()
        with self._span("saving"):
            self._writer.wait()
        return self._sync.now().signal_number

    @contextmanager
    def _resources(self) -> Iterator[None]:
        """Open the signal handlers, the progress bar, the checkpoint writer and the batches."""
        task, state, settings = self.task, self.state, self.settings
        self._writer = CheckpointWriter(
            self.storage,
            self.context.new_comm(),
            settings.keep_checkpoint_max,
            in_background=task.saves_in_background,
        )
        with (
            hardware.flushed_to_zero(),
            StopRequest() as self._stop,
            progress("Training") as show,
            self._writer,
        ):
            self._sync = StepSync(
                self.context.comm, self._stop, state.seconds, reads_late=self._reads_late
            )
            fallbacks = Fallbacks(self.storage.run, self.context.device.type)
            if not self._intervals.finished:
                task.check_fast_paths(state.cursor, fallbacks)
            state.seconds = self._sync.now().seconds
            self._intervals.after_save()  # Every rank counts the next interval from this moment.
            self._metrics = MetricsLogger(
                self.storage.run,
                self.budget,
                state,
                show,
                log_steps=log_interval(settings, self.planned_steps),
                print_steps=settings.print_steps,
                read_interval=task.loss_read_interval,
                lag=self._sync.lag,
                unit=task.unit,
            )
            self._batches = task.batches(state.cursor)
            try:
                yield
            finally:
                self._batches.close()

    def _stop_if_the_job_ends(self, step_seconds: float) -> None:
        """This acts as Slurm's own warning signal does, and so reaches every rank."""
        if self.job_end and not self._stop.signal_number:
            steps_left = self.budget.end(self.state.step) - self.state.step
            if self.job_end.is_near(step_seconds, steps_left):
                self._stop.signal_number = signal.SIGUSR1

    def _reopen_batches(self) -> None:
        """Those that were made ahead are cut and laid out as before the task fell back."""
        self.context.timer.enter("other")
        self._batches.close()
        self._batches = self.task.batches(self.state.cursor)

    def _flush(self) -> None:
        """Finish the updates and log lines that were put off, before the weights are read."""
        self.updater.flush()
        self._metrics.flush()
        self._read_outcomes()
        self.step_times.skip_next()

    def _evaluate(self) -> dict[str, float]:
        self._flush()
        with self._span("evaluation"):
            metrics = self.task.evaluate()
        if metrics:
            self._metrics.log_evaluation(metrics)
            self._intervals.after_evaluation(metrics)
        return metrics

    def _save(self) -> None:
        self._flush()
        with self._span("saving"):
            weights = self.task.state_dict()
            if self.context.comm.sum([not are_healthy(weights)])[0]:
                raise self._diverged("the weights have blown up", self.state.step)
            self.state.seconds = self._sync.now().seconds
            self._writer.save(weights, self.updater.state(), self.state, self.task.save_config)
        self._intervals.after_save()

    def _after_update(self, outcome: LateOutcome) -> None:
        self._intervals.after_step(was_applied=lambda: outcome() is Outcome.APPLIED)
        self._unread_outcomes.append((self.state.step, outcome))
        self._read_outcomes(except_last=self._reads_late)

    def _read_outcomes(self, except_last: int = 0) -> None:
        while len(self._unread_outcomes) > except_last:
            step, outcome = self._unread_outcomes.popleft()
            if outcome() is Outcome.NOT_FINITE:
                self._count_skipped_step(step)

    def _count_skipped_step(self, step: int) -> None:
        skipped = self.state.skipped_steps
        skipped.append(step)
        logger.warning("step %d was skipped: its gradient is not finite", step)
        recent = sum(earlier > step - SKIP_WINDOW_STEPS for earlier in skipped)
        if recent > MAX_SKIPPED_STEPS:
            raise self._diverged(f"{recent} recent steps had gradients that are not finite", step)

    def _diverged(self, symptom: str, step: int) -> UserError:
        self._writer.wait()
        checkpoint = self.storage.run.newest_checkpoint()
        retry = f"--resume_from {checkpoint} in a new folder," if checkpoint else "again"
        cause = f"diverged at step {step}: {symptom}"
        return UserError(
            f"{cause}. Try {retry} with a lower --learning_rate", self.storage.run.path
        )
