"""The DLRM on a GPU. With FORERUN_TEST_DEVICE=cpu it is rehearsed in the GPU's layout."""

import os
from functools import partial

import clicks
import pytest
import torch
from samples import call, read_lines

from forerun.tasks.dlrm import batches

DEVICE = os.environ.get("FORERUN_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device"
)


@pytest.fixture
def losses(tmp_path, monkeypatch):
    job = {"train_files": clicks.write_small_log(tmp_path / "log.csv", 600), "nproc_per_node": 1}
    job |= {"num_train_steps": 12, "global_batch_size": 256, "print_steps": 1}

    def run(name, device=DEVICE, **flags):
        monkeypatch.setattr(batches, "transposes_on_host", lambda device: name == "plain")
        call("dlrm", job, output_dir=tmp_path / name, device=device, **flags)
        return [line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 2e-2)])
@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_the_losses_are_those_of_the_cpu(losses, optimizer, precision, tolerance):
    run = partial(losses, optimizer=optimizer, precision=precision)
    assert run("fast") == pytest.approx(run("plain", device="cpu"), abs=tolerance)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_so_are_those_of_a_cross_network_with_means(losses):
    run = partial(losses, interaction="dcn", pooling="mean", precision="fp32")
    assert run("fast") == pytest.approx(run("plain", device="cpu"), abs=1e-3)


def test_a_resumed_run_has_the_losses_of_an_unbroken_one(losses):
    losses("resumed", stop_after_step=5)
    assert losses("resumed") == pytest.approx(losses("unbroken"), abs=1e-6)
