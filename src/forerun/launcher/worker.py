"""One worker process: its start, the relay of its output, and the reason for its exit."""

import codecs
import os
import re
import selectors
import signal
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO

import psutil

from forerun.cluster.machine import STOP_SIGNALS
from forerun.launcher.exits import ExitReason, read_report, report_variables
from forerun.launcher.fork_server import ForkServer
from forerun.launcher.process_group import guarded_process_group

_STATUSES_OF_A_WRONG_COMMAND = 2, 126, 127
_CANNOT_START = re.compile(r"^(Syntax|Indentation|Tab|Import|ModuleNotFound)Error: .*\s*\Z", re.M)
# The traceback of a script ends like this when a call to forerun has refused its input.
_UNCAUGHT_USER_ERROR = re.compile(r"forerun\.[\w.]+\.(?:User|Cluster)Error: (.+)\Z")

_KEPT_CHARACTERS = 1 << 16
_LAST_LINES = 40
_HOLD_SECONDS = 5.0
_READS_AFTER_THE_END = 64
_TRACEBACK = re.compile(r"^.*Traceback \(most recent call last\)", re.MULTILINE)
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HIDE_CURSOR, _SHOW_CURSOR, _ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\r\x1b[2K"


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
        on_exit: Callable[[ExitReason], None],
        fork_server: ForkServer | None = None,
    ) -> None:
        self._rank, self._log_file, self._report_file = rank, log_file, report_file
        self._on_exit = on_exit
        self._was_killed = False
        self._frozen_checks = 0
        report_file.unlink(missing_ok=True)
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup, ExitStack() as write_fds:
            self._log = cleanup.enter_context(log_file.open("a", encoding="utf-8"))
            self._log_event(f"rank {rank} starts")
            self._stdout = _Relay(self._log, echo.stdout)
            self._stderr = _Relay(self._log, echo.stderr)
            write_fds.callback(os.close, self._stdout.write_fd)
            write_fds.callback(os.close, self._stderr.write_fd)
            self._group = cleanup.enter_context(guarded_process_group())
            environment = {**environment, **report_variables(report_file)}
            stdout, stderr = self._stdout.write_fd, self._stderr.write_fd
            forked = fork_server and fork_server.fork(environment, stdout, stderr, self._group)
            self._process = forked or subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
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
        """Signal the worker alone, because its child processes must live while it saves."""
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
            self._on_exit(ExitReason("death", f"rank {self._rank} froze for {limit_seconds:g} s"))
            self.kill()

    def _watch(self) -> None:
        status = self._process.wait()
        with suppress(OSError), self._cleanup:
            with suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
            self._stdout.finish(succeeded=True)
            if reason := self._exit_reason(status, self._stderr.finish(succeeded=status == 0)):
                self._on_exit(reason)
                self._log_event(reason.message)

    def _exit_reason(self, status: int, stderr_tail: str) -> ExitReason | None:
        was_killed = self._was_killed and status == -signal.SIGKILL
        report = read_report(self._report_file)
        if report and (status == report.status or status < 0):
            return report
        if status == 0 or was_killed:
            return None
        rank, log = f"rank {self._rank}", f"(its log is {self._log_file})"
        if status < 0:
            message = f"{rank} was killed by {_signal_name(-status)} {log}"
            return ExitReason("death", message, details=stderr_tail)
        if status - 128 in STOP_SIGNALS:
            return replace(ExitReason.by_signal(status - 128), kind="stopped")
        if refusal := _UNCAUGHT_USER_ERROR.search(stderr_tail):
            return ExitReason("user_error", refusal[1], status)
        message = f"{rank} exited with status {status} {log}"
        is_wrong = status in _STATUSES_OF_A_WRONG_COMMAND or _CANNOT_START.search(stderr_tail)
        return ExitReason("user_error" if is_wrong else "crash", message, status, stderr_tail)

    def _log_event(self, text: str) -> None:
        print(f"[{time.strftime('%F %T')}] {text}", file=self._log, flush=True)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


