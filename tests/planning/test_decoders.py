"""Today's models, layouts and GPUs in `plan gpt`."""

import json
import shlex
from dataclasses import replace

import gpu_times
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun import GptPlanSettings, UserError
from forerun.planning import hardware
from forerun.planning.gpt import validation
from forerun.planning.gpt.blocks import transfer
from forerun.planning.gpt.job import GptLayout, chunk_layers, layouts
from forerun.planning.gpt.model import Experts, Gpt
from forerun.planning.gpt.model_config import KNOWN_MODELS, read_shape, shape_of
from forerun.planning.gpt.pipeline import Pipeline
from forerun.planning.link_costs import LinkCosts
from forerun.planning.profile import from_json, to_json
from forerun.simulator import run
from forerun.simulator.workload import Collective, Group

H100 = hardware.described("h100")
LLAMA = {"profile": "h100", "model_config": "llama-3-8b", "gpus": 16, "micro_batch_size": 1}
LLAMA |= {"tensor_parallel": 2, "pipeline_parallel": 1, "recompute": "none", "context_parallel": 1}


def best(**changes):
    return forerun.plan(GptPlanSettings(**LLAMA | changes))[0]


@pytest.mark.parametrize(
    "kind",
    ["llama", "mixtral", "qwen2_moe", "qwen3_moe", "gemma2", "gpt2", "gpt_oss", "deepseek_v3"],
)
def test_a_config_has_the_parameters_that_transformers_gives_it(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    model = Gpt(**read_shape(str(tmp_path)), global_batch_size=1)
    assert model.parameters == pytest.approx(reference, rel=0.01)


@pytest.mark.parametrize(
    ("name", "length", "tokens_per_second", "teraflops"),
    [
        ("llama-3-8b", 8192, 14451, 744),
        ("llama-3-70b", 8192, 1602, 719),
        ("llama-3.1-405b", 8192, 292, 737),
        ("qwen3-30b-a3b", 4096, 8826, 203),
        ("qwen3-235b-a22b", 4096, 1575, 233),
        ("deepseek-v3", 4096, 3848, 961),
    ],
)
def test_the_flops_of_a_token_are_those_that_nvidia_counts(
    name, length, tokens_per_second, teraflops
):
    model = Gpt(**read_shape(name) | {"length": length}, global_batch_size=1)
    assert model.flops_per_token * tokens_per_second == pytest.approx(teraflops * 1e12, rel=0.01)


@given(
    st.sampled_from(list(KNOWN_MODELS.values())),
    st.sampled_from(sorted({key for config in KNOWN_MODELS.values() for key in config})),
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers(), max_size=2),
)
def test_a_damaged_config_is_read_or_refused(config, key, value):
    try:
        shape = shape_of(config | {key: value})
    except ValueError as error:
        assert any(each in str(error) for each in (key, "experts"))
    else:
        assert Gpt(**shape | {"length": 64}, global_batch_size=1).flops_per_token > 0


@given(st.integers(1, 130), st.integers(1, 132))
def test_chunks_hold_every_layer_once(layers, chunks):
    runs = chunk_layers(layers, min(chunks, layers + 2))
    assert [layer for each in runs for layer in each] == list(range(layers))


DENSE = Gpt(
    **read_shape("llama-3-8b") | {"layers": 6},
    global_batch_size=16,
    flash_attention=True,
    overlap_communication=True,
)
JOBS = (
    DENSE,
    replace(DENSE, framework="fsdp"),
    replace(DENSE, experts=Experts(16, 2, 2048, 2048, 1)),
)


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_an_overlapped_critical_path_is_near_the_simulated_schedule(data):
    model = data.draw(st.sampled_from(JOBS))
    fixed = {"micro_batch_size": 1, "recompute": "none"}
    layout = data.draw(st.sampled_from(list(layouts(model, 16, 8, fixed))))
    links = LinkCosts(H100, 8)
    pipeline = Pipeline(model, layout, H100.device.rates, links)
    simulated = run(pipeline.workload(), links).total_ns / 1e9
    assert pipeline.critical_path().seconds == pytest.approx(simulated, rel=0.15)


