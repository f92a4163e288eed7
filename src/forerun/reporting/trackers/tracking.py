"""A run's side of its trackers.

No client runs in the process that trains. So one that fails, crashes, hangs or takes seconds to
import costs a warning, and at most a short wait once all else is done.
"""

import importlib.util
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from forerun.files.errors import UserError
from forerun.reporting.trackers.clients import TRACKERS
from forerun.reporting.trackers.follower import SECONDS_TO_OUTLIVE_THE_RUN
from forerun.training.attempt_log import AttemptStatus
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

SECONDS_TO_FINISH = 15.0
_FOLLOWER = sys.executable, "-P", "-m", "forerun.reporting.trackers.follower"
_LONGEST_CAUSE = 300


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if importlib.util.find_spec(module := TRACKERS[name].module) is None:
            remedy = f"in forerun's folder, run: pip install '.[{name}]'"
            raise UserError(f"--report_to {name} needs {module}, which is not installed; {remedy}")


class Tracking:
    def __init__(self, run: RunFolder, names: Iterable[str]) -> None:
        self._followers: list[_Follower] = []
        for name in dict.fromkeys(names):
            try:
                self._followers.append(_Follower(name, run))
            except OSError as error:
                logger.warning("%s could not be started, and the run goes on: %s", name, error)

    def finish(self, ending: AttemptStatus, *, waits: bool = True) -> None:
        for follower in self._followers:
            follower.send_ending(ending)
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for follower in self._followers if waits else ():
            follower.wait(deadline - time.monotonic())


class _Follower:
    def __init__(self, name: str, run: RunFolder) -> None:
        self._name, self._log = name, run.trackers / f"{name}.log"
        start = "resumes" if run.newest_checkpoint() else "begins"
        run.trackers.mkdir(exist_ok=True)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*_FOLLOWER, name, run.path, start],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the run, which then tells its followers
            )
        self._relay = threading.Thread(target=self._pass_on_messages, name=name, daemon=True)
        self._relay.start()

    def send_ending(self, ending: AttemptStatus) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            pipe.write(f"{ending}\n".encode())

    def wait(self, seconds: float) -> None:
        self._relay.join(max(seconds, 0))
        if self._relay.is_alive():
            logger.warning(
                "%s has not taken everything yet; it gets up to %d s in the background. See %s",
                self._name,
                SECONDS_TO_OUTLIVE_THE_RUN,
                self._log,
            )

    def _pass_on_messages(self) -> None:
        assert self._process.stdout
        cause = ""
        with self._process.stdout as lines:
            for line in (each.decode().strip() for each in lines):
                if line.startswith("error: "):
                    cause = line.removeprefix("error: ")[:_LONGEST_CAUSE]
                    break
                logger.info("Reporting to %s: %s", self._name, line)
        if not cause and (status := self._process.wait()):
            cause = f"exit status {status}"
        if cause:
            logger.warning(
                "%s failed, which does the run no harm: %s. See %s", self._name, cause, self._log
            )
