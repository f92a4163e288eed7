"""`forerun launch`, which runs a command on every rank of a job."""

import io
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from forerun.cluster import machine
from forerun.cluster.description import Cluster, ClusterError
from forerun.cluster.discovery import discover, show_warnings
from forerun.cluster.machine import has_launcher
from forerun.console.messages import show_messages
from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.settings.base import declarations
from forerun.settings.cluster import ClusterSettings, DiscoverySettings, LaunchSettings
from forerun.settings.functions import Functions

logger = logging.getLogger(__name__)

_FORERUN = sys.executable, "-P", "-m", "forerun"
_DEVICE_COMMANDS = "train", "finetune", "dlrm", "profile", "doctor"
_MULTI_RANK_COMMANDS = *_DEVICE_COMMANDS, "cluster"


def launch(settings: LaunchSettings, stdout: TextIO | None = None) -> dict[str, Any]:
    """Run `settings.command` on this node's ranks until it has succeeded on every node.

    The first worker's output goes to `stdout`, by default this process's. Returns `world_size`,
    `nnodes`, `node_rank`, `restarts` and `log_dir`. A failure raises `UserError`, and a stop by
    a signal raises `KeyboardInterrupt` with a `signal_number`.
    """
    show_messages()
    settings = _with_flags_passed_on(settings)
    command = _resolve(settings.command)
    devices = range(machine.visible_gpus()) if settings.device_ids is None else settings.device_ids
    cluster = discover(settings, default_processes=len(devices) or 1)
    if cluster.is_worker:
        raise ClusterError(
            "conflict",
            "RANK and LOCAL_RANK are set, so a launcher has already started this process; "
            "give it the command without `forerun launch`",
        )
    _refuse_single_rank_command(settings.command, cluster)
    show_warnings(cluster)
    stdout = None if cluster.is_follower else stdout or sys.stdout
    return _run(command, cluster, settings, settings.log_dir or Path("log"), devices, stdout)


def _with_flags_passed_on(settings: LaunchSettings) -> LaunchSettings:
    """A command of forerun's has to know the launcher's timeout and GPUs."""
    match settings.command:
        case ["forerun", name, *flags] if name in _DEVICE_COMMANDS:
            if timeout := settings.given.get("peer_timeout_seconds"):
                flags.append(f"--peer_timeout_seconds={timeout}")
            has_device_ids = any(
                flag.replace("-", "_").startswith("__device_ids") for flag in flags
            )
            if settings.device_ids and not has_device_ids:
                flags.append(f"--device_ids={','.join(map(str, settings.device_ids))}")
            return settings.replace(command=("forerun", name, *flags))
    return settings


def _refuse_single_rank_command(command: Sequence[str], cluster: Cluster) -> None:
    """Every rank would do all of the work, and write to the same files."""
    match command:
        case ["forerun", name, *_] if name not in _MULTI_RANK_COMMANDS and cluster.world_size != 1:
            cause = f"`forerun {name}` is not shared among ranks; run it once, without `launch`"
            if name == "prepare":
                cause += ". It uses every core, and `train` copies its store to the other nodes"
            error = UserError(cause)
            error.is_repeat = cluster.is_follower  # Every task has the same command line.
            raise error


def run_in_workers(
    command: str, settings: ClusterSettings, default_processes: int, devices: Sequence[int] = ()
) -> dict[str, Any] | None:
    """Have workers run `forerun COMMAND` with these settings, and return the first one's result.

    Returns None if this process is to do the work: it is the whole job, or already a worker.
    `devices` are the GPUs that this node's workers will take.
    """
    cluster = discover(settings, default_processes=default_processes)
    if cluster.is_worker and has_launcher():
        return None
    show_warnings(cluster)
    if cluster.is_worker or cluster.world_size == 1:
        for name in ("max_restarts", "log_dir"):
            if name in settings.given and not cluster.rank:
                logger.warning("--%s has no effect, since forerun starts no worker here", name)
        return None

    discovery_flags = declarations(DiscoverySettings)
    given = {name: value for name, value in settings.given.items() if name not in discovery_flags}
    for name, value in given.items():
        if isinstance(value, Functions) and any(map(callable, value.values())):
            raise UserError(f"--{name}: workers cannot be sent a function; give FILE.py:FUNCTION")
    quiet = [] if logger.isEnabledFor(logging.INFO) else ["--quiet"]
    with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
        config = Path(folder, "settings.json")
        write_json(config, given)
        words = [*_FORERUN, command, f"--config={config}", "--json", *quiet]
        output = io.StringIO()
        _run(words, cluster, settings, log_folder(settings), devices, output)
    # Libraries may have printed before the result, and so may an earlier attempt.
    results = [line for line in output.getvalue().splitlines() if line.startswith("{")]
    result: dict[str, Any] = json.loads(results[-1])
    return result


def log_folder(settings: ClusterSettings) -> Path:
    run = getattr(settings, "output_dir", None)
    return settings.log_dir or (run / "logs" if run else Path("log"))


def _run(
    command: Sequence[str],
    cluster: Cluster,
    settings: ClusterSettings,
    log_dir: Path,
    devices: Sequence[int],
    stdout: TextIO | None,
) -> dict[str, Any]:
    if os.name != "posix":
        raise UserError("starting several processes needs Linux or macOS")
    from forerun.launcher.agent import LaunchJob, run_job
    from forerun.launcher.worker import OutputStreams

    echo = OutputStreams(stdout, None if cluster.is_follower else sys.stderr)
    is_forerun = tuple(command[: len(_FORERUN)]) == _FORERUN
    arguments = command[len(_FORERUN) :] if is_forerun else None
    start = run_job(LaunchJob(command, cluster, settings, log_dir, devices, echo, arguments))
    return {
        "world_size": start.assignment.world_size,
        "nnodes": start.assignment.nnodes,
        "node_rank": start.assignment.node_rank,
        "restarts": start.restarts,
        "log_dir": str(log_dir),
    }


def _resolve(command: Sequence[str]) -> list[str]:
    program, *arguments = command
    if program == "forerun":
        return [*_FORERUN, *arguments]
    if program.endswith(".py") and Path(program).is_file():
        return [sys.executable, program, *arguments]
    if shutil.which(program):
        return [program, *arguments]
    if Path(program).is_file():
        cause = f"cannot be run as {program}; make it executable and give its path"
        raise UserError(cause, program)
    raise UserError("is no forerun command, Python script or program", program)
