"""Plans for forerun's own jobs, from made-up profiles, against what those jobs really do."""

import json
import shlex

import clicks
import ds_configs
import pytest
import ranks
import torch
from profiles import cpu_profile, links
from samples import SMALL_BERT, train

import forerun
from forerun import DlrmPlanSettings, TrainPlanSettings, UserError
from forerun.cli.arguments import parse_arguments
from forerun.cli.main import main
from forerun.console.quantities import format_seconds
from forerun.models.bert.config import BertConfig
from forerun.models.bert.model import Bert
from forerun.planning.bert.job import BertJob
from forerun.planning.profile import read_profile, write_profile
from forerun.simulator import read_model
from forerun.training import hardware, loop

PLAIN = {"sharding": "none", "gradient_compression": "none", "nrings": 1, "bucket_megabytes": 25}


@pytest.fixture
def profile(tmp_path):
    def written(bytes_per_second=1e8):
        write_profile(
            path := tmp_path / "profile.json", cpu_profile(between=links(bytes_per_second))
        )
        return path

    return written


@pytest.fixture
def click_job(tmp_path):
    log = clicks.write_small_log(tmp_path / "log.csv")
    return {
        "train_files": log,
        "output_dir": tmp_path / "run",
        "global_batch_size": 32,
        "device": "cpu",
    }


def plans(job, path, kind=TrainPlanSettings, **changes):
    return forerun.plan(kind(**job | changes, profile=path))


def flags_of(plan):
    words = shlex.split(plan.command)
    return words[words.index("forerun") + 2 :]


def test_the_parameters_are_those_of_the_model():
    config = BertConfig(**{key: each for key, each in SMALL_BERT.items() if key != "model_type"})
    job = BertJob(
        config=config, device="cpu", precision="fp32", optimizer="muon", recompute=False,
        trains_positions=True, has_pairs=True,
    )  # fmt: skip
    sizes = [each.numel() for each in Bert(config, pooler=True, pair_head=True).parameters()]
    assert [size for block in job.tensors() for size in block] == sizes


def test_a_plan_runs_nothing_and_its_command_shows_predicted_beside_measured(
    job, profile, tmp_path, monkeypatch, capsys
):
    job |= {"output_dir": tmp_path / "a run's $folder", "max_epochs": 0.5, "num_train_steps": None}
    with monkeypatch.context() as patch:
        patch.setattr(loop, "train_step", None)
        patch.setattr(Bert, "forward", None)
        best = plans(job, profile(), nodes=1)[0]
    assert not job["output_dir"].exists()
    assert main(shlex.split(best.command)[1:]) == 0
    predicted = format_seconds(best.step_seconds)
    assert f"A step: predicted {predicted}, measured " in capsys.readouterr().out
    summary = json.loads((job["output_dir"] / "summary.json").read_text())
    assert (
        summary["step"] == best.steps and summary["predicted"]["memory_bytes"] == best.memory_bytes
    )
    assert 0 < summary["measured"]["step_seconds"] < summary["seconds"]


def test_what_is_given_stays_and_the_rest_is_searched(job, profile):
    found = plans(job, profile(), nodes=[1, 2], gradient_compression="none")
    assert [each.total_seconds for each in found] == sorted(each.total_seconds for each in found)
    pairs = [each.flags for each in found if each.nodes == 2]
    assert {name: {each[name] for each in pairs} for name in ("micro_batch_size", *PLAIN)[:4]} == {
        "micro_batch_size": {1, 2, 4},
        "sharding": {"none", "fsdp"},
        "gradient_compression": {"none"},
        "nrings": {1, 2},
    }
    for each in found:
        settings = parse_arguments(forerun.TrainSettings, flags_of(each)).settings
        assert {name: getattr(settings, name) for name in each.flags} == each.flags
        assert each.command.startswith("srun --nodes=2") == (each.nodes == 2)
    assert "--ips a,b " in plans(job, profile(), ips="a,b,c", nodes=2)[0].command


def test_a_slow_link_calls_for_compression_or_for_one_node(job, profile):
    job |= {"global_batch_size": 256}
    assert plans(job, profile(1e5), nodes=2)[0].flags["gradient_compression"] == "bf16"
    assert plans(job, profile(1e5), nodes=[1, 4])[0].nodes == 1
    best = plans(job, profile(1e10), nodes=[1, 4])[0]
    assert best.nodes == 4 and "collectives of 4 ranks between nodes" in best.extrapolated


