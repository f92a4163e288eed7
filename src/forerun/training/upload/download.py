"""Fetching an uploaded run back into its folder."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from forerun.files.atomic import atomic_file, atomic_folder, remove_folder
from forerun.files.checksums import Damaged, file_digest
from forerun.files.destination import Destination
from forerun.files.errors import UserError, reporting_os_errors
from forerun.files.hub import checkpoint_folders
from forerun.files.remote import retried
from forerun.training.run_folder import RunFolder
from forerun.training.upload.index import (
    MODEL,
    Index,
    Progress,
    best_step,
    checkpoint_name,
    chunks_of,
    run_files,
)

logger = logging.getLogger(__name__)


def download_run(destination: Destination, index: Index, run: RunFolder) -> None:
    """Fetch the newest intact checkpoint, the logs and any final model into a locked folder.

    The checkpoint appears only once all that goes with it is there, so a download that is cut
    short is simply done again.
    """
    download, local = _Download(destination, index, run), Progress.of(run)
    download.file(run.manifest_file)
    with ExitStack() as publishing:
        damage = None
        for step in (each for each in reversed(index.steps) if each > local.step):
            try:
                publishing.enter_context(download.checkpoint(step))
                break
            except Damaged as error:
                logger.warning("%s, so the checkpoint of step %d is passed over", error, step)
                damage = damage or error
        else:
            if damage and not local.has_saved:
                cause = "has no checkpoint that is whole; to start afresh, choose another"
                raise UserError(f"{cause} --upload_to", destination.name)
        for path in run_files(run):
            if path.name in index.files and path not in (run.manifest_file, run.summary_file):
                download.file(path)
    if MODEL in index.folders:
        try:
            download.folder(MODEL).close()
            download.file(run.summary_file)
        except Damaged as error:
            logger.warning("%s, so the model is exported again", error)


def discard_download(run: RunFolder) -> None:
    """Undo `download_run`, in a folder where nothing had been saved before."""
    for folder in (run.model, *checkpoint_folders(run.path)):
        remove_folder(folder)
    with suppress(OSError):
        run.checkpoints.rmdir()
    for path in reversed(run_files(run)):
        path.unlink(missing_ok=True)


class _Download:
    """A folder stays hidden until the stack that is returned for it is closed."""

    def __init__(self, destination: Destination, index: Index, run: RunFolder) -> None:
        self._destination, self._index, self._run = destination, index, run

    def file(self, target: Path) -> None:
        try:
            self._fetch(target.name, target)
        except Damaged:
            if target in (self._run.manifest_file, self._run.clock_file, self._run.summary_file):
                raise  # The others only tell of the past.

    def checkpoint(self, step: int) -> ExitStack:
        def fetch_best(staging: Path) -> None:
            name = checkpoint_name(best := best_step(staging))
            if (
                best != step
                and name in self._index.folders
                and not (self._run.path / name).exists()
            ):
                self.folder(name).close()

        return self.folder(checkpoint_name(step), then=fetch_best)

    def folder(self, name: str, then: Callable[[Path], None] | None = None) -> ExitStack:
        logger.info("Downloading %s.", self._address(name))
        with ExitStack() as stack:
            staging = stack.enter_context(atomic_folder(self._run.path / name))
            for file, digest in self._index.folders[name].items():
                self._fetch(f"{name}/{file}", staging / file)
                if file_digest(staging / file) != digest:
                    cause = "is damaged: it has changed since it was uploaded"
                    raise Damaged(cause, self._address(f"{name}/{file}"))
            if then:
                then(staging)
            return stack.pop_all()

    def _fetch(self, path: str, target: Path) -> None:
        def attempt() -> None:
            try:
                source = self._destination.open(path)
            except FileNotFoundError:
                raise Damaged("is missing", self._address(path)) from None
            with source, atomic_file(target) as sink:
                try:
                    for chunk in chunks_of(source):
                        with reporting_os_errors(target):
                            sink.write(chunk)
                except OSError as error:  # `atomic_file` would take this for the disk's fault.
                    raise RuntimeError(str(error)) from None

        retried(self._destination.credentials_hint, self._address(path), attempt)

    def _address(self, path: str) -> str:
        return f"{self._destination.name.rstrip('/')}/{path}"
