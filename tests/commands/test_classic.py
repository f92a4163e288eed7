"""Old command lines, TFRecords and TF1 checkpoints, end to end."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from samples import NOUNS, VERBS, read_lines, same_weights, train, write_documents

import forerun
from forerun import ExportSettings, InspectSettings, PrepareSettings, TrainSettings, UserError
from forerun.cli.main import main
from forerun.data.batching.masking import Masker
from forerun.data.batching.pairs import text_examples
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sampling import batches_in_order
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.tfrecords import RecordExamples
from forerun.formats.tfrecord import PretrainingRecords
from forerun.models.heads import collate_masked
from forerun.models.inputs import PackedCollator
from forerun.models.pretrained import Pretrained
from forerun.tasks.mlm.task import MaskedLM


def results(folder):
    lines = (folder / "eval_results.txt").read_text().splitlines()
    assert lines == sorted(lines)
    return {key: float(value) for key, value in (line.split(" = ") for line in lines)}


def test_googles_two_commands(material, tmp_path, caplog):
    records = f"{tmp_path}/a.data,{tmp_path}/b.data"
    shapes = "--max_seq_length=32", "--max_predictions_per_seq=5"
    text = f"--input_file={material}/tr*.txt", f"--vocab_file={material}/vocab.txt"
    assert main(["prepare", *text, f"--output_file={records}", "--random_seed=1", *shapes]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.data", "b.data"]

    config = shutil.copy(material / "config.json", tmp_path)
    common = (
        f"--input_file={records}",
        f"--output_dir={tmp_path}/out",
        f"--bert_config_file={config}",
    )
    steps = "--num_train_steps=20", "--num_warmup_steps=2", "--max_eval_steps=3"
    assert main(["train", *common, *steps, "--do_train=True", "--do_eval=True", *shapes]) == 0
    assert "Recipe google" in caplog.text and "has no tokenizer" in caplog.text
    first = results(tmp_path / "out")
    assert list(first) == [
        *("global_step", "loss", "masked_lm_accuracy", "masked_lm_loss"),
        *("next_sentence_accuracy", "next_sentence_loss"),
    ]
    assert first["loss"] == pytest.approx(
        first["masked_lm_loss"] + first["next_sentence_loss"], abs=0.02
    )
    (tmp_path / "out" / "eval_results.txt").unlink()
    assert main(["train", *common, *steps, "--do_eval", "--nodo_train"]) == 0
    assert results(tmp_path / "out") == pytest.approx(first) and first["global_step"] == 20
    _, loading = transformers.BertForPreTraining.from_pretrained(
        tmp_path / "out/model", output_loading_info=True
    )
    assert not any(loading.values())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"input_files": "a"}, ("fast", 128, None, 123)),
        ({"train_tfrecord_dir": "a"}, ("classic", 512, 32, 123)),
        ({"input_files": "a", "do_train": True}, ("classic", 512, 32, 123)),
        ({"input_file": "a", "do_train": True}, ("google", 128, 32, 12345)),
        ({"input_file": "a", "do_permutation": False}, ("albert", 512, 4096, 12345)),
        ({"train_tfrecord_dir": "a", "recipe": "fast"}, ("fast", 128, None, 123)),
    ],
)
def test_a_command_line_selects_its_recipe(flags, expected):
    settings = TrainSettings(**flags, output_dir="out")
    assert (
        settings.recipe,
        settings.max_seq_length,
        settings.train_batch_size,
        settings.seed,
    ) == expected


@pytest.mark.parametrize(
    "flag",
    [
        "albert_config_file=a",
        "init_from_group0",
        "spm_model_file=a",
        "input_file_mode=rb",
        "masked_lm_budget=3",
    ],
)
def test_alberts_own_flags_are_refused_by_name(flag, capsys):
    assert main(["train", "--input_file=a", "--output_dir=b", f"--{flag}"]) == 2
    assert f"error: --{flag.partition('=')[0]}: " in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        {"recipe": "classic"},
        {"recipe": "google"},
        {"recipe": "fast"},
        {"recipe": "albert", "do_permutation": True},
    ],
    ids=str,
)
def test_the_records_hold_exactly_the_examples_that_training_makes(material, tmp_path, flags):
    settings = PrepareSettings(
        input_files=material / "train.txt",
        vocab_file=material / "vocab.txt",
        data_dir=tmp_path / "store",
        output_file=tmp_path / "a.tfrecord",
        max_seq_length=40,
        dupe_factor=2,
        **flags,
    )
    count = forerun.prepare(settings)["examples"]
    store = forerun.TokenStore(settings.data_dir)
    examples = text_examples(store, Masker(store.vocabulary, settings), settings)
    expected = examples.load(0, examples.shuffled(0, np.arange(count)))
    read = next(
        batches_in_order(
            RecordExamples(PretrainingRecords(settings.output_file, tmp_path), 0), 10**6
        )
    )
    assert all(np.array_equal(value, vars(read)[name]) for name, value in vars(expected).items())

    (first,) = forerun.inspect(InspectSettings(path=tmp_path / "a.tfrecord", limit=1))
    is_albert = flags["recipe"] == "albert"
    assert ("token_boundary" in first) == is_albert
    assert len(first["masked_lm_ids"]) == {"fast": 12, "albert": 40}.get(flags["recipe"], 20)
    assert len(read.masked_labels) / len(read.input_ids) == pytest.approx(
        settings.masked_lm_prob * (1 + is_albert), abs=0.01
    )


def test_writing_again_replaces_its_own_files_and_no_others(material, tmp_path, caplog):
    (tmp_path / "notes.txt").write_text("mine")
    inputs = {"input_files": material / "train.txt", "vocab_file": material / "vocab.txt"}
    settings = PrepareSettings(**inputs, output_tfrecord_dir=tmp_path, dupe_factor=1)
    forerun.prepare(settings)
    forerun.prepare(settings.replace(num_output_tfrecord=2, learning_rate=1))
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "example_0.tfrecord",
        "example_1.tfrecord",
        "notes.txt",
    ]
    assert "masks only 3.9% of a full example" in caplog.text and "a cap of 77" in caplog.text
    assert "no effect here: --learning_rate" in caplog.text


@pytest.mark.parametrize(
    "changes", [{"recipe": "classic", "optimizer": "lamb"}, {"random_next_sentence": True}], ids=str
)
def test_a_run_on_pairs_resumes_to_the_bit_and_is_scored_on_the_usual_masks(job, tmp_path, changes):
    plain = train(job, output_dir=tmp_path / "plain")
    job |= changes | {"num_warmup_steps": 2}
    summary = train(job, output_dir=tmp_path / "straight")
    train(job, stop_after_step=5)
    train(job)
    assert same_weights(job["output_dir"], tmp_path / "straight")
    assert summary["unigram_loss"] == plain["unigram_loss"] and "next_sentence_loss" in summary


@pytest.mark.parametrize("name", ["bert-nsp", "albert-sop-ngram", "qunbb-zh-wwm", "qunbb-mlm-only"])
def test_upstreams_records_read_back_train_and_resume(test_data, tmp_path, capsys, name):
    (tmp_path / "in").mkdir()
    path = shutil.copy(test_data / "tfrecord" / f"{name}.tfrecord", tmp_path / "in" / "a.tfrecord")
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(
        (test_data / "tfrecord" / f"{name}.json").read_text()
    )

    job = {
        "train_tfrecord_dir": path.parent,
        "eval_tfrecord_dir": path.parent,
        "output_dir": tmp_path / "run",
    }
    job |= {"vocab_file": test_data / "corpus" / ("vocab-zh.txt" if "zh" in name else "vocab.txt")}
    job |= {
        "train_batch_size": 20,
        "num_train_steps": 4,
        "num_warmup_steps": 0,
        "learning_rate": 1e-3,
    }
    summary = train(job, output_dir=tmp_path / "straight")
    assert ("next_sentence_loss" in summary) == ("mlm-only" not in name)
    assert summary["masked_lm_loss"] < 9.5
    train(job, stop_after_step=3)
    train(job)
    assert same_weights(tmp_path / "run", tmp_path / "straight")

    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"a\.tfrecord.*record \d+"):
        train(job, output_dir=tmp_path / "cut")


def test_records_that_the_model_cannot_take_are_refused(test_data, material, tmp_path):
    job = {"input_file": test_data / "tfrecord/bert-nsp.tfrecord", "output_dir": tmp_path}
    with pytest.raises(UserError, match=r"bert-nsp\.tfrecord: these records have token id"):
        train(job, bert_config_file=material / "config.json")


def test_a_tf1_checkpoint_gives_googles_outputs_here_and_when_exported(test_data, tmp_path, caplog):
    folder = test_data / "tf1-checkpoint"
    case = json.loads((folder / "forward.json").read_text())
    rows, outputs = (
        {k: np.array(v) for k, v in case[part].items()} for part in ("inputs", "outputs")
    )
    real, predicted = rows["input_mask"] > 0, rows["masked_lm_weights"] > 0
    offsets = offsets_of(real.sum(1))
    positions = (rows["masked_lm_positions"] + offsets[:-1, None])[predicted]
    labels = rows["masked_lm_ids"][predicted], rows["next_sentence_labels"].ravel()
    batch = MaskedBatch(
        rows["input_ids"][real], rows["segment_ids"][real], offsets, positions, *labels
    )

    def check(ours, name, where=...):
        np.testing.assert_allclose(ours.detach().numpy(), outputs[name][where], atol=1e-4, rtol=0)

    model = Pretrained(folder / "model.ckpt-20").load().eval()
    inputs, targets = collate_masked(PackedCollator(torch.device("cpu")), batch)
    states, (words, pairs) = model.encode(inputs), model(inputs, targets)
    check(model.logits(states)[targets.labels >= 0], "masked_lm_logits", predicted)
    check(model.pair_logits(states[targets.pair_rows]), "next_sentence_logits")
    check(words / len(positions), "masked_lm_loss")
    check(pairs / len(batch), "next_sentence_loss")
    assert "Loaded 46 tensors" in caplog.text and "Skipped 93 tensors" in caplog.text

    forerun.export(ExportSettings(checkpoint=folder, dir=tmp_path / "model"))
    judge = transformers.BertForPreTraining.from_pretrained(tmp_path / "model")
    result = judge(*(torch.tensor(rows[key]) for key in ("input_ids", "input_mask", "segment_ids")))
    check(result.prediction_logits[torch.tensor(real)][positions], "masked_lm_logits", predicted)
    check(result.seq_relationship_logits, "next_sentence_logits")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").mask_token_id == 4


def test_a_tf1_checkpoint_starts_a_run_by_flag_or_from_the_output_folder(test_data, tmp_path):
    folder = test_data / "tf1-checkpoint"
    job = {
        "input_files": test_data / "tfrecord/source-en.txt",
        "do_train": True,
        "max_seq_length": 64,
    }
    job |= {"num_train_steps": 3, "num_warmup_steps": 0}
    train(job, init_checkpoint=folder / "model.ckpt-20", output_dir=tmp_path / "a")
    (tmp_path / "b").mkdir()
    for path in folder.iterdir():
        shutil.copyfile(path, tmp_path / "b" / path.name)
    train(job, output_dir=tmp_path / "b", stop_after_step=1)
    train(job, output_dir=tmp_path / "b")
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_early_stopping_keeps_and_exports_the_best_across_a_resume(job, tmp_path, monkeypatch):
    accuracies = iter([0.1, 0.3, 0.3, 0.4, 0.2, 0.4, 0.1])
    monkeypatch.setattr(MaskedLM, "evaluate", lambda task: {task.target_metric: next(accuracies)})
    job |= {
        "early_stop": True,
        "save_checkpoints_steps": 2,
        "keep_checkpoint_max": 1,
        "num_train_steps": 50,
    }
    train(job, stop_after_step=10)
    summary = train(job)
    assert (summary["step"], summary["masked_lm_accuracy"]) == (12, 0.4)
    run = job["output_dir"]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-12", "step-8"]
    forerun.export(ExportSettings(checkpoint=run / "checkpoints/step-8", dir=tmp_path / "model"))
    assert same_weights(run, tmp_path) and results(run)["global_step"] == 8
    assert len(read_lines(run / "evaluations.jsonl")) == 6


def test_a_model_name_is_downloaded_into_the_cache_dir(public_model, material, tmp_path):
    inputs = {"input_files": material / "eval.txt", "data_dir": tmp_path / "store"}
    summary = forerun.prepare(
        PrepareSettings(**inputs, model_name=public_model, cache_dir=tmp_path)
    )
    assert summary["vocab_size"] == 30522 and list(tmp_path.glob("models--*/**/model.safetensors"))


def test_the_pair_head_learns_to_tell_two_documents_apart(job, tmp_path):
    rng = np.random.default_rng(0)
    documents = [
        [f"The {noun} {rng.choice(VERBS)}s." for _ in range(8)] for noun in NOUNS[:2] * 150
    ]
    job |= {"input_files": write_documents(tmp_path / "a.txt", documents), "dropout": 0}
    summary = train(job, random_next_sentence=True, num_train_steps=500, global_batch_size=16)
    assert summary["next_sentence_loss"] < 0.62  # guessing gives 0.69, and the best possible 0.48


def test_a_short_chinese_run_with_whole_words_beats_guessing_by_frequency(test_data, tmp_path):
    corpus = test_data / "corpus"
    job = {"input_files": corpus / "zh.txt", "vocab_file": corpus / "vocab-zh.txt"}
    job |= {"do_whole_word_mask_cn": True, "global_batch_size": 8, "num_train_steps": 120}
    summary = train(job, output_dir=tmp_path)
    assert summary["masked_lm_loss"] < summary["unigram_loss"] - 0.1


def test_the_corpus_is_not_overwritten_by_its_own_records(material, tmp_path):
    corpus = shutil.copy(material / "train.txt", tmp_path)
    settings = PrepareSettings(
        input_file=corpus, output_file=corpus, vocab_file=material / "vocab.txt"
    )
    with pytest.raises(UserError, match="is not a TFRecord file"):
        forerun.prepare(settings)
    assert (tmp_path / "train.txt").read_text() == (material / "train.txt").read_text()


def test_evaluation_follows_the_data_and_the_checkpoint_that_are_asked_for(job, material, tmp_path):
    for name in ("train", "eval"):
        text = {"input_files": material / f"{name}.txt", "vocab_file": material / "vocab.txt"}
        shape = {"max_seq_length": 32, "dupe_factor": 1}
        forerun.prepare(PrepareSettings(**text, **shape, output_tfrecord_dir=tmp_path / name))
    job |= {"input_files": (), "train_tfrecord_dir": tmp_path / "train", "do_train": True}
    assert "loss" not in train(job)
    first = train(job, do_eval=True, eval_tfrecord_dir=tmp_path / "train")
    second = train(job, do_eval=True, eval_tfrecord_dir=tmp_path / "eval")
    assert first["loss"] != second["loss"] == pytest.approx(results(job["output_dir"])["loss"])

    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "scored", "do_eval": True}
    scored = train(branch, eval_tfrecord_dir=tmp_path / "eval")
    assert (scored["step"], scored["loss"]) == (12, pytest.approx(second["loss"], abs=1e-5))
