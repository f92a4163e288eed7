"""The ways in which an attempt ends early, and which of several is the cause."""

import json
import os
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal

from forerun.cluster.machine import REPORT_FILE_VARIABLE
from forerun.files.errors import PeerFailure, UserError

ExitKind = Literal[
    "user_error",  # starting again would not help
    "signal",  # a launcher was asked to stop
    "stopped",  # a worker was, and has left in good order
    "death",  # a worker was killed, or froze
    "crash",  # a worker exited with a failure
    "lost",  # a launcher is gone
    "peer_failure",  # a worker gave up on another
    "absent",  # a launcher never came
    "regroup",  # a node joins or leaves an elastic job
]


class ExitStatus(IntEnum):
    """What a command exits with, unless a signal stopped it. The high ones are sysexits.h's."""

    SUCCESS = 0
    BAD_INPUT = 1
    WRONG_USAGE = 2
    CRASH = 70
    LOST_PEER = 75  # the same command may well succeed


class WorkerFailure(UserError):
    """A launched job failed. `exit_status` is that of the worker at fault."""

    exit_status: int = ExitStatus.BAD_INPUT


class LostWorker(WorkerFailure, PeerFailure):
    """It failed through no error of the user's."""


class Stopped(KeyboardInterrupt):
    """A launched job was stopped by a signal."""

    signal_number: int = signal.SIGINT
    is_repeat = False


@dataclass(frozen=True)
class ExitReason:
    kind: ExitKind
    message: str
    status: int = ExitStatus.LOST_PEER  # for the launcher to exit with
    details: str = ""  # the worker's last words

    @classmethod
    def by_signal(cls, number: int) -> "ExitReason":
        return cls("signal", f"Stopped by {signal.Signals(number).name}.", 128 + number)

    @property
    def is_stop(self) -> bool:
        return self.kind in ("signal", "stopped")

    @property
    def is_worth_a_restart(self) -> bool:
        return self.kind in ("death", "crash", "lost", "peer_failure")

    def told(self, outcome: str = "") -> str:
        headline = "; ".join(filter(None, (self.message, outcome)))
        return f"{headline}\n{self.details}".rstrip()

    def as_exception(self, outcome: str = "", *, is_repeat: bool = False) -> BaseException:
        error: Stopped | WorkerFailure
        if self.is_stop:
            error = Stopped(self.message)
            error.signal_number = self.status - 128
        else:
            error = (WorkerFailure if self.kind == "user_error" else LostWorker)(self.told(outcome))
            error.exit_status = self.status
        error.is_repeat = is_repeat
        return error


def status_of(error: UserError) -> int:
    if isinstance(error, WorkerFailure):
        return error.exit_status
    return ExitStatus.LOST_PEER if isinstance(error, PeerFailure) else ExitStatus.BAD_INPUT


def root_cause(endings: Sequence[ExitReason]) -> ExitReason:
    """One worker's end brings on the others', and the news may come in any order."""

    def first(*kinds: ExitKind) -> ExitReason | None:
        return next((ending for ending in endings if ending.kind in kinds), None)

    if user_error := first("user_error"):
        return user_error
    if endings[0].kind == "regroup" and not first("signal"):
        return endings[0]  # the workers stopped because they were told to
    return first("stopped") or first("signal") or first("death", "crash", "lost") or endings[0]


_LAUNCHER_PID_VARIABLE = "FORERUN_LAUNCHER_PID"


def report_variables(path: Path) -> dict[str, str]:
    return {REPORT_FILE_VARIABLE: str(path), _LAUNCHER_PID_VARIABLE: str(os.getpid())}


def report_to_launcher(error: UserError | KeyboardInterrupt, message: str, status: int) -> bool:
    """Returns whether the launcher will show the message. With a script between the two it may
    not, since the script can carry on."""
    if not (path := os.environ.get(REPORT_FILE_VARIABLE)):
        return False
    kind: ExitKind = "stopped"
    if isinstance(error, UserError):
        kind = "peer_failure" if isinstance(error, PeerFailure) else "user_error"
    try:
        Path(path).write_text(json.dumps(asdict(ExitReason(kind, message, status))))
    except OSError:
        return False
    return os.environ.get(_LAUNCHER_PID_VARIABLE) == str(os.getppid())


def read_report(path: Path) -> ExitReason | None:
    try:
        return ExitReason(**json.loads(path.read_text()))
    except (OSError, ValueError):
        return None  # there is none, or its writer was killed
