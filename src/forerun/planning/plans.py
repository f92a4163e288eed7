"""What is predicted of one way to run a job, and choosing among many."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from forerun.console.quantities import duration, format_memory
from forerun.files.errors import UserError
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.profile import Links, Profile
from forerun.settings.base import declarations
from forerun.settings.functions import Functions
from forerun.settings.planning import DlrmPlanSettings, PlanSettings, TrainPlanSettings
from forerun.simulator.results import Span

_KEYS = (
    *("step_seconds", "total_seconds", "memory_bytes", "command", "nodes", "ranks", "flags"),
    *("steps", "cost", "compute_seconds", "exposed_comm_seconds", "bubble_seconds", "sent_bytes"),
    *("measured", "extrapolated", "step_seconds_range"),
)


class Accuracy(NamedTuple):
    share: float
    source: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A step's figures are means over the run."""

    nodes: int
    ranks: int
    flags: Mapping[str, Any]
    """Those that the plan chose."""
    steps: int
    is_timed: bool = False
    """Whether it is the time limit that ends the run."""
    step_seconds: float
    compute_seconds: float
    exposed_comm_seconds: float
    bubble_seconds: float = 0.0
    sent_bytes: float | None = None
    """By each rank, in a step."""
    memory_bytes: int
    """The peak of the fullest rank."""
    accuracy: Accuracy
    measured: Sequence[str]
    extrapolated: Sequence[str]
    command: str = ""
    price: float | None = None
    timeline: Callable[[], Sequence[Span]] = field(repr=False, compare=False)

    @property
    def total_seconds(self) -> float:
        return self.steps * self.step_seconds

    @property
    def node_hours(self) -> float:
        return self.nodes * self.total_seconds / 3600

    @property
    def cost(self) -> float | None:
        return self.price and self.price * self.node_hours

    @property
    def step_seconds_range(self) -> tuple[float, float]:
        share = self.accuracy.share
        return self.step_seconds / (1 + share), self.step_seconds / (1 - share)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _KEYS} | {"range_source": self.accuracy.source}


class Candidate(NamedTuple):
    """Its time is worked out only if it fits."""

    memory_bytes: int
    room_bytes: int
    predict: Callable[[], Plan]

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.room_bytes


class Limits(NamedTuple):
    deadline_seconds: float | None = None
    budget: float | None = None

    def allow(self, plan: Plan) -> bool:
        is_late = self.deadline_seconds and plan.total_seconds > self.deadline_seconds
        return not (is_late or (self.budget and (plan.cost or 0) > self.budget))


def ranked(
    sizes: Sequence[int],
    candidates: Callable[[int], Iterable[Candidate]],
    limits: Limits,
    flag: str = "--nodes",
) -> list[Plan]:
    """Fastest first; under a deadline, cheapest first. Equals keep the order that they came in."""
    offered = [each for size in sizes for each in candidates(size)]
    plans = _fitting(offered)
    if allowed := list(filter(limits.allow, plans)):
        return sorted(allowed, key=partial(_effort, by_node=bool(limits.deadline_seconds)))

    others = [max(sizes) << power for power in range(1, 7)]
    if limits.budget:
        others = [min(sizes) >> power for power in range(1, min(sizes).bit_length())] + others
    remedy = None
    with suppress(UserError):  # the job's own flags may rule other sizes out
        working = (size for size in others if any(map(limits.allow, _fitting(candidates(size)))))
        remedy = next((f"{flag} {size} would do" for size in working), None)
    raise UserError(_why_none(offered, plans, limits, remedy))


def _effort(plan: Plan, *, by_node: bool) -> tuple[bool, float]:
    """Timed runs all take as long, so among them the shortest step gets furthest."""
    seconds = plan.step_seconds if plan.is_timed else plan.total_seconds
    return plan.is_timed, seconds * (plan.nodes if by_node else 1)


def _fitting(candidates: Iterable[Candidate]) -> list[Plan]:
    return [each.predict() for each in candidates if each.fits]


def _why_none(
    offered: Sequence[Candidate], plans: Sequence[Plan], limits: Limits, remedy: str | None
) -> str:
    if not plans:
        needed, room, _ = min(offered, key=lambda each: each.memory_bytes - each.room_bytes)
        remedy = remedy or "more nodes do not help; take a smaller model, rows or micro-batch"
        return (
            f"nothing fits in memory: the least that a rank needs is {format_memory(needed)}, and "
            f"it has room for {format_memory(room)}; {remedy}"
        )
    fastest = min(plans, key=lambda plan: plan.total_seconds)
    in_time = list(filter(Limits(limits.deadline_seconds).allow, plans))
    also = f", or {remedy}" if remedy else ""
    if not in_time:
        needed_time = duration(fastest.total_seconds + 0.5)
        return f"no plan meets --deadline: the fastest takes {needed_time}; allow that long{also}"
    cheapest = min(plan.cost or 0 for plan in in_time)
    which = "cheapest that meets --deadline" if limits.deadline_seconds else "cheapest"
    return f"no plan is within --budget: the {which} costs {cheapest:.4g}; allow that much{also}"


# From docs/planning-results.md, where nine in ten predictions were this close.
ON_MEASURED_CPUS = Accuracy(0.17, "nine in ten runs on two virtual cores of unsteady speed")
GPT_ON_ONE_NODE = Accuracy(0.16, "nine in ten published GPT runs on one node of A100s")
GPT_ON_MANY_NODES = Accuracy(0.25, "nine in ten published GPT runs on 64 to 512 A100s")
UNCHECKED = Accuracy(0.25, "published GPT runs; forerun's own were never timed on such a device")


def accuracy_on(profile: Profile) -> Accuracy:
    return ON_MEASURED_CPUS if profile.device.kind == "cpu" else UNCHECKED


def evidence(
    profile: Profile, costs: DeviceCosts, nodes: int, ranks_per_node: int
) -> tuple[list[str], list[str]]:
    """What was measured, and what is extrapolated."""
    device, measured, extrapolated = profile.device, [], []
    if device.timings:
        measured.append(f"kernels on {device.name}")
    else:
        extrapolated.append(f"compute, from the data sheet of the {device.name}")
    if costs.beyond:
        extrapolated.append(f"larger shapes than were timed of {', '.join(sorted(costs.beyond))}")
    if costs.other_threads:
        extrapolated.append("{} threads a rank, from timings with {}".format(*costs.other_threads))
    used: list[tuple[str, Links | None, int]] = []
    used += [("within a node", profile.within, ranks_per_node)] * (ranks_per_node > 1)
    used += [("between nodes", profile.between, nodes * ranks_per_node)] * (nodes > 1)
    for place, links, ranks in used:
        assert links
        if not links.measured:
            extrapolated.append(f"links {place}, from the figures of {links.source}")
            continue
        measured.append(f"collectives of {links.ranks} ranks {place}")
        if ranks != links.ranks:
            extrapolated.append(f"collectives of {ranks} ranks {place}")
    return measured, extrapolated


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
