"""What every run records, and `forerun report`."""

import json
import os
import shutil
import signal
import subprocess
import sys

import clicks
import numpy as np
import pytest
import torch
from ranks import results
from samples import TOKENS, read_lines, train

import forerun
from forerun.cli.main import main
from forerun.reporting import monitor
from forerun.reporting.pages.parts import Chart
from forerun.reporting.runs.data import read_runs
from forerun.reporting.runs.page import runs_page
from forerun.tasks.mlm import job as pretraining
from forerun.tasks.mlm.fill_mask import fill_masks
from forerun.training.attempt_log import AttemptLog
from forerun.training.loop import Loop


def report(*runs, **more):
    return forerun.report(forerun.ReportSettings(runs=runs, **more))


def parts_of(*runs):
    sections = runs_page(read_runs(runs)).sections
    return {
        getattr(part, "title", "") or each.title: part for each in sections for part in each.parts
    }


def test_the_charts_hold_what_the_run_logged(job):
    summary = train(job, eval_steps=4, predicted_step_seconds=2)
    folder = job["output_dir"]
    parts, logged = parts_of(folder), read_lines(folder / "metrics.jsonl")
    training, evaluation = parts["Masked-LM loss"].lines
    assert training.ys == [line["loss"] for line in logged]
    assert training.xs["tokens"] == [line["tokens"] for line in logged]
    assert (evaluation.xs["steps"], evaluation.ys[-1]) == ([4, 8, 12], summary["masked_lm_loss"])
    assert logged[0]["tokens"] < evaluation.xs["tokens"][0] < logged[1]["tokens"]
    assert parts["Masked-LM loss"].levels[0].y == summary["unigram_loss"]
    assert parts["Learning rate"].lines[0].ys == [line["learning_rate"] for line in logged]
    rate = np.divide(*(logged[-1][key] - logged[-2][key] for key in ("tokens", "seconds")))
    assert parts["Tokens a second"].lines[0].ys[-1] == pytest.approx(rate)
    assert parts["Predicted against measured"].rows[0][1:3] == ["a step", "2 s"]
    assert "not comparable with the evaluation" in (folder / "report.html").read_text()
    phases = report(folder)["runs"][0]["phase_seconds"]
    assert phases.keys() == {
        "data",
        "forward",
        "backward",
        "update",
        "evaluation",
        "saving",
        "other",
    }