def test_what_does_not_fit_is_dropped(job, profile):
    job |= {"global_batch_size": 256, "nodes": 1}
    memory = {each.flags["micro_batch_size"]: each.memory_bytes for each in plans(job, profile())}
    assert memory[256] > memory[64] > memory[4]
    found = plans(job, profile(), memory_gb=(memory[64] + 1) / 1e9)
    assert max(each.flags["micro_batch_size"] for each in found) == 64
    found = plans(job, profile(), micro_batch_size=256, memory_gb=(memory[256] - 9) / 1e9)
    assert found[0].flags["gradient_checkpointing"]
    with pytest.raises(UserError, match=r"nothing fits in memory.*more nodes do not help"):
        plans(job, profile(), memory_gb=0.01)


def test_schedules_are_counted_over_the_whole_run(job, profile):
    job |= {"nodes": 1, "num_train_steps": 1000, "global_batch_size": None, "train_batch_size": 400}
    job |= {"micro_batch_size": 400}

    def step_seconds(**efficiency):
        block = {"data_efficiency": ds_configs.block(**efficiency)} if efficiency else {}
        return plans(job, profile(), **block)[0].step_seconds

    def cut(steps):
        return {"seqlen_truncate": ds_configs.metric(8, 32, steps, selects=False)}

    plain, short = step_seconds(), step_seconds(metrics=cut(10**9))
    assert short < 0.5 * plain
    # The lengths rise through the first half, which then saves about half of what the shortest do.
    saved = (plain - step_seconds(metrics=cut(500))) / (plain - short)
    assert 0.15 < saved < 0.3
    assert (
        step_seconds(ltd=ds_configs.dropping(8, 32, 2000))
        < step_seconds(ltd=ds_configs.dropping(8, 32, 200))
        < plain
    )


def test_a_time_limit_sets_the_steps(job, profile):
    best = plans(job, profile(), num_train_steps=None, max_minutes=2)[0]
    assert best.total_seconds == pytest.approx(120, abs=best.step_seconds)


def test_a_profile_of_another_device_says_what_would_work(job, profile, caplog):
    with pytest.raises(UserError, match=r"but --device is cpu; .*`forerun profile --device cpu`"):
        plans(job, "a100")
    with pytest.raises(UserError, match="in fp32, but --precision is bf16; plan from `forerun"):
        plans(job, profile(), precision="bf16")
    plans(job, profile(), nproc_per_node=2, micro_batch_size=1, **PLAIN)
    assert "was measured on a made-up processor, and this machine has" in caplog.text
    assert "no links within a node, so ethernet-10g is assumed" in caplog.text
    best = plans(job, "a100", device="auto", precision="auto", nodes=2)[0]
    assert best.ranks == 16 and not best.measured and "data sheet" in best.extrapolated[0]


