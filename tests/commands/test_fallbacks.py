"""A run with a fault planted in a fast path, or with too little memory, saves itself."""

import json

import pytest
import samples
import torch
from flash_reference import as_on_cuda
from ranks import results_in_turn
from samples import same_weights, train

from forerun import UserError
from forerun.models.attention import VariableLengthLayout
from forerun.models.encoder import Encoder
from forerun.tasks.execution import Execution
from forerun.tasks.mlm import choices
from forerun.training.optim.updater import DenseUpdater


@pytest.fixture
def modern(job, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(samples.SMALL_MODERNBERT))
    return job | {"bert_config_file": config, "num_train_steps": 4}


def fallbacks(settings):
    return json.loads((settings["output_dir"] / "run.json").read_text()).get("fallbacks")


def one_sided(left, right):
    return left, right and 0


def broken_compiler(graph, inputs):
    raise ValueError("no such instruction")


def wrong_compiler(graph, inputs):
    return lambda *arguments: [2 * each for each in graph(*arguments)]


def out_of_memory_above(patch, tokens):
    encode = Encoder.encode

    def limited(model, inputs):
        states = encode(model, inputs)
        if model.training and len(inputs.input_ids) > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return states

    patch.setattr(Encoder, "encode", limited)


def test_a_sound_kernel_is_kept(modern):
    with as_on_cuda() as calls:
        train(modern)
    assert fallbacks(modern) is None and len(calls) > 2 * 4


def test_a_wrong_kernel_is_replaced_also_after_a_resume(modern, tmp_path, monkeypatch, caplog):
    with as_on_cuda(fault=one_sided):
        train(modern, stop_after_step=2)
    assert "FlashAttention disagrees with the plain path" in caplog.text
    assert fallbacks(modern) == {"cpu": {"fused_attention": False}}
    with as_on_cuda() as calls, monkeypatch.context() as patch:
        train(modern)
        patch.setattr(VariableLengthLayout, "works", lambda *_: False)
        train(modern, output_dir=tmp_path / "plain")
    assert not calls and same_weights(modern["output_dir"], tmp_path / "plain")


@pytest.mark.parametrize(
    ("backend", "cause"), [(broken_compiler, "failed"), (wrong_compiler, "disagrees")]
)
def test_compiling_gives_way_only_if_forerun_chose_it(
    modern, tmp_path, monkeypatch, caplog, backend, cause
):
    monkeypatch.setattr(choices, "repays_compiling", lambda *_: True)
    with as_on_cuda(backend):
        train(modern)
        train(modern, compile=False, output_dir=tmp_path / "eager")
        with pytest.raises(UserError, match=f"torch.compile {cause}.*use --compile false"):
            train(modern, compile=True, output_dir=tmp_path / "asked")
    assert f"torch.compile {cause}" in caplog.text
    assert fallbacks(modern) == {"cpu": {"compile": False}}
    assert same_weights(modern["output_dir"], tmp_path / "eager")


def test_a_cuda_graph_gives_way_before_compiling_does(modern, monkeypatch):
    def backend(graph, inputs, mode=None):
        modes.append(mode)
        return wrong_compiler(graph, inputs) if mode else graph

    modes = []
    monkeypatch.setattr(Execution, "_is_launch_bound", lambda *_: True)
    with as_on_cuda(backend):
        train(modern, compile=True)
    assert modes[:2] == ["reduce-overhead", None]
    assert fallbacks(modern) == {"cpu": {"cuda_graphs": False}}


def test_the_faults_of_one_rank_make_all_fall_back(modern, tmp_path):
    def attempts(settings):
        def faulty(rank):
            with pytest.MonkeyPatch.context() as patch:
                out_of_memory_above(patch, 100 if rank else 1000)
                with as_on_cuda(**{"fault": one_sided} if rank else {}):
                    train(settings, stop_after_step=1)

        def resumed(rank):
            with as_on_cuda() as calls:
                return train(settings)["finished"], len(calls)

        return faulty, resumed

    modern |= {"num_train_steps": 2}
    ddp, fsdp = (modern | {"sharding": x, "output_dir": tmp_path / x} for x in ("none", "fsdp"))
    found = results_in_turn(2, *attempts(ddp), *attempts(fsdp))
    assert found[1] == found[3] == ((True, 0),) * 2
    expected = {"cpu": {"fused_attention": False, "micro_batch_size": 2}}
    assert fallbacks(ddp) == fallbacks(fsdp) == expected


@pytest.mark.parametrize("any_job", ["train", "finetune"], indirect=True)
def test_running_out_of_memory_lowers_only_an_automatic_micro_batch(
    any_job, tmp_path, monkeypatch, caplog
):
    command, job = any_job
    limit = 200 if command == "train" else 90
    with monkeypatch.context() as patch:
        out_of_memory_above(patch, limit)
        samples.call(command, job, stop_after_step=6)
        with pytest.raises(UserError, match="out of memory; lower --micro_batch_size"):
            samples.call(command, job, micro_batch_size=8, output_dir=tmp_path / "given")
    assert "the micro-batch goes from 8 to 4" in caplog.text
    samples.call(command, job)
    samples.call(command, job, micro_batch_size=4, output_dir=tmp_path / "lower")
    assert same_weights(job["output_dir"], tmp_path / "lower")


def test_a_step_that_is_taken_again_starts_from_no_gradient(job, tmp_path, monkeypatch):
    backward, passes = DenseUpdater.backward, []

    def failing_once(updater, loss):
        backward(updater, loss)
        passes.append(loss)
        if len(passes) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    expected = train(job, dropout=0, output_dir=tmp_path / "unbroken")
    monkeypatch.setattr(DenseUpdater, "backward", failing_once)
    found = train(job, dropout=0)
    assert len(passes) == 3 + 2 * 10 and found["tokens"] == expected["tokens"]
    assert found["masked_lm_loss"] == pytest.approx(expected["masked_lm_loss"], abs=1e-5)


def test_memory_that_no_micro_batch_fits_ends_the_run(job, monkeypatch):
    out_of_memory_above(monkeypatch, 0)
    with pytest.raises(UserError, match="out of memory"):
        train(job)
