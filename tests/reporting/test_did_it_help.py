"""The score before training, the curves of a short run, and a fine-tuned model's mistakes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_documents, read_lines, train

import forerun
from forerun.reporting.runs.data import read_runs
from forerun.reporting.runs.page import runs_page
from forerun.settings.training import RunSettings
from forerun.training.intervals import evaluation_interval, log_interval


def parts_of(run):
    sections = runs_page(read_runs([run])).sections
    return {getattr(part, "title", ""): part for each in sections for part in each.parts}


def test_a_continued_model_is_scored_first_and_its_base_is_named(job, encoder, material):
    del job["bert_config_file"], job["print_steps"]
    job |= {"init_checkpoint": encoder, "eval_files": material / "eval.txt"}
    train(job, stop_after_step=2)
    summary, run = train(job), job["output_dir"]
    alone = forerun.evaluate(forerun.EvalSettings(model=encoder, eval_files=job["eval_files"]))
    before = summary["before_training"]["masked_lm_loss"]
    assert before == pytest.approx(alone["masked_lm_loss"], abs=1e-2)
    assert [line["step"] for line in read_lines(run / "evaluations.jsonl")] == [0, 12]
    assert len(read_lines(run / "metrics.jsonl")) == 12
    page = (run / "report.html").read_text()
    assert f"from {encoder}" in page and f"before training: {before:.3f}" in page
    # A score on other text would be no comparison.
    assert "before_training" not in train(job, max_eval_steps=1)
    assert "before training" not in (run / "report.html").read_text()


@given(st.integers(1, 10**5), st.floats(0.01, 100))
def test_the_default_intervals_give_curves_at_little_cost(steps, cost):
    default = RunSettings(output_dir="run")
    every = log_interval(default, steps)
    assert 100 % every == 0 and steps // every >= min(steps, 40)
    every = evaluation_interval(default, steps, cost)
    share = 0.1501 if steps / every <= 3 else 0.0501
    assert every == 1000 or (every >= 20 and cost / every <= share and steps / every <= 8)
    assert evaluation_interval(default, 300, 10) == 100
    chosen = default.replace(print_steps=7, eval_steps=0)
    assert (log_interval(chosen, steps), evaluation_interval(chosen, steps, cost)) == (7, 0)


def test_a_classifiers_page_has_its_classes_confusion_and_mistakes(encoder, tmp_path):
    rows = [f"<b>{each[0]},{'abc'[n % 3]}\n" for n, each in enumerate(make_documents(30))]
    (data := tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    flags = {"train_file": data, "eval_file": data, "max_epochs": 1, "device": "cpu"}
    run = tmp_path / "run"
    summary = forerun.finetune(forerun.FinetuneSettings(model=encoder, output_dir=run, **flags))
    parts = parts_of(run)
    assert [row[:2] for row in parts["By label"].rows] == [[name, "10"] for name in "abc"]
    right = sum(row[n] for n, row in enumerate(parts["Confusion"].counts))
    assert right == round(30 * summary["accuracy"])
    mistakes = parts["The most confident mistakes"].rows
    assert len(mistakes) == min(30 - right, 20) and all(row[1] != row[2] for row in mistakes)
    assert "<td>&lt;b&gt;" in (run / "report.html").read_text()

    sentence = {
        "text": "Ann Lee saw Rome today",
        "true": [[0, 7, "PER"], [12, 16, "LOC"]],
        "predicted": [[0, 3, "PER"], [12, 16, "LOC"], [17, 22, "DATE"]],
    }
    (run / "evaluation.json").write_text(json.dumps({"format_version": 1, "sentences": [sentence]}))
    (pieces,) = parts_of(run)["The first sentences with tags"].texts
    assert pieces[1::2] == [
        ("Ann Lee", ["PER"], ["PER: Ann"], False),
        ("Rome", ["LOC"], [], True),
        ("today", [], ["DATE"], False),
    ]
    (run / "evaluation.json").write_text('{"format_version": 1, "sentences": [3]}')
    with pytest.raises(forerun.UserError, match="is damaged"):
        parts_of(run)
