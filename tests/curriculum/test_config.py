import copy
import json

import pytest
from ds_configs import block, config, dropping, metric, write
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.settings.blocks import to_json
from forerun.settings.deepspeed import read_deepspeed_config

METRIC = "data_efficiency.data_sampling.curriculum_learning.curriculum_metrics.voc"
BATCHING = "data_efficiency.data_sampling.dynamic_batching"
LTD = "data_efficiency.data_routing.random_ltd"
EVERYTHING = config(
    metrics={"voc": metric(5, 100, unit="percentile")},
    batching={"max_tokens": 64},
    ltd=dropping(8, 32, layer_token_lr_schedule={"enabled": True, "warmup_layer_tokens": 100}),
) | {"fp16": {"enabled": False}, "zero_optimization": {"stage": 1}}


def changed(content, changes):
    content = copy.deepcopy(content)
    for path, value in changes.items():
        *parents, key = path.split(".")
        inner = content
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = value
    return content


def stairs(difficulty, max_step):
    keys = {"difficulty": difficulty, "max_step": max_step}
    return {f"{METRIC}.schedule_type": "fixed_discrete", f"{METRIC}.schedule_config": keys}


def paths_in(content, prefix=""):
    for key, value in content.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from paths_in(value, f"{prefix}{key}.")


def settings_of(content):
    return {name: each.value for name, each in read_deepspeed_config(content).settings.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_batchsize": 4}, "train_batchsize: unknown key; did you mean train_batch_size?"),
        ({"Data_Efficiency": {}}, "did you mean data_efficiency?"),
        ({"fp16.enable": True}, "fp16.enable: unknown key; did you mean enabled?"),
        ({"random_ltd": {}}, f"random_ltd: belongs at {LTD}"),
        ({BATCHING: {"enabeld": True}}, f"{BATCHING}.enabeld: unknown key; did you mean enabled?"),
        ({BATCHING: {"enabled": False, "max_token": 1}}, "did you mean max_tokens?"),
        ({f"{BATCHING}.enabled": "maybe"}, f"{BATCHING}.enabled: expected true or false"),
        ({f"{BATCHING}.max_tokens": 0}, f"{BATCHING}.max_tokens: must be at least 1"),
        ({f"{BATCHING}.max_tokens": 1e30}, f"{BATCHING}.max_tokens: must be at most"),
        ({f"{BATCHING}.min_batch_size": 3, f"{BATCHING}.max_batch_size": 2}, "min_batch_size: 3"),
        ({f"{BATCHING}.sequence_picking_order": "sorted"}, "one of dataloader, random, seqlen"),
        ({f"{METRIC}.schedule_config.difficulty_step": 0}, "difficulty_step: must be at least 1"),
        ({f"{METRIC}.schedule_config.root_degree": 0}, "root_degree: must be above 0"),
        ({f"{METRIC}.schedule_config": {}}, "total_curriculum_step: is required for fixed_linear"),
        (stairs([9, 8], [1]), f"{METRIC}.schedule_config.difficulty: must not fall"),
        (stairs([4, 8], [1]), "difficulty: must lie between"),
        (stairs([7, 8, 9], [2, 2]), "max_step: must rise"),
        (stairs([7, "x"], [2]), "difficulty[1]: expected a whole number"),
        ({f"{LTD}.random_ltd_layer_id": [1, 1]}, "random_ltd_layer_id: names a layer twice"),
        ({f"{LTD}.random_ltd_layer_id": [2]}, "random_ltd_layer_id: 2 is not below"),
        ({f"{LTD}.random_ltd_schedule.min_value": 33}, "min_value: 33 is above max_value"),
        ({f"{LTD}.layer_token_lr_schedule.total_layer_tokens": 50}, "total_layer_tokens: must"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning.min_difficulty: is req"),
        ({"fp16.enabled": True, "bf16.enabled": True}, "bf16.enabled: contradicts fp16.enabled"),
        ({"zero_optimization.stage": 4}, "zero_optimization.stage: expected one of 0, 1, 2, 3"),
        ({"train_micro_batch_size_per_gpu": 3}, "train_batch_size: 4 is no multiple of"),
    ],
)
def test_a_fault_is_told_with_its_file_and_path(tmp_path, changes, message):
    path = write(tmp_path / "ds.json", changed(EVERYTHING, changes))
    with pytest.raises(UserError) as error:
        read_deepspeed_config(path)
    assert message in error.value.cause and error.value.path == path


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "", "8"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("enabled"), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("path", list(paths_in(EVERYTHING))[::3])
@given(value=JSON)
def test_any_value_is_refused_or_survives_being_written_down(path, value):
    try:
        efficiency = read_deepspeed_config(changed(EVERYTHING, {path: value})).efficiency
    except UserError as error:
        assert error.cause.startswith(path.partition(".")[0])
    else:
        again = json.loads(json.dumps({"data_efficiency": to_json(efficiency.data_efficiency)}))
        assert read_deepspeed_config(again).efficiency == efficiency


