"""From raw text to a pre-trained BERT-style encoder.

The names here are the public API. Each is imported when first used, so that what needs no torch
does not wait for it.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from forerun.cluster.description import Cluster as Cluster
    from forerun.cluster.description import ClusterError as ClusterError
    from forerun.cluster.discovery import discover as discover
    from forerun.cluster.paddle_calls import get_cloud_cluster as get_cloud_cluster
    from forerun.cluster.paddle_calls import get_trainers_num as get_trainers_num
    from forerun.cluster.paddle_calls import use_paddlecloud as use_paddlecloud
    from forerun.corpus.store import TokenStore as TokenStore
    from forerun.files.errors import PeerFailure as PeerFailure
    from forerun.files.errors import UserError as UserError
    from forerun.models.token_dropper import TokenDropper as TokenDropper
    from forerun.parallel.context import ParallelContext as ParallelContext
    from forerun.parallel.strategy import ParallelStrategy as ParallelStrategy
    from forerun.planning.plans import Plan as Plan
    from forerun.settings.cluster import DiscoverySettings as DiscoverySettings
    from forerun.settings.cluster import LaunchSettings as LaunchSettings
    from forerun.settings.commands import EvalSettings as EvalSettings
    from forerun.settings.commands import ExportSettings as ExportSettings
    from forerun.settings.commands import InspectSettings as InspectSettings
    from forerun.settings.commands import PrepareSettings as PrepareSettings
    from forerun.settings.commands import TrainSettings as TrainSettings
    from forerun.settings.dlrm import DlrmSettings as DlrmSettings
    from forerun.settings.dlrm import ScoreSettings as ScoreSettings
    from forerun.settings.finetune import FinetuneSettings as FinetuneSettings
    from forerun.settings.planning import DlrmPlanSettings as DlrmPlanSettings
    from forerun.settings.planning import GptPlanSettings as GptPlanSettings
    from forerun.settings.planning import ProfileSettings as ProfileSettings
    from forerun.settings.planning import TrainPlanSettings as TrainPlanSettings
    from forerun.settings.report import ReportSettings as ReportSettings
    from forerun.settings.schedule import ScheduleSettings as ScheduleSettings
    from forerun.settings.simulation import SimulateSettings as SimulateSettings
    from forerun.training.signals import Interrupted as Interrupted
    from forerun.workflows.dlrm.score import score as score
    from forerun.workflows.dlrm.train import dlrm as dlrm
    from forerun.workflows.evaluate import evaluate as evaluate
    from forerun.workflows.export import export as export
    from forerun.workflows.finetune import finetune as finetune
    from forerun.workflows.inspect import inspect as inspect
    from forerun.workflows.launch import launch as launch
    from forerun.workflows.own_loop import Step as Step
    from forerun.workflows.own_loop import StepSampler as StepSampler
    from forerun.workflows.plan.plan import plan as plan
    from forerun.workflows.prepare import prepare as prepare
    from forerun.workflows.profile import profile as profile
    from forerun.workflows.report import report as report
    from forerun.workflows.schedule import schedule as schedule
    from forerun.workflows.simulate import simulate as simulate
    from forerun.workflows.simulate import sweep as sweep
    from forerun.workflows.train import train as train

_EXPORTS = {
    "cluster.description": ["Cluster", "ClusterError"],
    "cluster.discovery": ["discover"],
    "cluster.paddle_calls": ["get_cloud_cluster", "get_trainers_num", "use_paddlecloud"],
    "corpus.store": ["TokenStore"],
    "models.token_dropper": ["TokenDropper"],
    "settings.cluster": ["DiscoverySettings", "LaunchSettings"],
    "files.errors": ["PeerFailure", "UserError"],
    "parallel.context": ["ParallelContext"],
    "parallel.strategy": ["ParallelStrategy"],
    "settings.commands": [
        *("EvalSettings", "ExportSettings", "InspectSettings", "PrepareSettings", "TrainSettings")
    ],
    "settings.report": ["ReportSettings"],
    "settings.schedule": ["ScheduleSettings"],
    "settings.dlrm": ["DlrmSettings", "ScoreSettings"],
    "planning.plans": ["Plan"],
    "settings.planning": [
        *("DlrmPlanSettings", "GptPlanSettings", "ProfileSettings", "TrainPlanSettings")
    ],
    "settings.simulation": ["SimulateSettings"],
    "training.signals": ["Interrupted"],
    "settings.finetune": ["FinetuneSettings"],
    "workflows.finetune": ["finetune"],
    "workflows.dlrm.score": ["score"],
    "workflows.dlrm.train": ["dlrm"],
    "workflows.evaluate": ["evaluate"],
    "workflows.export": ["export"],
    "workflows.inspect": ["inspect"],
    "workflows.launch": ["launch"],
    "workflows.own_loop": ["Step", "StepSampler"],
    "workflows.plan.plan": ["plan"],
    "workflows.prepare": ["prepare"],
    "workflows.profile": ["profile"],
    "workflows.report": ["report"],
    "workflows.schedule": ["schedule"],
    "workflows.simulate": ["simulate", "sweep"],
    "workflows.train": ["train"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"forerun.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
