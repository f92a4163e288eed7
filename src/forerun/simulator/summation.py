"""SimAI's analytical mode: no events, only a sum, less the shares that are said to be hidden."""

from collections import Counter
from typing import NamedTuple

from forerun.simulator.bus_costs import BusCosts, with_smallest_size
from forerun.simulator.model import Groups, Layer, Model
from forerun.simulator.results import ClassTimes, LayerTimes, Result, Span, StageTimes
from forerun.simulator.workload import STAGES, Collective, Group, Stage

_OUTSIDE_THE_PIPELINE = "embedding_layer"
_CLASS = "every rank"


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
        comm_ns = costs.time_ns(with_smallest_size(collective) if stage == "fwd" else collective)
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
