"""Faults that once ended in a crash, in silence, or with a message that told too little."""

import errno
import io
import json
import resource
import sqlite3
import sys
import tempfile
from contextlib import redirect_stderr

import clicks
import psutil
import pytest
from ranks import results
from samples import call, command, prepare

import forerun
from forerun.cli.main import main
from forerun.data.corpus.store_writer import StoreWriter
from forerun.files.errors import UserError, from_os_error


@pytest.fixture
def movable(any_job, tmp_path):
    """A command, its settings, and the flag that names data of its own."""
    name, job = any_job
    flag = {"train": "data_dir", "finetune": "train_file", "dlrm": "train_files"}[name]
    if name == "train":
        prepare(job.pop("input_files"), tmp_path / "store", vocab_file=job["vocab_file"])
        job[flag] = tmp_path / "store"
    if name == "finetune":
        job["eval_file"] = tmp_path / "eval.csv"
        job["eval_file"].write_bytes(job[flag].read_bytes())
    return name, job, flag


def test_a_branch_names_the_flag_of_data_that_moved_and_follows_a_resume(movable, tmp_path):
    name, job, flag = movable
    call(name, job, stop_after_step=2)
    moved = job[flag].rename(job[flag].with_stem("moved"))
    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "branch", "device": "cpu"}
    with pytest.raises(UserError, match=f"is gone.* give --{flag} with its new place") as refusal:
        call(name, branch)
    assert refusal.value.path == job[flag]
    call(name, job | {flag: moved}, stop_after_step=3)
    assert call(name, branch, stop_after_step=4)["step"] == 4


def full_database():
    database = sqlite3.connect(":memory:")
    database.executescript("PRAGMA max_page_count = 1; CREATE TABLE seen (digest)")


def full_file():
    raise OSError(errno.ENOSPC, "No space left on device")


def full_atomic_write():
    try:
        full_file()
    except OSError as error:
        raise from_os_error(error) from error


@pytest.mark.parametrize("fill", [full_file, full_database, full_atomic_write])
def test_a_full_disk_leaves_no_half_built_store(fill, material, vocab_file, tmp_path, monkeypatch):
    monkeypatch.setattr(StoreWriter, "finish", lambda self: fill())
    with pytest.raises(UserError, match="disk is full"):
        prepare(material / "eval.txt", tmp_path, vocab_file=vocab_file)
    assert not (tmp_path / ".building").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_too_little_address_space_is_one_message_that_names_the_limit(tmp_path):
    log = clicks.write_small_log(tmp_path / "log.csv", 200)
    words = command("dlrm", {"train_files": log, "output_dir": tmp_path / "run"})[3:]

    def limited(rank):
        def no_thread(settings):
            raise RuntimeError("can't start new thread")

        limit = psutil.Process().memory_info().vms + (60 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        with redirect_stderr(io.StringIO()) as said:
            statuses = [main(words)]
            forerun.dlrm = no_thread
            return [*statuses, main(words)], said.getvalue().splitlines()

    ((statuses, (refusal, failure)),) = results(1, limited)
    assert statuses == [1, 1]
    assert refusal.startswith("error: `ulimit -v` allows") and "too little to train" in refusal
    assert "out of memory (RuntimeError: can't start new thread): `ulimit -v`" in failure


def test_output_in_ascii_escapes_the_rest_and_stays_json(monkeypatch):
    records = [{"text": "8 × 4 😀"}]
    monkeypatch.setattr(forerun, "inspect", lambda settings: records)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["inspect", "a", "--json"]) == 0
    assert json.loads(written.getvalue().decode("ascii")) == records


@pytest.mark.parametrize(
    ("metrics", "is_worse"),
    [
        ({"masked_lm_loss": 9.5, "unigram_loss": 7.1}, True),
        ({"masked_lm_loss": 7.2, "unigram_loss": 7.1}, False),
        ({"log_loss": 0.9, "base_log_loss": 0.5}, True),
        ({"log_loss": 0.4, "base_log_loss": 0.5}, False),
        ({"accuracy": 0.3, "majority_accuracy": 0.7}, True),
        ({"accuracy": 0.9, "majority_accuracy": 0.5}, False),
    ],
)
def test_a_model_far_worse_than_guessing_is_no_usual_finish(
    metrics, is_worse, job, monkeypatch, capsys
):
    summary = {"finished": True, "step": 9, "tokens": 90, "seconds": 3, "model": "m", **metrics}
    monkeypatch.setattr(forerun, "train", lambda settings: summary)
    assert main(command("train", job)[3:]) == 0
    said = capsys.readouterr().out
    assert ("far worse than guessing" in said, "Finished" in said) == (is_worse, not is_worse)


TORCHRUN = (
    "RANK={0} LOCAL_RANK={0} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 "
    "TORCHELASTIC_ERROR_FILE=logs/attempt_{1}/{0}/error.json"
)
SRUN = (
    "SLURM_STEP_NODELIST=a SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_PROCID={0} "
    "SLURM_NODEID=0 SLURM_LOCALID={0} SLURM_JOB_ID=1 SLURM_STEP_ID={1} SLURM_SRUN_COMM_PORT=1"
)


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN], ids=["torchrun", "srun"])
def test_an_error_before_the_ranks_meet_is_told_once(variables, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("forerun.cli.main._SILENT_RANK_DELAY_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def is_told(rank, start, *words):
        for assignment in variables.format(rank, start).split():
            monkeypatch.setenv(*assignment.split("="))
        assert main(words) == 1
        return capsys.readouterr().err.count("error: ") == 1

    for start in (0, 1):
        assert [is_told(rank, start, "launch", "absent") for rank in (1, 0)] == [True, False]
    assert [is_told(rank, 0, "inspect", f"absent-{rank}") for rank in (0, 1)] == [True, True]
