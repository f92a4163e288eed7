import pytest
import torch
from torch import nn

from forerun.training import hardware
from forerun.training.optim.muon import Muon
from forerun.training.optim.updater import DenseUpdater, Outcome


def test_muon_follows_torchs_with_a_fused_matrix_taken_as_three():
    torch.manual_seed(0)
    fused = nn.Parameter(torch.randn(48, 24))
    start = fused.detach().clone()
    parts = [nn.Parameter(part.clone()) for part in start.chunk(3)]
    ours = Muon([{"params": [fused], "parts": 3, "lr": 0.1}], weight_decay=0.1, dtype=torch.float32)
    judge = torch.optim.Muon(
        parts, lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        fused.grad = torch.randn_like(fused)
        for part, gradient in zip(parts, fused.grad.chunk(3), strict=True):
            part.grad = gradient.clone()
        ours.step()
        judge.step()
    assert (fused - torch.cat(parts)).norm() < 0.03 * (fused - start).norm()  # the judge is bf16


def step(gradient, **settings):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    updater = DenseUpdater(model, [torch.optim.SGD(model.parameters())], **settings)
    updater.backward(model(torch.tensor(gradient)).sum())
    return updater.step(1.0), (-model.weight[0]).tolist(), updater


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize(("limit", "expected"), [(1, [0.6, 0.8]), (9, [3, 4]), (0, [3, 4])])
def test_clipping_sees_the_true_gradient(limit, expected, scale_loss):
    outcome, moved, _ = step([3.0, 4.0], max_grad_norm=limit, scale_loss=scale_loss)
    assert (outcome, moved) == (Outcome.APPLIED, pytest.approx(expected))


def test_a_gradient_that_is_not_finite_changes_nothing():
    assert step([torch.nan, 1.0], max_grad_norm=1)[:2] == (Outcome.NOT_FINITE, [0, 0])
    outcome, moved, updater = step([torch.inf, 1.0], max_grad_norm=1, scale_loss=True)
    assert (outcome, moved, updater.state()["loss_scale"]) == (Outcome.RESCALED, [0, 0], 2**15)


@pytest.mark.parametrize(
    ("device", "has_bf16", "expected"),
    [
        ("cpu", True, "bf16"),
        ("cpu", False, "fp32"),
        ("cuda", True, "bf16"),
        ("cuda", False, "fp16"),
    ],
)
def test_precision_follows_the_processor(monkeypatch, device, has_bf16, expected):
    monkeypatch.setattr(hardware, "_cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert hardware.choose_precision("auto", torch.device(device)) == expected


def test_mps_is_chosen_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.choose_device("auto").type == "mps"
