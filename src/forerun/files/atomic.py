"""Writes that leave either the old state or the new one, whenever the machine stops."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from forerun.files.errors import UserError, from_os_error

_STAGING_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block ends without an error."""
    staging = staging_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
        sync(path.parent)
    except OSError as error:
        raise from_os_error(error, path) from error
    finally:
        _delete(staging)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place of `path` and all that was in it."""
    staging = staging_path(path)
    try:
        staging.mkdir(parents=True)
        yield staging
        for file in staging.rglob("*"):
            sync(file)
        sync(staging)
        remove_folder(path)
        staging.rename(path)
        sync(path.parent)
    except OSError as error:
        raise from_os_error(error, path) from error
    finally:
        _delete(staging)


@contextmanager
def staged_files(folder: Path, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Work like `atomic_folder`, but keep the other files in `folder`, except `replaces`."""
    target = folder / ".export" if folder.exists() else folder
    with atomic_folder(target) as staging:
        yield staging
    if target != folder:
        for name in replaces:
            if not (target / name).exists():
                (folder / name).unlink(missing_ok=True)
        for file in sorted(target.rglob("*")):
            if file.is_dir():
                (folder / file.relative_to(target)).mkdir(exist_ok=True)
            else:
                file.replace(folder / file.relative_to(target))
        _delete(target)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, default=os.fspath) + "\n")


def remove_folder(path: Path) -> None:
    """Remove a folder so that it is never seen half empty under its own name."""
    if path.exists():
        _delete(path.rename(staging_path(path)))


def is_leftover(path: Path) -> bool:
    """Tell whether this is the staging copy of a write that was killed."""
    return _STAGING_NAME.fullmatch(path.name) is not None


def remove_leftovers(folder: Path, of: str = "") -> None:
    """Clear up after killed writes, of all names or one. The caller must be their only writer."""
    for path in filter(is_leftover, folder.glob(f".{of}*")):
        _delete(path)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def check_outputs(
    outputs: Iterable[Path | None], *, overwrite: bool, inputs: Iterable[Path | None] = ()
) -> None:
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise UserError("is already an input or an output of this command", path)
        if path.exists() and not path.is_file():
            raise UserError("is not a file that can be replaced", path)
        if os.path.lexists(path) and not overwrite:
            raise UserError("exists; add --overwrite to replace it, or choose another name", path)
        folder = next(each for each in path.absolute().parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            cause = f"cannot be written, since {folder} is no folder open to you"
            raise UserError(f"{cause}; choose another path", path)
        taken.add(os.path.realpath(path))
