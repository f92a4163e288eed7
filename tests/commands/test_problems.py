"""Tagging, question answering and multi-label, the heads that models come with, and `predict`."""

import csv
import json

import numpy as np
import pytest
import samples
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from labelled_samples import write_problem, write_rows
from ranks import results
from safetensors.torch import load_file
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

import forerun
from forerun.cli.main import main
from forerun.data.batching.windows import Windows
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.tasks.finetune.metrics import answer_scores

PROBLEMS = {
    "tagging": "TokenClassification",
    "qa": "QuestionAnswering",
    "multilabel": "SequenceClassification",
}
FLAGS = {"device": "cpu", "precision": "fp32", "max_seq_length": 16, "global_batch_size": 16}
UNTRAINED = {"learning_rate": 1e-12, "max_epochs": 0.01}
TEXTS = ["red and warm", "the red", "near the warm and the red", "warm"]


def finetune(settings, **changes):
    return samples.call("finetune", FLAGS | settings, **changes)


def predict(model, path, **flags):
    return forerun.predict(forerun.PredictSettings(model=model, input_files=str(path), **flags))


def public(folder, kind="bert", purpose="MaskedLM", **changes):
    """A model as transformers saves it."""
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    shape = {key: value for key, value in samples.SMALL_BERT.items() if key != "model_type"}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | changes, **ids, pad_token_id=0)
    model = getattr(transformers, f"AutoModelFor{purpose}").from_config(config).eval()
    model.save_pretrained(folder)
    samples.write_vocabulary(folder / "vocab.txt")
    return model


def loaded(folder, purpose):
    model, report = getattr(transformers, f"AutoModelFor{purpose}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def outputs(model, folder, *texts):
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    names = ["input_ids", *["token_type_ids"] * (model.config.model_type == "bert")]
    encoded = tokenizer(*texts, return_tensors="pt", return_offsets_mapping=True)
    return model(**{name: encoded[name] for name in names}), encoded


def assert_gives_the_records(problem, model, folder):
    """`model` is transformers' own, of the files in `folder`."""
    inputs = [("the", text) for text in TEXTS] if problem == "qa" else TEXTS
    flags = {"allow_no_answer": False, "device": "cpu"}
    for text, record in zip(TEXTS, forerun.Predictor(folder, **flags)(inputs), strict=True):
        found, encoded = outputs(model, folder, *["the"] * (problem == "qa"), text)
        names = model.config.id2label
        if problem == "tagging":
            chances, best = found.logits[0, 1:-1].softmax(1).max(1)
            assert record["tags"] == [names[index] for index in best.tolist()]
            for entity in record["entities"]:
                first = len(text[: entity["start"]].split())
                own = chances[first : first + len(entity["text"].split())]
                assert entity["score"] == pytest.approx(own.mean().item(), abs=1e-4)
        elif problem == "qa":
            starts, ends = (each[0].softmax(0) for each in (found.start_logits, found.end_logits))
            inside = [n for n, part in enumerate(encoded.sequence_ids()) if part == 1]
            score, a, b = max((starts[a] * ends[b], a, b) for a in inside for b in inside if a <= b)
            offsets = encoded["offset_mapping"][0]
            assert record["answer"] == text[offsets[a, 0] : offsets[b, 1]]
            assert record["score"] == pytest.approx(score.item(), abs=1e-4)
        else:
            logits = found.logits[0]
            chances = logits.sigmoid() if problem == "multilabel" else logits.softmax(0)
            expected = dict(zip(names.values(), chances.tolist(), strict=True))
            assert record["scores"] == pytest.approx(expected, abs=1e-4)


def make_job(folder, problem, count=160):
    write_problem(folder / "train.jsonl", problem, count)
    rows = write_problem(folder / "eval.jsonl", problem, 40, seed=1)
    files = {"train_file": folder / "train.jsonl", "eval_file": folder / "eval.jsonl"}
    return files | {"model": folder / "base", "output_dir": folder / "run"}, rows


@pytest.mark.parametrize("problem", PROBLEMS)
def test_it_is_inferred_learned_exported_and_predicted(tmp_path, problem, caplog):
    job, _ = make_job(tmp_path, problem)
    public(job["model"], initializer_range=0.1)
    summary = finetune(job, max_epochs=10, learning_rate=3e-3)
    assert f"the problem is {problem}" in caplog.text
    metric = "micro_f1" if problem == "multilabel" else "f1"
    assert summary[metric] > 0.9
    assert_gives_the_records(problem, loaded(summary["model"], PROBLEMS[problem]), summary["model"])
    again = predict(job["output_dir"], job["eval_file"])
    assert (again[metric], again["loss"]) == pytest.approx((summary[metric], summary["loss"]))
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["examples"] == 40
    kept = finetune(job, model=job["output_dir"], output_dir=tmp_path / "kept", **UNTRAINED)
    assert kept["loss"] == pytest.approx(summary["loss"], abs=1e-5)


def test_each_resumes_exactly_and_is_the_same_on_two_ranks(tmp_path):
    jobs, alone = [], []
    for problem in PROBLEMS:
        (folder := tmp_path / problem).mkdir()
        job = make_job(folder, problem, 64)[0] | {"eval_file": None, "max_epochs": 2}
        public(job["model"])
        finetune(job, output_dir=folder / "unbroken")
        finetune(job, stop_after_step=2)
        finetune(job)
        assert samples.same_weights(folder / "run", folder / "unbroken")
        job |= {"dropout": 0, "learning_rate": 1e-3}
        alone.append(finetune(job, output_dir=folder / "alone")["loss"])
        sharding = "fsdp" if problem == "tagging" else "none"
        jobs.append(
            job | {"output_dir": folder / "two", "micro_batch_size": 3, "sharding": sharding}
        )
    for job, loss in zip(jobs, alone, strict=True):
        for summary in results(2, lambda rank, job=job: finetune(job)):
            assert summary["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert"])