def test_the_guesses_are_those_of_the_exported_model(job, monkeypatch):
    seen = []
    monkeypatch.setattr(pretraining, "fill_masks", lambda *a: seen.append(a) or fill_masks(*a))
    train(job)
    examples, folder = seen[0][1], job["output_dir"]
    batch = examples.load(0, np.array([examples.count(0) // 8]))
    import transformers

    model = transformers.AutoModelForMaskedLM.from_pretrained(folder / "model")
    hidden = batch.input_ids[batch.masked_positions] == TOKENS.index("[MASK]")
    logits = model(torch.tensor(batch.input_ids)[None]).logits[0, batch.masked_positions[hidden]]
    passage = json.loads((folder / "guesses.json").read_text())["passages"][0]
    blanks = [each for each in passage if isinstance(each, dict)]
    assert blanks
    for blank, row, label in zip(blanks, logits, batch.masked_labels[hidden], strict=True):
        chances, ids = row.softmax(0).topk(5)
        assert blank["answer"] == TOKENS[label].removeprefix("##")
        assert blank["guesses"] == [
            [TOKENS[each], pytest.approx(chance, abs=2e-4), each == label]
            for each, chance in zip(ids.tolist(), chances.tolist(), strict=True)
        ]
    text = "".join(each if isinstance(each, str) else each["answer"] for each in passage)
    assert text in " ".join(job["input_files"].read_text().lower().split())


def test_every_ending_leaves_a_report_and_every_restart_is_on_it(job, monkeypatch):
    folder = job["output_dir"]
    job |= {"eval_steps": 7, "save_checkpoints_steps": 2, "print_steps": 1}
    train(job, stop_after_step=3)
    assert "on cpu · stopped" in (folder / "report.html").read_text()
    assert "At step 3" in parts_of(folder)

    monkeypatch.setattr(Loop, "_evaluate", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(job)
    assert "failed: ZeroDivisionError" in (folder / "report.html").read_text()
    with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
        killed.setattr(AttemptLog, "close", lambda *_: None)
        train(job)
    dead = report(folder)["runs"][0]
    assert (dead["status"], dead["step"]) == ("unfinished", 7) and dead["phase_seconds"]

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    monkeypatch.setattr(Loop, "_evaluate", lambda self: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(forerun.Interrupted):
        train(job)
    monkeypatch.undo()
    assert train(job)["finished"]
    assert [
        (row[2], *row[4:6], row[6].partition(":")[0]) for row in parts_of(folder)["Restarts"].rows
    ] == [
        ("a command", "0", "3", "stopped"),
        ("a command", "3", "7", "failed"),
        ("a command", "6", "7", "killed"),
        ("the launcher", "6", "8", "interrupted"),
        ("a command", "8", "12", "finished"),
    ]


def test_a_report_that_cannot_be_written_does_not_lose_the_run(job, monkeypatch, caplog):
    train(job, stop_after_step=2)
    (job["output_dir"] / "attempts.json").write_text("{")
    monkeypatch.setattr(monitor, "runs_page", None)
    monkeypatch.setattr(pretraining, "fill_masks", None)
    assert train(job)["finished"] and (job["output_dir"] / "model").exists()
    for name in ("attempts.json", "guesses.json", "report.html"):
        assert f"{name} was not written" in caplog.text


def test_ranks_book_their_exchange_and_write_one_report(job, tmp_path):
    job |= {"num_train_steps": 3}
    log = clicks.write_small_log(tmp_path / "clicks.csv", 600)
    ddp, fsdp, dlrm = folders = [tmp_path / name for name in ("ddp", "fsdp", "dlrm")]
    clicking = {"train_files": log, "eval_files": log, "device": "cpu", "num_train_steps": 4}
    results(2, lambda _: train(job, output_dir=ddp))
    results(2, lambda _: train(job, output_dir=fsdp, sharding="fsdp"))
    results(2, lambda _: forerun.dlrm(forerun.DlrmSettings(**clicking, output_dir=dlrm)))
    assert all((folder / "report.html").exists() for folder in folders)
    result = report(*folders, output=tmp_path / "all.html")
    assert all(run["phase_seconds"]["exchange"] > 0 for run in result["runs"])
    assert [run["restart_steps"] for run in result["runs"]] == [[], [], []]
    assert result["differing_settings"]["sharding"][:2] == ["none", "fsdp"]
    assert {"Pre-training: Masked-LM loss", "DLRM: Log loss"} <= parts_of(*folders).keys()


def test_several_runs_need_no_torch_and_show_what_differs(job, tmp_path):
    train(job, output_dir=tmp_path / "a" / "run")
    train(job, output_dir=tmp_path / "b" / "run", seed=5, stop_after_step=6)
    for name in "ab":
        shutil.rmtree(tmp_path / name / "run" / "checkpoints")
    script = (
        "import sys; from forerun.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or bool({'torch', 'matplotlib'} & sys.modules.keys()))"
    )
    words = sys.executable, "-c", script, "report", "a/run", "--json", "b/run", "./a/run"
    result = json.loads(subprocess.check_output(words, cwd=tmp_path))
    assert result["differing_settings"] == {"seed": [123, 5], "stop_after_step": [None, 6]}
    assert [(run["name"], run["status"], run["step"]) for run in result["runs"]] == [
        ("a/run", "finished", 12),
        ("b/run", "stopped", 6),
    ]
    assert "Those that differ" in (tmp_path / result["report"]).read_text()


@pytest.fixture
def bare_run(tmp_path):
    """One that has only just started."""
    (tmp_path / "run.json").write_text('{"format_version": 1, "settings": {}, "given": []}')
    return tmp_path


def test_a_long_log_is_thinned_and_any_further_number_is_plotted(bare_run):
    assert report(bare_run)["runs"][0]["status"] == "unfinished"
    line = '{{"step": {0}, "loss": 1, "tokens": {0}0, "seconds": {0}, "new": {{"key": {0}}}}}\n'
    (bare_run / "metrics.jsonl").write_text("".join(map(line.format, range(1, 100_001))) + '{"st')
    assert report(bare_run)["runs"][0]["step"] == 100_000
    assert (bare_run / "report.html").stat().st_size < 100_000
    charts = {title: each for title, each in parts_of(bare_run).items() if isinstance(each, Chart)}
    (further,) = charts["New: key"].lines
    assert further.ys == further.xs["steps"] and (further.ys[0], further.ys[-1]) == (1, 100_000)
    assert set(charts["Tokens a second"].lines[0].ys) == {10}


def test_a_users_file_is_not_overwritten_unasked(bare_run, capsys):
    (bare_run / "report.html").write_text("mine")
    assert main(["report", str(bare_run)]) == 1
    assert "add --overwrite" in capsys.readouterr().err
    assert (bare_run / "report.html").read_text() == "mine"
    assert main(["report", str(bare_run), "--overwrite"]) == main(["report", str(bare_run)]) == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", None, "has no run.json"),
        ("run.json", '{"format_version": 1}', "run.json: is damaged"),
        ("attempts.json", '{"format_version": 1, "attempts": [{}]}', "attempts.json: is damaged"),
        ("guesses.json", '{"format_version": 1, "passages": [[1]]}', "guesses.json: is damaged"),
        ("guesses.json", '{"format_version": 9}', "upgrade it"),
    ],
)
def test_a_damaged_folder_is_named(bare_run, name, content, cause):
    (bare_run / name).write_text(content) if content else (bare_run / name).unlink()
    with pytest.raises(forerun.UserError, match=cause):
        report(bare_run)


def test_a_classifiers_report_sets_it_beside_the_commonest_class(job, tmp_path):
    train(job, num_train_steps=1)
    rows = tmp_path / "rows.tsv"
    rows.write_text("sentence\tlabel\n" + "a cat\t0\nthe dog\t1\na red dog\t1\nold dogs\t1\n" * 8)
    files = {"train_file": rows, "eval_file": rows, "output_dir": tmp_path / "tuned"}
    paces = {"global_batch_size": 8, "eval_steps": 3, "print_steps": 2, "max_seq_length": 16}
    summary = forerun.finetune(forerun.FinetuneSettings(model=job["output_dir"], **files, **paces))
    parts = parts_of(tmp_path / "tuned")
    assert parts["Accuracy"].levels[0].y == 0.75
    assert parts["Loss"].lines[1].ys[-1] == summary["loss"]
    assert "Fine-tuning" in (tmp_path / "tuned" / "report.html").read_text()
