"""A plan, which predicts one configuration of a job; its evidence, ranking and command line."""

import json
import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, starmap
from typing import Any, NamedTuple

from forerun.console.progress import progress
from forerun.console.quantities import duration, format_memory
from forerun.files.addresses import redacted
from forerun.files.errors import UserError
from forerun.planning import failures
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.profile import Links
from forerun.settings.base import declarations
from forerun.settings.functions import Functions
from forerun.settings.planning import (
    DlrmPlanSettings,
    GptPlanSettings,
    PlanSettings,
    TrainPlanSettings,
)
from forerun.simulator.results import Span

_LARGEST_ERROR = 0.9  # At 1, a range would have no upper end.


class Accuracy(NamedTuple):
    """The relative error of such predictions, and the runs on which it was measured."""

    share: float
    source: str

    def widened(self, share: float, reason: str) -> "Accuracy":
        """Add an error of another origin. Independent errors add as squares."""
        both = min(math.hypot(self.share, share), _LARGEST_ERROR)
        return Accuracy(both, f"{self.source}, widened because {reason}")


class Overheads(NamedTuple):
    """What a run spends outside its training steps, in seconds."""

    startup_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    """All evaluations together."""
    checkpoint_seconds: float = 0.0
    """The time for which one checkpoint holds training up."""
    checkpoints: int = 0

    @property
    def saving_seconds(self) -> float:
        return self.checkpoints * self.checkpoint_seconds

    @property
    def seconds(self) -> float:
        return self.startup_seconds + self.evaluation_seconds + self.saving_seconds


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The predicted time and memory of one configuration. Step figures are means over the run."""

    nodes: int
    ranks: int
    flags: Mapping[str, Any]
    """The flags that the plan chose."""
    steps: int
    is_timed: bool = False
    """Whether the time limit is what ends the run."""
    step_seconds: float
    compute_seconds: float
    exposed_comm_seconds: float
    bubble_seconds: float = 0.0
    sent_bytes: float | None = None
    """The bytes that each rank sends in a step."""
    memory_bytes: int
    """The peak memory of the fullest rank."""
    tokens_per_step: float | None = None
    """Those of all ranks together. A DLRM counts examples."""
    flops_per_step: float | None = None
    """The model FLOPs of all ranks, forward and backward, without any recomputation."""
    peak_flops_per_second: float | None = None
    """One rank's peak, from `hardware.peak_flops`."""
    overheads: Overheads = field(default_factory=Overheads)
    node_mtbf: float | None = None
    """The mean time between failures of one node, in seconds."""
    accuracy: Accuracy
    measured: Sequence[str]
    extrapolated: Sequence[str]
    command: str = ""
    price: float | None = None
    timeline: Callable[[], Sequence[Span]] = field(repr=False, compare=False)

    @property
    def total_seconds(self) -> float:
        """The whole run, if nothing fails."""
        return self.steps * self.step_seconds + self.overheads.seconds

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens_per_step and self.tokens_per_step / self.step_seconds

    @property
    def mfu(self) -> float | None:
        if not (self.flops_per_step and self.peak_flops_per_second):
            return None
        return self.flops_per_step / (self.step_seconds * self.ranks * self.peak_flops_per_second)

    @property
    def checkpoint_interval_steps(self) -> int | None:
        """The steps between checkpoints that lose the least time, given a failure rate."""
        if not self.node_mtbf:
            return None
        best = failures.best_interval(
            self.overheads.checkpoint_seconds, self.node_mtbf / self.nodes
        )
        return min(self.steps, max(1, round(best / self.step_seconds)))

    @property
    def checkpoint_interval_seconds(self) -> float | None:
        steps = self.checkpoint_interval_steps
        return steps and steps * self.step_seconds

    @property
    def expected_seconds(self) -> float:
        """The whole run with its failures, if it saves at the best interval."""
        if not (self.node_mtbf and (interval := self.checkpoint_interval_seconds)):
            return self.total_seconds
        startup, evaluation, checkpoint, _ = self.overheads
        work = self.steps * self.step_seconds + evaluation
        restart = startup + checkpoint  # Reading a checkpoint takes about as long as writing it.
        mtbf = self.node_mtbf / self.nodes
        return startup + failures.expected_seconds(work, interval, checkpoint, restart, mtbf)

    @property
    def node_hours(self) -> float:
        return self.nodes * self.expected_seconds / 3600

    @property
    def cost(self) -> float | None:
        return self.price and self.price * self.node_hours

    @property
    def step_seconds_range(self) -> tuple[float, float]:
        share = self.accuracy.share
        return self.step_seconds / (1 + share), self.step_seconds / (1 - share)

    def to_json(self) -> dict[str, Any]:
        keys = (
            "step_seconds total_seconds memory_bytes command nodes ranks flags steps cost "
            "compute_seconds exposed_comm_seconds bubble_seconds sent_bytes measured extrapolated "
            "step_seconds_range tokens_per_second mfu expected_seconds "
            "checkpoint_interval_steps checkpoint_interval_seconds"
        )
        content = {key: getattr(self, key) for key in keys.split()}
        for key in ("startup_seconds", "evaluation_seconds", "saving_seconds"):
            content[key] = getattr(self.overheads, key)
        return content | {"range_source": self.accuracy.source}


class Candidate(NamedTuple):
    """A configuration with its memory. The costlier `predict` is called only if it fits."""

    memory_bytes: int
    room_bytes: int
    predict: Callable[[], Plan]

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.room_bytes


