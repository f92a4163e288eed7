"""Click logs to a trained, evaluated and exported DLRM."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from forerun.commands.concluding import conclude, finished_summary
from forerun.commands.joining import on_every_rank
from forerun.commands.watching import Watch
from forerun.distributed.context import ParallelContext
from forerun.models.dlrm.files import SavedDlrm
from forerun.settings.dlrm import DlrmSettings
from forerun.tasks.dlrm.build import assemble
from forerun.tasks.dlrm.job import Request
from forerun.training.checkpoint.replication import log_replication, open_run_dir
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def dlrm(settings: DlrmSettings) -> dict[str, Any]:
    """Convert, train, evaluate and export; or go on with the run that is in `output_dir`.

    Returns the content of `summary.json`. After `stop_after_step`, its `finished` is false.
    """
    work, way = partial(_train, settings), "lower --global_batch_size or --table_memory_gb"
    return on_every_rank("dlrm", settings, work, for_less_memory=way, nrings=settings.nrings)


def _train(settings: DlrmSettings, context: ParallelContext) -> dict[str, Any]:
    comm = context.comm
    request = comm.on_rank0(lambda: Request(settings))
    with open_run_dir(settings.output_dir, comm) as storage, Watch(settings, context) as watch:
        plan = comm.broadcast_from_rank0(lambda: request and request.plan(context))
        scored_on = plan["stores"][-1]
        if summary := comm.broadcast_from_rank0(
            lambda: finished_summary(storage.run, scored_on, "score")
        ):
            return dict(summary)
        log_replication(storage, comm)
        loop = assemble(plan, settings, storage, context)
        metrics, export = watch.train(loop), partial(_export, storage.run)
        return conclude(loop, metrics, export, evaluation_digest=scored_on, **watch.findings)


def _export(run: RunFolder, step: int, metrics: Mapping[str, float]) -> None:
    if metrics and "auc" not in metrics:
        logger.warning("the rows to evaluate on all have one label, so there is no AUC")
    elif metrics and metrics["log_loss"] > 1.1 * metrics["base_log_loss"]:
        logger.warning("the model is worse than guessing; train for less, or at a lower rate")
    SavedDlrm(run.checkpoint(step)).export(run.model)
