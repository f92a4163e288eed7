"""`--max_minutes` and Slurm's time limit, on a clock that the tests put forward."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import call, command, same_weights, train

import forerun
from forerun.cli.main import main
from forerun.cluster import clock
from forerun.console import progress
from forerun.launcher import agent
from forerun.models.bert.config import BertConfig
from forerun.tasks.mlm import choices
from forerun.tasks.mlm.job import PretrainingJob
from forerun.training.optim.step_budget import choose_budget
from forerun.training.time_limit import ClosingCost, JobEnd

BATCH_SCRIPT = Path(__file__).parents[2] / "examples" / "cluster" / "train.sbatch"


@pytest.fixture
def started_ago(monkeypatch):
    """Makes the next command a worker whose launcher started so many seconds ago."""
    return lambda seconds: monkeypatch.setenv(clock.START_VARIABLE, str(time.monotonic() - seconds))


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on the path, in the place of one of Slurm's programs."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def write(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    return write


def test_a_start_that_took_all_the_time_is_told_and_counted(any_job, started_ago, caplog):
    name, job = any_job
    started_ago(600)
    summary = call(name, job, max_minutes=5)
    assert summary["finished"] and summary["step"] <= 5 and summary["seconds"] > 600
    assert caplog.text.count("and --max_minutes allows 5:00 in all") == 1


def test_the_time_shown_includes_the_export(job, monkeypatch):
    elapsed, export = clock.elapsed, PretrainingJob.export

    def slow_export(*arguments):
        monkeypatch.setattr(clock, "elapsed", lambda: elapsed() + 900)
        export(*arguments)

    monkeypatch.setattr(PretrainingJob, "export", slow_export)
    seconds = train(job, num_train_steps=1)["seconds"]
    assert 900 < seconds == json.loads((job["output_dir"] / "summary.json").read_text())["seconds"]


def test_slow_preparing_is_told_before_it_begins(job, monkeypatch, caplog):
    monkeypatch.setattr("forerun.tasks.mlm.job._PREPARED_BYTES_PER_CORE_SECOND", 0.1)
    train(job, max_minutes=60, num_train_steps=1)
    assert caplog.text.index("starting and preparing take") < caplog.text.index("Corpus:")
    caplog.clear()
    store = job["output_dir"] / "stores" / "train"
    train(job, max_minutes=60, num_train_steps=1, data_dir=store, output_dir=store.parent / "again")
    assert "starting and preparing" not in caplog.text


def test_work_that_shows_its_progress_tells_the_time_it_has_left(monkeypatch):
    estimates, now = [], [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.estimates_to(estimates.append), progress.progress("Tokenizing") as show:
        for now[0], done in [(0.0, 0.5), (0.5, 0.501), (2.0, 0.51)]:
            show(done, "")
    assert estimates == [pytest.approx(98)]


@pytest.mark.parametrize(("is_restart", "seconds"), [(True, 3000), (False, 4000)])
def test_a_restart_counts_the_command_once_and_a_resume_adds_its_own(
    is_restart, seconds, job, started_ago
):
    job["max_minutes"] = 100
    started_ago(1000)
    train(job, stop_after_step=2)
    # The first attempt is moved back in time: into the second command, or to before it.
    log = json.loads((path := job["output_dir"] / "attempts.json").read_text())
    began = time.gmtime(time.time() - (2000 if is_restart else 5000))
    log["attempts"][0]["started_at"] = time.strftime("%FT%T+00:00", began)
    path.write_text(json.dumps(log))
    fits = [{"step": 0, "progress": 0, "total": 12}, {"step": 3, "progress": 1, "total": 3}]
    (job["output_dir"] / "clock.json").write_text(json.dumps({"format_version": 1, "fits": fits}))

    started_ago(3000)
    summary = train(job)
    assert summary["seconds"] == pytest.approx(seconds, abs=300)
    assert summary["step"] == (12 if is_restart else 3)


def test_a_launcher_tells_its_workers_when_the_command_began(job, monkeypatch):
    told = []

    def no_worker(command, variables, **options):
        told.append(float(variables[clock.START_VARIABLE]))
        raise OSError(1, "Not started")

    monkeypatch.setattr(agent, "WorkerProcess", no_worker)
    with clock.timing_command(), pytest.raises(forerun.UserError, match="not started"):
        began = clock.command_start()
        train(job, nproc_per_node=2)
    assert told == [began]


def test_a_short_limit_gives_a_large_model_a_small_batch_and_evaluation(caplog):
    def fitted(size, **flags):
        settings = forerun.TrainSettings(data_dir=".", output_dir=".", **flags)
        scale = choices.Scale(settings, torch.device("cpu"), 8e10, 10**7)
        config = BertConfig.of_size(size, 30522)
        return choices._global_batch_size(scale, config), scale.evaluation_rows(config)

    assert fitted("base", max_minutes=1, optimizer="adamw") == (2, 21)
    assert fitted("base", max_minutes=1, global_batch_size=64, max_eval_steps=3) == (64, None)
    assert fitted("tiny", max_minutes=1)[0] == 16
    choose_budget(0, 0, None, 1, step_seconds=2)
    assert not caplog.text
    choose_budget(0, 0, None, 1, step_seconds=25)
    assert "a step may take 0:25 here, and --max_minutes allows 1:00" in caplog.text


def test_a_thinned_evaluation_scores_what_it_says(job, monkeypatch, caplog):
    from forerun.tasks.mlm import evaluation

    scored, batches = [], evaluation.batches_in_order

    def counted(*arguments):
        scored.extend(map(len, found := list(batches(*arguments))))
        return iter(found)

    monkeypatch.setattr(evaluation, "batches_in_order", counted)
    monkeypatch.setattr(choices.Scale, "evaluation_rows", lambda *_: 11)
    text = job["input_files"].with_name("eval.txt")
    summary = train(job, max_minutes=60, num_train_steps=1, eval_files=text)
    assert 6 <= summary["evaluated_sequences"] == sum(scored) <= 11
    assert f"an evaluation scores {sum(scored)} of its" in caplog.text


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        ("7 4:05", 245),
        ("8 0:10\\n7 1-02:00:03", 93603),
        ("7 2:00:00", 7200),
        ("7 UNLIMITED", None),
        ("", None),
    ],
)
def test_the_end_of_a_job_is_its_variable_or_else_squeues(answer, seconds, program, monkeypatch):
    program("squeue", f"printf '{answer}\\n'")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for stale in ("", "1"):
        monkeypatch.setenv("SLURM_JOB_END_TIME", stale)
        assert clock.job_seconds_left() == seconds
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 9000))
    assert clock.job_seconds_left() == pytest.approx(9000, abs=300)


@given(st.floats(0.5, 60), st.floats(0, 100), st.integers(1, 3000))
def test_a_run_saves_or_finishes_before_its_job_ends(step, writing, steps):
    with pytest.MonkeyPatch.context() as patch:
        now = 0.0
        patch.setattr(clock, "elapsed", lambda: now)
        end = JobEnd(1200, ClosingCost(3, writing))
        for done in range(1, steps + 1):
            now += step
            if stops := end.is_near(step, steps - done):
                break
    assert now + 2 * step + writing < 1200
    assert not stops or (steps + 3) * step + 2 * writing + 11 > 1200


def test_the_batch_script_requeues_a_run_that_stopped_for_its_job(
    job, program, monkeypatch, tmp_path
):
    program("squeue", "echo 7 0:05")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    status = main(command("train", job)[3:])
    assert status == 128 + signal.SIGUSR1
    assert [each.name for each in (job["output_dir"] / "checkpoints").iterdir()] == ["step-2"]

    program("scontrol", 'echo "$@"')
    for ending, called in [(status, "requeue 7\n"), (0, ""), (1, "")]:
        program("srun", f"exit {ending}")
        done = subprocess.run(["bash", BATCH_SCRIPT], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (ending, called)

    program("squeue", "echo 7 4:00:00")
    train(job)
    train(job, output_dir=tmp_path / "straight")
    assert same_weights(job["output_dir"], tmp_path / "straight")
