"""Against traces of the classic scripts' own optimizers and schedule."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from forerun import TrainSettings
from forerun.training.optim.bert_adam import BertAdam
from forerun.training.optim.lr_scheduler import Polynomial
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.step_budget import Fit, StepBudget
from forerun.training.optim.updater import DenseUpdater


@pytest.fixture(scope="module")
def trace(test_data):
    return json.loads((test_data / "tf1-checkpoint" / "optimizer-trace.json").read_text())


def schedule_of(flags):
    budget = StepBudget([Fit(0, 0, flags["num_train_steps"])])
    shape = flags["poly_power"], flags["num_warmup_steps"], flags["start_warmup_step"]
    return Polynomial(flags["learning_rate"], budget, *shape)


def test_the_schedule(trace):
    for case in trace["schedules"]:
        rates = list(map(schedule_of(case["settings"]), case["steps"]))
        tolerance = 3e-7 * case["settings"]["learning_rate"]
        assert rates == pytest.approx(case["learning_rates"], abs=tolerance)


@pytest.mark.parametrize("index", range(4))
def test_adamw_and_lamb(trace, index):
    run = trace["runs"][index]
    model = nn.ParameterDict({k: torch.tensor(v) for k, v in trace["initial_weights"].items()})
    settings = TrainSettings(recipe="classic", **run["settings"])
    optimizers = make_optimizers(
        dict.fromkeys(model.parameters(), ParameterRole()), settings, "fp32"
    )
    updater = DenseUpdater(model, optimizers, max_grad_norm=settings.max_grad_norm)
    for gradients, step in zip(trace["gradients"], run["steps"], strict=True):
        for name, gradient in gradients.items():
            model[name].grad = torch.tensor(gradient)
        updater.step(schedule_of(run["settings"])(step["step"]))
        expected = {name: torch.tensor(values) for name, values in step["weights"].items()}
        torch.testing.assert_close(model.state_dict(), expected, atol=1e-6, rtol=0)


def moved(start, parts, steps=3, **options):
    torch.manual_seed(0)
    weights = [nn.Parameter(each.clone()) for each in start.chunk(parts)]
    optimizer = options.pop("make")(weights)
    for _ in range(steps):
        for weight, gradient in zip(weights, torch.randn_like(start).chunk(parts), strict=True):
            weight.grad = gradient.clone()
        optimizer.step()
    return torch.cat(weights).detach()


def test_lamb_takes_a_fused_matrix_as_three():
    def lamb(parts):
        group = {"lr": 0.1, "weight_decay": 0.01, "lamb": True, "parts": parts}
        return lambda weights: BertAdam(
            [{"params": weights, **group}], betas=(0.9, 0.999), eps=1e-6
        )

    start = torch.arange(36.0).view(9, 4)
    torch.testing.assert_close(moved(start, 1, make=lamb(3)), moved(start, 3, make=lamb(1)))


def test_with_bias_correction_it_is_torchs_adamw():
    def ours(weights):
        group = {"params": weights, "lr": 0.1, "weight_decay": 0.01}
        return BertAdam([group], betas=(0.9, 0.999), eps=1e-8, bias_correction=True)

    start = torch.ones(4, 4)
    theirs = moved(start, 1, make=lambda weights: torch.optim.AdamW(weights, 0.1))
    torch.testing.assert_close(moved(start, 1, make=ours), theirs)


@given(
    st.integers(1, 99), st.integers(0, 99), st.integers(0, 99), st.floats(0, 3), st.integers(0, 200)
)
def test_the_rate_is_never_negative_nor_above_its_peak(total, warmup, start, power, step):
    rate = Polynomial(1.0, StepBudget([Fit(0, 0, total)]), power, warmup, start)(step)
    assert 0 <= rate <= 1
    assert rate == 0 or not warmup or step > start
