import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from processes import is_running, wait_until

import forerun
from forerun.cli.main import main
from forerun.cluster import machine
from forerun.launcher import agent


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(agent, "_GRACE_SECONDS", 0.5)


def launch(*words):
    return main(["launch", "--nproc_per_node", "2", *map(str, words)])


def test_workers_get_torchs_and_paddles_variables_and_their_share(script, monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 7)
    monkeypatch.setattr(machine, "visible_gpus", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = [script("mark('environment', json.dumps(dict(os.environ)))")]
    result = forerun.launch(forerun.LaunchSettings(command=command, started_port=7000))
    assert (result["world_size"], result["restarts"]) == (2, 0)
    environment = json.loads(Path("environment.1").read_text())
    expected = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE"), "1"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "PADDLE_TRAINERS_NUM"), "2"),
        **dict.fromkeys(("PADDLE_LOCAL_DEVICE_IDS", "FLAGS_selected_gpus"), "1"),
        "PADDLE_WORLD_DEVICE_IDS": "0,1",
        "PADDLE_CURRENT_ENDPOINT": "127.0.0.1:7001",
        "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:7000,127.0.0.1:7001",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "3",
    }
    assert {name: environment[name] for name in expected} == expected
    assert forerun.discover(environ=environment).global_ranks_on_this_node == (0, 1)


def test_arguments_stay_text_and_each_worker_has_a_log(script, capsys):
    words = ["a,b", "", "$HOME; ${local_rank}", "--help", "--json", "--"]
    assert launch("--log_dir", "logs", script("print(rank, sys.argv[1:])"), *words) == 0
    assert capsys.readouterr().out == f"0 {words}\n"
    assert Path("logs/workerlog.1").read_text().endswith(f"rank 1 starts\n1 {words}\n")


def test_json_is_the_only_output(script, capsys):
    assert launch("--json", script("print('chatter')")) == 0
    output = capsys.readouterr()
    assert (json.loads(output.out)["world_size"], output.err) == (2, "chatter\n")


def test_a_plain_torch_script_recovers_and_listens_on_loopback_only(script, start):
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(rank + 1))
        if attempt == 0:
            mark("met")
            time.sleep(60)
        print("sum", int(total))
        dist.destroy_process_group()  # Otherwise gloo's threads sometimes abort Python's exit.
    """
    launcher = start("--nproc_per_node=2", script(body), stdout=subprocess.PIPE)
    wait_until(lambda: Path("met.0").exists() and Path("met.1").exists())
    workers = launcher.children()
    listening = [
        connection.laddr.ip
        for process in (launcher, *workers)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) >= 4
    assert set(listening) == {"127.0.0.1"}
    workers[0].kill()
    output, errors = launcher.communicate()
    assert (launcher.returncode, output) == (0, "sum 3\n"), errors
    assert "was killed by SIGKILL" in errors


def test_restarts_are_bounded_and_the_first_failure_is_shown_first(script, capsys):
    body = """
        mark(f"attempt{attempt}")
        if rank == 1:
            await_mark(f"followed{attempt}.0")
            raise ValueError("the cause")
        import traceback
        try:
            raise OSError("a mere result")
        except OSError:
            traceback.print_exc()
        mark(f"followed{attempt}")
        time.sleep(60)
    """
    assert launch("--max_restarts=1", script(body)) == 1
    errors = capsys.readouterr().err
    assert errors.startswith("error: rank 1 exited with status 1")
    assert "giving up after 1 restart\n" in errors
    assert errors.endswith("ValueError: the cause\n")
    assert "a mere result" not in errors
    assert "a mere result" in Path("log/workerlog.0").read_text()
    assert sorted(path.name for path in Path().glob("attempt*.1")) == ["attempt0.1", "attempt1.1"]


def test_a_users_error_is_shown_once_and_not_restarted(script, capsys):
    body = """
        from forerun.cli.main import main
        if rank == 0:
            mark("crashed")
            sys.exit(1)
        await_mark("crashed.0")
        sys.exit(main(["inspect", "absent"]))
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(agent, "_GRACE_SECONDS", 60)
        assert launch(script(body)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: absent: ")
    assert Path("log/workerlog.1").read_text().count("starts") == 1


def test_nor_is_one_that_a_script_does_not_catch(script, capsys):
    assert launch(script("import forerun; forerun.LaunchSettings()")) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: COMMAND is required")
    assert Path("log/workerlog.0").read_text().count("starts") == 1


def test_a_scripts_usage_error_is_not_restarted(script, capsys):
    assert launch(script("import argparse; argparse.ArgumentParser().parse_args()"), "-x") == 2
    assert "unrecognized arguments: -x" in capsys.readouterr().err
    assert Path("log/workerlog.0").read_text().count("starts") == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py"], "absent.py: is no forerun command"),
        (["inspect", "--bogus"], "unknown setting 'bogus'"),
        (["--log_dir=worker.py", "worker.py"], "worker.py: file exists"),
    ],
)
def test_what_cannot_start_says_why(words, cause, script, capsys):
    script("")
    assert launch(*words) == (2 if "--bogus" in words else 1)
    assert capsys.readouterr().err.startswith(f"error: {cause}")


