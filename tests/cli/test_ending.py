"""Exit statuses, signals, and output that nobody takes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import samples
from processes import is_running, wait_until
from ranks import outcomes

import forerun
from forerun.cli.main import main
from forerun.distributed.store import host_store
from forerun.files.errors import PeerFailure
from forerun.launcher.exits import ExitReason

FORERUN = sys.executable, "-m", "forerun"


@pytest.mark.parametrize(
    ("error", "status", "last_line"),
    [
        (forerun.UserError("is bad", "a.txt", 3), 1, "error: a.txt:3: is bad"),
        (FileNotFoundError(2, "No such file", "a.txt"), 1, "error: a.txt: no such file"),
        (MemoryError(), 1, "error: out of memory"),
        (ZeroDivisionError("a bug"), 70, "ZeroDivisionError: a bug"),
        (PeerFailure("rank 1 died"), 75, "error: rank 1 died"),
        (ExitReason("death", "rank 1 was killed").as_exception(), 75, "error: rank 1 was killed"),
        (ExitReason("crash", "a script failed", 9).as_exception(), 9, "error: a script failed"),
        (KeyboardInterrupt(), 130, "Stopped."),
    ],
)
def test_the_status_tells_the_kind_of_failure(error, status, last_line, monkeypatch, capsys):
    def fail(*_):
        raise error

    monkeypatch.setattr(forerun, "inspect", fail)
    assert main(["inspect", "a"]) == status
    *traceback, last = capsys.readouterr().err.splitlines()
    assert (last, bool(traceback)) == (last_line, status == 70)


def test_version_and_help_succeed_and_no_command_does_not(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"forerun {forerun.__version__}\n"
    assert main(["help", "eval"]) == 0
    assert capsys.readouterr().out.startswith("usage: forerun eval")
    assert main([]) == 2
    assert "usage: forerun COMMAND" in capsys.readouterr().err


TORCHRUN = "RANK={0} LOCAL_RANK={0} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"
SRUN = (
    "SLURM_STEP_NODELIST=a,b SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) "
    "SLURM_PROCID={0} SLURM_NODEID={0} SLURM_LOCALID=0 SLURM_JOB_ID=1"
)


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN], ids=["torchrun", "srun"])
@pytest.mark.parametrize("words", ["trian", "train --bogus", "launch train --bogus"])
def test_a_wrong_command_line_is_told_by_one_rank(variables, words, monkeypatch, capsys):
    monkeypatch.setattr("forerun.cli.main._SILENT_RANK_DELAY_SECONDS", 0)
    for rank in (0, 1):
        for assignment in variables.format(rank).split():
            monkeypatch.setenv(*assignment.split("="))
        assert main(words.split()) == 2
        assert capsys.readouterr().err.count("error: ") == (rank == 0)


def test_so_is_bad_input_under_torchrun(job):
    store = host_store("127.0.0.1", 0)  # as its agent does
    variables = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}

    def run(rank):
        os.environ.update(variables)
        try:
            samples.train(job, input_files="absent.txt")
        except forerun.UserError as error:
            return error.path, error.is_repeat

    assert sorted(repeats for _, repeats in outcomes(2, run)) == [False, True]


@pytest.mark.parametrize("name", ["prepare", "inspect"])
def test_launch_refuses_to_run_copies_of_a_command(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = {"prepare": ["--input_files=a", "--data_dir=b"], "inspect": ["a"]}[name]
    assert main(["launch", "--nproc_per_node=2", name, *flags]) == 1
    assert "run it once, without `launch`" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_reader_that_has_left_is_no_failure(store, closed_pipe):
    done = subprocess.run([*FORERUN, "inspect", store.folder], stdout=closed_pipe, stderr=-1)
    assert (done.returncode, done.stderr) == (0, b"")


def test_work_goes_on_and_failures_count_when_no_message_can_be_shown(
    material, tmp_path, closed_pipe
):
    words = samples.command("prepare", {"input_files": material / "eval.txt", "data_dir": tmp_path})
    assert subprocess.call(words, stdout=closed_pipe, stderr=closed_pipe) == 0
    assert len(forerun.TokenStore(tmp_path)) == 20
    assert subprocess.call([*FORERUN, "trian"], stderr=closed_pipe) == 2
    assert subprocess.call(["sh", "-c", '"$@" >&- 2>&-', "sh", *FORERUN, "--version"]) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_error():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run([*FORERUN, "--version"], stdout=full, stderr=-1, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "the disk is full" in done.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the command", "its group"])
def test_sigterm_stops_prepare_in_good_order(send, vocab_file, tmp_path):
    prose = "".join(f"{' '.join(each)}\n" for each in samples.make_documents(500))
    (tmp_path / "a.txt").write_text(prose * 200)
    settings = {"input_files": tmp_path / "a.txt", "data_dir": tmp_path / "store"}
    words = samples.command("prepare", settings, vocab_file=vocab_file, prepare_workers=2)
    process = psutil.Popen(words, stderr=subprocess.PIPE, text=True, process_group=0)
    try:
        wait_until(lambda: len(process.children()) > 2 or process.poll() is not None)
        helpers = process.children()
    finally:
        send(process.pid, signal.SIGTERM)
    assert process.communicate()[1] == "Stopped. The same command goes on preparing.\n"
    assert process.returncode == 128 + signal.SIGTERM
    wait_until(lambda: not any(map(is_running, helpers)), seconds=30)
