"""Both encoders, fine-tuning and resuming on a GPU. With FORERUN_TEST_DEVICE=cpu they are
rehearsed on the same paths, with a reference in the place of FlashAttention's kernel."""

import dataclasses
import json
import os
from contextlib import nullcontext

import numpy as np
import pytest
import samples
import torch
from flash_reference import as_on_cuda
from labelled_samples import write_problem
from samples import read_lines, same_weights, train

from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models.attention import VariableLengthLayout
from forerun.models.heads import collate_masked
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert
from forerun.tasks.agreement import compare_with_plain
from forerun.tasks.execution import Execution
from forerun.training import loop

DEVICE = torch.device(os.environ.get("FORERUN_TEST_DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
ENCODERS = {"bert": samples.SMALL_BERT, "modernbert": samples.SMALL_MODERNBERT}

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(autouse=True)
def _paths_of_cuda():
    with nullcontext() if ON_GPU else as_on_cuda():
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=ENCODERS)
def run(request, job, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(ENCODERS[request.param]))
    changes = {"device": DEVICE.type, "precision": "auto" if ON_GPU else "bf16", "print_steps": 1}
    return job | changes | {"bert_config_file": config}


def losses(folder):
    return [line["loss"] for line in read_lines(folder / "metrics.jsonl")]


def assert_never_fell_back(folder):
    assert "fallbacks" not in json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("compile", [False, True])
def test_the_fast_paths_give_the_losses_of_the_cpu(run, tmp_path, monkeypatch, compile):
    run |= {"dropout": 0, "sampled_words": 20 if compile else 0}
    train(run, compile=compile)
    assert_never_fell_back(run["output_dir"])
    with monkeypatch.context() as patch:
        patch.setattr(VariableLengthLayout, "works", lambda *_: False)
        train(run, device="cpu", precision="fp32", output_dir=tmp_path / "plain")
    assert losses(run["output_dir"]) == pytest.approx(losses(tmp_path / "plain"), rel=0.02)


@pytest.mark.parametrize("changes", [{}, {"precision": "fp16"}, {"compile": True}], ids=str)
def test_a_resume_repeats_an_unbroken_run_to_the_bit(run, tmp_path, changes):
    run |= changes | {"dropout": 0.1, "deterministic": True}
    train(run, output_dir=tmp_path / "unbroken")
    train(run, stop_after_step=5)
    train(run)
    assert_never_fell_back(run["output_dir"])
    assert losses(run["output_dir"]) == losses(tmp_path / "unbroken")
    assert same_weights(run["output_dir"], tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("problem", "compile"),
    [("classification", False), ("classification", True), ("regression", False)],
)
def test_fine_tuning_learns_with_dropout_in_the_kernel(run, tmp_path, problem, compile):
    rows, sentences = tmp_path / "rows.csv", [each[0] for each in samples.make_documents(160)]
    rows.write_text("text,label\n" + "".join(f"{s},{int('red' in s)}\n" for s in sentences))
    settings = {"model": train(run, num_train_steps=1)["model"], "output_dir": tmp_path / "tuned"}
    settings |= {"train_file": rows, "eval_file": rows, "max_seq_length": 32, "compile": compile}
    settings |= {"device": run["device"], "precision": run["precision"], "global_batch_size": 16}
    summary = samples.call("finetune", settings, problem=problem, max_epochs=24, learning_rate=3e-3)
    assert_never_fell_back(tmp_path / "tuned")
    if problem == "regression":
        assert summary["pearson"] > 0.7
    else:
        assert summary["accuracy"] > 0.9 > summary["majority_accuracy"]


@pytest.mark.parametrize("compile", [False, True] if ON_GPU else [True])
@pytest.mark.parametrize("problem", ["tagging", "qa", "multilabel"])
def test_each_problem_gives_the_losses_of_the_cpu(run, tmp_path, monkeypatch, problem, compile):
    write_problem(rows := tmp_path / "rows.jsonl", problem, 48)
    settings = {"model": train(run, num_train_steps=1)["model"], "train_file": rows, "dropout": 0}
    settings |= {"max_seq_length": 16, "global_batch_size": 16, "max_epochs": 1, "print_steps": 1}
    fast = {"device": run["device"], "precision": run["precision"], "compile": compile}
    samples.call("finetune", settings | fast, output_dir=tmp_path / "fast")
    assert_never_fell_back(tmp_path / "fast")
    monkeypatch.setattr(VariableLengthLayout, "works", lambda *_: False)
    samples.call(
        "finetune", settings, device="cpu", precision="fp32", output_dir=tmp_path / "plain"
    )
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.02)


@pytest.mark.parametrize("drops", [False, True])
def test_windows_over_selected_and_kept_tokens_agree_with_dense_attention(drops):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128}
    layers = {"num_hidden_layers": 3, "local_layers": (False, True, True), "local_attention": 16}
    torch.manual_seed(0)
    model, rng = (
        ModernBert(ModernBertConfig(vocab_size=50, **shape, **layers)),
        np.random.default_rng(0),
    )
    offsets = offsets_of(np.array([300, 2, 130, 64, 10]))
    ids, masked = rng.integers(0, 50, offsets[-1]), np.arange(3, offsets[-1], 7)
    batch = MaskedBatch(ids, np.zeros_like(ids), offsets, masked, ids[masked])
    kept = KeptTokens(offsets // 2, {1: np.arange(0, offsets[-1], 2)}) if drops else None
    execution = Execution(device=DEVICE, precision="fp16", micro_batch_size=5)
    if not execution.fuses_attention(model.config):
        pytest.skip("needs FlashAttention")

    def collate(execution):
        """The buckets of a compiled step add empty sequences, which the kernel must bear."""
        padding = dataclasses.replace(execution, compile=execution.fused_attention)
        return collate_masked(padding.collator(model, training=True), batch, kept)

    agreement = compare_with_plain(model, execution, collate)
    assert agreement.ok, str(agreement)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU can tell")
def test_a_step_never_waits_for_the_gpu(run, monkeypatch):
    train_step, steps = loop.train_step, []

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")
        try:
            steps.append(train_step(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return steps[-1]

    monkeypatch.setattr(loop, "train_step", strict)
    assert train(run)["step"] == len(steps)
