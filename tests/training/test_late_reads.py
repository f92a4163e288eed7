"""On CUDA the device decides whether a step counts, and the host learns of it a step late."""

import copy

import pytest
import torch
from ranks import results_in_turn
from samples import read_lines, same_weights, train
from torch import nn

from forerun import UserError
from forerun.settings.training import OptimizerSettings
from forerun.tasks.mlm.task import MaskedLM
from forerun.training import hardware
from forerun.training.optim import updater as updaters
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.updater import DenseUpdater, DeviceUpdater, Outcome


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"optimizer": name} for name in ("muon", "adamw", "lamb")]
    + [{"optimizer": "adamw", "bias_correction": False}],
    ids=str,
)
def test_the_device_decides_as_the_host_does(monkeypatch, options, scale_loss):
    monkeypatch.setattr(updaters, "_STEPS_BEFORE_DOUBLING", 2)
    torch.manual_seed(0)
    first, inputs = nn.Linear(6, 4), torch.randn(7, 5, 6)
    inputs[0, 0, 0], inputs[4, 0, 0] = torch.inf, torch.nan
    histories = []
    for kind in DenseUpdater, DeviceUpdater:
        model = copy.deepcopy(first)
        roles = {each: ParameterRole(each.ndim == 2) for each in model.parameters()}
        optimizers = make_optimizers(roles, OptimizerSettings(**options), "fp32")
        updater, outcomes = kind(model, optimizers, max_grad_norm=1.0, scale_loss=scale_loss), []
        for rows in inputs:
            before = copy.deepcopy(model.state_dict())
            updater.backward(model(rows).square().mean())
            outcome = updater.step(0.1)
            outcomes.append(outcome if kind is DenseUpdater else outcome())
            if outcomes[-1] is not Outcome.APPLIED:
                torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        histories.append((outcomes, model.state_dict() | updater.state()))
    (expected_outcomes, expected), (outcomes, found) = histories
    assert outcomes == expected_outcomes and outcomes.count(Outcome.APPLIED) == 5
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def read_late(patch, bad_steps=()):
    """Return, for each value that is read, its step and how many more had begun by then."""
    loss, steps, delays = MaskedLM.loss, [], []

    def counted(*arguments):
        steps.append(None)
        return loss(*arguments) * (torch.nan if len(steps) in bad_steps else 1)

    def read_later(scalar):
        made_at = len(steps)
        return lambda: delays.append((made_at, len(steps) - made_at)) or scalar.item()

    patch.setattr(MaskedLM, "loss", counted)
    patch.setattr(hardware, "reads_late", lambda device: True)
    patch.setattr(hardware, "read_later", read_later)
    return delays


def lines(folder):
    return [(each["step"], each["loss"]) for each in read_lines(folder / "metrics.jsonl")]


def test_only_a_step_that_is_saved_is_read_at_once(job, tmp_path):
    job |= {"print_steps": 1, "save_checkpoints_steps": 4, "num_train_steps": 6, "dropout": 0}

    def reading_late(name, sharding="none"):
        def run(rank):
            with pytest.MonkeyPatch.context() as patch:
                delays = read_late(patch)
                train(job, sharding=sharding, output_dir=tmp_path / name)
            return delays

        return run

    on_ddp, on_fsdp = results_in_turn(2, reading_late("ddp"), reading_late("fsdp", "fsdp"))
    for delays in reading_late("alone")(0), *on_ddp, *on_fsdp:
        assert {step for step, delay in delays if delay == 0} == {4, 6}
        assert {step for step, delay in delays if delay == 1} >= {1, 2, 3, 5}
    train(job)
    expected = [(step, pytest.approx(loss, abs=1e-4)) for step, loss in lines(job["output_dir"])]
    assert [lines(tmp_path / name) for name in ("alone", "ddp", "fsdp")] == [expected] * 3


@pytest.mark.parametrize(("precision", "skipped"), [("fp32", 2), ("fp16", 0)])
def test_a_resume_is_exact_with_a_bad_step_still_unread(job, tmp_path, precision, skipped):
    job |= {"precision": precision}
    with pytest.MonkeyPatch.context() as patch:
        read_late(patch, bad_steps={4, 5})
        unbroken = train(job, output_dir=tmp_path / "unbroken")
    with pytest.MonkeyPatch.context() as patch:
        read_late(patch, bad_steps={4, 5})
        train(job, stop_after_step=4)
        resumed = train(job)
    assert resumed["skipped_steps"] == unbroken["skipped_steps"] == skipped
    assert lines(job["output_dir"]) == lines(tmp_path / "unbroken")
    assert same_weights(job["output_dir"], tmp_path / "unbroken")


def test_divergence_still_keeps_the_last_good_checkpoint(job, monkeypatch):
    read_late(monkeypatch, bad_steps=range(4, 99))
    with pytest.raises(UserError, match=r"diverged at step 9.*step-3"):
        train(job, save_checkpoints_steps=1, keep_checkpoint_max=1)
