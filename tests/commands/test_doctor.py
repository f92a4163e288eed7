"""`forerun doctor` passes on sound code, and fails on a fault in any fast path."""

import itertools
import json
import sys

import flash_reference
import numpy as np
import pytest
import torch
from ranks import results

import forerun
from forerun.cli.main import main
from forerun.diagnostics import kernels, runs
from forerun.models import attention, losses
from forerun.models.dlrm.model import Interaction
from forerun.tasks import execution
from forerun.training import trainer
from forerun.training.optim import muon
from forerun.training.optim.skipping import SkippableOptimizer

FLAGS = ["doctor", "--device=cpu", "--precision=fp32"]
NOT_ON_THE_GPU_MACHINE = "backports.zstd chardet google_crc32c loky rjieba sentencex"


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    shorten_runs(monkeypatch)


def shorten_runs(patch):
    patch.setattr(runs, "_TIMED", {"cpu": ("tiny", 2, 3)})
    patch.setattr(runs, "_DOCUMENTS", 60)
    patch.setattr(runs, "_VOCAB_SIZE", 200)
    patch.setattr(runs, "_LENGTH", 32)
    patch.setattr(kernels, "LENGTHS", np.array([150, 2, 40]))


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def test_each_planted_fault_fails_its_own_check(monkeypatch, capsys):
    def miscompile(graph, inputs):
        return lambda *args: [1.1 * each for each in graph(*args)]

    monkeypatch.setattr(execution, "_COMPILE_BACKEND", miscompile)
    window = attention.Window
    monkeypatch.setattr(attention, "Window", lambda size, *at: window(size - 1, *at))
    wrap(monkeypatch, losses, "chunked_cross_entropy", lambda loss: 1.01 * loss)
    wrap(monkeypatch, muon, "orthogonalize", lambda updates: updates.flip(0))
    wrap(monkeypatch, Interaction, "input_gradient", lambda gradient: gradient.roll(1, 1))
    monkeypatch.setattr(trainer, "restore_optimizer", lambda *_: None)
    try:
        status = main(FLAGS)
    finally:
        torch.compiler.reset()
    printed = capsys.readouterr()
    failed = "sliding-window attention, cross-entropy, compiled step, Muon, DLRM, save and resume"
    assert status == 1 and printed.err.endswith(f"error: these checks failed: {failed}\n")
    assert printed.out.count("FAILED") == printed.out.count("off by") - 4 == 6


def test_the_checks_that_only_cuda_has_pass_and_can_fail(monkeypatch):
    def failed():
        found = forerun.doctor(
            forerun.DoctorSettings(device="cpu", precision="fp32", compile=False)
        )
        assert len(found["checks"]) == 14
        return [check["name"] for check in found["checks"] if not check["ok"]]

    def draws_anew(*arguments):
        return attend(*arguments[:6], next(seeds), *arguments[7:])

    attend, seeds = flash_reference.attend, itertools.count()
    monkeypatch.setattr(runs.TrainingRuns, "resume", lambda _: None)
    monkeypatch.setattr(runs.TrainingRuns, "speed", lambda _: {})
    with flash_reference.as_on_cuda():
        assert failed() == []
    monkeypatch.setattr(flash_reference, "attend", draws_anew)
    monkeypatch.setattr(SkippableOptimizer, "zero_if_skipped", lambda *_: None)
    with flash_reference.as_on_cuda(fault=lambda left, right: (left, right and 0)):
        assert failed() == [
            "sliding-window attention",
            "attention dropout",
            "fused ModernBERT step",
            "skipped Muon step",
            "skipped LAMB step",
        ]


def test_a_check_that_raises_is_reported_and_the_rest_go_on(monkeypatch, capsys):
    monkeypatch.delattr(attention.GroupedLayout, "attend")
    assert main([*FLAGS, "--nocompile", "--json", "--nostrict"]) == 0
    found = json.loads(capsys.readouterr().out)
    checks = {check["name"]: check for check in found["checks"]}
    assert "AttributeError" in checks["attention"]["detail"] and checks["Muon"]["ok"]
    assert (found["ok"], checks["training"]["ok"], found["mfu"]) == (False, False, None)


def on_a_rank(rank):
    """The packages that only read files are missing, as they may be for `make gpu`."""
    patch = pytest.MonkeyPatch()
    shorten_runs(patch)
    for name in NOT_ON_THE_GPU_MACHINE.split():
        assert name not in sys.modules
        sys.modules[name] = None
    if rank == 1:
        wrap(patch, losses, "chunked_cross_entropy", lambda loss: 1.01 * loss)
    return forerun.doctor(forerun.DoctorSettings(device="cpu", precision="fp32", compile=False))


def test_two_ranks_check_their_collectives_and_name_the_faulty_one():
    first, second = results(2, on_a_rank)
    assert first == second and first["ranks"] == 2 and len(first["checks"]) == 12
    assert first["tokens_per_second"] > 0 and 0 < first["mfu"] < 1
    assert list(first["skipped"]) == ["compiled step"]
    assert {"collectives", "FSDP"} < {check["name"] for check in first["checks"] if check["ok"]}
    (failed,) = (check for check in first["checks"] if not check["ok"])
    assert failed["name"] == "cross-entropy" and failed["detail"].endswith("on rank 1")