def test_a_config_file_can_hold_the_job(click_job, profile, tmp_path, capsys):
    (config := tmp_path / "job.json").write_text(json.dumps(click_job, default=str))
    assert main(["plan", "--profile", str(profile()), "--config", str(config), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {"step_seconds", "total_seconds", "memory_bytes", "command"} <= found[0].keys()
    assert "forerun dlrm " in found[0]["command"] and found[0]["flags"]["overlap"]
    assert found[0]["step_seconds"] < found[-1]["step_seconds"] and found[0]["steps"] == 9


def run_plan(rank, name, flags):
    kind = forerun.TrainSettings if name == "train" else forerun.DlrmSettings
    flags = [*flags, "--trace", "--nproc_per_node=2"]
    return getattr(forerun, name)(parse_arguments(kind, flags).settings)


def bars_of(path):
    return [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]


@pytest.mark.parametrize("way", ["buckets", "fsdp", "fsdp with muon", "dlrm", "dcn"])
def test_a_plan_sends_what_the_traced_run_sends(way, job, click_job, profile, tmp_path):
    if way == "dcn":
        way, click_job = "dlrm", click_job | {"interaction": "dcn"}
    name, kind = ("dlrm", DlrmPlanSettings) if way == "dlrm" else ("train", TrainPlanSettings)
    changes = {
        "buckets": PLAIN | {"bucket_megabytes": 0.01, "micro_batch_size": 2},
        "fsdp": {
            "sharding": "fsdp",
            "optimizer": "adamw",
            "micro_batch_size": 2,
            "gradient_compression": "none",
        },
        "fsdp with muon": {"sharding": "fsdp", "gradient_compression": "none"},
        "dlrm": {"nrings": 4, "overlap": True},
    }[way]
    timeline = tmp_path / "timeline.json"
    best = plans(
        click_job if way == "dlrm" else job, profile(), kind, **changes, timeline=timeline
    )[0]
    summary = ranks.results(2, run_plan, name, flags_of(best))[0]

    def collectives(path, steps):
        bars = [each for each in bars_of(path) if each["cat"] == "collective" and each["pid"] == 1]
        # FSDP sums the gradient's norm through DTensor, which a trace does not see.
        kinds = [
            each["name"].split()[-1] for each in bars if each["name"] != "update wg all_reduce"
        ]
        return {kind: kinds.count(kind) / steps for kind in kinds}

    trace = tmp_path / "run/trace.json"
    assert collectives(trace, 5) == collectives(timeline, 3 if way == "dlrm" else 1) != {}
    assert {each["cat"] for each in bars_of(trace)} == {"compute", "wait", "collective"}
    model = read_model(summary["workload"])
    assert model.policy == ("HYBRID_DLRM" if way == "dlrm" else "DATA")
    assert all(layer.fwd.compute_ns and layer.wg.compute_ns for layer in model.layers)
    # Of two ranks, each sends all of an all-reduce and half of an all-to-all.
    steps = [step for layer in model.layers for step in layer[1:4]]
    sent = sum(step.size_bytes / (2 if step.collective == "all_to_all" else 1) for step in steps)
    if "fsdp" not in way:
        assert sent == pytest.approx(best.sent_bytes, rel=0.02)
    settings = forerun.SimulateSettings(workload=summary["workload"], ranks=8, bandwidth="1Gbit/s")
    as_text = forerun.simulate(settings)
    assert as_text.exposed_comm_ns > 0
    settings = forerun.SimulateSettings(workload=summary["chakra_trace"], bandwidth="1Gbit/s")
    as_chakra = forerun.simulate(settings)
    assert as_chakra.compute_ns == pytest.approx(as_text.compute_ns, abs=1000)
    assert as_chakra.exposed_comm_ns > 0


def test_a_trace_changes_no_weight_and_may_be_added_to_a_resumed_run(job, tmp_path):
    plain = train(job, output_dir=tmp_path / "plain", gradient_checkpointing=True)
    train(job, stop_after_step=4)
    traced = train(job, trace=True, gradient_checkpointing=True)
    assert traced["masked_lm_loss"] == plain["masked_lm_loss"]
    names = [each["name"] for each in bars_of(job["output_dir"] / "trace.json")]
    forward = [f"{layer} fwd" for layer in ("embeddings", "layer_0", "layer_1", "head")]
    backward = [f"{layer} ig" for layer in ("head", "layer_1", "layer_0", "embeddings")]
    assert names == [*forward, *backward, "update wg"] * 5
    assert all(layer.wg.size_bytes for layer in read_model(traced["workload"]).layers)


def test_a_run_that_cannot_fit_is_told_the_micro_batch_that_would(job, monkeypatch, caplog):
    job |= {"global_batch_size": 256, "num_train_steps": 1}
    monkeypatch.setattr("forerun.planning.bert.memory_check.resident_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 16 << 20)
    train(job, micro_batch_size=256)
    assert "and has 16.8 MB; --micro_batch_size 64 would fit" in caplog.text
    caplog.clear()
    train(job, micro_batch_size=64, output_dir=job["output_dir"].with_name("smaller"))
    assert "would fit" not in caplog.text


def measure(rank, path):
    torch.set_num_threads(1)
    return forerun.profile(
        forerun.ProfileSettings(output=path, seconds=0.05, precision="fp32", device="cpu")
    )


def test_two_ranks_measure_a_profile_that_a_plan_can_use(job, tmp_path):
    first, second = ranks.results(2, measure, path := tmp_path / "measured.json")
    found = read_profile(path)
    assert first == second and (found.nodes, found.ranks_per_node, found.between) == (1, 2, None)
    assert len(found.device.timings) == 2 and len(found.within.curves) == 5
    best = plans(job, path)[0]
    assert (
        best.ranks == 2
        and len(best.measured) == 2
        and 0 < best.compute_seconds <= best.step_seconds
    )


def test_under_accumulation_the_command_is_valid_and_the_shortest_run_is_first(job, profile):
    best = plans(job, profile(), gradient_accumulation_steps=3)[0]
    assert parse_arguments(forerun.TrainSettings, flags_of(best)).settings.micro_batch_size is None
    job |= {"global_batch_size": None, "num_train_steps": None, "max_epochs": 1}
    found = plans(
        job, profile(1e10), micro_batch_size=4, gradient_accumulation_steps=2, nodes="1,4"
    )
    assert found[0].nodes == 4
    assert found[0].total_seconds == min(plan.total_seconds for plan in found)