def test_each_range_is_that_of_all_its_published_runs(test_data):
    folder = test_data / "simulator/measured"
    rows = [row for each in gpu_times.published(folder).values() for row in each]
    for nearest, own in gpu_times.by_validation(rows).items():
        assert nearest.runs.startswith(f"{len(own)} ")
        assert nearest.share == gpu_times.needed_share(own, gpu_times.errors(own))
        for row in own:
            assert not validation.differences(row.model, row.layout, hardware.GPUS[row.gpu].name)


def test_a_range_is_checked_on_rows_that_did_not_set_it():
    layout = GptLayout(8, 1, 1, 1)
    rows = [
        gpu_times.Row(replace(DENSE, layers=layers), layout, "h100", "", 1, may_be_fitted=False)
        for layers in (1, 2, 3, 4, 4)
    ]
    errors = [0.01, 0.05, 0.05, 0.5, 0.5]
    assert gpu_times.needed_share(rows, errors) == 0.5
    assert gpu_times.inside_others_range(rows, errors) == [True, True, True, False, False]


def test_no_fitted_constant_serves_one_source_alone(test_data):
    sets = gpu_times.fitted(gpu_times.published(test_data / "simulator/measured"))
    assert not sets.keys() & {"Megatron-LM", "Calculon"}
    for name, sources in gpu_times.sources_moved(sets, hardware.FITTED).items():
        assert len(sources) > 1, name


def test_the_flags_give_each_published_fsdp_run_its_benchmarked_time(test_data):
    """All of these runs took place, so each must also be found to fit in memory."""
    rows = list(gpu_times.mosaicml_rows(test_data / "simulator/measured/gpu-clusters/mosaicml.csv"))
    for row, ratio in zip(rows, gpu_times.ratios(rows), strict=True):
        model = row.model
        asked = GptPlanSettings(
            profile=row.gpu,
            framework="fsdp",
            precision="fp8" if model.fp8 else "bf16",
            layers=model.layers,
            hidden_size=model.hidden_size,
            attention_heads=model.heads,
            vocab_size=model.vocab_size,
            max_seq_length=model.length,
            global_batch_size=model.global_batch_size,
            **row.layout._asdict(),
        )
        (plan,) = forerun.plan(asked)
        assert plan.step_seconds == pytest.approx(ratio * row.seconds)
        assert "unlike" not in plan.accuracy.source


def test_a_slow_network_takes_no_more_from_compute_than_a_fast_one():
    gradients = [(1, Collective("all_reduce", 1 << 30, Group("dp", 16)))]
    fast, slow = (
        transfer(gradients, LinkCosts(hardware.described("h100", network=name), 8), hardware.FITTED)
        for name in ("infiniband-ndr", "ethernet-100g")
    )
    assert slow.seconds > 10 * fast.seconds
    assert slow.exposed_seconds(window=10) == pytest.approx(fast.exposed_seconds(window=10))
    assert slow.exposed_seconds(window=0) == slow.seconds


@pytest.mark.parametrize("changes", [{"gpus": 24}, {"micro_batch_size": 3}, {"data_parallel": 12}])
def test_the_default_batch_suits_the_layout_that_is_given(changes):
    layout = {name: value for name, value in LLAMA.items() if name != "gpus"}
    sizes = {} if "data_parallel" in changes else {"gpus": 16}
    plan = forerun.plan(GptPlanSettings(**layout | sizes | changes | {"recompute": "full"}))[0]
    assert plan.tokens_per_step == 384 * 8192


def test_a_job_unlike_the_validated_ones_says_so_and_has_a_wider_range():
    usual = best()
    assert "unlike" not in usual.accuracy.source
    for changes, why in (
        ({"profile": "h200"}, "the H200"),
        ({"network": "ethernet-25g"}, "slower"),
    ):
        other = best(**changes).accuracy
        assert why in other.source.partition("unlike")[2] and other.share > usual.accuracy.share


