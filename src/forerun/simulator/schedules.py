"""The order in which each policy computes, issues and waits during one pass."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from forerun.files.errors import UserError
from forerun.simulator.model import Groups, Model, Policy
from forerun.simulator.workload import (
    Compute,
    Idle,
    Issue,
    Operation,
    Priority,
    RankClass,
    Stage,
    Wait,
    Workload,
)

MAX_OPERATIONS = 10_000_000  # Only a pass with overlapping recomputations comes near this.
_TICK = Idle(1)


class ScheduleBuilder:
    """Collects the operations of one pass, as a schedule calls `run`, `issue` and `wait`."""

    def __init__(self, model: Model, groups: Groups, default_priority: Priority) -> None:
        self.model = model
        self.upward = range(len(model.layers))
        self.downward = self.upward[::-1]
        self.operations: list[Operation] = []
        self._groups = groups
        self._default_priority = default_priority

    def run(self, layer: int, stage: Stage) -> None:
        ns = self.model.layers[layer].step(stage).compute_ns
        self.operations.append(Compute(layer, stage, ns))

    def issue(self, layer: int, stage: Stage, priority: Priority | None = None) -> None:
        spec = self.model.layers[layer]
        if collective := self._groups.collective(spec, stage, first=layer == 0):
            priority = priority or self._default_priority
            self.operations.append(Issue(layer, stage, collective, priority, spec.update_delay_ns))

    def wait(self, layer: int, stage: Stage) -> None:
        self.operations.append(Wait(layer, stage))

    def tick(self) -> None:
        """Upstream spends a nanosecond between steps, which decides ties in the queues."""
        self.operations.append(_TICK)
        if len(self.operations) > MAX_OPERATIONS:
            raise UserError(f"a pass has more than the limit of {MAX_OPERATIONS:,} operations")

    def program(self) -> list[Operation]:
        """Return the operations, without the waits for what is never issued."""
        issued = {(op.layer, op.stage) for op in self.operations if isinstance(op, Issue)}
        return [
            op
            for op in self.operations
            if not isinstance(op, Wait) or (op.layer, op.stage) in issued
        ]


def data_parallel(schedule: ScheduleBuilder) -> None:
    """Each weight gradient is awaited only by that layer's next forward step."""
    for layer in schedule.upward:
        schedule.wait(layer, "wg")
        schedule.run(layer, "fwd")
        schedule.tick()
    for layer in schedule.downward:
        schedule.run(layer, "wg")
        schedule.issue(layer, "wg")
        schedule.tick()
        if layer > 0:
            schedule.run(layer, "ig")
            schedule.tick()


def dlrm(schedule: ScheduleBuilder, *, await_embedding_gradient: bool = True) -> None:
    """Data parallel, with the embedding's two all-to-alls hidden under the bottom MLP."""
    embedding, last_bottom = 0, schedule.model.last_bottom_layer
    for layer in schedule.upward:
        schedule.wait(layer, "wg")
        schedule.run(layer, "fwd")
        if schedule.model.layers[layer].fwd.collective == "all_to_all":
            schedule.issue(layer, "fwd", "highest")
        elif layer == last_bottom:
            schedule.wait(embedding, "fwd")
        schedule.tick()
    for layer in schedule.downward:
        schedule.run(layer, "wg")
        schedule.issue(layer, "wg")
        if await_embedding_gradient:
            schedule.wait(layer, "ig")
        schedule.tick()
        if layer > embedding:
            schedule.run(layer, "ig")
            if layer == last_bottom + 1:
                schedule.issue(embedding, "ig", "highest")
            schedule.tick()


def inference(schedule: ScheduleBuilder) -> None:
    for layer in schedule.upward:
        _forward(schedule, layer)


def hybrid(
    schedule: ScheduleBuilder, *, weight_gradients: bool = True, first_input_gradient: bool = False
) -> None:
    """Activations block. An input gradient travels under its own layer's weight gradient."""
    inference(schedule)
    for layer in schedule.downward:
        issue_ig = layer > 0 or first_input_gradient
        _backward(schedule, layer, issue_ig=issue_ig, issue_wg=weight_gradients)


def recomputing_transformer(schedule: ScheduleBuilder) -> None:
    """Like `hybrid`, but some backward steps first rerun forward from the checkpoint below."""
    checkpoints = sorted(schedule.model.checkpoints)
    recompute_before = set(schedule.model.recompute_before)
    inference(schedule)
    for layer in schedule.downward:
        if layer in recompute_before:
            schedule.tick()
            for recomputed in range(checkpoints[bisect_left(checkpoints, layer) - 1], layer):
                _forward(schedule, recomputed)
        _backward(schedule, layer, issue_ig=True, issue_wg=True)


def micro(schedule: ScheduleBuilder) -> None:
    """A benchmark of one collective: every pass issues it at time 0."""
    schedule.issue(0, "wg")


def _forward(schedule: ScheduleBuilder, layer: int) -> None:
    schedule.wait(layer, "wg")
    schedule.run(layer, "fwd")
    schedule.issue(layer, "fwd")
    schedule.wait(layer, "fwd")
    schedule.tick()


def _backward(schedule: ScheduleBuilder, layer: int, *, issue_ig: bool, issue_wg: bool) -> None:
    schedule.run(layer, "ig")
    if issue_ig:
        schedule.issue(layer, "ig", "LIFO")
    schedule.tick()
    schedule.run(layer, "wg")
    if issue_wg:
        schedule.issue(layer, "wg", "FIFO")
    schedule.wait(layer, "ig")
    schedule.tick()


SCHEDULES: dict[Policy, Callable[[ScheduleBuilder], None]] = {
    "DATA": data_parallel,
    "MODEL": partial(hybrid, weight_gradients=False),
    "HYBRID_DLRM": dlrm,
    "HYBRID_DLRM_ENHANCED": partial(dlrm, await_embedding_gradient=False),
    "HYBRID_DATA_MODEL": hybrid,
    "HYBRID_MODEL_DATA": hybrid,
    "HYBRID_CUSTOMIZED": hybrid,
    "HYBRID_TRANSFORMER": partial(hybrid, first_input_gradient=True),
    "HYBRID_TRANSFORMER_FWD_IN_BCKWD": recomputing_transformer,
    "DISTRIBUTED_INFERENCE": inference,
    "MICRO": micro,
}


def build_workload(
    model: Model, units: Sequence[int], *, passes: int = 1, priority: Priority = "LIFO"
) -> Workload:
    """Lay `model` out under its policy's schedule, on `units` ranks along each dimension.

    `priority` is for the collectives whose priority the schedule does not fix.
    """
    model.check()
    if model.policy not in SCHEDULES:
        raise UserError(f"unknown policy {model.policy!r}; there are {', '.join(SCHEDULES)}")
    builder = ScheduleBuilder(model, Groups(model, units), priority)
    SCHEDULES[model.policy](builder)
    everyone = RankClass("every rank", math.prod(units), builder.program())
    return Workload([layer.name for layer in model.layers], [everyone], passes)
