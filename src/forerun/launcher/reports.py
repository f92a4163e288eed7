"""How a forerun command tells its launcher why it failed, which an exit status cannot."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from forerun.files.errors import PeerFailure, UserError
from forerun.launcher.endings import Ending, Kind

_FILE, _LAUNCHER = "FORERUN_REPORT_FILE", "FORERUN_LAUNCHER_PID"


def report_variables(path: Path) -> dict[str, str]:
    return {_FILE: str(path), _LAUNCHER: str(os.getpid())}


def has_launcher() -> bool:
    return _FILE in os.environ


def report(error: UserError | KeyboardInterrupt, message: str, status: int) -> bool:
    """Returns whether the launcher will show the message. With a script between the two it may
    not, since the script can carry on."""
    if not (path := os.environ.get(_FILE)):
        return False
    kind: Kind = "stopped"
    if isinstance(error, UserError):
        kind = "peer_failure" if isinstance(error, PeerFailure) else "user_error"
    try:
        Path(path).write_text(json.dumps(asdict(Ending(kind, message, status))))
    except OSError:
        return False
    return os.environ.get(_LAUNCHER) == str(os.getppid())


def read_report(path: Path) -> Ending | None:
    try:
        return Ending(**json.loads(path.read_text()))
    except (OSError, ValueError):
        return None  # there is none, or its writer was killed
