"""Training on several ranks, judged by training on one."""

import logging
import os
import shutil
import signal
from pathlib import Path

import pytest
import samples
import torch
from ranks import outcomes, results, results_in_turn
from samples import read_lines, same_weights, train

import forerun
from forerun.cluster import clock
from forerun.distributed.context import ParallelContext
from forerun.models.tensor_files import read_tensors
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.optim import muon
from forerun.training.ranks import gpus_for_workers


@pytest.fixture
def exact(job):
    """Seven rows divide among neither two ranks nor three."""
    changes = {"dropout": 0, "num_train_steps": 50, "print_steps": 1, "global_batch_size": 7}
    return job | changes | {"learning_rate": 2e-3}


def on_ranks(nranks, settings, **changes):
    first, *others = results(nranks, lambda rank: train(settings, **changes))
    assert all(each == first for each in others)
    return first


def losses(folder):
    return [
        (each["step"], each["tokens"], each["loss"])
        for each in read_lines(folder / "metrics.jsonl")
    ]


def assert_agree(found, expected, tolerance=1e-4):
    ours, theirs = (losses(Path(each["model"]).parent) for each in (found, expected))
    assert [each[:2] for each in ours] == [each[:2] for each in theirs]
    assert [each[2] for each in ours] == pytest.approx([each[2] for each in theirs], abs=tolerance)
    for name in {"masked_lm_loss", "unigram_loss", "loss", "next_sentence_loss"} & expected.keys():
        assert found[name] == pytest.approx(expected[name], abs=tolerance)


@pytest.mark.parametrize(
    ("nranks", "how", "what"),
    [
        (2, {}, {}),
        (3, {"nrings": 3, "bucket_megabytes": 0.02}, {"micro_batch_size": 2, "sampled_words": 20}),
        (
            2,
            {"sharding": "fsdp"},
            {"optimizer": "adamw", "max_grad_norm": 0.1, "sampled_words": 20},
        ),
        (3, {"sharding": "fsdp", "nrings": 3}, {"optimizer": "muon", "micro_batch_size": 2}),
        (3, {"sharding": "fsdp"}, {"optimizer": "lamb", "sentence_order_prediction": True}),
        (3, {"sharding": "fsdp"}, {"global_batch_size": 1, "gradient_checkpointing": True}),
        (3, {}, {"global_batch_size": None, "train_batch_size": 2, "random_next_sentence": True}),
    ],
    ids=str,
)
def test_losses_do_not_depend_on_how_the_work_is_split(exact, tmp_path, nranks, how, what):
    alone = train(exact | what, output_dir=tmp_path / "alone")
    assert_agree(on_ranks(nranks, exact | what | how), alone)


@pytest.mark.parametrize("optimizer", ["muon", "lamb"])
def test_a_run_goes_from_2_ranks_to_3_to_1(exact, tmp_path, optimizer):
    exact["optimizer"] = optimizer
    alone = train(exact, output_dir=tmp_path / "alone")
    on_ranks(2, exact, stop_after_step=15, sharding="fsdp" if optimizer == "lamb" else "none")
    stopped = on_ranks(3, exact, stop_after_step=30, sharding="fsdp", nrings=3)
    assert_agree(train(exact), alone)
    scored = forerun.evaluate(
        forerun.EvalSettings(model=stopped["checkpoint"], eval_files=exact["input_files"])
    )
    assert scored["masked_lm_loss"] < losses(exact["output_dir"])[0][2]


@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_on_as_many_ranks_a_resumed_run_repeats_to_the_bit(job, tmp_path, sharding):
    job |= {"sharding": sharding, "bucket_megabytes": 0.02}
    on_ranks(3, job, output_dir=tmp_path / "unbroken")
    on_ranks(3, job, stop_after_step=5)
    on_ranks(3, job)
    assert same_weights(job["output_dir"], tmp_path / "unbroken")


def counting_what_is_sent(rank, settings):
    sent = []

    def spy_on(original):
        def spy(self, tensor, *rest):
            sent.append((tensor.dtype, tensor.numel(), rest[-1]))
            return original(self, tensor, *rest)

        return spy

    ParallelContext.sum_later = spy_on(ParallelContext.sum_later)
    ParallelContext.reduce_scatter = spy_on(ParallelContext.reduce_scatter)
    return train(settings), sent