def test_a_block_that_is_off_may_hold_placeholders():
    off = {"enabled": False, "total_layer_num": "CONFIG_LAYERS", "random_ltd_schedule": None}
    assert not read_deepspeed_config(config(ltd=off)).efficiency


@pytest.mark.parametrize("method", [None, "None", "none"])
def test_null_means_no_scaling_and_no_limit(method):
    batching = {"max_tokens": 9, "lr_scaling_method": method, "max_batch_size": None}
    read = read_deepspeed_config(config(batching=batching)).efficiency.dynamic_batching
    assert (read.lr_scaling_method, read.max_batch_size) == ("none", None)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"train_batch_size": "auto", "gradient_clipping": 0.5}, {"max_grad_norm": 0.5}),
        (
            {"train_micro_batch_size_per_gpu": 2},
            {"micro_batch_size": 2, "gradient_accumulation_steps": 1},
        ),
        (
            {"train_micro_batch_size_per_gpu": 2, "train_batch_size": "auto"},
            {"micro_batch_size": 2},
        ),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": False}}, {"precision": "bf16"}),
        ({"fp16": {"enabled": False}}, {"precision": "fp32"}),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": "auto"}}, {}),
        ({"zero_optimization": {"stage": 0}}, {"sharding": "none"}),
        (
            {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2**20}},
            {"sharding": "fsdp", "bucket_megabytes": 4},
        ),
        ({"communication_data_type": "bf16"}, {"gradient_compression": "bf16"}),
        (
            {"optimizer": {"type": "Lamb", "params": {"lr": "auto", "betas": [0.9, 0.95]}}},
            {"optimizer": "lamb", "adam_beta2": 0.95},
        ),
        ({"optimizer": {"params": {"betas": "auto", "lr": 0.1}}}, {"learning_rate": 0.1}),
        (
            {"data_efficiency": block(metrics={"voc": metric(1, 2)}, num_epochs=3)},
            {"max_epochs": 3},
        ),
    ],
)
def test_other_keys_become_settings(content, expected):
    assert settings_of(content) == expected


def test_keys_without_effect_are_listed():
    changes = {
        "wall_clock_breakdown": False,
        "gradient_accumulation_dtype": "fp32",
        "fp16.loss_scale": 0,
        "optimizer": {"type": "OneBitAdam", "params": {"betas": [0.8, 0.9]}},
        f"{METRIC}.schedule_config.root_degree": 2,
        f"{BATCHING}.metrics_path": "x",
        "data_efficiency.data_routing.enabled": False,
    }
    assert set(read_deepspeed_config(changed(EVERYTHING, changes)).unused) == {
        *("wall_clock_breakdown", "gradient_accumulation_dtype", "fp16.loss_scale"),
        *("optimizer.params.betas[0]", f"{BATCHING}.metrics_path"),
        *(f"{METRIC}.schedule_config.root_degree", "data_efficiency.data_routing (not enabled)"),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_comments_and_last_commas(tmp_path, encoding):
    text = '{ // a "size"\r\n"train_batch_size": 8, /* old:\n4, */ "a//b": [",]",], # x\n}'
    (tmp_path / "ds.json").write_bytes(text.encode(encoding))
    read = read_deepspeed_config(tmp_path / "ds.json")
    assert (read.settings["global_batch_size"].value, read.unused) == (8, ("a//b",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "a": 2}', "a is set twice"),
        ('/*\n*/ {"a":\n BATCH}', "ds.json:3: is not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        (" " * 2_000_000, "larger than the limit"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_config_is_refused(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_deepspeed_config(tmp_path / "ds.json")
