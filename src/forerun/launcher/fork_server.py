"""Warm restarts. Nearly all of a worker's start-up is imports, so one process on each node does
them ahead of time and forks the workers of every later attempt.

multiprocessing's fork server would run the main script of a Python caller again, and its processes
would not be the launcher's children.
"""

import ctypes
import importlib
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, TextIO

from forerun.launcher.process_group import guarded_process_group

_PR_SET_CHILD_SUBREAPER = 36
_ANSWER_SECONDS = 120.0  # A server that is still importing is worth waiting for.


class ForkedProcess:
    """A worker from the server, with those methods of `Popen` that the launcher calls."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def wait(self) -> int:
        self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def send_signal(self, number: int) -> None:
        if self._status is None:  # Afterwards the pid may be another process's.
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """The launcher's end. `arguments` are those of `forerun`, and `environment` has the variables
    that libraries read as they are imported. It needs Linux."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.environment = environment
        ours, theirs = socket.socketpair()
        with ExitStack() as cleanup, theirs:
            self._connection = cleanup.enter_context(Connection(ours.detach()))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                # Asking CUDA's driver whether there is a GPU would leave it unusable after a fork.
                env={**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=cleanup.enter_context(guarded_process_group()),
            )
            self._cleanup = cleanup.pop_all()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(
        self, environment: Mapping[str, str], stdout: int, stderr: int, process_group: int
    ) -> ForkedProcess | None:
        """Start a worker as a child of this process. Return None if the server cannot."""
        request = {"environment": environment, "process_group": process_group}
        try:
            with _adopting_orphans():
                self._connection.send_bytes(json.dumps(request).encode())
                for descriptor in (stdout, stderr):
                    send_handle(self._connection, descriptor, self._process.pid)
                if self._connection.poll(_ANSWER_SECONDS):
                    return ForkedProcess(int(self._connection.recv_bytes()))
        except (OSError, EOFError, ValueError):
            pass
        self.close()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._cleanup.close()


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Within the block, a descendant whose parent exits becomes a child of this process."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt processes")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(connection: Connection) -> tuple[dict[str, Any], list[int]]:
    """Answer requests. This returns only in a new worker, with its request and output streams."""
    while True:
        request = json.loads(connection.recv_bytes())
        streams = [recv_handle(connection), recv_handle(connection)]
        read_pid, write_pid = os.pipe()
        if (middle := os.fork()) == 0:
            # This process exits at once, which hands its child to the launcher.
            if (worker := os.fork()) == 0:
                os.close(read_pid)
                os.close(write_pid)
                return request, streams
            os.setpgid(worker, request["process_group"])
            os.write(write_pid, b"%d" % worker)
            os._exit(0)
        os.close(write_pid)
        os.waitpid(middle, 0)
        connection.send_bytes(os.read(read_pid, 32))
        for descriptor in (read_pid, *streams):
            os.close(descriptor)


def _reopened(stream: TextIO) -> TextIO:
    """Python remembers what kind of file a stream was opened on, such as whether it can seek."""
    file = io.FileIO(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(file, stream.encoding, stream.errors, write_through=True)


def _main() -> None:
    importlib.import_module("forerun.commands.train").warm_up()
    with Connection(os.dup(sys.stdin.fileno())) as connection:
        request, streams = _serve(connection)
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout, sys.stderr = map(_reopened, (sys.stdout, sys.stderr))
    os.environ.clear()
    os.environ.update(request["environment"])
    with suppress(OSError):  # `top` and `ps` would otherwise show nothing but the server.
        Path("/proc/self/comm").write_text(f"forerun:{os.environ['RANK']}")
    runpy.run_module("forerun", run_name="__main__")


if __name__ == "__main__":
    _main()