@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_gradients_go_round_the_rings_once_a_step_in_bf16(exact, tmp_path, sharding):
    exact |= {"num_train_steps": 10, "micro_batch_size": 1}
    alone = train(exact, output_dir=tmp_path / "alone")
    exact |= {"gradient_compression": "bf16", "nrings": 3, "bucket_megabytes": 0.02}
    summary, sent = results(2, counting_what_is_sent, exact | {"sharding": sharding})[0]
    dtypes, sizes, rings = zip(*sent, strict=True)
    weights = sum(each.size for each in samples.weights(exact["output_dir"]).values())
    assert set(dtypes) == {torch.bfloat16}
    assert set(rings) == ({1, 2} if sharding == "fsdp" else {0, 1, 2})
    assert 0.8 * weights < sum(sizes) / 10 < 1.05 * weights
    assert_agree(summary, alone, tolerance=5e-3)


def counting_what_muon_does(settings):
    """Return the summary, the elements orthogonalized, and the dtypes of what was gathered."""
    elements, dtypes = [], set()
    orthogonalize, all_gather = muon.orthogonalize, ParallelContext.all_gather

    def counted(matrices, dtype):
        elements.append(matrices.numel())
        return orthogonalize(matrices, dtype)

    def gather(self, tensor, *rest):
        dtypes.add(tensor.dtype)
        return all_gather(self, tensor, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "orthogonalize", counted)
        patch.setattr(ParallelContext, "all_gather", gather)
        return train(settings), sum(elements), dtypes


def under_ddp_and_fsdp(nranks, settings):
    def counting(sharding):
        changes = {"sharding": sharding, "output_dir": settings["output_dir"] / sharding}
        return lambda rank: counting_what_muon_does(settings | changes)

    return results_in_turn(nranks, counting("none"), counting("fsdp"))


@pytest.mark.parametrize("nranks", [2, 3])
def test_each_rank_orthogonalizes_its_share_and_the_losses_stay(exact, tmp_path, nranks):
    exact |= {"num_train_steps": 6}
    alone, work, _ = counting_what_muon_does(exact | {"output_dir": tmp_path / "alone"})
    for found in under_ddp_and_fsdp(nranks, exact):
        summaries, shares, dtypes = zip(*found, strict=True)
        assert_agree(summaries[0], alone)
        assert sum(shares) == work and max(shares) < 1.15 * work / nranks
        assert dtypes[0] == {torch.float32}


def test_under_bf16_weights_and_updates_are_gathered_in_bf16(exact, tmp_path):
    exact |= {"num_train_steps": 4, "precision": "bf16"}
    alone = train(exact, output_dir=tmp_path / "alone")
    for (summary, _, dtypes), _ in under_ddp_and_fsdp(2, exact):
        assert dtypes == {torch.bfloat16}
        assert_agree(summary, alone, tolerance=2e-2)


