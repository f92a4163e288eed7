"""The process that uploads a run while it trains. It needs only the run's folder.

It is a process, because a thread that hangs in a storage client can be neither ended nor left
behind at exit. Its one argument is a `Task` as JSON, and each line of its output is a warning.
A line on its input asks it to finish, and its exit status then says whether all was uploaded.
"""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

from forerun.cluster.machine import STOP_SIGNALS
from forerun.files.checksums import CHECKSUMS, file_digest, listed_digests, stamp_of
from forerun.files.destination import Destination, open_destination
from forerun.files.errors import UserError
from forerun.files.hub import checkpoint_folders
from forerun.files.remote_services import describe_failure
from forerun.training.run_folder import RunFolder
from forerun.training.upload.index import (
    INDEX,
    MODEL,
    TRANSFER_PATIENCE,
    Digests,
    Index,
    Progress,
    best_step,
    checkpoint_name,
    chunks_of,
    is_listable,
    read_index,
    require_room,
    run_files,
    step_of,
)

_POLL_SECONDS = 0.2
_MAX_PAUSE_SECONDS = 60
_TRIES_WHEN_FINISHING = 3
_FILES_AT_ONCE = 4
_SLOW_SECONDS = 5
_MAX_OPEN_FILES = 1 << 16


class Task(NamedTuple):
    url: str
    folder: str
    command: str
    upload_id: str
    keep: int
    parent_pid: int


class Refused(UserError):
    """The destination is not this sender's to write to, now or later."""


class Sender:
    def __init__(self, task: Task, destination: Destination) -> None:
        self._task, self._destination = task, destination
        self._run, self._name = RunFolder(Path(task.folder)), os.urandom(8).hex()
        self._has_claimed = False
        self._sent: dict[str, str] = {}  # The digest or stamp of each file that has arrived.

    def send(self) -> bool:
        """Upload the newest checkpoint with the logs or, if that is there, one of the older ones
        that are not. Return whether nothing is left to upload."""
        index, local = self._claim(), Progress.of(self._run)
        if not local.has_saved or local.is_behind(index.progress):
            return True
        best = best_step(self._run.checkpoint(local.step)) if local.step else 0
        on_disk = {step_of(each.name) for each in checkpoint_folders(self._run.path)}
        on_disk = {step for step in on_disk if step <= local.step}
        kept = {*sorted(on_disk.union(index.steps))[-self._task.keep :], best}

        # A resume needs the best checkpoint beside the newest, so the two arrive together.
        urgent = [MODEL] if local.is_finished else []
        urgent += [checkpoint_name(step) for step in sorted({local.step, best} & on_disk)]
        older = [checkpoint_name(step) for step in sorted(kept & on_disk, reverse=True)]
        listings = {name: self._listing(name) for name in dict.fromkeys(urgent + older)}
        missing = [name for name, files in listings.items() if not _has(index, name, files)]
        names = [name for name in missing if name in urgent] or missing[:1]

        self._send_folders(index, {name: listings[name] for name in names})
        index.files = sorted({*index.files, *self._send_files(with_summary=local.is_finished)})
        index.folders |= {name: listings[name] for name in names}
        pruned = [checkpoint_name(step) for step in index.steps if step not in kept]
        index.folders = {name: each for name, each in index.folders.items() if name not in pruned}
        index.uploading, index.removing = [], index.removing + pruned
        self._commit(index)
        if self._remove_folders(index):
            self._commit(index)
        return names == missing

    def _claim(self) -> Index:
        """Read the index and make it this sender's. The start of a run that came last wins."""
        task = self._task
        try:
            if (index := read_index(self._destination)) is None:
                if self._has_claimed:
                    raise UserError(f"its {INDEX} has been deleted", self._destination.name)
                require_room(self._destination, self._run)
                index = Index()
            index.require_run(task.upload_id, self._destination)
        except UserError as error:
            raise Refused(error.cause, error.path) from None
        if index.sender != self._name:
            if self._has_claimed:
                raise Refused("another machine is uploading there now", self._destination.name)
            index.command, index.upload_id, index.sender = task.command, task.upload_id, self._name
            index.uploading, index.removing = [], index.removing + index.uploading
            index.write(self._destination)
        self._has_claimed = True
        return index

    def _commit(self, index: Index) -> None:
        self._claim()  # An upload takes long enough for this machine to be replaced meanwhile.
        index.write(self._destination)

    def _listing(self, name: str) -> Digests:
        """A checkpoint's digests are those that it was saved with, so damage since then shows."""
        folder = self._run.path / name
        if name == MODEL:
            # People add to a model's folder, and one odd name would make the index unreadable.
            files = sorted(filter(Path.is_file, folder.rglob("*")))
            paths = filter(is_listable, (file.relative_to(folder).as_posix() for file in files))
            return {path: file_digest(folder / path) for path in paths}
        present = {file.name for file in folder.iterdir()}
        digests = listed_digests(folder / CHECKSUMS) | {CHECKSUMS: file_digest(folder / CHECKSUMS)}
        return {file: digest for file, digest in digests.items() if file in present}

    def _send_folders(self, index: Index, folders: dict[str, Digests]) -> None:
        digests = {
            f"{name}/{file}": digest
            for name, files in folders.items()
            for file, digest in files.items()
        }
        with ExitStack() as stack:
            # Open files stay readable if the trainer prunes their checkpoint during a slow upload.
            sources = {
                path: stack.enter_context((self._run.path / path).open("rb")) for path in digests
            }
            index.removing += [name for name in index.uploading if name not in folders]
            if outdated := [name for name in folders if index.folders.pop(name, None)]:
                index.removing += outdated
                self._commit(index)
            if self._remove_folders(index) or folders:
                index.uploading = list(folders)
                self._commit(index)
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                list(pool.map(self._send_file, digests, sources.values(), digests.values()))

    def _send_files(self, *, with_summary: bool) -> list[str]:
        """Send the logs and results that have changed, and name those that a resume fetches."""
        run = self._run
        files = [each for each in run_files(run) if with_summary or each != run.summary_file]
        files = list(filter(Path.is_file, files))
        for file in (*files, *filter(Path.is_file, sorted(run.logs.rglob("[!.]*")))):
            stamp = stamp_of(file)
            with file.open("rb") as source:
                self._send_file(file.relative_to(run.path).as_posix(), source, stamp)
        return [file.name for file in files]

    def _send_file(self, path: str, source: BinaryIO, version: str) -> None:
        if self._sent.get(path) != version:
            self._destination.write(path, chunks_of(source))
            self._sent[path] = version

    def _remove_folders(self, index: Index) -> bool:
        names, index.removing = index.removing, []
        for name in names:
            self._sent = {k: v for k, v in self._sent.items() if not k.startswith(f"{name}/")}
            self._destination.remove_folder(name)
        return bool(names)