def test_overlap_fp8_and_a_newer_gpu_each_shorten_the_step():
    usual = best().step_seconds
    assert best(overlap_communication=False).step_seconds > usual
    assert best(profile="b200").step_seconds < best(precision="fp8").step_seconds < usual


def test_a_run_in_tokens_has_its_overheads_and_its_failures():
    plan = best(train_tokens="100B", startup_time="5m", eval_steps=5000, node_mtbf="30d")
    content = plan.to_json()
    assert plan.steps == 23_842 and content["startup_seconds"] == 300
    assert content["tokens_per_second"] == pytest.approx(512 * 8192 / plan.step_seconds)
    assert content["mfu"] == pytest.approx(
        content["tokens_per_second"] * 51.47e9 / 16 / 989.4e12, rel=1e-3
    )
    assert content["evaluation_seconds"] == pytest.approx(5 * 10 * plan.step_seconds / 3)
    overheads = 300 + content["evaluation_seconds"] + content["saving_seconds"]
    assert plan.total_seconds == pytest.approx(plan.steps * plan.step_seconds + overheads)
    young = (2 * (14 * 8.03 / 20) * 15 * 86400) ** 0.5
    assert content["checkpoint_interval_seconds"] == pytest.approx(young, rel=0.01)
    assert f"--save-interval={plan.checkpoint_interval_steps} " in plan.command
    assert plan.total_seconds < plan.expected_seconds < 1.01 * plan.total_seconds


def test_the_command_is_for_what_was_priced():
    words = shlex.split(best().command)
    assert words[0] == "CUDA_DEVICE_MAX_CONNECTIONS=1"
    assert {"--num-query-groups=8", "--swiglu", "--tp-comm-overlap"} <= set(words)
    assert "--attention-backend=unfused" in best(flash_attention=False, recompute="full").command
    sharded = best(framework="fsdp", sharding="hybrid").command
    assert sharded.startswith("torchrun") and "--num-distributed-optimizer-instances=2" in sharded
    assert "=HYBRID_SHARD" in best(framework="fsdp", sharding="hybrid", tensor_parallel=1).command


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_parallel": 2}, "--expert_parallel needs a mixture of experts"),
        ({"profile": "a100", "precision": "fp8"}, "the A100 80 GB has no fp8"),
        ({"sharding": "full"}, "--sharding is for --framework fsdp"),
        ({"framework": "fsdp", "pipeline_parallel": 2}, "FSDP has one stage"),
        ({"node_mtbf": "30d"}, "--node_mtbf needs --train_tokens"),
        ({"model_config": None}, "--layers is required"),
        ({"model_config": "./absent.json"}, "no such file .* also takes llama-3-8b"),
    ],
)
def test_flags_that_cannot_work_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        best(**changes)


def test_a_hardware_file_describes_a_gpu(tmp_path):
    (path := tmp_path / "ours.json").write_text(json.dumps(hardware.GPUS["h100"]._asdict()))
    assert best(profile=str(path)) == best()
    (path := tmp_path / "ours.toml").write_text('like = "h100"\nteraflops = 500\ngpus_per_node = 4')
    slower = best(profile=str(path))
    assert slower.nodes == 4 and slower.step_seconds > 1.5 * best().step_seconds
    assert slower.peak_flops_per_second == 500e12 and "unlike" in slower.accuracy.source
    for text, message in {
        'like = "h100"\nteraflop = 5': ":2: unknown key .*did you mean teraflops",
        'like = "h100"\nmemory_gib = -1': ":2: memory_gib: must be between",
        "teraflops = 5": "lacks fp32_teraflops",
    }.items():
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            best(profile=str(path))


def test_a_profile_without_the_newer_keys_still_knows_its_gpu():
    content = to_json(H100)
    del content["device"]["fp8"], content["device"]["peak_flops_per_second"]
    profile = from_json(content)
    assert hardware.has_fp8(profile.device) and hardware.peak_flops(profile) == 989.4e12
