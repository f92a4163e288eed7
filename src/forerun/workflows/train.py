"""Raw text or TFRecords to a trained, evaluated and exported model."""

import logging
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from forerun.efficiency.notices import warn_of_left_out
from forerun.files.atomic import write_json
from forerun.models.encoder import Encoder
from forerun.models.pretrained import Pretrained, export_model
from forerun.parallel.context import ParallelContext
from forerun.settings.commands import TrainSettings
from forerun.tasks.guessing import fill_masks
from forerun.tasks.masked_lm import MaskedLM
from forerun.training.keeping import kept, tell_of_safety
from forerun.training.loop import Loop
from forerun.training.run_folder import FORMAT_VERSION, RunFolder
from forerun.workflows.assembly import assemble
from forerun.workflows.chronicle import dispensable
from forerun.workflows.concluding import conclude
from forerun.workflows.evaluate import write_results
from forerun.workflows.foresight import warn_if_it_cannot_fit
from forerun.workflows.handing_out import hand_out
from forerun.workflows.joining import on_every_rank
from forerun.workflows.request import Request
from forerun.workflows.watching import Watch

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
    team, request = context.team, Request(settings, context)
    team.by_one(request.check)
    with kept(settings.output_dir, team) as keeping, Watch(settings, context) as watch:
        if answer := team.from_first(request.answer_without_training):
            return dict(answer)
        tell_of_safety(keeping, team)
        scored_on = team.from_first(request.evaluation_digest)
        setup = hand_out(team.by_one(request.set_up), settings, keeping.run, team)
        warn_if_it_cannot_fit(setup, context)
        loop, task = assemble(setup, keeping, context)
        setup_limit = _MOST_SETUP_SHARE * 60 * (setup.settings.max_minutes or math.inf)
        loop.state.seconds += min(time.monotonic() - started_at, setup_limit)
        metrics = watch.train(loop)
        if metrics is not None and setup.choices.deadline_seconds is not None:
            setup.efficiency.warn_of_ending(task.planner, loop.state.step)
        return _conclude(loop, task, metrics, setup.settings, scored_on, watch.findings)


def _conclude(
    loop: Loop,
    task: MaskedLM,
    metrics: dict[str, float] | None,
    settings: TrainSettings,
    scored_on: str,
    findings: dict[str, Any],
) -> dict[str, Any]:
    run, state, more = loop.keeping.run, loop.state, dict(findings)
    if batching := settings.techniques.dynamic_batching:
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


def _write_guesses(run: RunFolder, step: int, model: Encoder, task: MaskedLM) -> None:
    if task.evaluation and task.vocabulary:
        with dispensable(run.guesses_file):
            passages = fill_masks(model, task.evaluation.masked, task.vocabulary, task.execution)
            content = {"format_version": FORMAT_VERSION, "step": step, "passages": passages}
            write_json(run.guesses_file, content)
