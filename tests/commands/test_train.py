import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain

import numpy as np
import pytest
import torch
import transformers
from samples import (
    SMALL_BERT,
    TOKENS,
    make_documents,
    read_lines,
    same_weights,
    train,
    weights,
    write_documents,
    write_vocabulary,
)

import forerun
from forerun import EvalSettings, ExportSettings, UserError
from forerun.files.lock import exclusive
from forerun.models.bert.config import BertConfig
from forerun.tasks.execution import max_micro_batch_size
from forerun.training import hardware


def test_from_raw_text_to_a_model_that_fills_masks_in_transformers(material, tmp_path):
    run = tmp_path / "run"
    settings = {"input_files": material / "train.txt", "output_dir": run, "max_seq_length": 32}
    summary = train(
        settings, num_train_steps=120, global_batch_size=8, print_steps=50, eval_steps=40
    )
    assert summary == json.loads((run / "summary.json").read_text())
    assert summary["masked_lm_loss"] < summary["unigram_loss"] - 0.7
    lines = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [50, 100, 120]
    assert lines[0].keys() == {"step", "loss", "learning_rate", "tokens", "seconds"}
    assert 120 * 7 * 32 < lines[-1]["tokens"] == summary["tokens"] <= 120 * 8 * 32
    assert [line["step"] for line in read_lines(run / "evaluations.jsonl")] == [40, 80, 120]

    _, loading = transformers.AutoModelForMaskedLM.from_pretrained(
        run / "model", output_loading_info=True
    )
    assert not any(loading.values())
    fill = transformers.pipeline("fill-mask", str(run / "model"))
    assert fill("The red cats lifted the old dogs [MASK] a tree.")[0]["token_str"] == "near"
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    stored = forerun.TokenStore(run / "stores" / "train").document(0).tolist()
    assert tokenizer(" ".join(make_documents(1)[0]))["input_ids"][1:-1] == stored


def test_eval_gives_the_runs_own_score_for_every_form_of_the_model(job, material, tmp_path):
    summary = train(job, eval_files=material / "eval.txt", do_whole_word_mask=True, seed=9)
    exported = forerun.export(
        ExportSettings(checkpoint=summary["checkpoint"], dir=tmp_path / "out" / "model")
    )
    assert same_weights(tmp_path / "out", job["output_dir"])
    for model in (job["output_dir"], summary["checkpoint"], exported):
        settings = EvalSettings(model=model, eval_files=material / "eval.txt", precision="fp32")
        metrics = forerun.evaluate(settings)
        assert metrics == pytest.approx({name: summary[name] for name in metrics}, abs=1e-5)


def test_evaluation_masks_are_the_same_whatever_training_uses(job, tmp_path):
    other = train(job, output_dir=tmp_path / "other", seed=5, masked_lm_prob=0.5, ngram=3)
    assert train(job)["unigram_loss"] == other["unigram_loss"]


def test_export_overwrites_only_when_asked_and_only_its_own_files(job, tmp_path):
    train(job)
    (tmp_path / "config.json").write_text("mine")
    settings = ExportSettings(checkpoint=job["output_dir"], dir=tmp_path)
    with pytest.raises(UserError, match=r"config\.json: exists; add --overwrite"):
        forerun.export(settings)
    assert (tmp_path / "config.json").read_text() == "mine"
    forerun.export(settings.replace(overwrite=True))
    assert (tmp_path / "model.safetensors").exists() and (job["output_dir"] / "run.json").exists()


@pytest.mark.parametrize("micro_batch_size", [1, 3])
def test_accumulating_gives_the_step_of_one_large_batch(job, tmp_path, micro_batch_size):
    job |= {"dropout": 0, "print_steps": 1}
    train(job)
    train(job, output_dir=tmp_path / "split", micro_batch_size=micro_batch_size)
    whole, split = (
        [line["loss"] for line in read_lines(run / "metrics.jsonl")]
        for run in (job["output_dir"], tmp_path / "split")
    )
    assert split == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        *({"seed": 1}, {"optimizer": "adamw"}, {"learning_rate": 2e-3}, {"weight_decay": 0.5}),
        *({"num_warmup_steps": 6}, {"decay_share": 0.1}, {"max_grad_norm": 0.01}, {"dropout": 0}),
        *({"adam_epsilon": 1e-3}, {"neighbour_start": False}, {"unigram_bias": False}),
        *({"precision": "bf16"}, {"precision": "fp16"}, {"max_epochs": 0.1}),
    ],
    ids=str,
)
def test_a_setting_changes_the_weights_and_they_stay_finite(job, tmp_path, change):
    train(job)
    summary = train(job, output_dir=tmp_path / "other", **change)
    assert not same_weights(job["output_dir"], tmp_path / "other")
    assert summary["skipped_steps"] == 0 and summary["masked_lm_loss"] < 4


@pytest.mark.parametrize(
    "change", [{"gradient_checkpointing": True}, {"prefetch": 0}, {"eval_steps": 2}]
)
def test_a_setting_leaves_the_weights_as_they_are(job, tmp_path, change):
    train(job)
    train(job, output_dir=tmp_path / "other", **change)
    assert same_weights(job["output_dir"], tmp_path / "other")


