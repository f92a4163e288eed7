"""`dlrm` and `score` as their users meet them."""

import json
import os
from pathlib import Path

import clicks
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ranks import results
from safetensors.torch import load_file
from samples import read_lines

import forerun
from forerun import DlrmSettings, ScoreSettings, UserError
from forerun.cli.main import main
from forerun.data.clicks import build
from forerun.tasks.dlrm import hybrid

STATUS = Path("/proc/self/status")


@pytest.fixture(autouse=True)
def _one_thread():
    """These layers are too small for two, which only wait for each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def job(tmp_path):
    return DlrmSettings(
        train_files=clicks.write_small_log(tmp_path / "train.csv", 600),
        eval_files=clicks.write_small_log(tmp_path / "eval.csv", seed=1),
        output_dir=tmp_path / "run",
        device="cpu",
        print_steps=5,
    )


def weights(summary):
    return load_file(Path(summary["model"], "model.safetensors"))


def same(first, second):
    return all(
        torch.equal(weight, weights(second)[name]) for name, weight in weights(first).items()
    )


def test_the_real_criteo_sample_from_the_command_line(test_data, tmp_path, capsys, caplog):
    lines = (test_data / "corpus" / "criteo-sample.tsv").read_text().splitlines(True)
    train, new, run = tmp_path / "train.txt", tmp_path / "test.txt", tmp_path / "run"
    train.write_text("".join(lines[:6500]))
    new.write_text("".join(line[2:] for line in lines[6500:]))  # as published, without labels

    assert main(["dlrm", f"--train_files={train}", f"--output_dir={run}", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary == json.loads((run / "summary.json").read_text())
    assert summary["auc"] > 0.68 and summary["log_loss"] < summary["base_log_loss"]
    assert "dense: I1, I2" in caplog.text and "rank 0: " in caplog.text

    assert main(["score", str(run), f"--input_files={new}"]) == 0
    header, *probabilities = capsys.readouterr().out.split()
    labels = [int(line[0]) for line in lines[6500:]]
    assert header == "probability"
    assert clicks.auc_by_ranks(np.array(probabilities, float), labels) > 0.68


@pytest.mark.parametrize(
    ("generator", "rows"), [(clicks.planted_log, 1_000_000), (clicks.factorized_log, 300_000)]
)
def test_planted_interactions_are_found(tmp_path, generator, rows):
    columns, logits = generator(rows + 100_000)
    table, train, evaluation = pa.table(columns), tmp_path / "a.parquet", tmp_path / "b.parquet"
    pq.write_table(table[:rows], train)
    pq.write_table(table[rows:], evaluation)
    settings = DlrmSettings(train_files=train, eval_files=evaluation, output_dir=tmp_path / "run")
    best = clicks.auc_by_ranks(logits[rows:], columns["label"][rows:])
    assert best > 0.8
    assert best - 0.02 < forerun.dlrm(settings)["auc"] < best


def test_scores_are_those_of_the_evaluation(job, tmp_path):
    summary = forerun.dlrm(job)
    labels = [int(line[0]) for line in Path(job.eval_files[0]).read_text().split()[1:]]
    for model in (job.output_dir, summary["model"], summary["checkpoint"]):
        scored = forerun.score(ScoreSettings(model=model, input_files=job.eval_files))
        assert clicks.auc_by_ranks(scored["probabilities"], labels) == pytest.approx(summary["auc"])
        assert scored["log_loss"] == pytest.approx(summary["log_loss"], abs=1e-6)

    output = tmp_path / "scores.csv"
    settings = ScoreSettings(model=job.output_dir, input_files=job.eval_files, output=output)
    assert forerun.score(settings) == {k: v for k, v in scored.items() if k != "probabilities"}
    assert np.loadtxt(output, skiprows=1) == pytest.approx(scored["probabilities"], rel=1e-6)
    (tmp_path / "few.csv").write_text("price,age,user_id,item,day\n1,2,3,a,b\n")
    for change, cause in [
        ({}, "exists; add --overwrite"),
        ({"output": job.eval_files[0], "overwrite": True}, "is already an input"),
        ({"output": "/dev/null", "overwrite": True}, "is not a file that can be replaced"),
        ({"input_files": "typo.csv", "overwrite": True}, "^typo.csv: no such file"),
        ({"input_files": ""}, "--input_files is required"),
        ({"model": tmp_path, "overwrite": True}, "holds no DLRM"),
        ({"input_files": tmp_path / "few.csv", "overwrite": True}, "has no column 'tags'"),
    ]:
        with pytest.raises(UserError, match=cause):
            forerun.score(settings.replace(**change))


def test_a_stopped_run_goes_on_to_the_bit_and_refuses_changes(job, tmp_path):
    unbroken = forerun.dlrm(job.replace(output_dir=tmp_path / "unbroken"))
    assert not forerun.dlrm(job.replace(stop_after_step=7))["finished"]
    for change, cause in [
        ({"embedding_dim": 8}, "--embedding_dim was 16 and is now 8"),
        ({"global_batch_size": 64}, "--global_batch_size was 32 and is now 64"),
        ({"train_files": job.eval_files}, "--train_files: .*eval.csv is new"),
        ({"eval_files": ()}, "--eval_files: .*eval.csv is gone"),
    ]:
        with pytest.raises(UserError, match=cause):
            forerun.dlrm(job.replace(**change))
    with pytest.raises(UserError, match="holds a run of `forerun dlrm`"):
        forerun.train(forerun.TrainSettings(input_files=job.train_files, output_dir=job.output_dir))

    summary = forerun.dlrm(job)
    assert same(summary, unbroken) and summary["auc"] == unbroken["auc"]
    lines = read_lines(job.output_dir / "metrics.jsonl")
    assert [(line["step"], line["tokens"]) for line in lines] == [
        (n, 32 * n) for n in (5, 10, 15, 19)
    ]
    assert forerun.dlrm(job) == summary
    rescored = forerun.dlrm(
        job.replace(eval_files=clicks.write_small_log(tmp_path / "c.csv", seed=2))
    )
    assert rescored["auc"] != summary["auc"] and same(rescored, unbroken)


def test_a_branch_trains_its_parents_tables_on_new_logs(job, tmp_path):
    parent = forerun.dlrm(job)
    new = tmp_path / "new.csv"
    new.write_text(clicks.write_small_log(new, 320, seed=3).read_text().replace("item1", "other"))
    branch = DlrmSettings(resume_from=job.output_dir, train_files=new, output_dir=tmp_path / "next")
    with pytest.raises(UserError, match="--top_mlp cannot change"):
        forerun.dlrm(branch.replace(top_mlp=[4]))
    forerun.dlrm(branch.replace(stop_after_step=parent["step"] + 2))
    summary = forerun.dlrm(branch)
    assert summary["step"] == parent["step"] + 10
    before, after = weights(parent)["tables.1.weight"], weights(summary)["tables.1.weight"]
    assert len(after) == len(before) + 11  # other, and other0 to other9
    after = after[: len(before)]
    assert (before == after).all(dim=1).sum() == 11  # item1 and item10 to item19 are gone
    assert (before[-1] != after[-1]).all()  # the row for values that the parent never saw


def test_limits_and_early_stopping(job, tmp_path):
    assert forerun.dlrm(job.replace(max_epochs=2.5, num_train_steps=100))["step"] == 47
    timed = forerun.dlrm(job.replace(output_dir=tmp_path / "timed", max_minutes=0.005))
    assert timed["finished"] and (tmp_path / "timed" / "clock.json").exists()

    overfitting = job.replace(output_dir=tmp_path / "early", max_epochs=50, learning_rate=0.1)
    summary = forerun.dlrm(overfitting.replace(early_stop=True, save_checkpoints_steps=10))
    best = max(read_lines(tmp_path / "early" / "evaluations.jsonl"), key=lambda line: line["auc"])
    scored = forerun.score(ScoreSettings(model=summary["model"], input_files=job.eval_files))
    assert summary["step"] == best["step"] + 20
    assert summary["auc"] == best["auc"] == pytest.approx(scored["auc"])


def test_a_log_with_no_dense_column_and_one_label_to_evaluate(job, tmp_path, caplog):
    (tmp_path / "none.csv").write_text("label,day\n0,day1\n0,day2\n")
    summary = forerun.dlrm(
        job.replace(
            eval_files=tmp_path / "none.csv", categorical_columns="day", ignored_columns="price,age"
        )
    )
    assert "auc" not in summary and "there is no AUC" in caplog.text
    assert summary["log_loss"] < 0.5
    with pytest.raises(UserError, match="every row has the label 0"):
        forerun.dlrm(DlrmSettings(train_files=tmp_path / "none.csv", output_dir=tmp_path / "other"))


def test_what_cannot_fit_is_refused_before_it_is_allocated(job, monkeypatch):
    monkeypatch.setattr(hybrid.HybridDlrm, "__init__", None)
    monkeypatch.setattr(build, "read_logs", None)  # nor are the logs converted
    with pytest.raises(
        UserError, match=r"need 8\.2 TB, but there is room for .*user_id with 4,000,"
    ):
        forerun.dlrm(job.replace(table_rows=4e9, embedding_dim=127))
    with pytest.raises(UserError, match="dense layers and a batch need"):
        forerun.dlrm(job.replace(top_mlp=[10**6, 10**6]))


def test_divergence_is_an_error_and_no_model(job):
    with pytest.raises(UserError, match=r"diverged.*lower --learning_rate"):
        forerun.dlrm(job.replace(optimizer="sgd", learning_rate=1e6))
    assert not (job.output_dir / "model").exists()


def growth_in_memory(rank, job, folders):
    def status(key):
        line = next(each for each in STATUS.read_text().splitlines() if each.startswith(key))
        return 1024 * int(line.split()[1])

    job = job | {"output_dir": folders[rank]}
    warm_up = job | {"output_dir": f"{folders[rank]}-{os.getpid()}", "table_rows": 10}
    forerun.dlrm(DlrmSettings(**warm_up))
    before = status("VmRSS")
    forerun.dlrm(DlrmSettings(**job))
    return status("VmHWM") - before


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's /proc")
def test_no_rank_holds_every_table_to_start_save_resume_or_export(job, tmp_path):
    """Two ranks with a folder each, so that the tables also travel to the other's disk."""
    given = {**job.given, "table_rows": 300_000, "embedding_dim": 64, "num_train_steps": 2}
    all_tables = 4 * 300_000 * 64 * 4
    # In processes of their own: a second run need not get the memory that the first has freed.
    for run in (given | {"stop_after_step": 1}, given):
        growths = results(2, growth_in_memory, run, [tmp_path / "a", tmp_path / "b"])
        assert all(0.45 * all_tables < growth < 0.85 * all_tables for growth in growths), growths
    for folder in "ab":
        assert (tmp_path / folder / "model" / "model.safetensors").stat().st_size > all_tables


def test_a_users_files_beside_the_stores_and_in_the_model_are_respected(job, tmp_path):
    (folder := job.output_dir).mkdir()
    logs = [clicks.write_small_log(folder / name, 100) for name in ("clicks-may.csv", "june.csv")]
    job = job.replace(train_files=logs, data_dir=folder, global_batch_size=50)
    assert forerun.dlrm(job)["rows"] == 200
    (folder / "model/README.md").write_text("mine")
    forerun.dlrm(job.replace(eval_files=clicks.write_small_log(tmp_path / "new.csv", seed=2)))
    assert (folder / "model/README.md").read_text() == "mine"
    assert "new.csv" in str(json.loads((folder / "run.json").read_text())["data"]["eval_files"])
