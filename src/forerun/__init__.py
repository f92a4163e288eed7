"""From raw text to a pre-trained BERT-style encoder.

The names here are the public API. Each is imported when first used, so that what needs no torch
does not wait for it.
"""

import importlib
from typing import TYPE_CHECKING

from forerun._version import __version__ as __version__

if TYPE_CHECKING:
    from forerun.cluster.description import Cluster as Cluster
    from forerun.cluster.description import ClusterError as ClusterError
    from forerun.cluster.discovery import discover as discover
    from forerun.cluster.discovery import get_cloud_cluster as get_cloud_cluster
    from forerun.cluster.discovery import get_trainers_num as get_trainers_num
    from forerun.cluster.discovery import use_paddlecloud as use_paddlecloud
    from forerun.commands.doctor import doctor as doctor
    from forerun.commands.evaluate import evaluate as evaluate
    from forerun.commands.export import export as export
    from forerun.commands.inspect import inspect as inspect
    from forerun.commands.launch import launch as launch
    from forerun.commands.plan import plan as plan
    from forerun.commands.predict import Predictor as Predictor
    from forerun.commands.predict import predict as predict
    from forerun.commands.prepare import prepare as prepare
    from forerun.commands.profile import profile as profile
    from forerun.commands.report import report as report
    from forerun.commands.schedule import schedule as schedule
    from forerun.commands.score import score as score
    from forerun.commands.simulate import simulate as simulate
    from forerun.commands.simulate import sweep as sweep
    from forerun.commands.train import dlrm as dlrm
    from forerun.commands.train import finetune as finetune
    from forerun.commands.train import train as train
    from forerun.data.batching.step_sampler import Step as Step
    from forerun.data.batching.step_sampler import StepSampler as StepSampler
    from forerun.data.clicks.encoder import ClickEncoder as ClickEncoder
    from forerun.data.corpus.store import TokenStore as TokenStore
    from forerun.distributed.context import ParallelContext as ParallelContext
    from forerun.distributed.strategy import ParallelStrategy as ParallelStrategy
    from forerun.files.errors import PeerFailure as PeerFailure
    from forerun.files.errors import UserError as UserError
    from forerun.files.texts import Texts as Texts
    from forerun.models.dlrm.serving import load_dlrm as load_dlrm
    from forerun.models.token_dropper import TokenDropper as TokenDropper
    from forerun.planning.plans import Plan as Plan
    from forerun.settings.cluster import DiscoverySettings as DiscoverySettings
    from forerun.settings.cluster import LaunchSettings as LaunchSettings
    from forerun.settings.commands import EvalSettings as EvalSettings
    from forerun.settings.commands import ExportSettings as ExportSettings
    from forerun.settings.commands import InspectSettings as InspectSettings
    from forerun.settings.commands import PrepareSettings as PrepareSettings
    from forerun.settings.commands import ReportSettings as ReportSettings
    from forerun.settings.commands import TrainSettings as TrainSettings
    from forerun.settings.dlrm import DlrmSettings as DlrmSettings
    from forerun.settings.dlrm import ScoreSettings as ScoreSettings
    from forerun.settings.doctor import DoctorSettings as DoctorSettings
    from forerun.settings.finetune import FinetuneSettings as FinetuneSettings
    from forerun.settings.finetune import PredictSettings as PredictSettings
    from forerun.settings.planning import DlrmPlanSettings as DlrmPlanSettings
    from forerun.settings.planning import GptPlanSettings as GptPlanSettings
    from forerun.settings.planning import ProfileSettings as ProfileSettings
    from forerun.settings.planning import TrainPlanSettings as TrainPlanSettings
    from forerun.settings.schedule import ScheduleSettings as ScheduleSettings
    from forerun.settings.simulation import SimulateSettings as SimulateSettings
    from forerun.training.signals import Interrupted as Interrupted

_EXPORTS = {
    "cluster.description": ["Cluster", "ClusterError"],
    "cluster.discovery": ["discover", "get_cloud_cluster", "get_trainers_num", "use_paddlecloud"],
    "data.corpus.store": ["TokenStore"],
    "models.token_dropper": ["TokenDropper"],
    "settings.cluster": ["DiscoverySettings", "LaunchSettings"],
    "files.errors": ["PeerFailure", "UserError"],
    "files.texts": ["Texts"],
    "distributed.context": ["ParallelContext"],
    "distributed.strategy": ["ParallelStrategy"],
    "settings.commands": [
        "EvalSettings",
        "ExportSettings",
        "InspectSettings",
        "PrepareSettings",
        "ReportSettings",
        "TrainSettings",
    ],
    "settings.schedule": ["ScheduleSettings"],
    "settings.dlrm": ["DlrmSettings", "ScoreSettings"],
    "planning.plans": ["Plan"],
    "settings.planning": [
        "DlrmPlanSettings",
        "GptPlanSettings",
        "ProfileSettings",
        "TrainPlanSettings",
    ],
    "settings.simulation": ["SimulateSettings"],
    "training.signals": ["Interrupted"],
    "settings.doctor": ["DoctorSettings"],
    "commands.doctor": ["doctor"],
    "settings.finetune": ["FinetuneSettings", "PredictSettings"],
    "commands.predict": ["Predictor", "predict"],
    "commands.score": ["score"],
    "data.clicks.encoder": ["ClickEncoder"],
    "models.dlrm.serving": ["load_dlrm"],
    "commands.evaluate": ["evaluate"],
    "commands.export": ["export"],
    "commands.inspect": ["inspect"],
    "commands.launch": ["launch"],
    "data.batching.step_sampler": ["Step", "StepSampler"],
    "commands.plan": ["plan"],
    "commands.prepare": ["prepare"],
    "commands.profile": ["profile"],
    "commands.report": ["report"],
    "commands.schedule": ["schedule"],
    "commands.simulate": ["simulate", "sweep"],
    "commands.train": ["train", "finetune", "dlrm"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"forerun.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