def test_a_frozen_worker_is_named_and_replaced(script, caplog):
    body = "if (rank, attempt) == (1, 0): os.kill(os.getpid(), signal.SIGSTOP)"
    assert launch("--peer_timeout_seconds=1", script(body)) == 0
    assert "rank 1 froze for 1 s; restart 1 of 3" in caplog.text


SAVING = """
    def save(number, frame):
        time.sleep(0.3 + 0.7 * rank)
        mark("saved", str(number))
        sys.exit(128 + number)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, save)
    mark("ready")
    if rank == 0:
        await_mark("ready.1")
        os.kill(os.getppid(), int(sys.argv[1]))
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_is_passed_on_and_workers_have_time_to_save(number, script):
    assert launch(script(SAVING), int(number)) == 128 + number
    assert [Path(f"saved.{rank}").read_text() for rank in (0, 1)] == [str(int(number))] * 2


def test_nothing_outlives_a_killed_launcher(script, start):
    body = "import subprocess; subprocess.Popen(['sleep', '60']); mark('ready'); time.sleep(60)"
    launcher = start("--nproc_per_node=2", script(body))
    wait_until(lambda: Path("ready.0").exists() and Path("ready.1").exists())
    family = launcher.children(recursive=True)
    assert [each.name() for each in family].count("sleep") == 2
    launcher.kill()
    wait_until(lambda: not any(map(is_running, family)), seconds=10)


def test_a_daemon_that_keeps_the_output_open_does_not_hold_up_the_end(script, capsys):
    body = """
        import subprocess
        mark("daemon", str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        print("x" * 200_000)
    """
    assert main(["launch", script(body)]) == 0
    psutil.Process(int(Path("daemon.0").read_text())).kill()
    assert capsys.readouterr().out == "x" * 200_000 + "\n"


def test_a_live_bar_reaches_the_terminal_and_not_the_log(script, start):
    body = r"""
        assert sys.stderr.isatty() == (rank == 0)
        print("\x1b[?25l10%\r\x1b[2K90%\r\x1b[2Kdone", file=sys.stderr)
    """
    terminal, inlet = os.openpty()
    launcher = start("--nproc_per_node=2", script(body), stderr=inlet)
    os.close(inlet)
    shown = b""
    with suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as screen:
        while chunk := screen.read(1024):
            shown += chunk
    assert launcher.wait() == 0
    assert b"10%\r\x1b[2K90%" in shown
    assert shown.endswith(b"\x1b[?25h")
    assert Path("log/workerlog.0").read_text().splitlines()[1:] == ["done"]


def test_a_job_on_one_node_needs_no_particular_port(script):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert launch("--started_port", taken.getsockname()[1], script("")) == 0


@pytest.mark.parametrize("body", ["def (", "import absent_module"])
def test_a_script_that_cannot_be_loaded_is_not_restarted(body, script):
    assert launch(script(body)) == 1
    assert Path("log/workerlog.0").read_text().count("starts") == 1
