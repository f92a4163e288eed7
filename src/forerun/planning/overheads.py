"""The length of one of forerun's own runs, with its start-up, evaluations and checkpoints."""

import math
from dataclasses import replace
from typing import NamedTuple

from forerun.planning.device_costs import DeviceCosts
from forerun.planning.plans import Overheads, Plan, within_time_limit
from forerun.settings.planning import DlrmPlanSettings, TrainPlanSettings

_RunSettings = TrainPlanSettings | DlrmPlanSettings

# These four are assumptions, and no profile measures them.
_STARTUP_SECONDS = {"cpu": 5.0, "mps": 5.0, "cuda": 15.0}
_COMPILE_SECONDS = 60.0
_TO_HOST_BYTES_PER_SECOND = 10e9
# Before a checkpoint, the device's queue drains, the weights are checked and the ranks meet.
_PAUSE_SECONDS = {"cpu": 0.05, "mps": 0.05, "cuda": 0.5}

_FORWARD_SHARE = 1 / 3


class RunCosts(NamedTuple):
    """What the overheads of a run follow from."""

    evaluated: float
    """The tokens, or a DLRM's examples, of one evaluation."""
    state_bytes: float
    """The weights and the optimizer's state, over all ranks."""
    is_compiled: bool = False


def whole_run(
    plan: Plan,
    settings: _RunSettings,
    steps: int | None,
    run: RunCosts,
    costs: DeviceCosts,
) -> Plan:
    """Give `plan` its steps and overheads. `steps` is the limit other than `--max_minutes`."""
    assert plan.tokens_per_step
    device = costs.profile.device.kind
    evaluation_seconds = (
        _FORWARD_SHARE * plan.compute_seconds * run.evaluated / plan.tokens_per_step
    )
    # Training waits only until each rank has copied its share, which is then written behind it.
    share = run.state_bytes / plan.ranks
    copying = share / _TO_HOST_BYTES_PER_SECOND if device == "cuda" else costs.stream(2 * share)
    pause = _PAUSE_SECONDS[device] + copying
    compiling = _COMPILE_SECONDS if run.is_compiled else 0.0

    plan = within_time_limit(plan, settings.max_minutes, steps)
    chosen = _saving_flags(plan, settings, pause)
    plan = replace(plan, flags={**plan.flags, **chosen})
    every_steps = chosen.get("save_checkpoints_steps", settings.save_checkpoints_steps)
    every_minutes = chosen.get("save_checkpoints_minutes", settings.save_checkpoints_minutes)
    interval = min(every_steps, 60 * every_minutes / plan.step_seconds)
    checkpoints = math.ceil(plan.steps / max(1, interval))
    evaluations = math.ceil(plan.steps / (settings.eval_steps or plan.steps))
    evaluations = checkpoints if settings.early_stop else evaluations
    startup_seconds = compiling + _STARTUP_SECONDS[device]
    spent = Overheads(startup_seconds, evaluations * evaluation_seconds, pause, checkpoints)

    if plan.is_timed and (minutes := settings.max_minutes):
        # The limit covers the whole command, so the overheads leave less time for steps.
        left = max(plan.step_seconds, 60 * minutes - spent.seconds)
        return replace(within_time_limit(plan, left / 60, steps), overheads=spent)
    return replace(plan, overheads=spent)


def _saving_flags(plan: Plan, settings: _RunSettings, pause: float) -> dict[str, int]:
    """Given a failure rate, choose how often to save, unless the user has, or early stopping
    counts the checkpoints."""
    is_fixed = settings.early_stop or settings.save_checkpoints_per_epoch
    if is_fixed or {"save_checkpoints_steps", "save_checkpoints_minutes"} & {*settings.given}:
        return {}
    overheads = Overheads(checkpoint_seconds=pause)
    failing = replace(plan, node_mtbf=settings.node_mtbf, overheads=overheads)
    if not (steps := failing.checkpoint_interval_steps):
        return {}
    # The clock also triggers a save, so it is set back to strike only in a far slower run.
    minutes = max(settings.save_checkpoints_minutes, 2 * steps * plan.step_seconds / 60)
    return {"save_checkpoints_steps": steps, "save_checkpoints_minutes": math.ceil(minutes)}
