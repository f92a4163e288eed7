"""Raw text or TFRecords to a trained, evaluated and exported model."""

import logging
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from forerun.commands.assembly import assemble
from forerun.commands.chronicle import dispensable
from forerun.commands.concluding import conclude
from forerun.commands.evaluate import write_results
from forerun.commands.handing_out import hand_out
from forerun.commands.joining import on_every_rank
from forerun.commands.request import Request
from forerun.commands.watching import Watch
from forerun.data.curriculum.schedules import warn_of_left_out
from forerun.distributed.context import ParallelContext
from forerun.files.atomic import write_json
from forerun.models.heads import PretrainingModel
from forerun.models.pretrained import Pretrained, export_model
from forerun.planning.bert.memory_check import warn_if_it_cannot_fit
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.fill_mask import fill_masks
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.checkpoint.replication import log_replication, open_run_dir
from forerun.training.loop import Loop
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

logger = logging.getLogger(__name__)

# Preparing counts against --max_minutes only this far, so that a huge corpus still gets trained on.
_MOST_SETUP_SHARE = 0.1


def train(settings: TrainSettings) -> dict[str, Any]:
    """Prepare, train, evaluate and export; or go on with the run that is in `output_dir`.

    Returns the content of `summary.json`. After `stop_after_step`, its `finished` is false.
    Without `do_train`, it returns only the metrics and the `step`.
    """
    work = partial(_train, settings, time.monotonic())
    way = "lower --micro_batch_size or use --gradient_checkpointing"
    return on_every_rank("train", settings, work, for_less_memory=way, nrings=settings.nrings)


def _train(settings: TrainSettings, started_at: float, context: ParallelContext) -> dict[str, Any]:
    comm, request = context.comm, Request(settings, context)
    comm.on_rank0(request.check)
    with open_run_dir(settings.output_dir, comm) as storage, Watch(settings, context) as watch:
        if answer := comm.broadcast_from_rank0(request.answer_without_training):
            return dict(answer)
        log_replication(storage, comm)
        scored_on = comm.broadcast_from_rank0(request.evaluation_digest)
        setup = hand_out(comm.on_rank0(request.set_up), settings, storage.run, comm)
        warn_if_it_cannot_fit(setup, context)
        loop, task = assemble(setup, storage, context)
        setup_limit = _MOST_SETUP_SHARE * 60 * (setup.settings.max_minutes or math.inf)
        loop.state.seconds += min(time.monotonic() - started_at, setup_limit)
        metrics = watch.train(loop)
        if metrics is not None and setup.choices.deadline_seconds is not None:
            setup.efficiency.warn_of_ending(task.batch_scheduler, loop.state.step)
        return _conclude(loop, task, metrics, setup.settings, scored_on, watch.findings)


def _conclude(
    loop: Loop,
    task: MaskedLM,
    metrics: dict[str, float] | None,
    settings: TrainSettings,
    scored_on: str,
    findings: dict[str, Any],
) -> dict[str, Any]:
    run, state, more = loop.storage.run, loop.state, dict(findings)
    if batching := settings.efficiency.dynamic_batching:
        left_out = state.cursor.too_long, state.cursor.in_small_packs
        more["left_out_examples"] = sum(left_out)
        warn_of_left_out(batching, *left_out, "the examples that this run has drawn")
    model = task.whole_model()
    if metrics is None and run.writes:
        _write_guesses(run, state.step, model, task)

    def export(step: int, metrics: Mapping[str, float]) -> None:
        if metrics.get("masked_lm_loss", 0) > 2 * metrics.get("unigram_loss", math.inf):
            logger.warning(
                "the model is far worse than guessing by frequency; lower --learning_rate"
            )
        best = model if step == state.step else Pretrained(run.checkpoint(step)).load()
        export_model(run.model, best, task.vocabulary, task.max_seq_length)
        _write_guesses(run, step, best.to(task.execution.device), task)
        if metrics and settings.do_eval:
            write_results(run, metrics, step, settings.recipe)

    return conclude(loop, metrics, export, evaluation_digest=scored_on, **more)


def _write_guesses(run: RunFolder, step: int, model: PretrainingModel, task: MaskedLM) -> None:
    if task.evaluation and task.vocabulary:
        with dispensable(run.guesses_file):
            passages = fill_masks(model, task.evaluation.masked, task.vocabulary, task.execution)
            content = {"format_version": FORMAT_VERSION, "step": step, "passages": passages}
            write_json(run.guesses_file, content)
