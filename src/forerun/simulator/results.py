"""What a simulation found, and its recorder. Times are whole nanoseconds, summed over passes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from forerun.simulator.workload import STAGES, Collective, RankClass, Stage, Workload


class StageTimes(NamedTuple):
    compute_ns: int = 0
    wait_ns: int = 0  # The program was blocked on this stage's collective.
    drain_ns: int = 0  # This is its share of the time after the program's end, by finishing order.
    overhang_ns: int = 0  # This runs from the program's end until its next collective was done.
    comm_ns: int = 0  # This runs from issue to done, queueing included, hidden or not.
    collective: Collective | None = None

    @property
    def exposed_comm_ns(self) -> int:
        return self.wait_ns + self.drain_ns


class LayerTimes(NamedTuple):
    name: str
    fwd: StageTimes
    ig: StageTimes
    wg: StageTimes

    @property
    def stages(self) -> dict[Stage, StageTimes]:
        return dict(zip(STAGES, (self.fwd, self.ig, self.wg), strict=True))

    @property
    def compute_ns(self) -> int:
        return self.fwd.compute_ns + self.ig.compute_ns + self.wg.compute_ns

    @property
    def exposed_comm_ns(self) -> int:
        return self.fwd.exposed_comm_ns + self.ig.exposed_comm_ns + self.wg.exposed_comm_ns

    @property
    def comm_ns(self) -> int:
        return self.fwd.comm_ns + self.ig.comm_ns + self.wg.comm_ns


class ClassTimes(NamedTuple):
    """One class of rank: `end_ns` is its compute, its idle time and its layers' exposed time."""

    name: str
    ranks: int
    end_ns: int
    compute_ns: int
    idle_ns: int
    layers: Sequence[LayerTimes]
    exposed_by_group: Mapping[str, int]
    pass_end_ns: Sequence[int]
    link_busy_ns: Mapping[str, int]  # the time in which at least one phase was running


class Span(NamedTuple):
    """One bar of a timeline."""

    rank_class: str
    activity: Literal["compute", "wait", "collective", "phase"]
    name: str
    start_ns: int
    end_ns: int
    link: str = ""  # Only a phase has a link.


