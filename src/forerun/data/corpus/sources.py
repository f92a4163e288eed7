"""From the files, folders and globs that a user names to a list of files with their digests."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.files.checksums import digest_at, file_digest, stamp_of
from forerun.files.compression import COMPRESSION_SUFFIXES
from forerun.files.errors import UserError, reporting_os_errors

logger = logging.getLogger(__name__)

_FORERUN_FOLDER_MARKS = (("run.json", "metrics.jsonl"), ("store.json", "tokens.bin"))
_SPARK_MARK = "_SUCCESS"


@dataclass(frozen=True)
class Source:
    path: Path
    named: bool
    """This is true if the user named this very file, and not just a folder that holds it."""
    size: int
    stamp: str
    """The stamp changes whenever the content may have, so an untouched file is not read again."""
    digest: str

    @property
    def suffix(self) -> str:
        """Return the suffix under that of the compression, in lower case."""
        name = Path(self.path.name.lower())
        return (name.with_suffix("") if name.suffix in COMPRESSION_SUFFIXES else name).suffix

    def refuse_or_start_anew(self) -> None:
        """Refuse a file that has changed, since what was read is stored under its old digest."""
        stamp = stamp_of(self.path)
        if stamp != self.stamp and digest_at(self.path, stamp) != self.digest:
            cause = "changed while it was being read; run the command again once it is complete"
            raise UserError(cause, self.path)


def find_sources(
    patterns: Sequence[str],
    *,
    exclude: Collection[Path] = (),
    known_digests: Mapping[str, str] | None = None,
) -> list[Source]:
    """Return the files in a stable order. `known_digests` maps stamps to earlier digests."""
    excluded = {path.resolve() for path in exclude}
    return [
        _describe(path, named, known_digests or {})
        for pattern in patterns
        for path, named in expand(pattern, excluded)
    ]


def expand(pattern: str, excluded: Collection[Path] = ()) -> list[tuple[Path, bool]]:
    if re.match(r"\w\w+://", pattern):
        raise UserError("is a remote address, and only local paths are supported", pattern)
    path = Path(pattern).expanduser()
    if os.path.lexists(path):
        matches = [path]
    elif not glob.has_magic(pattern):
        raise UserError("no such file or directory", path)
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files: dict[Path, bool] = {}
    for match in matches:
        real = match.resolve()
        if match is not path and any(each in excluded for each in (real, *real.parents)):
            continue
        if not match.is_dir():
            files.setdefault(match, match is path)
        else:
            files.update(dict.fromkeys(_walk(match, excluded, set()), False))
    if not files:
        raise UserError("holds no files" if matches else "matches no files", pattern)
    return list(files.items())


def without_eval_files(training: Sequence[Path], evaluation: Sequence[Path]) -> set[Path]:
    """`--input_files corpus/ --eval_files corpus/test.txt` does not mean to train on the test."""
    held_out = {path.resolve() for path in evaluation}
    kept = {path for path in training if path.resolve() not in held_out}
    if training and not kept:
        logger.warning("the files to evaluate on are those to train on; the metrics will flatter")
    return kept or {*training}


def _walk(folder: Path, excluded: Collection[Path], visited: set[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in visited:  # a loop of symbolic links
        return
    visited.add(real)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == _SPARK_MARK or real / path.name in excluded:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_foreruns(path):
            yield from _walk(path, excluded, visited)


def _is_foreruns(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in names) for names in _FORERUN_FOLDER_MARKS)


def _describe(path: Path, named: bool, known_digests: Mapping[str, str]) -> Source:
    with reporting_os_errors(path):
        status = path.stat()
        if not path.is_file():
            raise UserError("is a pipe or a device; the corpus must be in files", path)
        stamp = stamp_of(path)
        digest = known_digests.get(stamp) or file_digest(path)
    return Source(path, named, status.st_size, stamp, digest)
