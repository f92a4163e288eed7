"""The process that reads a run's logs as they grow, and hands them to one tracker.

It is told the run's ending as a line on its input, whose end means that the run was killed. Each
line of its output is a message for the run's user. All else that is printed goes to a log.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import cast

from forerun.files.atomic import write_json
from forerun.files.lock import write_lock
from forerun.files.structured import read_json, read_versioned_json
from forerun.reporting.trackers.clients import TRACKERS, Client, TrackedRun
from forerun.settings.blocks import leaves
from forerun.training.attempt_log import AttemptStatus
from forerun.training.logs import Figures, GrowingLog, numbers_in
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

SECONDS_TO_OUTLIVE_THE_RUN = 120
_SECONDS_BETWEEN_READINGS = 1.0
_LINES_AT_ONCE = 200


class SyncState:
    """The tracker's name for the run, and the last step that it has of each log. So a step that
    is done again after a crash is not sent twice, and a tracker that joins late gets them all."""

    def __init__(self, path: Path, *, resumes: bool) -> None:
        stored = read_versioned_json(path, FORMAT_VERSION) if resumes and path.exists() else {}
        self._path = path
        self.id: str | None = stored.get("id")
        self.steps: dict[str, float] = stored.get("steps", {})

    def save(self) -> None:
        write_json(
            self._path, {"format_version": FORMAT_VERSION, "id": self.id, "steps": self.steps}
        )


def follow(
    name: str,
    run: RunFolder,
    resumes: bool,
    ending: Future[AttemptStatus],
    notify: Callable[[str], None],
) -> None:
    state = SyncState(run.trackers / f"{name}.json", resumes=resumes)
    settings = dict(leaves((run.read_manifest() or {})["settings"]))
    tracked = TrackedRun(run.path.resolve().name, settings, run.trackers, state.id)
    client = TRACKERS[name].connect(tracked)
    state.id = client.id
    state.save()
    notify(client.address)
    logs = {"train": GrowingLog(run.metrics_file), "eval": GrowingLog(run.evaluations_file)}
    is_over = False
    while not is_over:
        is_over = bool(wait([ending], _SECONDS_BETWEEN_READINGS).done)
        for group, log in logs.items():
            _send(group, iter(log), client, state)
    if ending.result() == "finished":
        summary = read_json(run.summary_file) | {"format_version": None}
        client.log([_prefixed("summary", numbers_in(summary))])
    client.close(ending.result())


def _send(group: str, lines: Iterator[Figures], client: Client, state: SyncState) -> None:
    new = (line for line in lines if line["step"] > state.steps.get(group, -1))
    while batch := list(islice(new, _LINES_AT_ONCE)):
        client.log([_prefixed(group, line) for line in batch])
        state.steps[group] = batch[-1]["step"]
        state.save()


def _prefixed(group: str, line: Figures) -> Figures:
    return {key if key == "step" else f"{group}/{key}": value for key, value in line.items()}


def _listen(ending: Future[AttemptStatus]) -> None:
    """Wait for the run's ending, and later exit, so that a client that hangs cannot linger."""
    ending.set_result(cast(AttemptStatus, os.read(0, 64).decode().strip() or "failed"))
    time.sleep(SECONDS_TO_OUTLIVE_THE_RUN)
    os._exit(1)


def main(name: str, folder: str, start: str) -> None:
    messages, run = os.dup(1), RunFolder(Path(folder))
    os.dup2(2, 1)

    def notify(message: str) -> None:
        with suppress(OSError):  # the run may be gone
            os.write(messages, " ".join(message.split()).encode(errors="replace") + b"\n")

    ending: Future[AttemptStatus] = Future()
    threading.Thread(target=_listen, args=[ending], daemon=True).start()
    try:
        with write_lock(run.trackers / name):  # An earlier attempt's process may still be sending.
            follow(name, run, start == "resumes", ending, notify)
    except Exception as error:
        notify(f"error: {type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
