"""A place to keep files in that outlives this machine: a path in a bucket, or a plain folder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from forerun.files.addresses import is_address, redacted
from forerun.files.atomic import atomic_file, remove_folder, remove_leftovers
from forerun.files.errors import UserError
from forerun.files.remote_services import Patience, open_bucket


class Destination(ABC):
    """Paths are relative and use slashes. Errors are those of the service's own client."""

    name: str
    credentials_hint = "check the folder's permissions"

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """Raise `FileNotFoundError` only if the service says that there is no such file."""

    @abstractmethod
    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """A process that is killed meanwhile leaves the earlier file, if there was one."""

    @abstractmethod
    def exists(self, path: str) -> bool:
        """Tell whether this names a file or a folder. An empty path is the destination itself."""

    @abstractmethod
    def remove_folder(self, path: str) -> None:
        """One that is gone already is no error."""


class _Folder(Destination):
    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder

    def open(self, path: str) -> BinaryIO:
        return (self._folder / path).open("rb")

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        target = self._folder / path
        remove_leftovers(target.parent, of=target.name)
        with atomic_file(target) as file:
            file.writelines(chunks)

    def exists(self, path: str) -> bool:
        return (self._folder / path).exists()

    def remove_folder(self, path: str) -> None:
        target = self._folder / path
        remove_leftovers(target.parent, of=target.name)
        remove_folder(target)


class _Bucket(Destination):
    def __init__(self, address: str, patience: Patience) -> None:
        service = open_bucket(address, patience)
        self.name, self.credentials_hint = service.name, service.credentials_hint
        self._system, self._root = service.system, address.partition("://")[2].rstrip("/")

    def open(self, path: str) -> BinaryIO:
        # Cloud Storage's client would report a missing file only once it is read.
        self._system.info(f"{self._root}/{path}")
        source: BinaryIO = self._system.open(f"{self._root}/{path}", "rb", seekable=False)
        return source

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with self._system.open(f"{self._root}/{path}", "wb") as sink:
            for chunk in chunks:
                sink.write(chunk)

    def exists(self, path: str) -> bool:
        return bool(self._system.exists(f"{self._root}/{path}".rstrip("/")))

    def remove_folder(self, path: str) -> None:
        if self.exists(path):
            self._system.rmdir(f"{self._root}/{path}")  # pyarrow's takes the content along.


def folder_of(url: str) -> Path | None:
    """Return the folder that `url` names, or None for a bucket. Refuse any other address."""
    path = url.removeprefix("file://")
    if not is_address(path):
        folder = Path(path).expanduser()
        if folder.exists() and not folder.is_dir():
            raise UserError("is a file, where a folder is needed", folder)
        return folder
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in ("s3", "gs"):
        raise UserError("cannot be uploaded to; give s3://, gs:// or a folder", redacted(url))
    parts = rest.rstrip("/").split("/")
    if redacted(url) != url or {"", ".", ".."} & {*parts} or {*"*?["} & {*rest}:
        cause = "must be a bucket and a plain path; credentials go in the environment"
        raise UserError(cause, redacted(url))
    return None


def open_destination(url: str, patience: Patience) -> Destination:
    folder = folder_of(url)
    return _Folder(folder) if folder else _Bucket(url, patience)