@pytest.mark.parametrize("problem", ["classification", "tagging", "qa"])
def test_a_public_head_predicts_and_is_kept(tmp_path, kind, problem):
    purpose = PROBLEMS.get(problem, "SequenceClassification")
    names = {"classification": ["yes", "no"], "tagging": ["B-RED", "O", "B-WARM"]}.get(problem)
    labels = {"id2label": dict(enumerate(names))} if names else {}
    model = public(tmp_path / "base", kind, purpose, initializer_range=0.5, **labels)
    assert_gives_the_records(problem, model, tmp_path / "base")
    job, _ = make_job(tmp_path, problem if problem in PROBLEMS else "qa", 20)
    if problem == "classification":
        rows = [{"text": text, "label": "yes" if "red" in text else "no"} for text in TEXTS]
        job["eval_file"] = write_rows(job["train_file"], rows)
    exported = loaded(finetune(job, **UNTRAINED)["model"], purpose)
    assert_gives_the_records(problem, exported, tmp_path / "base")


def test_a_reranker_keeps_its_one_output_and_a_misfit_is_told(tmp_path, caplog):
    public(tmp_path / "base", purpose="SequenceClassification", num_labels=1, initializer_range=0.5)
    pairs = [(a, b) for a in TEXTS for b in TEXTS]
    before = [record["score"] for record in forerun.predict(tmp_path / "base", pairs)]
    job = {"model": tmp_path / "base", "train_file": tmp_path / "pairs.jsonl"} | UNTRAINED

    def scores_after(name, labels):
        rows = [{"query": a, "passage": b, "label": labels[a == b]} for a, b in pairs]
        write_rows(job["train_file"], rows)
        return forerun.predict(finetune(job, output_dir=tmp_path / name)["model"], pairs)

    assert [r["scores"]["1"] for r in scores_after("a", [0, 1])] == pytest.approx(before, abs=1e-5)
    assert [r["score"] for r in scores_after("b", [0.1, 0.9])] == pytest.approx(before, abs=1e-5)
    assert "a new head" not in caplog.text
    scores_after("c", ["other", "same"])
    assert "a new head starts at random" in caplog.text


