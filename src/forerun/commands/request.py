"""What rank 0 makes of a `train` command, given what the run's folder already holds."""

import logging
from functools import cached_property
from typing import Any

import xxhash

from forerun.commands import resuming
from forerun.commands.branching import Parent
from forerun.commands.concluding import finished_summary
from forerun.commands.evaluate import evaluate_run
from forerun.commands.setting_up import Setup, set_up
from forerun.data.corpus.prepare import with_cached_model
from forerun.distributed.context import ParallelContext
from forerun.formats.tf_checkpoint import find_checkpoint
from forerun.settings.commands import TrainSettings
from forerun.settings.unused_flags import report_for_train
from forerun.tasks.mlm.inputs import Inputs
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Request:
    """Making one touches nothing. `check` comes first, and the rest once the folder is held."""

    def __init__(self, asked: TrainSettings, context: ParallelContext) -> None:
        self._asked, self._context, self._run = asked, context, RunFolder(asked.output_dir)

    def check(self) -> None:
        """Find the files, before anything is written."""
        asked, run, context = self._asked, self._run, self._context
        self._parent = parent = Parent.find(asked.resume_from, run) if asked.resume_from else None
        self._settings = parent.bequeath(asked) if parent else _with_initial_model(asked, run)
        self._inputs = Inputs.find(self._settings, run)
        report_for_train(
            self._settings,
            asked,
            from_records=bool(self._inputs.training.record_paths),
            device=context.device.type,
            ranks=context.nranks,
        )

    def answer_without_training(self) -> dict[str, Any] | None:
        run = self._run
        if not self._settings.do_train:
            inherited = self._parent.checkpoint if self._parent else None
            settings = resuming.with_recorded_reading(run, self._settings, self._inputs)
            return evaluate_run(settings, run, self._inputs, self._context.device, inherited)
        return finished_summary(run, self.evaluation_digest(), "eval") if self._record else None

    def set_up(self) -> Setup:
        settings, record = self._inputs.with_record_length(self._settings), self._record
        settings = resuming.with_recorded_defaults(record, settings) if record else settings
        return set_up(settings, self._run, self._inputs, self._context, record, self._parent)

    def evaluation_digest(self) -> str:
        """Of what may change in a finished run, and then calls for a new evaluation."""
        settings, evaluation = self._settings, self._inputs.evaluation
        files = list(evaluation.digests().values()) if evaluation.paths else []
        asked = files, settings.do_eval, settings.eval_batch_size, settings.max_eval_steps
        return xxhash.xxh3_64_hexdigest(repr(asked).encode())

    @cached_property
    def _record(self) -> dict[str, Any] | None:
        settings = self._inputs.with_record_length(self._settings)
        return resuming.record_to_keep(self._run, settings, self._inputs)


def _with_initial_model(settings: TrainSettings, run: RunFolder) -> TrainSettings:
    """As in the classic scripts, a checkpoint of theirs in the output folder wins."""
    prefix = find_checkpoint(run.path) if run.path.is_dir() else None
    if prefix is None:
        return with_cached_model(settings)
    if not run.newest_checkpoint():
        logger.warning("starting from the weights in %s, at step 0 with a fresh optimizer", prefix)
    return settings.replace(init_checkpoint=str(prefix), model_size=None)