def ranked(
    sizes: Sequence[int], candidates: Callable[[int], Iterable[Candidate]], settings: PlanSettings
) -> list[Plan]:
    """Rank the plans for clusters of these sizes: fastest first, or cheapest under a deadline.

    Ties keep their order. If no plan is allowed, the error names a size that would do.
    """

    def predict(offered: Iterable[Candidate]) -> list[Plan]:
        fitting, plans = [each for each in offered if each.fits], []
        with progress("Planning") as show:
            for done, each in enumerate(fitting):
                show(done / len(fitting), f"{done:,} of {len(fitting):,} configurations")
                plan = each.predict()
                plans.append(replace(plan, price=settings.price, node_mtbf=settings.node_mtbf))
        return plans

    def is_allowed(plan: Plan) -> bool:
        is_late = settings.deadline and plan.expected_seconds > settings.deadline
        return not (is_late or (settings.budget and (plan.cost or 0) > settings.budget))

    def sort_key(plan: Plan) -> tuple[bool, float]:
        # Timed runs all take as long, so among them the shortest step gets furthest.
        seconds = plan.step_seconds if plan.is_timed else plan.expected_seconds
        return plan.is_timed, seconds * (plan.nodes if settings.deadline else 1)

    offered = [candidate for size in sizes for candidate in candidates(size)]
    plans = predict(offered)
    if allowed := list(filter(is_allowed, plans)):
        return sorted(allowed, key=sort_key)

    others = [max(sizes) << power for power in range(1, 7)]
    if settings.budget:
        others = [min(sizes) >> power for power in range(1, min(sizes).bit_length())] + others
    flag = "--gpus" if isinstance(settings, GptPlanSettings) else "--nodes"
    remedy = None
    with suppress(UserError):  # The job's own flags may rule other sizes out.
        working = (size for size in others if any(map(is_allowed, predict(candidates(size)))))
        remedy = next((f"{flag} {size} would do" for size in working), None)
    raise UserError(_why_none(offered, plans, settings.deadline, remedy))


def _why_none(
    offered: Sequence[Candidate], plans: Sequence[Plan], deadline: float | None, remedy: str | None
) -> str:
    if not plans:
        needed, room, _ = min(offered, key=lambda each: each.memory_bytes - each.room_bytes)
        remedy = remedy or "more nodes do not help; take a smaller model, sequence or micro-batch"
        return (
            f"nothing fits in memory: the least that a rank needs is {format_memory(needed)}, and "
            f"it has room for {format_memory(room)}; {remedy}"
        )
    fastest = min(plans, key=lambda plan: plan.expected_seconds)
    in_time = [plan for plan in plans if not deadline or plan.expected_seconds <= deadline]
    also = f", or {remedy}" if remedy else ""
    if not in_time:
        needed_time = duration(fastest.expected_seconds + 0.5)
        return f"no plan meets --deadline: the fastest takes {needed_time}; allow that long{also}"
    cheapest = min(plan.cost or 0 for plan in in_time)
    which = "cheapest that meets --deadline" if deadline else "cheapest"
    return f"no plan is within --budget: the {which} costs {cheapest:.4g}; allow that much{also}"


def evidence(costs: DeviceCosts) -> tuple[list[str], list[str]]:
    """List what a prediction has measurements for, and what it extrapolates."""
    profile, nodes, ranks_per_node = costs.profile, costs.nodes, costs.ranks_per_node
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
    if ranks_per_node > 1:
        used.append(("within a node", profile.within, ranks_per_node))
    if nodes > 1:
        used.append(("between nodes", profile.between, nodes * ranks_per_node))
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
    """Add the command that every node runs. Slurm finds the nodes unless `--ips` names them."""
    planning_flags = declarations(PlanSettings)
    flags = {key: value for key, value in settings.given.items() if key not in planning_flags}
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
        flags.pop("micro_batch_size", None)  # The accumulation steps imply it, perhaps rounded up.
    arguments = ["forerun", name, *chain.from_iterable(starmap(_arguments, flags.items()))]
    if plan.nodes > 1 and not has_nodes:
        arguments = ["srun", f"--nodes={plan.nodes}", "--ntasks-per-node=1", *arguments]
    return replace(plan, command=shlex.join(arguments))


def within_time_limit(plan: Plan, minutes: float | None, steps: int | None) -> Plan:
    """Under `--max_minutes`, the steps are as many as there is time for."""
    if not minutes:
        return plan
    fitting = max(1, int(60 * minutes / plan.step_seconds))
    if steps and steps <= fitting:
        return replace(plan, steps=steps)
    return replace(plan, steps=fitting, is_timed=True)


def _arguments(name: str, value: Any) -> list[str]:
    """A list is joined by commas, unless an item has one, as a file's name may."""
    items = value if isinstance(value, tuple) else (value,)
    texts = [_text(name, item) for item in items]
    if not any("," in text for text in texts):
        texts = [",".join(texts)]
    arguments = []
    for text in texts:
        arguments += [f"--{name}={text}"] if text[:1] in ("-", "") else [f"--{name}", text]
    return arguments


def _text(name: str, value: Any) -> str:
    if isinstance(value, Functions):
        if not all(isinstance(function, str) for function in value.values()):
            raise UserError(f"--{name}: a command can name a function only as FILE.py:FUNCTION")
        return ",".join(f"{key}={function}" for key, function in value.items())
    if isinstance(value, Mapping):
        return json.dumps(value)
    return str(value).lower() if value is None or isinstance(value, bool) else redacted(str(value))
