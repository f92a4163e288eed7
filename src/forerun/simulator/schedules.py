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

MAX_OPERATIONS = 10_000_000  # in one pass; only overlapping recomputations come near it
_TICK = Idle(1)


class ScheduleBuilder:
    """The verbs that schedules are written in, and the program that they have made so far."""

    def __init__(self, model: Model, groups: Groups, default: Priority) -> None:
        self.model = model
        self.upward = range(len(model.layers))
        self.downward = self.upward[::-1]
        self.operations: list[Operation] = []
        self._groups = groups
        self._default = default

    def run(self, layer: int, stage: Stage) -> None:
        ns = self.model.layers[layer].step(stage).compute_ns
        self.operations.append(Compute(layer, stage, ns))

    def issue(self, layer: int, stage: Stage, priority: Priority | None = None) -> None:
        row = self.model.layers[layer]
        if collective := self._groups.collective(row, stage, first=layer == 0):
            priority = priority or self._default
            self.operations.append(Issue(layer, stage, collective, priority, row.update_delay_ns))

    def wait(self, layer: int, stage: Stage) -> None:
        self.operations.append(Wait(layer, stage))

    def tick(self) -> None:
        """Upstream spends a nanosecond between steps, which decides ties in the queues."""
        self.operations.append(_TICK)
        if len(self.operations) > MAX_OPERATIONS:
            raise UserError(f"a pass has more than the limit of {MAX_OPERATIONS:,} operations")

    def program(self) -> list[Operation]:
        """The operations, less the waits for what is never issued."""
        issued = {(op.layer, op.stage) for op in self.operations if isinstance(op, Issue)}
        return [
            op
            for op in self.operations
            if not isinstance(op, Wait) or (op.layer, op.stage) in issued
        ]


def data_parallel(do: ScheduleBuilder) -> None:
    """Each weight gradient is awaited only by that layer's next forward step."""
    for layer in do.upward:
        do.wait(layer, "wg")
        do.run(layer, "fwd")
        do.tick()
    for layer in do.downward:
        do.run(layer, "wg")
        do.issue(layer, "wg")
        do.tick()
        if layer > 0:
            do.run(layer, "ig")
            do.tick()


def dlrm(do: ScheduleBuilder, *, await_embedding_gradient: bool = True) -> None:
    """Data parallel, with the embedding's two all-to-alls hidden under the bottom MLP."""
    embedding, last_bottom = 0, do.model.last_bottom_layer
    for layer in do.upward:
        do.wait(layer, "wg")
        do.run(layer, "fwd")
        if do.model.layers[layer].fwd.collective == "all_to_all":
            do.issue(layer, "fwd", "highest")
        elif layer == last_bottom:
            do.wait(embedding, "fwd")
        do.tick()
    for layer in do.downward:
        do.run(layer, "wg")
        do.issue(layer, "wg")
        if await_embedding_gradient:
            do.wait(layer, "ig")
        do.tick()
        if layer > embedding:
            do.run(layer, "ig")
            if layer == last_bottom + 1:
                do.issue(embedding, "ig", "highest")
            do.tick()


def inference(do: ScheduleBuilder) -> None:
    for layer in do.upward:
        _forward(do, layer)


def hybrid(
    do: ScheduleBuilder, *, weight_gradients: bool = True, first_input_gradient: bool = False
) -> None:
    """Activations block. An input gradient travels under its own layer's weight gradient."""
    inference(do)
    for layer in do.downward:
        _backward(do, layer, issue_ig=layer > 0 or first_input_gradient, issue_wg=weight_gradients)


def recomputing_transformer(do: ScheduleBuilder) -> None:
    """As `hybrid`, but some backward steps first run forward again from the checkpoint below."""
    checkpoints, recompute_before = sorted(do.model.checkpoints), set(do.model.recompute_before)
    inference(do)
    for layer in do.downward:
        if layer in recompute_before:
            do.tick()
            for again in range(checkpoints[bisect_left(checkpoints, layer) - 1], layer):
                _forward(do, again)
        _backward(do, layer, issue_ig=True, issue_wg=True)


def micro(do: ScheduleBuilder) -> None:
    """A benchmark of one collective: every pass issues it at time 0."""
    do.issue(0, "wg")


def _forward(do: ScheduleBuilder, layer: int) -> None:
    do.wait(layer, "wg")
    do.run(layer, "fwd")
    do.issue(layer, "fwd")
    do.wait(layer, "fwd")
    do.tick()


def _backward(do: ScheduleBuilder, layer: int, *, issue_ig: bool, issue_wg: bool) -> None:
    do.run(layer, "ig")
    if issue_ig:
        do.issue(layer, "ig", "LIFO")
    do.tick()
    do.run(layer, "wg")
    if issue_wg:
        do.issue(layer, "wg", "FIFO")
    do.wait(layer, "ig")
    do.tick()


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
    """`model` under its policy's schedule, on `units` ranks along each dimension.

    `priority` is for the collectives whose priority the schedule does not fix.
    """
    model.check()
    if model.policy not in SCHEDULES:
        raise UserError(f"unknown policy {model.policy!r}; there are {', '.join(SCHEDULES)}")
    one_pass = ScheduleBuilder(model, Groups(model, units), priority)
    SCHEDULES[model.policy](one_pass)
    everyone = RankClass("every rank", math.prod(units), one_pass.program())
    return Workload([layer.name for layer in model.layers], [everyone], passes)
