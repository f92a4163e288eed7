"""The end of any run: its best checkpoint, its model and its summary."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json
from forerun.training.checkpoint.manager import require_whole
from forerun.training.loop import Loop
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

logger = logging.getLogger(__name__)


def finished_summary(run: RunFolder, scored_on: str, scorer: str) -> dict[str, Any] | None:
    """None if there is training or evaluating to do. `scorer` is the command for a bare model."""
    if not run.is_finished:
        return None
    summary = read_versioned_json(run.summary_file, FORMAT_VERSION)
    if summary.get("evaluation_digest") == scored_on:
        logger.info("This run is finished. --resume_from extends it in a new folder.")
        return summary
    if not run.newest_checkpoint():
        cause = f"is finished and has no checkpoint to evaluate anew; use `forerun {scorer}`"
        raise UserError(cause, run.path)
    return None


def conclude(
    loop: Loop,
    metrics: Mapping[str, float] | None,
    export: Callable[[int, Mapping[str, float]], None],
    **more: object,
) -> dict[str, Any]:
    """`metrics` are what the loop returned. `export` gets the best step and its metrics."""
    state, run, comm, goal = loop.state, loop.storage.run, loop.context.comm, loop.task.goal
    step = state.step
    progress = {
        "step": step,
        loop.unit: state.tokens,
        "seconds": round(state.seconds, 3),
        "data_wait_seconds": round(max(comm.gather(state.phase_seconds.get("data", 0))), 3),
        "skipped_steps": len(state.skipped_steps),
        **more,
    }
    if metrics is None:
        return {"finished": False, **progress, "checkpoint": str(run.checkpoint(step))}
    if state.best_metrics and not metrics[goal] > state.best_metrics[goal]:
        metrics, step = state.best_metrics, state.best_step
        logger.info("The best checkpoint is that of step %d.", step)
    if not all(map(math.isfinite, metrics.values())):
        raise UserError("training diverged: the model's loss is not finite", run.path)
    paths = {"checkpoint": str(run.checkpoint(step)), "model": str(run.model)}
    summary = {"finished": True, **metrics, **progress, **paths, "format_version": FORMAT_VERSION}

    def write() -> None:
        if step != state.step:
            require_whole(run.checkpoint(step))
        export(step, metrics)
        write_json(run.summary_file, summary)

    comm.run_and_sync(write, here=run.writes)
    return summary
