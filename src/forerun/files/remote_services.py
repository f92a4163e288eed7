"""Listing and opening the files at an `s3://`, `gs://`, `hf://` or `https://` address.

S3 and Cloud Storage are reached with the clients that come with pyarrow, behind fsspec's interface.
Neither asks a cloud's metadata server for credentials unless the user's environment says so.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote, urlsplit

from forerun.files.addresses import redacted
from forerun.files.errors import UserError

_TIMEOUT_SECONDS = 60
_MAX_DEPTH, _MAX_FILES = 32, 1_000_000
_VERSION_KEYS = "ETag", "Last-Modified", "mtime", "blob_id", "xet_hash"
_DENIED = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ACCESS|SIGNATURE_DOES"
)


class RemoteFile(NamedTuple):
    address: str
    path: str
    """The path that the service's file system knows it by."""
    local_name: str
    """The relative path of its copy, which starts with the scheme and the host or bucket."""
    size: int | None
    version: str
    """This changes with the content. It is empty if the service does not tell."""


class Patience(NamedTuple):
    """How long S3's client waits for a silent server, and how often it repeats a request."""

    timeout_seconds: float
    retries: int


class Service:
    """The files that one address stands for: a file, those in a folder, or a glob's matches."""

    wildcards = "*?["

    def __init__(self, address: str, path: str, system: Any, credentials_hint: str) -> None:
        self.name, self.identity = redacted(address), address
        self.credentials_hint = credentials_hint
        self._scheme, self._path, self.system = address.partition(":")[0].lower(), path, system
        wildcard = re.search(f"[{re.escape(self.wildcards)}]", self._globbed_part())
        self._is_glob = wildcard is not None
        self._root = path[: path.rfind("/", 0, wildcard.start()) + 1] if wildcard else path

    @property
    def local_name(self) -> str:
        return self._local_name(self._root)

    def files(self) -> list[RemoteFile]:
        if not self._is_glob and not self._is_folder():
            return [self._file(self.system.info(self._path))]
        from fsspec.utils import glob_translate

        pattern = self._path.removeprefix(self._root).strip("/").split("/") if self._is_glob else []
        whole = re.compile(glob_translate("/".join(pattern) or "**"))
        # A folder is entered only if it can hold a match, up to the first `**`.
        fixed = pattern[: pattern.index("**")] if "**" in pattern else pattern
        levels = [re.compile(glob_translate(part)) for part in fixed]
        files: list[RemoteFile] = []
        for parts, entry in self._walk(self._root, (), levels):
            # As on a disk, a folder that matches stands for all the files in it.
            if any(whole.match("/".join(parts[:end])) for end in range(1, len(parts) + 1)):
                files.append(self._file(self._with_version(entry)))
            if len(files) > _MAX_FILES:
                raise UserError(f"stands for more than {_MAX_FILES:,} files", self.name)
        return files

    def open(self, file: RemoteFile, start: int) -> tuple[BinaryIO, int]:
        """Open a file at `start` if the service can, and return it with its real position."""
        source = self.system.open(file.path, "rb", cache_type="none")
        source.seek(start)
        return source, start

    def _globbed_part(self) -> str:
        return self._path

    def _is_folder(self) -> bool:
        return bool(self.system.info(self._path.rstrip("/"))["type"] == "directory")

    def _entries(self, folder: str) -> Mapping[str, Mapping[str, Any]]:
        """Return what a folder holds, by name."""
        folder = folder.rstrip("/")
        listed = {each["name"].rstrip("/"): each for each in self.system.ls(folder, detail=True)}
        return {path.rpartition("/")[2]: each for path, each in listed.items() if path != folder}

    def _with_version(self, entry: Mapping[str, Any]) -> Mapping[str, Any]:
        return entry

    def _walk(
        self, folder: str, parts: tuple[str, ...], levels: list[re.Pattern[str]]
    ) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
        """fsspec's own walk would pass over a folder that fails to be listed."""
        if len(parts) > _MAX_DEPTH:
            raise UserError(f"has folders more than {_MAX_DEPTH} deep", self.name)
        for name, entry in sorted(self._entries(folder).items()):
            if name.startswith(".") or (levels and not levels[0].match(name)):
                continue
            if entry["type"] == "directory":
                yield from self._walk(entry["name"], (*parts, name), levels[1:])
            else:
                yield (*parts, name), entry

    def _file(self, entry: Mapping[str, Any]) -> RemoteFile:
        path, version = entry["name"], [str(entry[key]) for key in _VERSION_KEYS if entry.get(key)]
        address = path if "://" in path else f"{self._scheme}://{path}"
        return RemoteFile(address, path, self._local_name(path), entry["size"], " ".join(version))

    def _local_name(self, path: str) -> str:
        """A name that a server made up must not lead out of the folder of copies."""
        parts = [part for part in path.split("/") if part]
        if ".." in parts or any("\\" in part or "\0" in part for part in parts):
            raise UserError(f"has a file whose name cannot be used here: {path!r}", self.name)
        return str(PurePosixPath(self._scheme, *parts))


