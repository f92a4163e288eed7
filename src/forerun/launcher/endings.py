"""The ways in which an attempt ends early, and which of several is the cause."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from forerun.files.errors import PeerFailure, UserError

Kind = Literal[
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


class Status(IntEnum):
    """What a command exits with, unless a signal stopped it. The high ones are sysexits.h's."""

    SUCCESS = 0
    BAD_INPUT = 1
    WRONG_USAGE = 2
    CRASH = 70
    LOST_PEER = 75  # the same command may well succeed


class WorkerFailure(UserError):
    """A launched job failed. `exit_status` is that of the worker at fault."""

    exit_status: int = Status.BAD_INPUT


class LostWorker(WorkerFailure, PeerFailure):
    """It failed through no error of the user's."""


class Stopped(KeyboardInterrupt):
    """A launched job was stopped by a signal."""

    signal_number: int = signal.SIGINT
    is_repeat = False


@dataclass(frozen=True)
class Ending:
    kind: Kind
    message: str
    status: int = Status.LOST_PEER  # for the launcher to exit with
    details: str = ""  # the worker's last words

    @classmethod
    def by_signal(cls, number: int) -> "Ending":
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
    return Status.LOST_PEER if isinstance(error, PeerFailure) else Status.BAD_INPUT


def cause_among(endings: Sequence[Ending]) -> Ending:
    """One worker's end brings on the others', and the news may come in any order."""

    def first(*kinds: Kind) -> Ending | None:
        return next((ending for ending in endings if ending.kind in kinds), None)

    if user_error := first("user_error"):
        return user_error
    if endings[0].kind == "regroup" and not first("signal"):
        return endings[0]  # the workers stopped because they were told to
    return first("stopped") or first("signal") or first("death", "crash", "lost") or endings[0]
