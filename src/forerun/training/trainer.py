"""The lifecycle of a training run, the same for every job. `Trainer.run` is the outline."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from forerun.cluster import clock
from forerun.console.progress import estimates_to
from forerun.distributed.context import ParallelContext
from forerun.distributed.file_sync import copy_entries
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.atomic import write_json
from forerun.files.errors import PeerFailure, UserError
from forerun.files.structured import read_versioned_json
from forerun.settings.base import declarations
from forerun.settings.functions import Functions
from forerun.training import hardware
from forerun.training.attempt_log import AttemptLog, AttemptStatus
from forerun.training.checkpoint.manager import read_state, require_intact, restore_optimizer
from forerun.training.checkpoint.replication import (
    RunStorage,
    log_replication,
    open_run_dir,
    share_checkpoint,
)
from forerun.training.job import InputsT, JobSpec, ResolvedT, RunConfig, RunRequest
from forerun.training.loop import Loop
from forerun.training.manifest import Manifest, Parent, SettingsT
from forerun.training.optim.step_budget import StepBudget, TimeBudget
from forerun.training.ranks import join_ranks
from forerun.training.run_folder import FORMAT_VERSION, RunFolder
from forerun.training.state import TrainingState
from forerun.training.time_limit import (
    ClosingCost,
    JobEnd,
    SlowStartWarning,
    seconds_before_restart,
)
from forerun.training.upload.run_upload import RunUpload

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Monitor(Protocol):
    """The report, the trackers and `--trace`, which live in the packages above this one."""

    def attach(self, context: ParallelContext) -> None:
        """Called once the ranks have joined."""

    def start(self, loop: Loop) -> None:
        """Called before the first step."""

    def summarize(self, loop: Loop) -> dict[str, Any]:
        """Return further keys for the summary, after the last step."""

    def close(self, run: RunFolder, status: AttemptStatus, *, may_restart: bool) -> None:
        """Called however a run ends that has started."""


class Trainer(Generic[SettingsT, InputsT, ResolvedT]):
    """Every rank runs one. A single process is a world of one, and takes the same path."""

    def __init__(
        self, job: JobSpec[SettingsT, InputsT, ResolvedT], settings: SettingsT, monitor: Monitor
    ) -> None:
        self.job, self.settings, self.monitor = job, settings, monitor
        self._earlier_seconds = 0.0  # On rank 0, the run's time before this command began.
        self._slow_start = SlowStartWarning(None)

    def run(self) -> dict[str, Any]:
        """Train, evaluate and export, or resume doing so. Return the content of `summary.json`."""
        with join_ranks(self.settings, self.job.out_of_memory_hint) as context:
            return self.run_in(context)

    def run_in(self, context: ParallelContext) -> dict[str, Any]:
        """Do the same among ranks that have joined already."""
        comm = context.comm
        self.monitor.attach(context)
        upload = RunUpload(self.job.command, self.settings, comm)
        upload.restore()
        comm.on_rank0(lambda: self._find_inputs(context, is_download=upload.is_only_copy))
        with open_run_dir(self.settings.output_dir, comm) as storage:
            with upload.undone_if_refused(storage):
                result = comm.broadcast_from_rank0(lambda: self._preparing(self._check_resume))
                resolved = None if result else comm.on_rank0(lambda: self._preparing(self._resolve))
            with upload.running():
                if not result:
                    log_replication(storage, comm)
                    config = self._broadcast_run_config(resolved, storage.run, comm)
                    result = self._train(self._build_loop(config, storage, context), config)
                return dict(result) | upload.finish()

    def _find_inputs(self, context: ParallelContext, *, is_download: bool) -> None:
        """On rank 0, inherit settings and find the files, before a typo can leave a folder."""
        settings, run, parent = self.settings, RunFolder(self.settings.output_dir), None
        if settings.resume_from:
            parent = Parent.find(settings.resume_from, run, self.job.command)
            settings = self.job.inherit(settings, parent)
        self._request = RunRequest(self.settings, settings, run, context, parent)
        self._request.is_download = is_download
        with self._request.naming_inherited_flags():
            self._inputs = self.job.find_inputs(self._request)
        if not (run.newest_checkpoint() or seconds_before_restart(run) is not None):
            self._slow_start = SlowStartWarning(settings.to_dict().get("max_minutes"))
            self._slow_start.expect(self.job.preparing_seconds(self._request, self._inputs))

    def _preparing(self, stage: Callable[[], T]) -> T:
        with self._request.naming_inherited_flags(), estimates_to(self._slow_start.expect):
            return stage()

    def _check_resume(self) -> dict[str, Any] | None:
        """On rank 0, compare the command with the run in the folder. If there is nothing to
        train, because the run is finished or only to be evaluated, return the command's result."""
        job, request, inputs, run = self.job, self._request, self._inputs, self._request.run
        request.settings = settings = job.adapt_settings(request, inputs)
        request.manifest = manifest = Manifest.read(run, job.command)
        if newest := run.newest_checkpoint():
            request.parent = None
        request.checkpoint = request.parent.checkpoint if request.parent else newest
        if result := job.evaluate_only(request, inputs):
            return result

        if manifest:
            request.refuse_or_start_anew(
                manifest.changed_flags(settings) + job.changed_inputs(manifest, settings, inputs)
            )
        if request.manifest:
            request.settings = request.manifest.with_recorded_defaults(settings)
        job.prepare(request, inputs)
        self._evaluation_digest = job.evaluation_digest(request, inputs)
        if not run.is_finished:
            return None
        summary = read_versioned_json(run.summary_file, FORMAT_VERSION)
        if summary.get("evaluation_digest") == self._evaluation_digest:
            logger.info("This run is finished. --resume_from extends it in a new folder.")
            return summary
        if not request.checkpoint:
            cause = "is finished and has no checkpoint to evaluate anew"
            raise UserError(f"{cause}; use `forerun {job.scoring_command}`", run.path)
        return None

    def _resolve(self) -> RunConfig[SettingsT, ResolvedT]:
        """On rank 0, prepare the data, make the automatic choices and record a new run."""
        job, request = self.job, self._request
        settings, run, parent = request.settings, request.run, request.parent
        if request.checkpoint:
            state = read_state(request.checkpoint)
            request.state = state.branched() if parent else state
        self._set_clock(run, request.state)
        resolved = job.resolve(request, self._inputs)
        if request.manifest:
            request.manifest.warn_if_inexact(settings, resolved.choices, request.context)
        else:
            run.clock_file.unlink(missing_ok=True)
            Manifest.create(job.command, settings, resolved, request.context).write(run)
        # A branch with another optimizer has no use for the state of the parent's.
        optimizer = settings.to_dict().get("optimizer")
        has_same_optimizer = not parent or parent.manifest.settings.get("optimizer") == optimizer
        return RunConfig(
            settings,
            resolved,
            run,
            request.state,
            request.checkpoint,
            restores_optimizer=has_same_optimizer,
            evaluation_digest=self._evaluation_digest,
        )

    def _set_clock(self, run: RunFolder, state: TrainingState) -> None:
        """After a launcher's restart the lost steps have used up their time, so the fits that
        came after the checkpoint no longer hold."""
        before_restart = seconds_before_restart(run)
        self._earlier_seconds = state.seconds if before_restart is None else before_restart
        if before_restart is not None and (fits := run.read_fits()):
            run.write_fits([fits[0], *(fit for fit in fits[1:] if fit.step <= state.step)])

    def _seconds(self, state: TrainingState) -> float:
        """Return the run's time, with all of this command's."""
        return max(state.seconds, self._earlier_seconds + clock.elapsed())

    def _broadcast_run_config(
        self, config: RunConfig[SettingsT, ResolvedT] | None, run: RunFolder, comm: HostCommunicator
    ) -> RunConfig[SettingsT, ResolvedT]:
        """Give every rank the `config` of rank 0, and every node the files that it names."""
        if config and comm.size == 1:
            return config
        sent = comm.broadcast_from_rank0(lambda: config and _to_json(config))
        copy_entries(comm, run.path, [run.manifest_file.name, run.clock_file.name])
        checkpoint = None
        if sent["checkpoint"]:
            is_own = sent["is_own_checkpoint"]
            checkpoint = share_checkpoint(Path(sent["checkpoint"]), run, comm, is_own=is_own)
        if config:
            return replace(config, run=run)
        declared = declarations(type(self.settings))
        # What comes over the network must not be able to name code to run.
        values = {
            name: value
            for name, value in sent["settings"].items()
            if declared[name].type != Functions | None
        }
        values |= {
            name: value for name, value in self.settings.given.items() if declared[name].per_node
        }
        return RunConfig(
            self.settings.from_mapping(values),
            _from_json(self.job.resolved_type, sent["resolved"]),
            run,
            TrainingState.from_json(sent["state"]),
            checkpoint,
            sent["restores_optimizer"],
            sent["evaluation_digest"],
        )

    def _build_loop(
        self, config: RunConfig[SettingsT, ResolvedT], storage: RunStorage, context: ParallelContext
    ) -> Loop:
        """Build and parallelize the model, restore the optimizer, and make the scheduler."""
        hardware.tune_process(context.device, deterministic=config.settings.deterministic)
        task, updater = self.job.build(config, context)
        if checkpoint := config.checkpoint:
            logger.info("Resuming from %s.", checkpoint)
            if config.restores_optimizer:
                context.comm.run_and_sync(lambda: restore_optimizer(checkpoint, updater))
        choices, run = config.resolved.choices, config.run
        closing = ClosingCost.of(task, context.comm)
        if choices.deadline_seconds is None:
            budget = StepBudget([choices.first_fit], choices.last_step)
        else:
            # A fit is an estimate of the total steps. Those of earlier attempts still hold.
            budget = TimeBudget(
                run.read_fits() or [choices.first_fit],
                run.write_fits,
                deadline_seconds=choices.deadline_seconds,
                closing_steps=closing.steps,
                closing_seconds=closing.seconds(choices.deadline_seconds),
                max_steps=choices.max_steps,
            )
        lr_scheduler = self.job.lr_scheduler(config, task, budget)
        loop = Loop(
            task,
            updater,
            lr_scheduler,
            budget,
            storage,
            config.state,
            config.settings,
            context,
            planned_steps=(choices.last_step or choices.expected_steps) - choices.first_step,
        )
        if seconds_left := context.comm.on_rank0(clock.job_seconds_left):
            loop.job_end = JobEnd(seconds_left, closing)
        return loop

    def _train(self, loop: Loop, config: RunConfig[SettingsT, ResolvedT]) -> dict[str, Any]:
        """Run the loop and export its result. However that ends, the attempt is logged."""
        self._slow_start.expect(0)
        loop.state.seconds = self._seconds(loop.state)
        attempt = AttemptLog(config.run, loop.state, loop.context.nranks)
        monitored: dict[str, Any] = {}

        def close(status: AttemptStatus, cause: str | None, may_restart: bool = False) -> None:
            attempt.close(status, cause, monitored)
            self.monitor.close(config.run, status, may_restart=may_restart)

        try:
            loop.rewind_logs()
            self.monitor.start(loop)
            loop.state.seconds = self._seconds(loop.state)  # A tracker may be slow to connect.
            metrics = loop.train()
            monitored = self.monitor.summarize(loop)
            summary = self._finalize(loop, config, metrics, monitored)
        except KeyboardInterrupt:
            close("interrupted", None)
            raise
        except BaseException as error:
            cause = str(error) if isinstance(error, UserError) else repr(error)
            close("failed", cause, may_restart=isinstance(error, PeerFailure))
            raise
        status: AttemptStatus = "stopped" if metrics is None else "finished"
        loop.context.comm.run_and_sync(lambda: close(status, None))
        return summary

    def _finalize(
        self,
        loop: Loop,
        config: RunConfig[SettingsT, ResolvedT],
        metrics: Mapping[str, float] | None,
        monitored: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Export the best checkpoint and write the summary. Without `metrics` the run was stopped
        before its end, and only its progress is returned."""
        task, state, run, comm = loop.task, loop.state, config.run, loop.context.comm
        step = state.step
        progress = {
            "step": step,
            task.unit: state.tokens,
            "seconds": state.seconds,
            "data_wait_seconds": round(max(comm.gather(state.phase_seconds.get("data", 0))), 3),
            "skipped_steps": len(state.skipped_steps),
            **monitored,
            **self.job.summarize(config, task, finished=metrics is not None),
        }
        if config.evaluation_digest:
            progress["evaluation_digest"] = config.evaluation_digest

        def read_clock() -> dict[str, float]:
            state.seconds = comm.gather(self._seconds(state))[0]
            return {"seconds": round(state.seconds, 3)}

        if metrics is None:
            progress |= read_clock()
            return {"finished": False, **progress, "checkpoint": str(run.checkpoint(step))}

        target = task.target_metric
        if state.best_metrics and not metrics[target] > state.best_metrics[target]:
            metrics, step = state.best_metrics, state.best_step
            logger.info("The best checkpoint is that of step %d.", step)
        if not all(map(math.isfinite, metrics.values())):
            raise UserError("training diverged: the model's loss is not finite", run.path)
        before = comm.broadcast_from_rank0(run.read_first_scores) if task.starts_trained else {}
        has_before = before and task.are_comparable(before, metrics)
        summary = {
            "finished": True,
            **metrics,
            **({"before_training": before} if has_before else {}),
            **progress,
            "checkpoint": str(run.checkpoint(step)),
            "model": str(run.model),
            "format_version": FORMAT_VERSION,
        }

        def export() -> None:
            if step != state.step:
                require_intact(run.checkpoint(step))
            self.job.export(config, task, step, metrics)

        comm.run_and_sync(export, here=run.writes)
        summary |= read_clock()
        comm.run_and_sync(lambda: write_json(run.summary_file, summary), here=run.writes)
        return summary


def _to_json(config: RunConfig[Any, Any]) -> dict[str, Any]:
    asked_for = config.settings.asked_for.items()
    return {
        "settings": {name: value for name, value in asked_for if not isinstance(value, Functions)},
        "resolved": asdict(config.resolved),
        "state": asdict(config.state),
        "checkpoint": config.checkpoint,
        "is_own_checkpoint": config.checkpoint == config.run.checkpoint(config.state.step),
        "restores_optimizer": config.restores_optimizer,
        "evaluation_digest": config.evaluation_digest,
    }


def _from_json(kind: Any, content: Any) -> Any:
    """Undo `asdict`."""
    if not is_dataclass(kind):
        return content
    values = {field.name: _from_json(field.type, content[field.name]) for field in fields(kind)}
    return kind(**values)  # type: ignore[operator]
