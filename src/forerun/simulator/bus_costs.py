"""SimAI's cost rules, and its analytical mode.

A collective takes its bytes over the bus bandwidth of its group. `sum_up` runs no events: it adds
up those times, less the shares that are said to be hidden.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.costs import Chunks, Link, Phase, split
from forerun.simulator.model import Groups, Layer, Model
from forerun.simulator.results import ClassTimes, LayerTimes, Result, Span, StageTimes
from forerun.simulator.workload import STAGES, Collective, Group, Stage

Entry = tuple[str, str]  # a section of the table, and a key in it
BUS_KEYS = ("allreduce", "allgather", "reducescatter", "alltoall")
SECTIONS = {"TP": BUS_KEYS, "DP": BUS_KEYS, "EP": BUS_KEYS, "PP": ("busbw",)}
_SECTION_OF_GROUP = {"tp": "TP", "ep": "EP", "dp_ep": "EP"}
_SMALLEST_FORWARD_BYTES = 4096
_OUTSIDE_THE_PIPELINE = "embedding_layer"
_CLASS = "every rank"


class BusBandwidths(NamedTuple):
    """SimAI's `busbw.yaml`. An entry that is `null` there is absent here."""

    bytes_per_ns: Mapping[Entry, float]
    path: Path | None = None
    lines: Mapping[Entry, int] = MappingProxyType({})

    @classmethod
    def uniform(cls, bytes_per_ns: float) -> "BusBandwidths":
        return cls({(name, key): bytes_per_ns for name, keys in SECTIONS.items() for key in keys})

    def scaled(self, factor: float) -> "BusBandwidths":
        return self._replace(
            bytes_per_ns={entry: value * factor for entry, value in self.bytes_per_ns.items()}
        )


class BusCosts(NamedTuple):
    """Each section of the table is one link. `latency_ns` is paid for each step of a ring."""

    bandwidths: BusBandwidths
    latency_ns: float = 0.0
    chunks: int = 1
    one_server: bool = False
    borrows_all_reduce: bool = False  # Whether `allgather` stands in for a null `allreduce`.

    def route(self, collective: Collective) -> list[Chunks]:
        if collective.group.size == 1:
            return []
        link = Link(_entries(collective)[0][0])
        return [
            Chunks(copies, [Phase(link, self.time_ns(collective._replace(size_bytes=size_bytes)))])
            for copies, size_bytes in split(collective.size_bytes, self.chunks)
        ]

    def time_ns(self, collective: Collective) -> int:
        if collective.group.size == 1 or not collective.size_bytes:
            return 0
        steps = (collective.group.size - 1) * (2 if collective.kind == "all_reduce" else 1)
        wire_ns = bus_bytes(collective) / self._bytes_per_ns(collective)
        return int(wire_ns + steps * self.latency_ns)

    def borrows(self, section: str) -> bool:
        """Tell whether this section's all-reduces take its `allgather` figure."""
        table = self.bandwidths.bytes_per_ns
        sections = (section, "TP") if self.one_server else (section,)
        is_null = all((name, "allreduce") not in table for name in sections)
        return self.borrows_all_reduce and is_null and (section, "allgather") in table

    def _bytes_per_ns(self, collective: Collective) -> float:
        table = self.bandwidths
        entries = _entries(collective)
        if self.one_server:  # Every group then uses the links of tensor parallelism.
            entries += [("TP", key) for _, key in entries]
        if self.borrows_all_reduce and collective.kind == "all_reduce":
            entries.append((entries[0][0], "allgather"))
        for entry in entries:
            if entry in table.bytes_per_ns:
                return table.bytes_per_ns[entry]
        cause = (
            f"{' '.join(entries[0])} has no bandwidth, but the workload needs it for a "
            f"{collective.size_bytes:,}-byte {collective.kind.replace('_', '-')}; give one in GB/s"
        )
        raise UserError(cause, table.path, table.lines.get(entries[0]))


def bus_bytes(collective: Collective) -> float:
    """Count the bytes that one rank sends, as nccl-tests does for a bus bandwidth."""
    if collective.kind in ("send", "broadcast", "reduce"):
        return collective.size_bytes
    n = collective.group.size
    return collective.size_bytes * (2 if collective.kind == "all_reduce" else 1) * (n - 1) / n


def _with_smallest_size(collective: Collective) -> Collective:
    """SimAI charges a forward collective for at least 4 KiB."""
    if 0 < collective.size_bytes < _SMALLEST_FORWARD_BYTES:
        return collective._replace(size_bytes=_SMALLEST_FORWARD_BYTES)
    return collective


def _entries(collective: Collective) -> list[Entry]:
    """The entries that can price a collective, best first."""
    kind, group = collective.kind, collective.group.name
    section = _SECTION_OF_GROUP.get(group, "DP")
    if kind == "send":
        return [("PP", "busbw")]
    if kind == "all_reduce":
        return [("TP" if group == "ep" else section, "allreduce")]
    if kind in ("all_gather", "broadcast"):
        return [(section, "allgather")]
    if kind in ("reduce_scatter", "reduce"):
        return [(section, "reducescatter"), (section, "allgather")]
    if group in ("dp", "dp_ep"):
        return [(section, "allgather"), (section, "alltoall")]
    if group == "all":  # a DLRM's embeddings cross the cluster as tokens do to their experts
        return [("DP", "alltoall"), ("EP", "alltoall")]
    return [(section, "alltoall")]


