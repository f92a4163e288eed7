"""`forerun plan` reads a job's data and ranks its configurations, without running the job."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from forerun.console.messages import show_messages
from forerun.files.atomic import check_outputs
from forerun.planning.gpt.resolve import resolve_model
from forerun.planning.gpt.search import gpt_candidates, gpu_counts
from forerun.planning.plans import Candidate, Plan, ranked
from forerun.planning.target import Target
from forerun.reporting.trace import write_trace
from forerun.settings.planning import (
    DlrmPlanSettings,
    GptPlanSettings,
    PlanSettings,
    TrainPlanSettings,
)
from forerun.simulator.chakra.files import files_behind

logger = logging.getLogger(__name__)

Candidates = Callable[[int], Iterable[Candidate]]


def plan(settings: PlanSettings) -> list[Plan]:
    """Return every configuration that fits in memory and within the limits, best first."""
    show_messages()
    outputs, inputs = [*files_behind(settings.timeline), settings.report], [Path(settings.profile)]
    if isinstance(settings, GptPlanSettings) and settings.model_config:
        inputs += [Path(settings.model_config), Path(settings.model_config, "config.json")]
    check_outputs(outputs, overwrite=settings.overwrite, inputs=inputs)
    target = Target.of(settings)
    if isinstance(settings, GptPlanSettings):
        model = resolve_model(settings, target)
        candidates = partial(gpt_candidates, model, settings, target)
        plans = ranked(gpu_counts(model, settings, target), candidates, settings)
    else:
        # What a run would keep in its folder goes to a temporary one.
        with tempfile.TemporaryDirectory(prefix="forerun-") as scratch:
            plans = ranked(target.nodes, _candidates(settings, target, Path(scratch)), settings)
    if settings.timeline:
        write_trace(settings.timeline, plans[0].timeline())
    if settings.report:
        from forerun.reporting.pages.render import write_page
        from forerun.reporting.plan_page import plan_page

        write_page(settings.report, plan_page(plans))
        logger.info("The report is in %s", settings.report)
    return plans


def _candidates(settings: PlanSettings, target: Target, scratch: Path) -> Candidates:
    """These planners import torch, which `plan gpt` starts without."""
    if isinstance(settings, DlrmPlanSettings):
        from forerun.planning.dlrm import DlrmCandidates

        return DlrmCandidates(settings, target, scratch)
    from forerun.planning.bert.candidates import TrainCandidates

    assert isinstance(settings, TrainPlanSettings)
    return TrainCandidates(settings, target, scratch)
