"""The one thing that the engine runs: a program of operations for each class of alike ranks.

Every operation names a layer (an index into `Workload.layers`) and a stage of it. That pair is how
a `Wait` finds its collective, and where the time is booked in the result.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from forerun.files.errors import UserError

Stage = Literal["fwd", "ig", "wg"]
"""Forward, input gradient, weight gradient."""
Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "broadcast", "reduce"
]
Priority = Literal["LIFO", "FIFO", "highest"]

STAGES: tuple[Stage, ...] = ("fwd", "ig", "wg")
KINDS: tuple[Kind, ...] = get_args(Kind)
PRIORITIES: tuple[Priority, ...] = ("LIFO", "FIFO", "highest")


class Group(NamedTuple):
    """`size` ranks whose numbers are `stride` apart, under a name such as `tp` or `dp`."""

    name: str
    size: int
    stride: int = 1


class Collective(NamedTuple):
    """All that a cost model is told. The size is what one rank holds beforehand."""

    kind: Kind
    size_bytes: int
    group: Group


class Compute(NamedTuple):
    layer: int
    stage: Stage
    ns: int


class Idle(NamedTuple):
    """Time that is neither compute nor a wait, such as the overhead of a step."""

    ns: int


class Issue(NamedTuple):
    """Start a collective and go on. It is done `delay_ns` after its last byte has arrived.

    With `partners`, it starts once those classes have issued theirs, and ends for all together.
    """

    layer: int
    stage: Stage
    collective: Collective
    priority: Priority = "FIFO"
    delay_ns: int = 0
    partners: tuple[str, ...] = ()


class Wait(NamedTuple):
    """Block until all that this class has issued or sent for the layer and stage is done."""

    layer: int
    stage: Stage


class Send(NamedTuple):
    """Start a message to the class `to`, whose ranks are `distance` away, and go on."""

    layer: int
    stage: Stage
    to: str
    size_bytes: int
    distance: int = 1
    priority: Priority = "FIFO"

    @property
    def collective(self) -> Collective:
        return Collective("send", self.size_bytes, Group("pp", 2, self.distance))


class Receive(NamedTuple):
    """Block until the next message that `source` sends for the layer and stage has arrived."""

    layer: int
    stage: Stage
    source: str


Operation = Compute | Idle | Issue | Wait | Send | Receive


class RankClass(NamedTuple):
    """Ranks that do the same at the same time, so that one of them stands for all."""

    name: str
    ranks: int
    program: Sequence[Operation]


class Workload(NamedTuple):
    """Each class runs its program `passes` times; what is still under way carries over."""

    layers: Sequence[str]
    classes: Sequence[RankClass]
    passes: int = 1

    def describe(self, layer: int, stage: Stage) -> str:
        return f"{stage} of layer {layer} ({self.layers[layer]})"

    def check(self) -> None:
        """Refuse a workload that makes no sense. Deadlocks show only when it runs."""
        names = {each.name for each in self.classes}
        if not names or len(names) < len(self.classes):
            raise UserError("a workload needs one or more classes of rank, each with its own name")
        if self.passes < 1:
            raise UserError(f"a workload needs at least one pass, not {self.passes}")
        for each in self.classes:
            if each.ranks < 1:
                raise UserError(f"class {each.name!r} has {each.ranks} ranks")
            others = names - {each.name}
            started = {(op.layer, op.stage) for op in each.program if isinstance(op, Issue | Send)}
            for position, op in enumerate(each.program):
                if fault := self._fault(op, others, started):
                    raise UserError(f"operation {position} of class {each.name!r} {fault}")

    def _fault(self, op: Operation, others: set[str], started: set[tuple[int, Stage]]) -> str:
        if isinstance(op, Idle):
            return "takes a negative time" if op.ns < 0 else ""
        if not 0 <= op.layer < len(self.layers) or op.stage not in STAGES:
            return f"names {op.stage!r} of layer {op.layer}, which the workload does not have"
        if isinstance(op, Compute):
            return "takes a negative time" if op.ns < 0 else ""
        if isinstance(op, Wait):
            if (op.layer, op.stage) in started:
                return ""
            return f"waits for {self.describe(op.layer, op.stage)}, which the class never issues"
        if isinstance(op, Receive):
            return _unknown_class((op.source,), others)
        kind, size_bytes, group = op.collective
        if kind not in KINDS or op.priority not in PRIORITIES:
            return f"has an unknown collective or priority ({kind!r}, {op.priority!r})"
        if size_bytes < 0 or min(group.size, group.stride) < 1:
            return "has a negative size or an empty group"
        if isinstance(op, Send):
            return _unknown_class((op.to,), others)
        return "has a negative delay" if op.delay_ns < 0 else _unknown_class(op.partners, others)


def _unknown_class(names: tuple[str, ...], others: set[str]) -> str:
    for name in names:
        if name not in others:
            return f"names {name!r}, which is not another class of the workload"
    return ""
