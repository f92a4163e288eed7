"""A real step computes, issues and waits in the order of the simulator's."""

from functools import partial

import clicks
import pytest
from ranks import results

import forerun
from forerun.distributed.context import ParallelContext
from forerun.simulator.model import Layer, Model, Step
from forerun.simulator.schedules import build_workload
from forerun.simulator.workload import Compute, Idle, Issue
from forerun.tasks.dlrm.schedule import HybridSchedule

STEPS = 3
STAGES = {"forward": "fwd", "weight_gradient": "wg", "input_gradient": "ig", "update": "update"}


class Watched:
    def __init__(self, handle, on_wait):
        self.wait = lambda: (on_wait(), handle.wait())


def real_events(rank, job):
    """Seen from outside: the layers' methods and the context's collectives are wrapped."""
    events, rings, layers = [], {}, []
    set_up = HybridSchedule.__init__
    all_reduce, all_to_all = ParallelContext.all_reduce_by_stream, ParallelContext.all_to_all

    def compute(method, index, stage, *arguments):
        events.append(("Compute", index, stage))
        return method(*arguments)

    def watch_layers(schedule, *arguments, **options):
        set_up(schedule, *arguments, **options)
        layers.extend(schedule.layers)
        for index, layer in enumerate(layers):
            for name in filter(partial(hasattr, layer), STAGES):
                setattr(layer, name, partial(compute, getattr(layer, name), index, STAGES[name]))

    def issued(handle, index, stage, ring, in_line):
        assert not in_line
        events.append(("Issue", index, stage))
        rings[index, stage] = ring
        return Watched(handle, lambda: events.append(("Wait", index, stage)))

    def watch_all_reduce(context, src, dst, ring, use_calc_stream):
        index = [layer.gradient is src for layer in layers].index(True)
        handle = all_reduce(context, src, dst, ring, use_calc_stream)
        return issued(handle, index, "wg", ring, use_calc_stream)

    def watch_all_to_all(context, sources, destinations, ring, use_calc_stream):
        stage = ("fwd", "ig")[sum(each[0] == "Issue" and each[2] != "wg" for each in events) % 2]
        handle = all_to_all(context, sources, destinations, ring, use_calc_stream)
        return issued(handle, 0, stage, ring, use_calc_stream)

    HybridSchedule.__init__ = watch_layers
    ParallelContext.all_reduce_by_stream = watch_all_reduce
    ParallelContext.all_to_all = watch_all_to_all
    forerun.dlrm(forerun.DlrmSettings(**job))
    return events, rings


def simulated_pass(bottom, top):
    exchange, reduced = Step(1, "all_to_all", 64), Step(1, "all_reduce", 64)
    dense = Layer("dense", fwd=Step(1), ig=Step(1), wg=reduced)
    first = dense._replace(ig=Step(0))  # its input is data, which has no gradient
    layers = [Layer("embedding", exchange, exchange, reduced), first, *[dense] * (bottom + top - 1)]
    workload = build_workload(Model("HYBRID_DLRM", layers, last_bottom_layer=bottom), [2])
    return [
        (type(op).__name__, op.layer, op.stage)
        for op in workload.classes[0].program
        if not isinstance(op, Idle) and not (isinstance(op, Compute) and op.ns == 0)
    ]


@pytest.fixture
def job(tmp_path):
    return {
        "train_files": clicks.write_small_log(tmp_path / "clicks.csv"),
        "output_dir": tmp_path / "run",
        "device": "cpu",
        "num_train_steps": STEPS,
        "held_out_share": 0,
    }


@pytest.mark.parametrize(
    ("bottom", "top", "crosses"), [([8, 8], [8, 8, 8], 0), ([], [], 0), ([], [8], 2)]
)
def test_the_order_is_the_simulators(job, bottom, top, crosses):
    one_pass = simulated_pass(len(bottom) + 1, crosses + len(top) + 1)
    job |= {"interaction": "dcn", "cross_layers": crosses} if crosses else {}
    reductions = [event for event in one_pass if event[::2] == ("Wait", "wg")]
    # Nothing is outstanding in the first pass, and at the end everything is awaited.
    expected = [event for event in one_pass if event not in reductions]
    expected += one_pass * (STEPS - 1) + reductions
    for events, rings in results(2, real_events, job | {"bottom_mlp": bottom, "top_mlp": top}):
        assert [event for event in events if event[2] != "update"] == expected
        updates = [at for at, event in enumerate(events) if event[2] == "update"]
        assert [events[at - 1] for at in updates] == reductions * STEPS
        assert [events[at][1] for at in updates] == [layer for _, layer, _ in reductions] * STEPS
        assert rings.pop((0, "fwd")) == rings.pop((0, "ig")) == 0
        assert 0 not in rings.values()


def test_without_overlap_nothing_runs_beside_a_collective(job):
    for events, _ in results(2, real_events, job | {"overlap": False}):
        issues = [at for at, event in enumerate(events) if event[0] == Issue.__name__]
        assert len(issues) == STEPS * (2 + 6)
        assert [events[at + 1] for at in issues] == [("Wait", *events[at][1:]) for at in issues]
