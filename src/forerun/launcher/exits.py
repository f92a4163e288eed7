"""How a command or a worker ends: exit statuses, exit reasons, and the signals that stop it.

An exit status cannot say why a forerun command failed, so the command also writes a report, which
its launcher reads.
"""

import hashlib
import json
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal

from forerun.cluster.machine import REPORT_FILE_VARIABLE, STOP_SIGNALS, has_launcher
from forerun.files.errors import PeerFailure, UserError

_LAUNCHER_PID_VARIABLE = "FORERUN_LAUNCHER_PID"
# These name a process's rank and its job's size, and tell this start of the job from any other.
_JOB_VARIABLES = (
    ("RANK", "WORLD_SIZE", "TORCHELASTIC_ERROR_FILE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_SRUN_COMM_PORT"),
)

ExitKind = Literal[
    "user_error",  # A restart would not help.
    "signal",  # A launcher was asked to stop.
    "stopped",  # A worker was asked to stop, and has left in good order.
    "death",  # A worker was killed, or froze.
    "crash",  # A worker exited with a failure.
    "lost",  # A launcher is gone.
    "peer_failure",  # A worker gave up on another.
    "absent",  # A launcher never came.
    "regroup",  # A node joins or leaves an elastic job.
]


class ExitStatus(IntEnum):
    """What a command exits with, unless a signal stopped it. The high ones are sysexits.h's."""

    SUCCESS = 0
    BAD_INPUT = 1
    WRONG_USAGE = 2
    CRASH = 70
    LOST_PEER = 75  # The same command may well succeed.


class WorkerFailure(UserError):
    """A launched job failed. `exit_status` is that of the worker at fault."""

    exit_status: int = ExitStatus.BAD_INPUT


class LostWorker(WorkerFailure, PeerFailure):
    """A launched job failed through no error of the user's."""


class Stopped(KeyboardInterrupt):
    """A launched job was stopped by a signal."""

    signal_number: int = signal.SIGINT
    is_repeat = False


@dataclass(frozen=True)
class ExitReason:
    kind: ExitKind
    message: str
    status: int = ExitStatus.LOST_PEER  # The launcher exits with it.
    details: str = ""  # These are the last lines of the worker's output.

    @classmethod
    def by_signal(cls, number: int) -> "ExitReason":
        return cls("signal", f"Stopped by {signal.Signals(number).name}.", 128 + number)

    @property
    def is_stop(self) -> bool:
        return self.kind in ("signal", "stopped")

    @property
    def is_worth_a_restart(self) -> bool:
        return self.kind in ("death", "crash", "lost", "peer_failure")

    def describe(self, outcome: str = "") -> str:
        headline = "; ".join(filter(None, (self.message, outcome)))
        return f"{headline}\n{self.details}".rstrip()

    def as_exception(self, outcome: str = "", *, is_repeat: bool = False) -> BaseException:
        error: Stopped | WorkerFailure
        if self.is_stop:
            error = Stopped(self.message)
            error.signal_number = self.status - 128
        else:
            error_class = WorkerFailure if self.kind == "user_error" else LostWorker
            error = error_class(self.describe(outcome))
            error.exit_status = self.status
        error.is_repeat = is_repeat
        return error


def status_of(error: UserError) -> int:
    if isinstance(error, WorkerFailure):
        return error.exit_status
    return ExitStatus.LOST_PEER if isinstance(error, PeerFailure) else ExitStatus.BAD_INPUT


def root_cause(reasons: Sequence[ExitReason]) -> ExitReason:
    """One worker's exit brings on the others', and their reports may come in any order."""

    def first(*kinds: ExitKind) -> ExitReason | None:
        return next((reason for reason in reasons if reason.kind in kinds), None)

    if user_error := first("user_error"):
        return user_error
    if reasons[0].kind == "regroup" and not first("signal"):
        return reasons[0]  # The workers stopped because they were told to.
    return first("stopped") or first("signal") or first("death", "crash", "lost") or reasons[0]


def report_variables(path: Path) -> dict[str, str]:
    return {REPORT_FILE_VARIABLE: str(path), _LAUNCHER_PID_VARIABLE: str(os.getpid())}


def report_to_launcher(error: UserError | KeyboardInterrupt, message: str, status: int) -> bool:
    """Return whether the launcher will show the message. With a script between the two it may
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


def is_first_on_node(message: str) -> bool:
    """Tell whether no other rank of this job has shown `message` on this node. An error may come
    before the ranks have met, so the first leaves its rank in a link in the temporary folder."""
    names = next((each for each in _JOB_VARIABLES if all(map(os.environ.get, each))), None)
    if not names or has_launcher():
        return True
    rank, size, start = (os.environ[name] for name in names)
    if size == "1":
        return True
    if names[0] == "RANK":  # The file is ATTEMPT/LOCAL_RANK/error.json.
        start = str(Path(start).parent.parent)
    slurm_step = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    digest = hashlib.sha256(json.dumps([start, slurm_step, message]).encode()).hexdigest()
    with suppress(OSError):  # Every rank then shows it.
        link = Path(tempfile.gettempdir(), f"forerun-error-{digest[:16]}")
        with suppress(FileExistsError):
            link.symlink_to(rank)
        return link.readlink().name == rank
    return True


def read_report(path: Path) -> ExitReason | None:
    try:
        return ExitReason(**json.loads(path.read_text()))
    except (OSError, ValueError):
        return None  # There is none, or its writer was killed.


@contextmanager
def collected_signals(*, interrupt: bool = False) -> Iterator[list[int]]:
    """Yield a list that gains each stop signal as it arrives. With `interrupt` each also acts as
    Ctrl-C does, so that child processes end and staged files are cleared away."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if interrupt:
            raise KeyboardInterrupt(f"Stopped by {signal.Signals(number).name}.")

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, handle))
        yield received