class _Relay:
    """Relays one stream. The worker writes to `write_fd`, which is a terminal if `echo` is one.

    A traceback is held back for a moment: it is often the result of another worker's failure,
    which must be shown first.
    """

    def __init__(self, log: TextIO, echo: TextIO | None) -> None:
        self._log, self._echo = log, echo
        self._terminal = echo.fileno() if echo and echo.isatty() else None
        self._read_fd, self.write_fd = os.pipe() if self._terminal is None else os.openpty()
        if self._terminal is not None:
            tty.setraw(self.write_fd)
            self._sync_window_size()
        self._line = self._unshown = ""
        self._held_until: float | None = None
        self._hides_cursor = self._has_ended = False
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def finish(self, *, succeeded: bool) -> str:
        """Drain the stream of a worker that has ended, and return the last lines not yet shown."""
        self._has_ended = True
        self._thread.join()
        if self._hides_cursor:
            self._show(_ERASE_LINE + _SHOW_CURSOR)
        if succeeded:
            self._release()
        return "\n".join(_strip_terminal_codes(self._unshown).splitlines()[-_LAST_LINES:])

    def _relay(self) -> None:
        with suppress(OSError):  # A terminal raises it once no writer is left.
            for text in codecs.iterdecode(self._chunks(), "utf-8", "replace"):
                self._write_log(text)
                self._echo_or_hold(text)
        self._write_log("\n" if _strip_terminal_codes(self._line) else "")
        os.close(self._read_fd)

    def _chunks(self) -> Iterator[bytes]:
        """Read until the worker ends, since a daemon that it left may keep the stream open."""
        reads_left = _READS_AFTER_THE_END
        with selectors.DefaultSelector() as selector:
            selector.register(self._read_fd, selectors.EVENT_READ)
            while reads_left:
                if self._held_until and time.monotonic() > self._held_until:
                    self._release()
                had_ended = self._has_ended
                is_ready = selector.select(timeout=0.2)
                if chunk := os.read(self._read_fd, 1 << 16) if is_ready else b"":
                    if had_ended:
                        reads_left -= 1
                    yield chunk
                elif is_ready or had_ended:
                    return

    def _write_log(self, text: str) -> None:
        """Log whole lines, without the frames of a progress bar that were drawn over."""
        lines, newline, rest = (self._line + text).rpartition("\n")
        self._line = rest[rest.rfind("\r", 0, -1) + 1 :]
        if len(self._line) > _KEPT_CHARACTERS:
            lines, newline, self._line = lines + newline + self._line, "", ""
        with suppress(OSError, ValueError):  # A full disk is for the worker to report.
            self._log.write(_strip_terminal_codes(lines + newline))
            self._log.flush()

    def _echo_or_hold(self, text: str) -> None:
        if self._echo and not self._held_until:
            found = _TRACEBACK.search(text)
            shown = found.start() if found else len(text)
            self._show(text[:shown])
            text = text[shown:]
            self._held_until = time.monotonic() + _HOLD_SECONDS if found else None
        self._unshown += text
        if len(self._unshown) > _KEPT_CHARACTERS:
            self._release()
            self._unshown = self._unshown[-_KEPT_CHARACTERS:]

    def _release(self) -> None:
        if self._held_until:
            self._show(self._unshown)
            self._unshown, self._held_until = "", None

    def _show(self, text: str) -> None:
        assert self._echo
        if _HIDE_CURSOR in text or _SHOW_CURSOR in text:
            self._hides_cursor = text.rfind(_HIDE_CURSOR) > text.rfind(_SHOW_CURSOR)
        with suppress(OSError, ValueError):  # A lost terminal must not end a run.
            self._echo.write(text)
            self._echo.flush()
        self._sync_window_size()

    def _sync_window_size(self) -> None:
        if self._terminal is not None:
            with suppress(termios.error):
                termios.tcsetwinsize(self._read_fd, termios.tcgetwinsize(self._terminal))


def _strip_terminal_codes(text: str) -> str:
    lines = _ESCAPE.sub("", text).split("\n")
    return "\n".join(line.removesuffix("\r").rpartition("\r")[2] for line in lines)
