"""Click logs to a trained, evaluated and exported DLRM."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from forerun.console.messages import show_messages
from forerun.files.structured import read_json
from forerun.models.dlrm_files import SavedDlrm
from forerun.settings.dlrm import DlrmSettings
from forerun.training import hardware
from forerun.training.keeping import kept, tell_of_safety
from forerun.training.run_folder import RunFolder
from forerun.workflows.concluding import conclude
from forerun.workflows.dlrm.assembly import assemble
from forerun.workflows.dlrm.request import Request
from forerun.workflows.joining import joined
from forerun.workflows.launch import in_workers
from forerun.workflows.watching import Watch

logger = logging.getLogger(__name__)


def dlrm(settings: DlrmSettings) -> dict[str, Any]:
    """Convert, train, evaluate and export; or go on with the run that is in `output_dir`.

    Returns the content of `summary.json`. After `stop_after_step`, its `finished` is false.
    """
    show_messages()
    gpus = hardware.gpus_to_use(settings.device, settings.device_ids)
    if summary := in_workers("dlrm", settings, len(gpus) or 1, gpus):
        return summary
    open_device = partial(hardware.choose_device, settings.device, settings.device_ids)
    with (
        joined(settings, open_device, settings.nrings) as context,
        torch.random.fork_rng(devices=[]),
        hardware.failures_explained("lower --global_batch_size or --table_memory_gb"),
    ):
        team = context.team
        request = team.by_one(lambda: Request(settings))
        with kept(settings.output_dir, team) as keeping, Watch(settings, context) as watch:
            plan = team.from_first(lambda: request and request.plan(context))
            scored_on = plan["stores"][-1]
            if summary := team.from_first(lambda: _finished_summary(keeping.run, scored_on)):
                logger.info("This run is finished. --resume_from extends it in a new folder.")
                return dict(summary)
            tell_of_safety(keeping, team)
            loop = assemble(plan, settings, keeping, context)
            metrics, export = watch.train(loop), partial(_export, keeping.run)
            return conclude(loop, metrics, export, evaluation_digest=scored_on, **watch.findings)


def _finished_summary(run: RunFolder, scored_on: str) -> dict[str, Any] | None:
    summary = read_json(run.summary_file) if run.summary_file.exists() else {}
    return summary if summary.get("evaluation_digest") == scored_on and run.model.exists() else None


def _export(run: RunFolder, step: int, metrics: Mapping[str, float]) -> None:
    if metrics and "auc" not in metrics:
        logger.warning("the rows to evaluate on all have one label, so there is no AUC")
    elif metrics and metrics["log_loss"] > 1.1 * metrics["base_log_loss"]:
        logger.warning("the model is worse than guessing; train for less, or at a lower rate")
    SavedDlrm(run.checkpoint(step)).export(run.model)