class Timeline(list[Span]):
    """The spans of a run, with the workload that ran, from which a Chakra trace is written."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload


class Result(NamedTuple):
    """total = compute + exposed communication + pipeline communication + bubble.

    The last two are SimAI's formulas, and 0 for other workloads. With several classes of rank,
    the headline figures are those of the class that finishes last.
    """

    classes: Sequence[ClassTimes]
    timeline: Sequence[Span] = ()
    pipeline_comm_ns: int = 0
    bubble_ns: int = 0
    setup: str = ""  # what was simulated, in words
    is_trace: bool = False  # Each class is then a rank, and each layer's `fwd` a Chakra node.

    @property
    def slowest(self) -> ClassTimes:
        return max(self.classes, key=lambda each: each.end_ns)

    @property
    def total_ns(self) -> int:
        return self.slowest.end_ns + self.pipeline_comm_ns + self.bubble_ns

    @property
    def compute_ns(self) -> int:
        return self.slowest.compute_ns

    @property
    def exposed_comm_ns(self) -> int:
        return self.slowest.end_ns - self.slowest.compute_ns

    @property
    def layers(self) -> Sequence[LayerTimes]:
        return self.slowest.layers

    @property
    def ranks(self) -> int:
        return sum(each.ranks for each in self.classes)

    def to_json(self) -> dict[str, Any]:
        slowest = self.slowest
        by_rank = [
            {
                "total_ns": each.end_ns,
                "compute_ns": each.compute_ns,
                "exposed_comm_ns": each.end_ns - each.compute_ns,
            }
            for each in (self.classes if self.is_trace else ())
            for _ in range(each.ranks)
        ]
        layer_json = _node_json if self.is_trace else _layer_json
        return {
            "total_ns": self.total_ns,
            "compute_ns": self.compute_ns,
            "exposed_comm_ns": self.exposed_comm_ns,
            "pipeline_comm_ns": self.pipeline_comm_ns,
            "bubble_ns": self.bubble_ns,
            "idle_ns": slowest.idle_ns,
            "ranks": self.ranks,
            "setup": self.setup,
            "exposed_by_group": dict(slowest.exposed_by_group),
            "link_busy_ns": dict(slowest.link_busy_ns),
            "pass_end_ns": list(slowest.pass_end_ns),
            "layers": [layer_json(layer) for layer in slowest.layers],
            **({"by_rank": by_rank} if self.is_trace else {}),
        }


def _node_json(node: LayerTimes) -> dict[str, Any]:
    return {"name": node.name, **_stage_json(node.fwd)}


def _layer_json(layer: LayerTimes) -> dict[str, Any]:
    return {
        "name": layer.name,
        "compute_ns": layer.compute_ns,
        "exposed_comm_ns": layer.exposed_comm_ns,
        "comm_ns": layer.comm_ns,
        **{stage: _stage_json(times) for stage, times in layer.stages.items()},
    }


def _stage_json(times: StageTimes) -> dict[str, Any]:
    collective = times.collective
    return {
        "compute_ns": times.compute_ns,
        "exposed_comm_ns": times.exposed_comm_ns,
        "comm_ns": times.comm_ns,
        "collective": collective.kind if collective else None,
        "size_bytes": collective.size_bytes if collective else 0,
        "group": collective.group.name if collective else None,
    }


class _StageTotals:
    """A mutable `StageTimes`."""

    __slots__ = ("collective", "comm_ns", "compute_ns", "drain_ns", "overhang_ns", "wait_ns")

    def __init__(self) -> None:
        self.compute_ns = self.wait_ns = self.drain_ns = self.overhang_ns = self.comm_ns = 0
        self.collective: Collective | None = None


class TimeRecorder:
    """Books one class's time to layers and stages, and to the timeline if one is kept."""

    def __init__(
        self, rank_class: RankClass, layers: Sequence[str], spans: list[Span] | None
    ) -> None:
        self.idle_ns = 0
        self.pass_end_ns: list[int] = []
        self._name, self._ranks = rank_class.name, rank_class.ranks
        self._layers = layers
        self._spans = spans
        self._totals: defaultdict[tuple[int, Stage], _StageTotals] = defaultdict(_StageTotals)
        self._end_ns = 0

    def label(self, layer: int, stage: Stage) -> str:
        return f"{self._layers[layer]} {stage}"

    def add_compute(self, layer: int, stage: Stage, start: int, end: int) -> None:
        self._totals[layer, stage].compute_ns += end - start
        if self._spans is not None:
            self._spans.append(Span(self._name, "compute", self.label(layer, stage), start, end))

    def add_wait(self, layer: int, stage: Stage, start: int, end: int) -> None:
        self._totals[layer, stage].wait_ns += end - start
        self._record_wait(layer, stage, start, end)

    def add_collective(
        self, layer: int, stage: Stage, collective: Collective, start: int, end: int
    ) -> None:
        totals = self._totals[layer, stage]
        totals.comm_ns += end - start
        totals.collective = collective
        if self._spans is not None:
            name = f"{self.label(layer, stage)} {collective.kind}"
            self._spans.append(Span(self._name, "collective", name, start, end))

    def drain(self, program_end_ns: int, transfers: Iterable[tuple[int, int, Stage]]) -> None:
        """Share the time after the program among the (end, layer, stage) that it never awaited."""
        now = program_end_ns
        for done_ns, layer, stage in sorted(transfers):
            totals = self._totals[layer, stage]
            totals.overhang_ns = totals.overhang_ns or max(0, done_ns - program_end_ns)
            if done_ns > now:
                totals.drain_ns += done_ns - now
                self._record_wait(layer, stage, now, done_ns)
                now = done_ns
        self._end_ns = now

    def close(self, link_busy_ns: Mapping[str, int]) -> ClassTimes:
        fields = attrgetter(*StageTimes._fields)
        layers = [
            LayerTimes(name, *(StageTimes(*fields(self._totals[index, stage])) for stage in STAGES))
            for index, name in enumerate(self._layers)
        ]
        exposed_by_group: Counter[str] = Counter()
        for totals in self._totals.values():
            if totals.collective or totals.wait_ns:
                # Only a message from another class is waited for without having been issued.
                group = totals.collective.group.name if totals.collective else "pp"
                exposed_by_group[group] += totals.wait_ns + totals.drain_ns
        return ClassTimes(
            name=self._name,
            ranks=self._ranks,
            end_ns=self._end_ns,
            compute_ns=sum(layer.compute_ns for layer in layers),
            idle_ns=self.idle_ns,
            layers=layers,
            exposed_by_group=dict(exposed_by_group),
            pass_end_ns=self.pass_end_ns,
            link_busy_ns=link_busy_ns,
        )

    def _record_wait(self, layer: int, stage: Stage, start: int, end: int) -> None:
        if self._spans is not None:
            name = f"wait for {self.label(layer, stage)}"
            self._spans.append(Span(self._name, "wait", name, start, end))
