"""Click logs to a trained, evaluated and exported DLRM."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from forerun.models.dlrm_files import SavedDlrm
from forerun.parallel.context import ParallelContext
from forerun.settings.dlrm import DlrmSettings
from forerun.training.keeping import kept, tell_of_safety
from forerun.training.run_folder import RunFolder
from forerun.workflows.concluding import conclude, finished_summary
from forerun.workflows.dlrm.assembly import assemble
from forerun.workflows.dlrm.request import Request
from forerun.workflows.joining import on_every_rank
from forerun.workflows.watching import Watch

logger = logging.getLogger(__name__)


def dlrm(settings: DlrmSettings) -> dict[str, Any]:
    """Convert, train, evaluate and export; or go on with the run that is in `output_dir`.

    Returns the content of `summary.json`. After `stop_after_step`, its `finished` is false.
    """
    work, way = partial(_train, settings), "lower --global_batch_size or --table_memory_gb"
    return on_every_rank("dlrm", settings, work, for_less_memory=way, nrings=settings.nrings)


def _train(settings: DlrmSettings, context: ParallelContext) -> dict[str, Any]:
    team = context.team
    request = team.by_one(lambda: Request(settings))
    with kept(settings.output_dir, team) as keeping, Watch(settings, context) as watch:
        plan = team.from_first(lambda: request and request.plan(context))
        scored_on = plan["stores"][-1]
        if summary := team.from_first(lambda: finished_summary(keeping.run, scored_on, "score")):
            return dict(summary)
        tell_of_safety(keeping, team)
        loop = assemble(plan, settings, keeping, context)
        metrics, export = watch.train(loop), partial(_export, keeping.run)
        return conclude(loop, metrics, export, evaluation_digest=scored_on, **watch.findings)


def _export(run: RunFolder, step: int, metrics: Mapping[str, float]) -> None:
    if metrics and "auc" not in metrics:
        logger.warning("the rows to evaluate on all have one label, so there is no AUC")
    elif metrics and metrics["log_loss"] > 1.1 * metrics["base_log_loss"]:
        logger.warning("the model is worse than guessing; train for less, or at a lower rate")
    SavedDlrm(run.checkpoint(step)).export(run.model)
