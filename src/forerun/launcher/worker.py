"""One worker process, from its start to the reason for its end."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO

import psutil

from forerun.cluster.machine import STOP_SIGNALS
from forerun.launcher.exits import ExitReason, read_report, report_variables
from forerun.launcher.output import Relay

# Leaves a shell in the worker's process group, which kills the group when its input closes. That
# happens however the launcher ends, and unlike PR_SET_PDEATHSIG it reaches grandchildren.
_GUARD = "trap '' HUP INT TERM USR1; exec 3<&0; { read -r _ <&3; kill -s KILL 0; } >&- 2>&- &"
_STATUSES_OF_A_WRONG_COMMAND = 2, 126, 127
_CANNOT_START = re.compile(r"^(Syntax|Indentation|Tab|Import|ModuleNotFound)Error: .*\s*\Z", re.M)
# How the traceback of a script ends when a call to forerun has refused its input.
_UNCAUGHT_USER_ERROR = re.compile(r"forerun\.[\w.]+\.(?:User|Cluster)Error: (.+)\Z")


class OutputStreams(NamedTuple):
    stdout: TextIO | None = None
    stderr: TextIO | None = None


class WorkerProcess:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        rank: int,
        log_file: Path,
        report_file: Path,
        echo: OutputStreams,
        on_ending: Callable[[ExitReason], None],
    ) -> None:
        self._rank, self._log_file, self._report_file = rank, log_file, report_file
        self._on_ending = on_ending
        self._was_killed = False
        self._frozen_checks = 0
        report_file.unlink(missing_ok=True)
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup, ExitStack() as inlets:
            self._log = cleanup.enter_context(log_file.open("a", encoding="utf-8"))
            self._note(f"rank {rank} starts")
            self._stdout, self._stderr = (Relay(self._log, stream) for stream in echo)
            inlets.callback(os.close, self._stdout.inlet)
            inlets.callback(os.close, self._stderr.inlet)
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0
            )
            self._group = cleanup.enter_context(guard).pid
            guard.wait()
            self._process = subprocess.Popen(
                command,
                env={**environment, **report_variables(report_file)},
                stdin=subprocess.DEVNULL,
                stdout=self._stdout.inlet,
                stderr=self._stderr.inlet,
                process_group=self._group,
            )
            self._cleanup = cleanup.pop_all()
        self.pid = self._process.pid
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def has_ended(self) -> bool:
        return not self._watcher.is_alive()

    def send_signal(self, number: int) -> None:
        """To the worker alone: its helpers must live while it saves."""
        self._process.send_signal(number)

    def kill(self) -> None:
        self._was_killed = True
        self._process.kill()

    def join(self, seconds: float) -> None:
        self._watcher.join(seconds)

    def check_frozen(self, seconds_between_checks: float, limit_seconds: float) -> None:
        """A suspended worker would keep a script that sets no timeout waiting for ever."""
        try:
            is_frozen = psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return
        self._frozen_checks = self._frozen_checks + 1 if is_frozen else 0
        if self._frozen_checks * seconds_between_checks > limit_seconds and not self._was_killed:
            self._on_ending(ExitReason("death", f"rank {self._rank} froze for {limit_seconds:g} s"))
            self.kill()

    def _watch(self) -> None:
        status = self._process.wait()
        with suppress(OSError), self._cleanup:
            with suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
            self._stdout.finish(succeeded=True)
            if ending := self._ending(status, self._stderr.finish(succeeded=status == 0)):
                self._on_ending(ending)
                self._note(ending.message)

    def _ending(self, status: int, last_words: str) -> ExitReason | None:
        was_killed = self._was_killed and status == -signal.SIGKILL
        report = read_report(self._report_file)
        if report and (status == report.status or status < 0):
            return report
        if status == 0 or was_killed:
            return None
        rank, log = f"rank {self._rank}", f"(its log is {self._log_file})"
        if status < 0:
            message = f"{rank} was killed by {_name(-status)} {log}"
            return ExitReason("death", message, details=last_words)
        if status - 128 in STOP_SIGNALS:
            return replace(ExitReason.by_signal(status - 128), kind="stopped")
        if refusal := _UNCAUGHT_USER_ERROR.search(last_words):
            return ExitReason("user_error", refusal[1], status)
        message = f"{rank} exited with status {status} {log}"
        is_wrong = status in _STATUSES_OF_A_WRONG_COMMAND or _CANNOT_START.search(last_words)
        return ExitReason("user_error" if is_wrong else "crash", message, status, last_words)

    def _note(self, text: str) -> None:
        print(f"[{time.strftime('%F %T')}] {text}", file=self._log, flush=True)


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
