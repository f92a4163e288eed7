"""A DeepSpeed config's `scheduler` and `optimizer` mean what they mean there.

The pinned values are those of DeepSpeed 0.19.6's own classes, stepped as its engine steps them.
"""

import json

import pytest
import torch
from ds_configs import write
from hypothesis import given
from hypothesis import strategies as st
from samples import read_lines, same_weights, train

from forerun import TrainSettings, UserError
from forerun.training.optim.bert_adam import BertAdam
from forerun.training.optim.lr_scheduler import make_lr_scheduler
from forerun.training.optim.step_budget import Fit, StepBudget

ADAM = {"type": "AdamW", "params": {"lr": 0.01}}
CYCLE = {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 4}
STEPS = 0, 1, 2, 3, 5, 6, 9, 11, 14
CASES = [
    (
        "WarmupLR",
        {"warmup_num_steps": 5},
        [0.0, 0.0, 0.004307, 0.006826, 0.01, 0.01, 0.01, 0.01, 0.01],
    ),
    (
        "WarmupLR",
        {"warmup_min_lr": 3e-05, "warmup_max_lr": 3e-05},
        [3e-05, 3e-05, 3e-05, 3e-05, 3e-05, 3e-05, 3e-05, 3e-05, 3e-05],
    ),
    (
        "WarmupDecayLR",
        {"warmup_num_steps": 4, "total_num_steps": 12, "warmup_type": "linear"},
        [0.0, 0.0, 0.00025, 0.0005, 0.001, 0.000875, 0.0005, 0.00025, 0.0],
    ),
    (
        "WarmupCosineLR",
        {"warmup_num_steps": 3, "total_num_steps": 12, "warmup_min_ratio": 0.1},
        [0.0, 0.001, 0.006678, 0.01, 0.00883, 0.0075, 0.002501, 0.0003025, 1e-06],
    ),
    (
        "OneCycle",
        CYCLE | {"decay_step_size": 2, "decay_lr_rate": 0.5},
        [0.001, 0.00325, 0.0055, 0.00775, 0.00775, 0.0055, 0.0008, 0.0005714, 0.0004],
    ),
    (
        "OneCycle",
        CYCLE | {"cycle_second_step_size": 9, "cycle_first_stair_count": 2},
        [0.001, 0.001, 0.0055, 0.0055, 0.0055, 0.0055, 0.001, 0.001, 0.001],
    ),
]


def config(kind, **params):
    return {"optimizer": ADAM, "scheduler": {"type": kind, "params": params}}


@pytest.fixture
def settings_of(tmp_path):
    def read(content, **flags):
        file = write(tmp_path / "ds.json", content)
        return TrainSettings(input_files="a", output_dir="b", deepspeed_config=file, **flags)

    return read


def rates(settings, steps=STEPS, total=100):
    budget = StepBudget([Fit(0, 0.0, total)])
    return list(map(make_lr_scheduler(settings, settings.learning_rate, budget, None), steps))


@pytest.mark.parametrize(("kind", "params", "expected"), CASES)
def test_each_scheduler_gives_deepspeeds_rates(settings_of, kind, params, expected):
    settings = settings_of(config(kind, **params))
    assert rates(settings) == pytest.approx(expected, rel=1e-3, abs=1e-12)
    assert not settings.unused_deepspeed_keys
    assert rates(TrainSettings(**settings.asked_for)) == rates(settings)  # as other ranks get it