def on_own_disks(rank, settings, folders, level=logging.INFO):
    """Only rank 0 has the text, the vocabulary and the config."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("forerun").addHandler(handler)
    logging.getLogger("forerun").setLevel(level)
    absent = dict.fromkeys(["input_files", "vocab_file", "bert_config_file"], "absent.txt")
    return train(settings | (absent if rank else {}), output_dir=folders[rank]), messages


@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_without_a_shared_folder_any_one_node_can_be_lost(exact, material, tmp_path, sharding):
    exact |= {"num_train_steps": 20, "eval_files": material / "eval.txt"}
    alone = train(exact, output_dir=tmp_path / "alone")
    a, b, c = (tmp_path / name for name in "abc")
    exact["sharding"] = sharding
    (_, said), (_, silence), _ = results(3, on_own_disks, exact | {"stop_after_step": 6}, [a, b, c])
    assert any("checkpoints go to both" in each for each in said)
    assert silence == []
    assert not (c / "checkpoints").exists()
    shutil.rmtree(a)
    results(3, on_own_disks, exact | {"stop_after_step": 12}, [a, b, b])
    shutil.rmtree(b)
    (summary, _), _ = results(2, on_own_disks, exact, [c, a])
    assert_agree(summary, alone)
    assert same_weights(a, c)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_run_on_one_disk_says_that_it_would_not_survive_its_loss(job):
    (_, said), _ = results(2, on_own_disks, job, [job["output_dir"]] * 2)
    assert any("would not survive" in each for each in said)
    parts = job["output_dir"].glob("checkpoints/step-12/optimizer.rank-*.safetensors")
    first, second = (set(read_tensors(each)) for each in parts)
    assert first
    assert second
    assert not first & second


def test_another_run_on_another_node_is_not_overwritten(job, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    train(job, output_dir=a, stop_after_step=4)
    train(job, output_dir=b, stop_after_step=2, seed=1)
    before = (b / "run.json").read_text()
    for outcome in outcomes(2, on_own_disks, job, [a, b]):
        assert "holds one run on" in str(outcome)
    assert (b / "run.json").read_text() == before


def test_a_nodes_own_store_and_files_are_left_alone(job, material, tmp_path):
    texts = [material / name for name in ("train.txt", "eval.txt", "train.txt")]
    stores = [tmp_path / f"store-{rank}" for rank in range(3)]
    for text, store in zip(texts, stores, strict=True):
        samples.prepare(text, store, vocab_file=job["vocab_file"])
    before = [(store / "tokens.bin").stat() for store in stores]
    del job["input_files"]

    def run(rank, folders):
        return train(job, data_dir=stores[rank], output_dir=tmp_path / folders[rank])

    results(3, run, "abc")
    assert [(store / "tokens.bin").stat().st_ino for store in stores] == [s.st_ino for s in before]
    assert [(tmp_path / name / "stores/train").exists() for name in "bc"] == [True, False]

    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/run.json").write_text('{"mine": 1}')
    assert all("run.json" in str(each) for each in outcomes(2, run, ["d", "theirs"]))
    assert (tmp_path / "theirs/run.json").read_text() == '{"mine": 1}'


def test_the_classic_default_of_one_gpu_gives_way_to_several_ranks(job, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    classic = forerun.TrainSettings(**job | {"device": "auto"}, recipe="classic")
    assert list(gpus_for_workers(classic)) == [0]
    assert list(gpus_for_workers(classic.replace(nproc_per_node=4))) == [0, 1, 2, 3]
    assert list(gpus_for_workers(classic.replace(nproc_per_node=2, device_ids="3,1"))) == [3, 1]


def test_a_branch_and_records_reach_nodes_with_their_own_disks(exact, material, tmp_path):
    records = {"output_tfrecord_dir": tmp_path / "records", "num_output_tfrecord": 2}
    text = {name: exact.pop(name) for name in ("input_files", "max_seq_length")}
    forerun.prepare(forerun.PrepareSettings(**text, **records, vocab_file=exact["vocab_file"]))
    exact |= {"train_tfrecord_dir": tmp_path / "records", "num_train_steps": 6}
    exact |= {"eval_tfrecord_dir": tmp_path / "records", "max_eval_steps": 3}
    train(exact)
    branch = {"resume_from": exact["output_dir"], "num_train_steps": 12}
    alone = train(branch, output_dir=tmp_path / "alone")
    found = results(2, lambda rank: train(branch, output_dir=tmp_path / f"node-{rank}"))
    assert_agree(found[1], alone)


def signalled(rank, settings, number):
    loss, calls = MaskedLM.loss, iter(range(1, 1000))

    def loss_with_signal(*arguments):
        if next(calls) == 4 and rank == 1:
            os.kill(os.getpid(), number)
        return loss(*arguments)

    MaskedLM.loss = loss_with_signal
    try:
        train(settings)
    except forerun.Interrupted as stop:
        return stop.signal_number, stop.step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_makes_all_save_and_stop(job, number):
    assert results(2, signalled, job, number) == [(number, 5)] * 2
    assert (job["output_dir"] / "checkpoints/step-5/state.json").is_file()


def test_a_time_limit_ends_every_rank_on_the_same_step(job):
    def run(rank):
        clock.elapsed = lambda: 0.0  # The limit is all for the steps.
        return train(job, num_train_steps=None, max_minutes=0.04, eval_steps=20)

    summary, other = results(2, run)
    assert other == summary
    last = read_lines(job["output_dir"] / "metrics.jsonl")[-1]
    assert last["step"] == summary["step"] > 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda rank: {"input_files": "absent.txt"}, "absent.txt: no such file"),
        (lambda rank: {"seed": rank}, "--seed is 0 on rank 0, but 1 on rank 1"),
        (lambda rank: {"learning_rate": 1e9, "optimizer": "adamw"}, "diverged"),
    ],
)
def test_a_users_error_is_the_same_on_every_rank(job, changes, message):
    for outcome in outcomes(2, lambda rank: train(job | changes(rank))):
        assert type(outcome) is forerun.UserError
        assert message in str(outcome)