class Overlap(NamedTuple):
    """The share of each group's communication that is hidden under compute."""

    dp: float = 0.0
    tp: float = 0.0
    ep: float = 0.0
    pp: float = 1.0


def sum_up(
    model: Model,
    gpus: int,
    costs: BusCosts,
    overlap: Overlap | None = None,
    *,
    passes: int = 1,
    timeline: bool = False,
) -> Result:
    """Add up one pipeline stage's time, with SimAI's formulas for the pipeline on top."""
    model.check()
    overlap = overlap or Overlap()
    hidden = {"dp": overlap.dp, "dp_ep": overlap.dp, "tp": overlap.tp, "ep": overlap.ep}
    # Whatever the header's policy, SimAI takes the groups of a transformer.
    groups = Groups(model._replace(policy="HYBRID_TRANSFORMER"), [gpus])

    def stage_times(layer: Layer, stage: Stage) -> StageTimes:
        compute_ns = layer.step(stage).compute_ns * passes
        if (collective := groups.collective(layer, stage)) is None:
            return StageTimes(compute_ns)
        comm_ns = costs.time_ns(_with_smallest_size(collective) if stage == "fwd" else collective)
        wait_ns = int(comm_ns * (1 - hidden[_charged_to(layer, stage)]))
        return StageTimes(
            compute_ns, wait_ns * passes, comm_ns=comm_ns * passes, collective=collective
        )

    # Micro-batches are written out as rows, so thousands of rows are a few dozen over and over.
    times: dict[Layer, LayerTimes] = {}
    exposed = dict.fromkeys(hidden, 0)
    compute_ns = 0
    for layer, count in Counter(model.layers).items():
        times[layer] = LayerTimes(layer.name, *(stage_times(layer, stage) for stage in STAGES))
        compute_ns += count * times[layer].compute_ns
        for stage, booked in times[layer].stages.items():
            exposed[_charged_to(layer, stage)] += count * booked.wait_ns

    layers = [times[layer] for layer in model.layers]
    end_ns = compute_ns + sum(exposed.values())
    everyone = ClassTimes(_CLASS, gpus, end_ns, compute_ns, 0, layers, exposed, (), {})
    result = Result([everyone], _end_to_end(layers) if timeline else ())
    return add_pipeline(result, model, gpus, costs, overlap.pp, passes)


def add_pipeline(
    result: Result, model: Model, gpus: int, costs: BusCosts, hidden: float, passes: int
) -> Result:
    """Add the traffic between stages and the pipeline's bubble to one stage's `result`."""
    if model.simai is None:
        return result
    stages = model.simai.pipeline_stages
    slots = model.simai.virtual_stages * model.simai.micro_batches
    message = Collective("send", model.simai.pipeline_bytes, Group("pp", 2, gpus // stages))
    comm_ns = int(2 * slots * passes * costs.time_ns(message) * (1 - hidden)) if hidden < 1 else 0
    stage_ns = sum(
        layer.compute_ns + layer.fwd.comm_ns + layer.ig.comm_ns
        for layer in result.layers
        if layer.name != _OUTSIDE_THE_PIPELINE
    )
    bubble_ns = stage_ns * (stages - 1) // slots

    spans, now = list(result.timeline), result.total_ns
    for name, ns in (("pipeline communication", comm_ns), ("pipeline bubble", bubble_ns)):
        if spans and ns:
            spans.append(Span(_CLASS, "wait", name, now, now + ns))
            now += ns
    return result._replace(pipeline_comm_ns=comm_ns, bubble_ns=bubble_ns, timeline=spans)


def _charged_to(layer: Layer, stage: Stage) -> str:
    """A row's forward collective decides the group of its input gradient too."""
    if stage == "wg":
        return "dp_ep" if layer.wg.experts == "dp_ep" else "dp"
    return "ep" if layer.fwd.experts == "ep" else "tp"


def _end_to_end(layers: list[LayerTimes]) -> list[Span]:
    """Lay the terms of the sum out one after another: forward, then backward."""
    forward = [(layer.name, "fwd", layer.fwd) for layer in layers]
    backward = [
        (layer.name, stage, times)
        for layer in reversed(layers)
        for stage, times in (("ig", layer.ig), ("wg", layer.wg))
    ]
    spans, now = [], 0
    for name, stage, times in forward + backward:
        spans.append(Span(_CLASS, "compute", f"{name} {stage}", now, now + times.compute_ns))
        now += times.compute_ns
        if times.wait_ns:
            spans.append(Span(_CLASS, "wait", f"wait for {name} {stage}", now, now + times.wait_ns))
            now += times.wait_ns
    return spans
