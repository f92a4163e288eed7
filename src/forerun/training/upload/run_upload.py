"""What the trainer does about `--upload_to`: fetch the run back, start its sender, and wait for it.

Every rank makes the same calls. Only rank 0 reaches the destination, since its disk has the whole
of each checkpoint, and the other nodes get a download as they would get any checkpoint of its own.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forerun.distributed.file_sync import copy_entries
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.atomic import write_json
from forerun.files.destination import Destination, folder_of, open_destination
from forerun.files.errors import PeerFailure, UserError
from forerun.files.remote import retried
from forerun.files.remote_services import Patience, describe_failure
from forerun.settings.training import RunSettings
from forerun.training.checkpoint.replication import RunStorage
from forerun.training.run_folder import RunFolder
from forerun.training.signals import Interrupted, StopRequest
from forerun.training.upload import sender
from forerun.training.upload.download import discard_download, download_run
from forerun.training.upload.index import (
    TRANSFER_PATIENCE,
    Index,
    Progress,
    read_index,
    require_room,
)

logger = logging.getLogger(__name__)

_START_PATIENCE = Patience(timeout_seconds=5, retries=2)
_END_WAIT_SECONDS = 600.0
# Kubernetes, Slurm and forerun's own launcher kill a process 30 seconds after asking it to stop.
_STOP_WAIT_SECONDS = 20.0
_POLL_SECONDS = 0.05


class RunUpload:
    """Without `--upload_to`, this does nothing."""

    def __init__(self, command: str, settings: RunSettings, comm: HostCommunicator) -> None:
        self._command, self._settings, self._comm = command, settings, comm
        self._url, self._run = settings.upload_to or "", RunFolder(settings.output_dir)
        self._sender: _SenderProcess | None = None
        self.is_only_copy = False
        """Whether the run has just been downloaded, and no node had saved any of it."""

    def restore(self) -> None:
        """Download the run, if it has come further at the destination than on any node."""
        if not self._url:
            if self._settings.upload_wait_seconds:
                logger.warning("--upload_wait_seconds has no effect without --upload_to")
            return
        own = self._comm.run_and_sync(self._own_copy)
        progress, upload_id = max(self._comm.gather(own), key=lambda view: view[0])
        local = Progress(*progress)
        was_downloaded = self._comm.broadcast_from_rank0(lambda: self._restore(local, upload_id))
        self.is_only_copy = was_downloaded and not local.has_saved

    @contextmanager
    def undone_if_refused(self, storage: RunStorage) -> Iterator[None]:
        """A download that does not fit the command must not stand in the way of the next one."""
        try:
            yield
        except UserError as error:
            if self.is_only_copy and storage.has_lock and not isinstance(error, PeerFailure):
                discard_download(self._run)
            raise

    @contextmanager
    def running(self) -> Iterator[None]:
        """Upload in the background. A run that stops early still gets a short wait for that."""
        try:
            if self._url:
                self._comm.on_rank0(self._start)
                copy_entries(self._comm, self._run.path, [self._run.manifest_file.name])
            yield
        except Interrupted as stop:  # The other ranks wait too, or the launcher would kill rank 0.
            self.finish(stop.signal_number)
            raise
        except UserError as error:
            if not isinstance(error, PeerFailure):  # After that one, a restart must not wait.
                self._wait(StopRequest(), _STOP_WAIT_SECONDS)
            raise
        finally:
            if self._sender:
                self._sender.end()

    def finish(self, signal_number: int | None = None) -> dict[str, bool]:
        """Wait for the last upload, and return the key that tells the command's caller of it."""
        if not self._url:
            return {}
        with StopRequest() as stop:
            stop.signal_number = signal_number
            is_whole = self._comm.broadcast_from_rank0(lambda: self._wait(stop, _END_WAIT_SECONDS))
        return {"uploaded": is_whole}

    def _own_copy(self) -> tuple[Progress, str | None]:
        manifest = self._run.read_manifest()
        return (
            (Progress.of(self._run), manifest.get("upload_id")) if manifest else (Progress(), None)
        )

    def _restore(self, local: Progress, upload_id: str | None) -> bool:
        folder = folder_of(self._url)
        if folder and folder.resolve().is_relative_to(self._run.path.resolve()):
            raise UserError("--upload_to must lie outside --output_dir, to outlive it", folder)
        if local.has_saved and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            return False  # This job has looked already, and a restart should be quick.
        index = self._look_briefly(upload_id) if local.has_saved else self._look()
        if not (index and local.is_behind(index.progress)):
            return False
        if index.command != self._command:
            cause = f"holds a run of `forerun {index.command}`; choose another --upload_to"
            raise UserError(cause, self._url)
        with self._run.locked():
            try:
                download_run(open_destination(self._url, TRANSFER_PATIENCE), index, self._run)
            except UserError as error:
                if not local.has_saved:
                    raise
                logger.warning("%s. The run goes on from what is on this disk", error)
        return True

    def _look(self) -> Index | None:
        """With nothing on the disk, only the destination can tell a new run from one under way."""

        def read(destination: Destination) -> Index | None:
            if (index := read_index(destination)) is None:
                require_room(destination, self._run)
            return index

        destination = open_destination(self._url, _START_PATIENCE)
        advice = "it may hold this run, so nothing was started; run the same command again"
        return retried(
            destination.credentials_hint, self._url, lambda: read(destination), advice=advice
        )

    def _look_briefly(self, upload_id: str | None) -> Index | None:
        """A run that is on the disk can do without an answer."""
        destination = None
        try:
            destination = open_destination(self._url, _START_PATIENCE)
            index = read_index(destination)
        except Exception as error:  # Each service's client has exceptions of its own.
            cause, _ = describe_failure(error, destination.credentials_hint if destination else "")
            logger.warning("%s: %s. The run goes on from what is on this disk", self._url, cause)
            return None
        if index:
            index.require_run(upload_id, destination)
        return index

    def _start(self) -> None:
        if not (manifest := self._run.read_manifest()):
            logger.warning("--upload_to has no effect, since nothing is trained")
            return
        if not manifest.get("upload_id"):
            manifest["upload_id"] = os.urandom(8).hex()
            write_json(self._run.manifest_file, manifest)
        task = sender.Task(
            self._url,
            str(self._run.path),
            self._command,
            manifest["upload_id"],
            self._settings.keep_checkpoint_max,
            os.getpid(),
        )
        self._sender = _SenderProcess(task)

    def _wait(self, stop: StopRequest, seconds: float) -> bool:
        """Wait so long for the sender, or less once a signal has come."""
        if not self._sender:
            return False
        given = self._settings.upload_wait_seconds
        deadline = time.monotonic() + (seconds if given is None else given)
        logger.info("Finishing the upload to %s.", self._url)
        self._sender.ask_to_finish()
        while (status := self._sender.status()) is None and time.monotonic() < deadline:
            if stop.signal_number and given is None:
                deadline = min(deadline, time.monotonic() + _STOP_WAIT_SECONDS)
            time.sleep(_POLL_SECONDS)
        self._sender.end()
        if status != 0:
            cause = "--upload_wait_seconds is over" if status is None else "the upload failed"
            logger.warning(
                f"{self._url} lacks the latest of this run, since {cause}. All of it is in "
                f"{self._run.path}, from where the same command uploads the rest"
            )
        return status == 0


class _SenderProcess:
    def __init__(self, task: sender.Task) -> None:
        self._task = task
        self._start()

    def ask_to_finish(self) -> None:
        if (self.status() or 0) < 0:  # Something has killed it.
            self.end()
            self._start()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(b"finish\n")

    def status(self) -> int | None:
        return self._process.poll()

    def end(self) -> None:
        self._process.kill()
        self._relay.join(timeout=1)
        self._process.__exit__(None, None, None)

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", sender.__name__, json.dumps(self._task)]
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._relay = threading.Thread(target=self._relay_warnings, name="upload", daemon=True)
        self._relay.start()

    def _relay_warnings(self) -> None:
        for line in self._process.stdout or ():
            with suppress(ValueError):  # A storage client may print there too.
                logger.warning("%s", json.loads(line))