class _CloudStorageService(Service):
    def open(self, file: RemoteFile, start: int) -> tuple[BinaryIO, int]:
        # pyarrow's seekable file makes its first request with the GIL held, and reports a failure
        # only by being closed. So it is used only to go on with a download.
        source = self.system.open(file.path, "rb", seekable=bool(start))
        if source.closed:
            raise ConnectionError("the download could not be started")
        if start:
            source.seek(start)
        return source, start

    def _walk(
        self, folder: str, parts: tuple[str, ...], levels: list[re.Pattern[str]]
    ) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
        """pyarrow lists a subfolder only if a marker object stands for it, and most uploads make
        none. So all objects below the folder are listed at once."""
        from pyarrow.fs import FileSelector

        folder = folder.rstrip("/")
        for each in self.system.fs.get_file_info(FileSelector(folder, recursive=True)):
            names = tuple(each.path.removeprefix(f"{folder}/").split("/"))
            if each.is_file and names[-1] and not any(name.startswith(".") for name in names):
                yield names, {"name": each.path, "size": each.size, "mtime": each.mtime}


class _WebService(Service):
    """An address that ends in a slash is a folder, which holds what its index page links to."""

    wildcards = "*["

    def open(self, file: RemoteFile, start: int) -> tuple[BinaryIO, int]:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        # A size spares fsspec from asking for it, and a stream makes one request of the whole.
        source = self.system.open(file.path, block_size=0, size=file.size, headers=headers)
        return source, start if source.r.status == 206 else 0

    def _globbed_part(self) -> str:
        """The brackets of an IPv6 host and anything in a query are no wildcards."""
        host, path = re.match(r"(\w+://[^/?#]*)([^?#]*)", self._path).groups()  # type: ignore[union-attr]
        return "-" * len(host) + path

    def _is_folder(self) -> bool:
        return self._path.endswith("/") and not urlsplit(self._path).query

    def _entries(self, folder: str) -> Mapping[str, Mapping[str, Any]]:
        """Links that sort the page, lead elsewhere or skip a level are no entries."""
        entries = {}
        for entry in self.system.ls(folder, detail=True):
            link = entry["name"].removeprefix(folder).removeprefix("./")
            if re.fullmatch(r"[^/?#:]+/?", link):
                entries[unquote(link.rstrip("/"))] = entry | {"name": folder + link}
        return entries

    def _with_version(self, entry: Mapping[str, Any]) -> Mapping[str, Any]:
        return dict(self.system.info(entry["name"]))

    def _file(self, entry: Mapping[str, Any]) -> RemoteFile:
        if entry["url"].endswith("/") and entry.get("mimetype") == "text/html":
            cause = "leads to a folder's page; to read the files there, end it with a slash"
            raise UserError(cause, redacted(entry["name"]))
        return super()._file(entry)

    def _local_name(self, path: str) -> str:
        parts = urlsplit(path)
        host = parts.netloc.rpartition("@")[2].replace(":", "_")
        return super()._local_name(f"{host}/{unquote(parts.path)}")


