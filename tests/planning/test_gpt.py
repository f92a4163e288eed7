import json
import statistics

import gpu_times
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun import GptPlanSettings, UserError
from forerun.cli.main import main
from forerun.planning import hardware
from forerun.planning.gpt.job import GptLayout, layouts, memory_bytes
from forerun.planning.gpt.model import Gpt
from forerun.planning.gpt.pipeline import Pipeline
from forerun.planning.link_costs import LinkCosts
from forerun.simulator import Compute, run

A100 = hardware.described("a100")
SMALL = Gpt(layers=8, hidden_size=4096, heads=32, length=2048, global_batch_size=16)
GPT3 = {"layers": 96, "hidden_size": 12288, "attention_heads": 96, "global_batch_size": 1536}


def plans(**changes):
    return forerun.plan(
        GptPlanSettings(**{"profile": "a100", **GPT3, "recompute": "full"} | changes)
    )


@settings(max_examples=40)
@given(st.sampled_from([each for gpus in (4, 16) for each in layouts(SMALL, gpus, 8, {})]))
def test_the_critical_path_is_the_length_of_the_simulated_schedule(layout):
    links = LinkCosts(A100, 8)
    pipeline = Pipeline(SMALL, layout, A100.device.rates, links)
    workload = pipeline.workload()
    passes = [op[:2] for each in workload.classes for op in each.program if isinstance(op, Compute)]
    for layer in range(SMALL.layers + 2):
        assert (
            passes.count((layer, "fwd"))
            == passes.count((layer, "ig"))
            == layout.micro_batches(SMALL)
        )
    result = run(workload, links)
    assert result.ranks == layout.gpus
    tolerance = 0.01 if layout.virtual_stages == 1 else 0.1
    assert pipeline.critical_path().seconds == pytest.approx(result.total_ns / 1e9, rel=tolerance)


def test_the_bubble_is_that_of_the_papers_formula():
    model = Gpt(layers=96, hidden_size=12288, heads=96, length=2048, global_batch_size=32)
    for chunks in (1, 3):
        layout = GptLayout(1, 8, 8, 1, chunks)
        path = Pipeline(model, layout, A100.device.rates, LinkCosts(A100, 8)).critical_path()
        assert path.bubble / (path.seconds - path.bubble) == pytest.approx(
            7 / 32 / chunks, rel=0.06
        )


def test_activations_are_those_of_the_papers_table():
    """GPT-3's first stage holds all 96 layers' worth: sbh(10 + 24/t + 5as/ht) each, or 34sbh/t."""
    model = Gpt(layers=96, hidden_size=12288, heads=96, length=2048, global_batch_size=64)
    plain = GptLayout(1, 8, 8, 1, recompute="none")
    lean = plain._replace(recompute="selective", sequence_parallel=True)
    saved = 96 * 2048 * 12288 * (10 + 24 / 8 + 80 / 8 - 34 / 8)
    assert memory_bytes(model, plain) - memory_bytes(model, lean) == pytest.approx(saved, rel=0.01)


def test_published_runs_that_were_not_fitted_are_predicted(test_data):
    folder = test_data / "simulator/measured"
    for title, rows in gpu_times.published(folder).items():
        held_out = [row for row in rows if not row.is_fitted]
        assert statistics.mean(gpu_times.errors(held_out)) < gpu_times.TARGETS[title]
    largest = list(gpu_times.calculon_rows(folder / "calculon"))
    assert max(gpu_times.errors(largest)) < 0.12
    assert all(memory_bytes(row.model, row.layout) < 80 << 30 for row in largest)


def test_plans_fit_and_come_fastest_first():
    found = plans(gpus=[256, 512], num_train_steps=10, price=36)
    assert {each.ranks for each in found} == {256, 512} and found[0].ranks == 512
    assert [each.step_seconds for each in found] == sorted(each.step_seconds for each in found)
    assert max(each.memory_bytes for each in found) < 80 << 30
    seconds = 10 * found[0].step_seconds + found[0].overheads.seconds
    assert found[0].cost == pytest.approx(64 * seconds / 100)


def test_a_deadline_takes_the_cheapest_and_a_budget_the_fastest():
    sizes = {"gpus": [128, 256, 512], "num_train_steps": 1000, "price": 30, "micro_batch_size": 1}
    best = {each.ranks: each for each in reversed(plans(**sizes))}
    assert plans(**sizes, deadline=best[256].total_seconds + 1)[0] == best[256]
    assert plans(**sizes, budget=best[256].cost + 1)[0] == best[256]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpus": 8}, r"nothing fits in memory: .* room for 81.6 GB; --gpus 64 would do"),
        ({"gpus": 128, "deadline": "60s"}, r"the fastest takes \d:\d\d; .*--gpus 512 would do"),
        ({"gpus": 128, "budget": 1, "price": 30}, r"the cheapest costs \d+.*; allow that much$"),
        ({"gpus": 7}, "no layout divides evenly over 7 GPUs"),
        ({"budget": 5}, "--budget needs --price"),
        ({"profile": "b100"}, "b100: no such file; .* one of v100, a100-40gb, a100, h100"),
        ({"network": "infiniband"}, "--network: expected a bandwidth.*did you mean infiniband-"),
    ],
)
def test_what_nothing_satisfies_says_what_would_work(changes, message):
    with pytest.raises(UserError, match=message):
        plans(**changes, micro_batch_size=1)


def test_the_command_knows_a_gpt_by_its_flags_and_draws_its_step(tmp_path, capsys):
    shape = "--layers 4 --hidden_size 1024 --attention_heads 8 --global_batch_size 8"
    layout = "--data_parallel 1 --tensor_parallel 2 --pipeline_parallel 2 --micro_batch_size 2"
    path = tmp_path / "step.json"
    assert (
        main(["plan", "--profile=h100", *f"{shape} {layout} --json".split(), f"--timeline={path}"])
        == 0
    )
    best = json.loads(capsys.readouterr().out)[0]
    assert best["ranks"] == 4 and "--pipeline-model-parallel-size=2" in best["command"]
    bars = [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]
    end = max(each["ts"] + each["dur"] for each in bars) / 1e6
    assert end == pytest.approx(best["step_seconds"], rel=0.05)
