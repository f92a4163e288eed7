"""`train`, `finetune` and `dlrm`: three jobs of the one trainer.

Each resumes the run that `output_dir` holds, if there is one, and returns the content of
`summary.json`. After `stop_after_step`, its `finished` is false.
"""

import gc
import importlib
from typing import Any

from forerun.cluster.clock import timing_command
from forerun.commands.launch import run_in_workers
from forerun.console.messages import show_messages
from forerun.planning.bert.memory_check import warn_if_it_cannot_fit
from forerun.reporting.monitor import RunMonitor
from forerun.settings.commands import TrainSettings
from forerun.settings.dlrm import DlrmSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.dlrm.job import DlrmJob
from forerun.tasks.finetune.job import FinetuneJob
from forerun.tasks.mlm.job import PretrainingJob
from forerun.training.job import JobSpec
from forerun.training.ranks import gpus_for_workers
from forerun.training.trainer import Trainer

# A run imports these only when it first needs them. torch's optimizers need the first.
_LATE_IMPORTS = "torch._dynamo", "forerun.cli.main", "numba", "rich.progress"


def train(settings: TrainSettings) -> dict[str, Any]:
    """Prepare text, pre-train an encoder on it, evaluate it and export it.

    Without `do_train`, this returns only the metrics and the `step`.
    """
    return run_job(PretrainingJob(check_memory=warn_if_it_cannot_fit), settings)


def finetune(settings: FinetuneSettings) -> dict[str, Any]:
    """Train, evaluate and export a classifier. Every node reads the model and the two files."""
    return run_job(FinetuneJob(), settings)


def dlrm(settings: DlrmSettings) -> dict[str, Any]:
    """Convert click logs, train a DLRM on them, evaluate it and export it."""
    return run_job(DlrmJob(), settings)


def run_job(job: JobSpec[Any, Any, Any], settings: Any) -> dict[str, Any]:
    show_messages()
    with timing_command():
        if result := start_workers(job.command, settings):
            return result
        return Trainer(job, settings, RunMonitor(settings)).run()


def start_workers(command: str, settings: Any) -> dict[str, Any] | None:
    """Have a worker for each of this node's ranks run `command`, and return its result. Return
    None in such a worker and in a process that is the whole job, which do the work themselves."""
    gpus = gpus_for_workers(settings)
    return run_in_workers(command, settings, len(gpus) or 1, gpus)


def warm_up() -> None:
    """Do the part of a worker's start-up that depends on no setting, in a process that will fork
    workers. It must leave CUDA and the thread pools alone."""
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
    importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
    gc.freeze()  # The workers' collector would otherwise copy every page that it visits.
