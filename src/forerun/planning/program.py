"""Builds a data-parallel step as a workload, simulates it, and turns the result into a plan."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from forerun.planning.device_costs import DeviceCosts
from forerun.planning.hardware import peak_flops
from forerun.planning.link_costs import LinkCosts, wire_bytes
from forerun.planning.plans import Accuracy, Plan, evidence
from forerun.simulator import Collective, Compute, Group, Idle, Issue, RankClass, Wait, Workload
from forerun.simulator.engine import run
from forerun.simulator.results import Span
from forerun.simulator.workload import Kind, Operation, Priority, Stage

_STEPS_TO_STEADY_STATE = 3


class Program:
    """The operations of one step, which all ranks run alike. A world of one sends nothing."""

    def __init__(self, ranks: int, links: LinkCosts) -> None:
        self.ranks, self._links = ranks, links
        self.operations: list[Operation] = []
        self.sent_bytes = 0.0

    def run(self, layer: int, stage: Stage, seconds: float) -> None:
        self.operations.append(Compute(layer, stage, round(1e9 * seconds)))

    def issue(
        self, layer: int, stage: Stage, kind: Kind, size_bytes: int, priority: Priority = "FIFO"
    ) -> None:
        """Start a collective. The time that it steals from compute is charged at once."""
        if self.ranks > 1:
            collective = Collective(kind, size_bytes, Group("dp", self.ranks))
            self.operations += Issue(layer, stage, collective, priority), self._stolen(collective)
            self.sent_bytes += wire_bytes(kind, size_bytes, self.ranks)

    def wait(self, layer: int, stage: Stage) -> None:
        if self.ranks > 1:
            self.operations.append(Wait(layer, stage))

    def issue_and_wait(self, layer: int, stage: Stage, kind: Kind, size_bytes: int) -> None:
        self.issue(layer, stage, kind, size_bytes)
        self.wait(layer, stage)

    def background_sum(self, size_bytes: int) -> None:
        """Charge for a sum on the host that nothing waits for."""
        if self.ranks > 1:
            collective = Collective("all_reduce", size_bytes, Group("dp", self.ranks))
            self.operations.append(self._stolen(collective))

    def _stolen(self, collective: Collective) -> Idle:
        return Idle(round(1e9 * self._links.cost(collective).stolen_seconds))


class StepTime(NamedTuple):
    seconds: float
    compute_seconds: float
    sent_bytes: float
    timeline: Sequence[Span]


def simulate_step(
    layers: Sequence[str],
    write: Callable[[Program], None],
    ranks: int,
    links: LinkCosts,
    *,
    carries_over: bool = False,
    timeline: bool = False,
) -> StepTime:
    """Simulate the step that `write` adds to a program.

    Compute slows only the communication that runs beside it, and a first run finds that share.
    With `carries_over`, a step awaits what the one before it issued, so several are run.
    """
    program = Program(ranks, links)
    write(program)
    passes = _STEPS_TO_STEADY_STATE if carries_over and ranks > 1 else 1
    workload = Workload(layers, [RankClass("every rank", ranks, program.operations)], passes)
    result = run(workload, links, timeline=timeline)
    if busy := max(result.slowest.link_busy_ns.values(), default=0):
        hidden = max(0.0, 1 - result.exposed_comm_ns / busy)
        result = run(workload, links.beside_compute(hidden), timeline=timeline)
    *_, before, end = 0, *result.slowest.pass_end_ns
    ns = end - before if passes > 1 else result.total_ns
    return StepTime(ns / 1e9, result.compute_ns / passes / 1e9, program.sent_bytes, result.timeline)


def simulated_plan(
    simulations: Sequence[Callable[..., StepTime]],
    costs: DeviceCosts,
    flags: Mapping[str, Any],
    steps: int,
    memory_bytes: int,
    accuracy: Accuracy,
) -> Plan:
    """Average the simulations, which are partials of `simulate_step`. The last one is drawn."""
    times = [simulate() for simulate in simulations]
    seconds = fmean(time.seconds for time in times)
    compute_seconds = fmean(time.compute_seconds for time in times)
    measured, extrapolated = evidence(costs)
    return Plan(
        nodes=costs.nodes,
        ranks=costs.nodes * costs.ranks_per_node,
        flags=flags,
        steps=steps,
        step_seconds=seconds,
        compute_seconds=compute_seconds,
        exposed_comm_seconds=max(0.0, seconds - compute_seconds),
        sent_bytes=fmean(time.sent_bytes for time in times),
        memory_bytes=memory_bytes,
        peak_flops_per_second=peak_flops(costs.profile),
        accuracy=accuracy,
        measured=measured,
        extrapolated=extrapolated,
        timeline=lambda: simulations[-1](timeline=True).timeline,
    )
