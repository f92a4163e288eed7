"""forerun's own commands and ParallelContext, under the launcher."""

import errno
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import samples
from filelock import FileLock
from processes import is_running, steps_logged, wait_until, workers_of

import forerun
from forerun.cli.main import main
from forerun.cluster import reservation
from forerun.commands.launch import run_in_workers
from forerun.files.lock import LOCK_NAME
from forerun.settings.cluster import ClusterSettings


def test_train_starts_its_workers_and_ctrl_c_saves(job, capsys):
    job |= {"nproc_per_node": 2, "num_train_steps": 100_000}
    launcher = psutil.Popen(samples.command("train", job), stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: steps_logged(job["output_dir"]))
        assert len(workers_of(launcher)) == 2
    finally:
        launcher.send_signal(signal.SIGINT)
    errors = launcher.communicate()[1]
    assert (launcher.returncode, errors.count("Stopped and saved at step")) == (130, 1)

    (checkpoint,) = (job["output_dir"] / "checkpoints").iterdir()
    step = int(checkpoint.name.removeprefix("step-"))
    assert samples.train(job, stop_after_step=step + 2)["step"] == step + 2
    assert str(checkpoint) in capsys.readouterr().err
    assert (job["output_dir"] / "logs" / "workerlog.1").read_text().count("rank 1 starts") == 2


def test_a_restart_is_warm_and_keeps_the_folder_from_another_run(job):
    job |= {"nproc_per_node": 2, "num_train_steps": 100_000}
    launcher = psutil.Popen(samples.command("train", job), stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: steps_logged(job["output_dir"]) >= 3)
        # With the launcher held, the moment between two attempts lasts for as long as we need.
        launcher.suspend()
        first_workers = workers_of(launcher)
        for worker in first_workers:
            worker.kill()
        with FileLock(job["output_dir"] / LOCK_NAME, timeout=60):
            pass  # The dead workers have let go of their own lock.
        with pytest.raises(forerun.UserError, match="another run is using this folder"):
            samples.train(job, nproc_per_node=1, stop_after_step=1)
        steps = steps_logged(job["output_dir"])
        launcher.resume()
        wait_until(lambda: steps_logged(job["output_dir"]) > steps)
        names = sorted(worker.name() for worker in workers_of(launcher))
        assert names == ["forerun:0", "forerun:1"]
        family = launcher.children(recursive=True)
    finally:
        launcher.kill()
    assert "restart 1 of 3" in launcher.communicate()[1]
    wait_until(lambda: not any(map(is_running, family)), seconds=10)
    reservation.claim(job["output_dir"])


def test_a_file_system_without_flock_does_without_a_reservation(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(number, "refused")

    monkeypatch.setattr(reservation.fcntl, "flock", flock)
    (tmp_path / ".lock.job").write_text("an earlier job")
    number = errno.ENOSYS
    reservation.claim(tmp_path)
    number = errno.EIO
    with pytest.raises(OSError, match="refused"):
        reservation.claim(tmp_path)


def test_launch_and_its_command_share_their_flags(monkeypatch, capsys):
    monkeypatch.setattr(forerun, "launch", lambda settings, stdout: settings.given)
    train = ["train", "--input_files=a", "--output_dir=b", "--device_ids=4,5,6", "--max_restarts=7"]
    assert main(["launch", "--json", "--peer_timeout_seconds=9", *train]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "command": ["forerun", *train],
        "device_ids": [4, 5, 6],
        "max_restarts": 7,
        "peer_timeout_seconds": 9,
        "log_dir": str(Path("b", "logs")),
    }


@pytest.mark.parametrize("own", [[], ["--device-ids=4,5"]])
def test_workers_learn_the_launchers_timeout_and_gpus_once(own, monkeypatch):
    monkeypatch.setattr("forerun.commands.launch._run", lambda command, *more: command)
    flags = {"peer_timeout_seconds": 9, "device_ids": [4, 5]}
    words = forerun.launch(forerun.LaunchSettings(command=["forerun", "dlrm", *own], **flags))
    passed_on = ["--peer_timeout_seconds=9.0", *([] if own else ["--device_ids=4,5"])]
    assert words[words.index("dlrm") + 1 :] == own + passed_on


def test_a_scripts_strategy_has_the_launchers_timeout(script, monkeypatch):
    command = script("mark('environment', json.dumps(dict(os.environ)))")
    forerun.launch(
        forerun.LaunchSettings(command=command, nproc_per_node=2, peer_timeout_seconds=9)
    )
    for name, value in json.loads(Path("environment.1").read_text()).items():
        monkeypatch.setenv(name, value)
    strategy = forerun.ParallelStrategy.from_environment()
    assert (strategy.local_rank, strategy.nranks, strategy.timeout_seconds) == (1, 2, 9)
    with pytest.raises(forerun.ClusterError, match="already started"):
        forerun.launch(forerun.LaunchSettings(command=command))


def test_a_world_of_one_says_that_nothing_would_restart_it(caplog):
    assert run_in_workers("train", ClusterSettings(max_restarts=5), default_processes=1) is None
    assert "--max_restarts has no effect" in caplog.text