def test_a_head_keeps_the_outputs_of_the_labels_that_remain(tmp_path):
    names = {"id2label": dict(enumerate(["B-RED", "O", "B-GREEN"]))}
    old = public(tmp_path / "base", purpose="TokenClassification", **names).classifier.weight
    job, _ = make_job(tmp_path, "tagging", 20)
    for keep in (True, False):
        model = finetune(job, keep_head=keep, output_dir=tmp_path / str(keep), **UNTRAINED)["model"]
        new = load_file(f"{model}/model.safetensors")["classifier.weight"]  # O, B-RED, B-WARM
        assert torch.allclose(new[[1, 0]], old[:2], atol=1e-6) == keep


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_an_exported_modernbert_keeps_its_pooling(tmp_path, pooling):
    public(tmp_path / "base", "modernbert", classifier_pooling=pooling)
    assert main(["export", str(tmp_path / "base"), str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["classifier_pooling"] == pooling


def test_the_metrics_are_those_of_seqeval_and_scikit_learn(tmp_path):
    """The heads and the labels are random, so that every kind of mistake occurs."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(" ".join(TEXTS).split(), 9)) for _ in range(200)]

    def scored(purpose, names, rows, **changes):
        changes |= {"id2label": dict(enumerate(names)), "initializer_range": 1.0}
        public(tmp_path / "model", purpose=purpose, **changes)
        found = predict(tmp_path / "model", write_rows(tmp_path / "rows.jsonl", rows))
        return found, found["predictions"]

    names = ["O", *(f"{prefix}-{label}" for prefix in "BIES" for label in "XY")]
    true = rng.choice(names, (200, 9)).tolist()
    rows = [{"tokens": text.split(), "tags": tags} for text, tags in zip(texts, true, strict=True)]
    found, records = scored("TokenClassification", names, rows)
    guesses = [record["tags"] for record in records]
    for name in ("f1", "precision", "recall", "accuracy"):
        assert 0 < found[name] == pytest.approx(getattr(seqeval, f"{name}_score")(true, guesses))
    assert found["macro_f1"] == pytest.approx(seqeval.f1_score(true, guesses, average="macro"))

    names, true = list("abcd"), rng.choice(list("abc"), 200).tolist()
    rows = [{"text": text, "label": label} for text, label in zip(texts, true, strict=True)]
    found, records = scored("SequenceClassification", names, rows)
    guesses = [record["label"] for record in records]
    assert found["macro_f1"] == pytest.approx(sklearn.f1_score(true, guesses, average="macro"))

    true = rng.random((200, 4)) < [0.5, 0.3, 0.1, 0]
    rows = [
        {"text": t, "labels": np.array(names)[on].tolist()}
        for t, on in zip(texts, true, strict=True)
    ]
    kind = {"problem_type": "multi_label_classification"}
    found, records = scored("SequenceClassification", names, rows, **kind)
    guesses = [[name in record["labels"] for name in names] for record in records]
    for average in ("micro", "macro"):
        expected = sklearn.f1_score(true, guesses, average=average, zero_division=0)
        assert 0 < found[f"{average}_f1"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "answers", "expected"),
    [
        ("The Eiffel tower!", ["Paris", "eiffel Tower"], (1, 1)),
        ("in New York City", ["New York"], (0, 2 / 3)),
        ("", [], (1, 1)),
        ("Paris", [], (0, 0)),
        ("", ["Paris"], (0, 0)),
        ("北京市", ["北京"], (0, 0.8)),
    ],
)
def test_answers_are_scored_as_in_squad(prediction, answers, expected):
    assert answer_scores(prediction, answers) == pytest.approx(expected)


@given(count=st.integers(0, 60), question=st.integers(0, 20), length=st.integers(5, 30))
def test_windows_hold_every_token_and_fit(count, question, length):
    vocabulary = Vocabulary.from_tokens(samples.TOKENS, lower_case=True)
    words = np.random.default_rng(count).choice(["red", "warm", "near"], count).tolist()
    item = ("the " * question,) * bool(question) + (" ".join(words),)
    windows = Windows([item], vocabulary, length, has_segments=True)
    (text,), tokens = windows.texts, np.arange(count)
    batch, owners = windows.sequences.pack(np.array(text.sequences)), text.most_central(tokens)
    assert np.diff(batch.offsets).max() <= length
    ids = batch.input_ids[batch.offsets[owners] + text.prefix + tokens - text.firsts[owners]]
    assert [vocabulary.tokens[each] for each in ids] == words


def test_large_scores_are_learned_as_small_ones_are(tmp_path):
    public(tmp_path / "base", initializer_range=0.1)
    job = {
        "model": tmp_path / "base",
        "train_file": tmp_path / "rows.tsv",
        "max_epochs": 15,
        "dropout": 0,
    }
    rows = [f"{text}\t{50_000 * text.count('red') + 1200:,}.0\n" for text in TEXTS * 16]
    job["train_file"].write_text("text\tlabel\n" + "".join(rows))
    job |= {"eval_file": job["train_file"], "learning_rate": 3e-3, "output_dir": tmp_path / "run"}
    finetune(job, stop_after_step=3)
    red, warm = forerun.predict(finetune(job)["model"], ["the red", "warm"])
    assert (red["score"], warm["score"]) == pytest.approx((51_200, 1200), abs=5000)


def test_a_regression_has_no_dropout_unless_its_run_began_with_some(tmp_path):
    public(tmp_path / "base")
    rows = [{"text": text, "label": row / 3} for row, text in enumerate(TEXTS)]
    job = {"model": tmp_path / "base", "train_file": write_rows(tmp_path / "rows.jsonl", rows)}

    def dropout_of(summary):
        return transformers.AutoConfig.from_pretrained(summary["model"]).hidden_dropout_prob

    assert dropout_of(finetune(job, output_dir=tmp_path / "new")) == 0
    finetune(job, output_dir=tmp_path / "old", dropout=0.1, stop_after_step=1)
    record = json.loads((path := tmp_path / "old/run.json").read_text())
    record["given"].remove("dropout")
    path.write_text(json.dumps(record))
    assert dropout_of(finetune(job, output_dir=tmp_path / "old")) == 0.1


@pytest.mark.parametrize(
    ("problem", "own", "taken"),
    [("qa", 0, 0), ("multilabel", 0, 0), ("qa", 0.2, 0.1), ("tagging", 0, 0.1)],
)
def test_a_model_without_dropout_gets_some_only_for_tagging(tmp_path, problem, own, taken):
    job = make_job(tmp_path, problem, 32)[0] | {"max_epochs": 1}
    public(job["model"], hidden_dropout_prob=float(own))
    finetune(job, stop_after_step=1)
    config = transformers.AutoConfig.from_pretrained(finetune(job)["model"])
    assert config.hidden_dropout_prob == taken


def test_the_training_file_settles_the_thousands_separator(tmp_path):
    public(model := tmp_path / "base")
    (train_file := tmp_path / "train.csv").write_text("text;score\nred;1.200\nwarm;87,5\n")
    losses = []
    for name, score in (("plain", "1200"), ("grouped", "1.200")):
        (path := tmp_path / f"{name}.csv").write_text(f"text;score\nred;{score}\nwarm;50\n")
        files = {"train_file": train_file, "eval_file": path, "output_dir": tmp_path / name}
        summary = finetune(files, model=model, max_epochs=1)
        losses += [summary["loss"], predict(summary["model"], path)["loss"]]
    assert losses == pytest.approx(losses[:1] * 4)


def test_an_answer_outside_its_passage_is_counted_when_scoring(tmp_path, caplog):
    public(model := tmp_path / "base", purpose="QuestionAnswering")
    rows = [{"question": "the", "context": "red", "answer": word} for word in ("red", "warm")]
    predict(model, write_rows(tmp_path / "test.jsonl", rows))
    assert "test.jsonl:2: an answer is not in its passage" in caplog.text


def test_the_defaults_follow_the_data_and_are_kept(tmp_path, caplog):
    public(tmp_path / "base", max_position_embeddings=300)
    rows = [{"text": "red " * (150 + row), "label": row % 2} for row in range(10)]
    job = {"model": tmp_path / "base", "train_file": write_rows(tmp_path / "rows.jsonl", rows)}
    job |= {"output_dir": tmp_path / "run", "device": "cpu"}
    samples.call("finetune", job, stop_after_step=1)
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    assert (record["settings"]["max_seq_length"], record["settings"]["max_epochs"]) == (256, 20)
    assert "1 of 10 examples are held out" in caplog.text
    record["settings"] |= {"max_seq_length": 155, "max_epochs": 2}
    path.write_text(json.dumps(record))
    assert samples.call("finetune", job)["step"] == 2
    assert "of 9 training examples are truncated to 155 tokens" in caplog.text


def test_predict_writes_a_record_for_each_input(tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("forerun.tasks.finetune.pipeline._ITEMS_AT_ONCE", 2)
    public(tmp_path / "model", purpose="SequenceClassification", id2label={0: "no", 1: "yes"})
    (tmp_path / "new.txt").write_text("red, warm\n\n=the red\nwarm\n")
    assert main(["predict", "model", "--input_files", "new.txt"]) == 0
    records = list(map(json.loads, capfd.readouterr().out.splitlines()))
    assert [(r["line"], r["text"]) for r in records] == [
        (1, "red, warm"),
        (3, "=the red"),
        (4, "warm"),
    ]
    command = ["predict", "model", "--input_files", "new.txt", "--output", "out.csv"]
    assert main(command) == 0 != main(command)
    table = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["text"] for row in table] == ["red, warm", "'=the red", "warm"]

    (tmp_path / "some.csv").write_text("id,text,label\na,red,1\nb,warm,\nc,the,-1\nd,,0\n")
    found = predict("model", "some.csv")
    assert ([r["id"] for r in found["predictions"]], found["labelled"]) == (list("abcd"), 2)
    assert "labels from 0 are taken for 'no', 'yes'" in caplog.text
    (tmp_path / "rows.txt").write_text("the red;yes\nthe warm;no\nnear the red;yes\n")
    found = predict("model", "rows.txt")
    assert (found["predictions"][0]["text"], found["labelled"]) == ("the red", 3)
    (tmp_path / "prose.txt").write_text("the red, warm\nthe warm, red\nnear the red, warm\n")
    assert predict("model", "prose.txt")["predictions"][0]["text"] == "the red, warm"
    public(tmp_path / "bare")
    with pytest.raises(forerun.UserError, match="has no head that classifies"):
        forerun.predict("bare", ["red"])
    with pytest.raises(forerun.UserError, match="must be a text or a pair"):
        forerun.predict("model", [3])
