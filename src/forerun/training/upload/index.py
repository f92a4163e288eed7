"""`upload.json`, which says what of an uploaded run is complete.

It is written after the files that it lists, and nothing else at the destination is ever used.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from forerun.files.destination import Destination
from forerun.files.errors import UserError
from forerun.files.remote_services import Patience
from forerun.files.structured import check_version
from forerun.training.run_folder import RunFolder

FORMAT_VERSION = 1
INDEX, MODEL = "upload.json", "model"
TRANSFER_PATIENCE = Patience(timeout_seconds=30, retries=7)

_CHUNK_BYTES = 1 << 24
_LIMIT_BYTES = 1 << 26
_FOLDER = re.compile(r"model|checkpoints/step-[0-9]{1,18}")
_FILE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")

Digests = dict[str, str]
"""The digests of a folder's files, by their paths in it."""


class Progress(NamedTuple):
    """How far a copy of a run has come. The further one compares as greater."""

    step: int = 0
    is_finished: bool = False

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        newest = run.newest_checkpoint()
        return cls(step_of(newest.name) if newest else 0, run.is_finished)

    @property
    def has_saved(self) -> bool:
        return self.step > 0 or self.is_finished

    def is_behind(self, other: Self) -> bool:
        """People delete a finished run's checkpoints, which does not set it back."""
        return not self.is_finished and self < other


@dataclass
class Index:
    """The fields are the file's keys, which docs/formats.md describes."""

    command: str = ""
    upload_id: str = ""
    """The same as in the run's `run.json`."""
    sender: str = ""
    """Each start of the run has its own, so that a machine can tell when it has been replaced."""
    folders: dict[str, Digests] = field(default_factory=dict)
    """The checkpoints and the model that are complete."""
    files: list[str] = field(default_factory=list)
    uploading: list[str] = field(default_factory=list)
    removing: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[int]:
        return sorted(step_of(name) for name in self.folders if name != MODEL)

    @property
    def progress(self) -> Progress:
        return Progress(max(self.steps, default=0), MODEL in self.folders)

    def write(self, destination: Destination) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        destination.write(INDEX, [json.dumps(content, indent=1).encode()])

    def require_run(self, upload_id: str | None, destination: Destination) -> None:
        """As in a folder, a run that has saved nothing gives way to another."""
        if self.folders and self.upload_id != upload_id:
            cause = "holds another run than --output_dir does; choose another --upload_to"
            raise UserError(cause, destination.name)


def read_index(destination: Destination) -> Index | None:
    try:
        source = destination.open(INDEX)
    except FileNotFoundError:
        return None
    content = bytearray()
    with source:
        while len(content) <= _LIMIT_BYTES and (chunk := source.read(1 << 20)):
            content += chunk
    return parse_index(bytes(content), f"{destination.name.rstrip('/')}/{INDEX}")


def parse_index(text: bytes, name: str) -> Index:
    """The names in it become paths on this machine, so they are checked."""
    if len(text) > _LIMIT_BYTES:
        raise UserError(f"is past the limit of {_LIMIT_BYTES >> 20} MiB", name)
    try:
        content = json.loads(text)
        check_version(content, FORMAT_VERSION, None)
        index = Index(**{key: content[key] for key in asdict(Index())})
        folders = list(index.folders) + index.uploading + index.removing
        files = index.files + [path for each in index.folders.values() for path, _ in each.items()]
        if all(map(_FOLDER.fullmatch, folders)) and all(map(is_listable, files)):
            return index
    except UserError as error:
        raise UserError(error.cause, name) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise UserError("is damaged or not forerun's; restore it, or choose another --upload_to", name)


def is_listable(path: str) -> bool:
    """Tell whether an index may name this file. It can name all that forerun writes."""
    return bool(_FILE.fullmatch(path))


def require_room(destination: Destination, run: RunFolder) -> None:
    """Refuse a destination without an index, if an upload would replace anything there."""
    if destination.exists(""):
        for path in (*run_files(run), run.checkpoints, run.model, run.logs):
            if destination.exists(path.name):
                cause = f"its {path.name} was not uploaded by forerun and is in the way"
                raise UserError(f"{cause}; choose another --upload_to", destination.name)


def run_files(run: RunFolder) -> list[Path]:
    """The single files that are uploaded and fetched back."""
    logs = run.clock_file, run.metrics_file, run.evaluations_file, run.attempts_file
    results = run.evaluation_file, run.results_file, run.guesses_file, run.report_file
    return [run.manifest_file, *logs, *results, run.trace_file, run.workload_file, run.summary_file]


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


def step_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def best_step(checkpoint: Path) -> int:
    """Return the step of the checkpoint that early stopping still needs beside this one, or 0."""
    return int(json.loads((checkpoint / "state.json").read_bytes()).get("best_step", 0))


def chunks_of(source: BinaryIO) -> Iterator[bytes]:
    while chunk := source.read(_CHUNK_BYTES):
        yield chunk