def _has(index: Index, name: str, files: Digests) -> bool:
    """A checkpoint that the user has thinned out here stays whole there."""
    return files.items() <= index.folders.get(name, {}).items()


class _Process:
    """One thread uploads, one waits for the request to finish, and the main one keeps watch."""

    def __init__(self, task: Task) -> None:
        self._task, self._run = task, RunFolder(Path(task.folder))
        self._finishing = threading.Event()
        self._busy_with: tuple[Progress, float] | None = None

    def run(self) -> NoReturn:
        for work in (self._upload, self._await_request):
            threading.Thread(target=work, daemon=True).start()
        has_warned = False
        while os.getppid() == self._task.parent_pid:
            time.sleep(_POLL_SECONDS)
            if not has_warned and self._is_slow():
                _warn(
                    f"{self._task.url}: an upload is taking longer than the time between "
                    "checkpoints; training goes on, and some checkpoints may be left out there"
                )
                has_warned = True
        os._exit(1)

    def _await_request(self) -> None:
        if not sys.stdin.readline():
            os._exit(1)  # The trainer has died, and its successor starts a sender of its own.
        self._finishing.set()

    def _is_slow(self) -> bool:
        if not (busy_with := self._busy_with):
            return False
        progress, since = busy_with
        is_overtaken = Progress.of(self._run).step > progress.step
        return is_overtaken and time.monotonic() - since > _SLOW_SECONDS

    def _upload(self) -> NoReturn:
        sender, hint, uploaded, failures, last_tries = None, "", None, 0, 0
        while True:
            is_finishing, progress = self._finishing.is_set(), Progress.of(self._run)
            if progress == uploaded and not is_finishing:
                self._finishing.wait(_POLL_SECONDS)
                continue
            self._busy_with = progress, time.monotonic()
            try:
                if not sender:
                    destination = open_destination(self._task.url, TRANSFER_PATIENCE)
                    sender, hint = Sender(self._task, destination), destination.credentials_hint
                uploaded, failures = progress if sender.send() else None, 0
            except Refused as error:
                _warn(f"{error}; this machine uploads nothing more")
                os._exit(2)
            except Exception as error:  # Each service's client has exceptions of its own.
                if isinstance(error, FileNotFoundError) and Progress.of(self._run) != progress:
                    continue  # The trainer has pruned a checkpoint just as it was picked.
                uploaded, failures, last_tries = None, failures + 1, last_tries + is_finishing
                if failures.bit_count() == 1:  # Warnings grow rarer as an outage goes on.
                    cause, _ = describe_failure(error, hint)
                    _warn(f"{self._task.url}: an upload failed, and will be tried again: {cause}")
                if last_tries == _TRIES_WHEN_FINISHING:
                    os._exit(1)
            self._busy_with = None
            if failures:
                self._finishing.wait(min(2 ** (failures - 1), _MAX_PAUSE_SECONDS))
            elif is_finishing and uploaded is not None:
                os._exit(0)


def _warn(message: str) -> None:
    with suppress(OSError):
        print(json.dumps(message), flush=True)


def main() -> NoReturn:
    # Terminals and schedulers signal every process, and the last checkpoint comes after that.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # A checkpoint has two files for each rank.
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MAX_OPEN_FILES), most))
    _Process(Task(*json.loads(sys.argv[1]))).run()


if __name__ == "__main__":
    main()
