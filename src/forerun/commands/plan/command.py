"""The command line that runs a plan."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.files.errors import UserError
from forerun.planning.plans import Plan
from forerun.settings.base import declarations
from forerun.settings.functions import Functions
from forerun.settings.planning import DlrmPlanSettings, PlanSettings, TrainPlanSettings


def with_command(
    plan: Plan, name: str, settings: TrainPlanSettings | DlrmPlanSettings, **assumed: Any
) -> Plan:
    """Every node runs it. Nodes that `--ips` does not name are left to Slurm to find."""
    own = declarations(PlanSettings)
    flags = {key: value for key, value in settings.given.items() if key not in own}
    ips = flags.pop("ips", ())[: plan.nodes]
    has_nodes = len(ips) == plan.nodes > 1
    flags |= {
        "output_dir": settings.output_dir,
        **assumed,
        **plan.flags,
        **({"ips": ips} if has_nodes else {}),
        "nproc_per_node": plan.ranks // plan.nodes,
        "predicted_step_seconds": float(f"{plan.step_seconds:.4g}"),
        "predicted_memory_bytes": plan.memory_bytes,
    }
    accumulates = getattr(settings, "gradient_accumulation_steps", None)
    if accumulates and "micro_batch_size" not in settings.given:
        flags.pop("micro_batch_size", None)  # it follows from that, perhaps rounded up
    words = ["forerun", name, *(word for item in flags.items() for word in _words(*item))]
    if plan.nodes > 1 and not has_nodes:
        words = ["srun", f"--nodes={plan.nodes}", "--ntasks-per-node=1", *words]
    return replace(plan, command=shlex.join(words))


def within_time_limit(plan: Plan, minutes: float | None, steps: int | None) -> Plan:
    """Under `--max_minutes`, the steps are as many as there is time for."""
    if not minutes:
        return plan
    fitting = max(1, int(60 * minutes / plan.step_seconds))
    if steps and steps <= fitting:
        return replace(plan, steps=steps)
    return replace(plan, steps=fitting, is_timed=True)


def _words(name: str, value: Any) -> list[str]:
    """A list is joined by commas, unless an item has one, as a file's name may."""
    items = value if isinstance(value, tuple) else (value,)
    texts = [_text(name, item) for item in items]
    if not any("," in text for text in texts):
        texts = [",".join(texts)]
    return [
        word
        for text in texts
        for word in ([f"--{name}={text}"] if text[:1] in ("-", "") else [f"--{name}", text])
    ]


def _text(name: str, value: Any) -> str:
    if isinstance(value, Functions):
        if not all(isinstance(each, str) for each in value.values()):
            raise UserError(f"--{name}: a command can name a function only as FILE.py:FUNCTION")
        return ",".join(f"{key}={each}" for key, each in value.items())
    if isinstance(value, Mapping):
        return json.dumps(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
