import subprocess
import sys
import textwrap

import psutil
import pytest

PRELUDE = """\
import json, os, signal, sys, time
from pathlib import Path
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def mark(name, text=""):
    Path(f".{name}.{rank}").write_text(text)
    Path(f".{name}.{rank}").rename(f"{name}.{rank}")
def await_mark(name):
    while not Path(name).exists():
        time.sleep(0.01)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a worker's script into the test's folder, which becomes the current one."""
    monkeypatch.chdir(tmp_path)

    def write(body):
        (tmp_path / "worker.py").write_text(PRELUDE + textwrap.dedent(body))
        return "worker.py"

    return write


@pytest.fixture
def start():
    """Starts `forerun launch` as a process, which does not outlive the test."""
    started = []

    def launcher(*words, **options):
        command = [sys.executable, "-m", "forerun", "launch", *map(str, words)]
        started.append(psutil.Popen(command, **{"stderr": subprocess.PIPE, "text": True} | options))
        return started[-1]

    yield launcher
    for process in started:
        if process.poll() is None:
            process.kill()
            process.wait()
