"""`forerun plan`. It reads the job's data, and runs nothing of the job."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from forerun.console.messages import show_messages
from forerun.files.outputs import check_outputs
from forerun.planning.gpt.search import gpt_candidates, gpu_counts
from forerun.planning.plans import Candidate, Limits, Plan, ranked
from forerun.planning.target import Target
from forerun.reporting.trace import write_trace
from forerun.settings.planning import (
    DlrmPlanSettings,
    GptPlanSettings,
    PlanSettings,
    TrainPlanSettings,
)

logger = logging.getLogger(__name__)

Candidates = Callable[[int], Iterable[Candidate]]


def plan(settings: PlanSettings) -> list[Plan]:
    """Every configuration that fits in memory and within the limits, best first."""
    show_messages()
    outputs, inputs = [settings.timeline, settings.report], [Path(settings.profile)]
    check_outputs(outputs, overwrite=settings.overwrite, inputs=inputs)
    target = Target.of(settings)
    limits = Limits(settings.deadline, settings.budget)
    if isinstance(settings, GptPlanSettings):
        candidates = _priced(partial(gpt_candidates, settings, target), settings)
        plans = ranked(gpu_counts(settings, target), candidates, limits, "--gpus")
    else:
        with _own_job(settings, target) as candidates:
            plans = ranked(target.nodes, _priced(candidates, settings), limits)
    if settings.timeline:
        write_trace(settings.timeline, plans[0].timeline())
    if settings.report:
        from forerun.reporting.pages.render import write_page
        from forerun.reporting.plan_page import plan_page

        write_page(settings.report, plan_page(plans))
        logger.info("The report is in %s", settings.report)
    return plans


@contextmanager
def _own_job(settings: PlanSettings, target: Target) -> Iterator[Candidates]:
    """What a run would keep in its folder goes to a temporary one."""
    with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
        if isinstance(settings, DlrmPlanSettings):
            from forerun.planning.dlrm import DlrmCandidates

            yield DlrmCandidates(settings, target, Path(folder))
        else:
            from forerun.planning.bert.candidates import TrainCandidates

            assert isinstance(settings, TrainPlanSettings)
            yield TrainCandidates(settings, target, Path(folder))


def _priced(candidates: Candidates, settings: PlanSettings) -> Candidates:
    def priced(candidate: Candidate) -> Plan:
        return replace(candidate.predict(), price=settings.price)

    return lambda size: (each._replace(predict=partial(priced, each)) for each in candidates(size))