def open_service(address: str) -> Service:
    scheme, _, path = address.partition("://")
    if not (opener := _OPENERS.get(scheme.lower())):
        known = ", ".join(f"{each}://" for each in _OPENERS)
        raise UserError(f"is a remote address of another kind than {known}", redacted(address))
    if opener is not _web and (
        redacted(address) != address or not re.match(r"[^*?[/]+(/|$)", path)
    ):
        cause = "must be a bucket or repository and a path; credentials go in the environment"
        raise UserError(cause, redacted(address))
    return opener(address, path)


def open_bucket(address: str, patience: Patience) -> Service:
    """Open an `s3://` or `gs://` address that is also written to."""
    scheme, _, path = address.partition("://")
    return _s3(address, path, patience) if scheme.lower() == "s3" else _cloud_storage(address, path)


def _web(address: str, path: str) -> Service:
    if not find_spec("aiohttp"):
        raise UserError("needs aiohttp: pip install 'forerun[http]'", redacted(address))
    import aiohttp
    from fsspec.implementations.http import HTTPFileSystem

    # By default aiohttp would end any download after five minutes.
    timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    options = {"timeout": timeout, "trust_env": True}
    system = HTTPFileSystem(client_kwargs=options, use_listings_cache=False)
    return _WebService(address, address, system, "check the address's password or signature")


def _hub(address: str, path: str) -> Service:
    from huggingface_hub import HfFileSystem

    system = HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True)
    system.invalidate_cache()
    return Service(address, path, system, "for a private or gated repository, set HF_TOKEN")


def _s3(address: str, path: str, patience: Patience | None = None) -> Service:
    from pyarrow import fs

    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    options: dict[str, Any] = {"request_timeout": _TIMEOUT_SECONDS}
    if patience:
        options = {
            "request_timeout": patience.timeout_seconds,
            "connect_timeout": patience.timeout_seconds,
            "retry_strategy": fs.AwsDefaultS3RetryStrategy(max_attempts=patience.retries),
            "background_writes": False,  # They would hold all that a slow server has yet to take.
        }

    def connect() -> Any:
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=None if endpoint else fs.resolve_s3_region(path.partition("/")[0]),
            **options,
        )

    hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; to use an EC2 "
    hint += "instance's role, set AWS_EC2_METADATA_DISABLED=false"
    return Service(address, path, _wrapped(connect, address), hint)


def _cloud_storage(address: str, path: str) -> Service:
    from pyarrow import fs

    login = Path("~/.config/gcloud/application_default_credentials.json").expanduser()
    has_credentials = bool(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")) or login.is_file()
    options: dict[str, Any] = {
        "anonymous": not has_credentials and os.environ.get("NO_GCE_CHECK", "").lower() != "false",
        "retry_time_limit": timedelta(seconds=5),  # By default it is a quarter of an hour.
    }
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        scheme, _, host = emulator.rpartition("://")
        options |= {"anonymous": True, "scheme": scheme or "http", "endpoint_override": host}
    hint = "set GOOGLE_APPLICATION_CREDENTIALS; to use a VM's account, set NO_GCE_CHECK=false"
    system = _wrapped(lambda: fs.GcsFileSystem(**options), address)
    return _CloudStorageService(address, path, system, hint)


def _wrapped(connect: Callable[[], Any], address: str) -> Any:
    from fsspec.implementations.arrow import ArrowFSWrapper

    try:
        return ArrowFSWrapper(connect(), skip_instance_cache=True)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"cannot be reached: {error}", address) from None


_OPENERS: dict[str, Callable[[str, str], Service]] = {
    "s3": _s3,
    "gs": _cloud_storage,
    "hf": _hub,
    "https": _web,
    "http": _web,
}


def describe_failure(error: BaseException, credentials_hint: str) -> tuple[str, bool]:
    """Return the cause of a client's error, and whether trying again would be of no use."""
    if isinstance(error, UserError):
        return error.cause, True
    # fsspec calls any failure of a web request a missing file, and keeps the real cause.
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return "no such file or folder", True
    if isinstance(error, PermissionError) or status in (401, 403) or _DENIED.search(str(error)):
        return f"access is denied; {credentials_hint}", True
    if status:
        return f"the server answers with status {status}", status < 500 and status not in (408, 429)
    return str(error).partition("\n")[0] or type(error).__name__, isinstance(error, ValueError)