@given(
    st.sampled_from(["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]),
    st.integers(0, 40) | st.just("auto"),
    st.integers(1, 40) | st.just("auto"),
)
def test_a_rate_stays_between_zero_and_the_peak(settings_of, kind, warmup, total):
    settings = settings_of(config(kind, warmup_num_steps=warmup, total_num_steps=total))
    assert all(0 <= rate <= settings.learning_rate for rate in rates(settings, range(100)))


def test_an_optimizer_alone_has_deepspeeds_defaults_and_a_constant_rate(settings_of):
    settings = settings_of({"optimizer": {"type": "Adam"}}, recipe="classic")
    assert (settings.weight_decay, settings.adam_beta2, settings.adam_epsilon) == (0, 0.999, 1e-8)
    assert settings.bias_correction
    assert set(rates(settings)) == {1e-3}
    params = dict.fromkeys(["lr", "betas", "weight_decay"], "auto")
    settings = settings_of({"optimizer": {"type": "Adam", "params": params}})
    assert (settings.learning_rate, settings.lr_schedule) == (None, "trapezoid")
    assert (settings.weight_decay, settings.adam_beta2) == (0.05, 0.98)


def test_auto_and_flags_fill_in_or_replace_the_files_schedule(settings_of):
    keys = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    content = config("WarmupDecayLR", total_num_steps="auto", warmup_type="linear", **keys)
    assert rates(settings_of(content), [0, 2, 6, 101]) == pytest.approx([0, 0.002, 0.01, 0])
    changed = settings_of(content, learning_rate=1, num_warmup_steps=10)
    assert rates(changed, [6, 11, 56]) == pytest.approx([0.5, 1, 0.5])
    for flags in ({"lr_schedule": "trapezoid"}, {"decay_share": 0.5}):
        other = settings_of(config("OneCycle", **CYCLE | {"cycle_max_lr": 1}), **flags)
        assert (other.lr_schedule, other.learning_rate) == ("trapezoid", 0.01)
        assert other.unused_deepspeed_keys == ["scheduler"]
    assert settings_of(config("StepLR")).unused_deepspeed_keys == ["scheduler"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (config("OneCycle"), r"ds.json: scheduler.params.cycle_min_lr: is required"),
        (config("WarmupLR", warmup_steps=3), "did you mean warmup_num_steps"),
        (config("WarmupLR", warmup_max_lr=[1, 2]), "scheduler.params.warmup_max_lr: expected"),
        ({"scheduler": "WarmupLR"}, "scheduler: expected names"),
        ({"sheduler": {}}, "did you mean scheduler"),
    ],
)
def test_a_wrong_scheduler_is_refused(settings_of, content, message):
    with pytest.raises(UserError, match=message):
        settings_of(content)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, BertAdam])
def test_a_run_cycles_the_rate_and_momentum_and_resumes(job, tmp_path, monkeypatch, kind):
    file = write(tmp_path / "ds.json", config("OneCycle", **CYCLE))
    job |= {"deepspeed_config": file, "print_steps": 1, "bias_correction": kind is not BertAdam}
    betas, step = [], kind.step

    def watched(optimizer):
        step(optimizer)
        betas.extend(optimizer.param_groups[0]["betas"])

    train(job, output_dir=tmp_path / "whole", num_train_steps=6)
    train(job, num_train_steps=6, stop_after_step=2)
    monkeypatch.setattr(kind, "step", watched)
    train(job, num_train_steps=6)
    logged = [line["learning_rate"] for line in read_lines(job["output_dir"] / "metrics.jsonl")]
    assert logged == pytest.approx([0.001, 0.00325, 0.0055, 0.00775, 0.01, 0.00775])
    assert betas == pytest.approx([0.85, 0.99, 0.825, 0.99, 0.8, 0.99, 0.825, 0.99])
    assert same_weights(job["output_dir"], tmp_path / "whole")
    write(file, config("OneCycle", **CYCLE, decay_step_size=1))
    with pytest.raises(UserError, match="would change: --deepspeed_scheduler was"):
        train(job, num_train_steps=6)


def test_a_run_of_the_first_release_keeps_the_schedule_that_it_recorded(job, tmp_path):
    """That release took only the optimizer's type and rate from this config."""
    as_read = job | {"optimizer": "adamw", "learning_rate": 0.01, "num_train_steps": 4}
    train(as_read, output_dir=tmp_path / "whole")
    train(as_read, stop_after_step=2)
    manifest = json.loads((path := job["output_dir"] / "run.json").read_text())
    del manifest["settings"]["deepspeed_scheduler"]
    write(path, manifest)
    file = write(tmp_path / "ds.json", config("WarmupLR", warmup_max_lr=0.5))
    train(job, deepspeed_config=file, num_train_steps=4)
    assert same_weights(job["output_dir"], tmp_path / "whole")