@pytest.mark.skipif(bool(hardware.why_not_compile(torch.device("cpu"))), reason="needs a compiler")
def test_compiling_changes_only_the_rounding(job, tmp_path):
    job |= {"dropout": 0, "num_train_steps": 2}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = train(job, output_dir=tmp_path / "compiled", compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert compiled["masked_lm_loss"] == pytest.approx(train(job)["masked_lm_loss"], abs=1e-4)


def test_a_public_model_continues_gently_with_its_own_tokenizer(public_model, material, tmp_path):
    before = forerun.evaluate(EvalSettings(model=public_model, eval_files=material / "eval.txt"))
    settings = {"input_files": material / "train.txt", "eval_files": material / "eval.txt"}
    after = train(
        settings,
        init_checkpoint=public_model,
        output_dir=tmp_path,
        global_batch_size=4,
        num_train_steps=15,
    )
    assert after["masked_lm_loss"] < before["masked_lm_loss"] - 0.3
    recorded = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert recorded["optimizer"] == "adamw" and recorded["learning_rate"] < 2e-4
    assert "bert.pooler.dense.weight" in weights(tmp_path)


def test_a_prepared_store_trains_like_its_text(job, store, tmp_path, caplog):
    train(job)
    prepared = {"input_files": (), "vocab_file": None, "data_dir": store.folder}
    train(job | prepared, output_dir=tmp_path / "other", vocab_size=500)
    assert "--vocab_size 500 has no effect" in caplog.text
    assert same_weights(job["output_dir"], tmp_path / "other")
    reordered = write_vocabulary(tmp_path / "vocab.txt", TOKENS[::-1])
    with pytest.raises(UserError, match="prepared with another vocabulary"):
        train(
            job,
            output_dir=tmp_path / "c",
            input_files=(),
            vocab_file=reordered,
            data_dir=store.folder,
        )


def test_a_single_document_gives_up_its_end_for_evaluation(job, tmp_path, caplog):
    book = write_documents(tmp_path / "book.txt", [[*chain(*make_documents(30))]])
    assert np.isfinite(train(job, input_files=book, input_format="sentences")["masked_lm_loss"])
    assert "no document is small enough" in caplog.text


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({"vocab_size": 20}, {}, r"config\.json:3: vocab_size is 20, but the vocabulary is larger"),
        ({}, {"max_seq_length": 65}, r"config\.json:8: max_position_embeddings is 64"),
        ({"hidden_size": 2**20}, {}, "B to train"),
        ({}, {"eval_files": "/no/such.txt"}, "/no/such.txt: no such file"),
        ({}, {"init_checkpoint": "./no/model"}, "no/model: no such file or folder"),
    ],
)
def test_bad_input_is_refused_before_the_corpus_is_read(job, tmp_path, config, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_BERT | config, indent=1))
    with pytest.raises(UserError, match=message):
        train(job, bert_config_file=tmp_path / "config.json", **changes)
    assert not (job["output_dir"] / "stores").exists()


@pytest.mark.parametrize(("name", "scheme"), [("output_dir", "gs"), ("input_files", "hdfs")])
def test_a_remote_address_is_not_taken_for_a_local_path(job, name, scheme):
    with pytest.raises(UserError, match="remote address"):
        train(job, **{name: f"{scheme}://bucket/a"})


def test_a_users_model_folder_is_not_overwritten(job):
    (job["output_dir"] / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="model: was not written by forerun"):
        train(job)


def test_the_micro_batch_follows_the_memory(monkeypatch):
    def rows(gibibytes, recompute=False):
        monkeypatch.setattr(hardware, "memory_bytes", lambda device: gibibytes << 30)
        config = BertConfig.of_size("base", 30522)
        return max_micro_batch_size(config, 512, torch.device("cuda"), recompute=recompute)

    assert 1 == rows(3) < rows(16) < rows(80) < rows(80, recompute=True)


def test_a_shared_store_keeps_its_vocabulary_when_none_is_asked_for(job, store):
    train(job, vocab_file=None, data_dir=store.folder)
    assert forerun.TokenStore(store.folder).digest == store.digest


def test_an_export_over_another_leaves_nothing_of_the_old_model(encoder, tmp_path):
    forerun.export(ExportSettings(checkpoint=encoder, dir=tmp_path / "model"))
    (tmp_path / "model/notes").write_text("mine")
    bare = shutil.copytree(encoder, tmp_path / "bare", ignore=shutil.ignore_patterns("t*", "v*"))
    forerun.export(ExportSettings(checkpoint=bare, dir=tmp_path / "model", overwrite=True))
    left = {path.name for path in (tmp_path / "model").iterdir()}
    assert left == {"README.md", "config.json", "model.safetensors", "notes"}


def test_a_limited_evaluation_covers_the_same_text_whatever_the_micro_batch(
    job, material, tmp_path
):
    job |= {"eval_files": material / "train.txt", "max_eval_steps": 1, "dropout": 0}
    whole, split = train(job), train(job, output_dir=tmp_path / "b", micro_batch_size=2)
    assert split["masked_lm_loss"] == pytest.approx(whole["masked_lm_loss"], abs=1e-3)


def test_records_to_evaluate_on_are_not_trained_on(job, tmp_path):
    text = {name: job[name] for name in ("input_files", "vocab_file", "max_seq_length")}
    paths = [tmp_path / f"{name}.tfrecord" for name in "ab"]
    forerun.prepare(forerun.PrepareSettings(**text, output_file=paths, dupe_factor=1))
    train(job, input_files=tmp_path / "*.tfrecord", eval_files=paths[1], num_train_steps=1)
    record = json.loads((job["output_dir"] / "run.json").read_text())
    assert list(record["data"]["files"]["input_files"]) == [str(paths[0])]


def test_commands_that_begin_together_share_one_new_store(job, tmp_path):
    text = {name: job[name] for name in ("input_files", "vocab_file")}
    settings = forerun.PrepareSettings(**text, data_dir=tmp_path / "store")
    with ThreadPoolExecutor(2) as pool:
        with exclusive(settings.data_dir, "test", name=".store.lock"):
            both = [pool.submit(forerun.prepare, settings) for _ in range(2)]
            assert not wait(both, timeout=0.3).done
        assert sorted(each.result()["reused"] for each in both) == [False, True]
