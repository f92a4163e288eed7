"""How long this command has run, and how long its scheduler will let it."""

import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

START_VARIABLE = "FORERUN_STARTED_AT"  # A launcher tells its workers, by the monotonic clock.

_STARTED_AT: ContextVar[float] = ContextVar("started_at")
_SQUEUE_SECONDS = 10
_SLURM_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


@contextmanager
def timing_command() -> Iterator[None]:
    """Start the command's clock, unless a caller or this worker's launcher has started it."""
    started_at = command_start()
    with suppress(KeyError, ValueError):
        started_at = float(os.environ.pop(START_VARIABLE))
    token = _STARTED_AT.set(started_at)
    try:
        yield
    finally:
        _STARTED_AT.reset(token)


def command_start() -> float:
    """Return the reading of `time.monotonic`, which all the processes of a machine share."""
    return _STARTED_AT.get(time.monotonic())


def elapsed() -> float:
    return time.monotonic() - command_start()


def job_seconds_left() -> float | None:
    """Return the time until Slurm ends this job, or None if there is no such limit to be found.
    Slurm sets the variable from version 23.02 on."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    with suppress(KeyError, ValueError):
        # An end that has passed was put off after the job began.
        if (seconds := int(os.environ["SLURM_JOB_END_TIME"]) - time.time()) > 0:
            return seconds
    query = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %L"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    for line in answer.stdout.splitlines():  # The id of an array lists all of its jobs.
        listed, _, left = line.strip().partition(" ")
        if listed == job and (found := _SLURM_DURATION.fullmatch(left)):
            parts = zip(found.groups("0"), (86400, 3600, 60, 1), strict=True)
            return sum(int(count) * seconds for count, seconds in parts)
    return None
