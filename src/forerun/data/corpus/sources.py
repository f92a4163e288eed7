"""From the files, folders and globs that a user names to a list of files with their digests."""

import glob
import logging
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from pathspec import GitIgnoreSpec

from forerun.files.checksums import digest_at, file_digest, stamp_of
from forerun.files.compression import COMPRESSION_SUFFIXES
from forerun.files.errors import UserError, reporting_os_errors
from forerun.files.remote import identity_of

logger = logging.getLogger(__name__)

_FORERUN_FOLDER_MARKS = (
    ("run.json", "metrics.jsonl"),
    ("store.json", "tokens.bin"),
    ("mixture.json", "inputs"),
)
_SPARK_MARK = "_SUCCESS"
_SHARD_NUMBER = re.compile(r"(.*-)(\d{5})(-of-(\d{5}))[^.]*(\..*|)")
_SENTENCE = re.compile(r"(?:[^\s/*\[]+\s+){3,}[^\s/*\[]*[.!?]")
_MAX_WARNINGS = 10


@dataclass(frozen=True)
class Source:
    path: Path
    named: bool
    """This is true if the user named this very file, and not just a folder that holds it."""
    size: int
    stamp: str
    """The stamp changes whenever the content may have, so an untouched file is not read again."""
    digest: str
    folders: tuple[str, ...] = ()
    """These are the folders between the one that the user named and the file."""

    @property
    def name(self) -> str:
        """Return the file's name without the suffix of its compression."""
        return (
            self.path.stem if self.path.suffix.lower() in COMPRESSION_SUFFIXES else self.path.name
        )

    @property
    def suffix(self) -> str:
        """Return the suffix under that of the compression, in lower case."""
        return Path(self.name.lower()).suffix

    def refuse_or_start_anew(self) -> None:
        """Refuse a file that has changed, since what was read is stored under its old digest."""
        stamp = stamp_of(self.path)
        if stamp != self.stamp and digest_at(self.path, stamp) != self.digest:
            cause = "changed while it was being read; run the command again once it is complete"
            raise UserError(cause, self.path)


class ExcludedGlobs:
    """The patterns of `--exclude` follow the rules of a .gitignore in the folder that was named.
    One with a slash may also spell the whole path, as forerun prints it."""

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self._globs = globs
        try:
            self._specs = [GitIgnoreSpec.from_lines([_as_line(each)]) for each in globs]
        except (ValueError, re.error) as error:
            raise UserError(f"--exclude: {error}") from None
        self._left_out: dict[str, set[Path]] = {pattern: set() for pattern in globs}

    def leaves_out(self, path: Path, root: Path) -> bool:
        for pattern, spec in zip(self._globs, self._specs, strict=True):
            spellings = [path.relative_to(root)]
            if "/" in pattern.rstrip("/") and not pattern.startswith("**"):
                spellings += [path, path.absolute()]
            if any(map(spec.match_file, spellings)):
                self._left_out[pattern].add(path)
                return True
        return False

    def report(self) -> None:
        for pattern, paths in self._left_out.items():
            if count := len(paths):
                files = "file" if count == 1 else "files"
                logger.info("--exclude %s leaves out %s %s.", pattern, f"{count:,}", files)
            else:
                logger.warning("--exclude %s leaves out no file", pattern)


def _as_line(pattern: str) -> str:
    """In a .gitignore, a leading ! or # would make the line something other than a glob."""
    line = os.path.expanduser(pattern)  # noqa: PTH111
    line = "/" + line[2:] if line.startswith("./") else line
    return f"\\{line}" if line.startswith(("!", "#")) else line


def find_sources(
    patterns: Sequence[str],
    *,
    exclude: Collection[Path] = (),
    known_digests: Mapping[str, str] | None = None,
    globs: ExcludedGlobs | None = None,
) -> list[Source]:
    """Return the files in a stable order. `known_digests` maps stamps to earlier digests."""
    excluded = {path.resolve() for path in exclude}
    sources: list[Source] = []
    for pattern in patterns:
        root = root_of(pattern)
        for path, named in expand(pattern, excluded, globs):
            folders = path.relative_to(root).parts[:-1]
            sources.append(_describe(path, named, folders, known_digests or {}))
    if patterns and not sources:
        raise UserError("--exclude leaves out all the files", patterns[0])
    _warn_of_missing_shards([source.path for source in sources if not source.named])
    return sources


def expand(
    pattern: str, excluded: Collection[Path] = (), globs: ExcludedGlobs | None = None
) -> list[tuple[Path, bool]]:
    """Return each file, and whether the pattern is its very name."""
    if re.match(r"\w\w+://", pattern):
        raise UserError("is a remote address, and only local paths are supported", pattern)
    path = Path(pattern).expanduser()
    if os.path.lexists(path):
        matches = [path]
    elif _SENTENCE.fullmatch(pattern):
        cause = "no such file or directory; in Python, text itself goes in forerun.Texts"
        raise UserError(cause, textwrap.shorten(pattern, 60))
    elif not glob.has_magic(pattern):
        raise UserError("no such file or directory", path)
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files: dict[Path, bool] = {}
    not_files: list[Path] = []
    for match in matches:
        real = match.resolve()
        if match is not path and any(each in excluded for each in (real, *real.parents)):
            continue
        if not match.is_dir():
            files.setdefault(match, match is path)
        else:
            files.update(dict.fromkeys(_walk(match, excluded, set(), not_files), False))
    root = root_of(pattern)
    _warn_of_not_files([each for each in not_files if not (globs and globs.leaves_out(each, root))])
    if not files:
        raise UserError("holds no files" if matches else "matches no files", pattern)
    return [each for each in files.items() if not (globs and globs.leaves_out(each[0], root))]


def root_of(pattern: str) -> Path:
    """Return the folder that a pattern names, or that holds what it names."""
    path = Path(pattern).expanduser()
    if os.path.lexists(path):
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _why_no_file(path: Path) -> str:
    if path.is_symlink() and not path.exists():
        return f"is a dangling link to {path.readlink()}"
    return "is a pipe or a device"


def _warn_of_not_files(paths: Sequence[Path]) -> None:
    for path in paths[:_MAX_WARNINGS]:
        logger.warning("skipping %s, which %s", path, _why_no_file(path))
    if more := paths[_MAX_WARNINGS:]:
        logger.warning("skipping %s more dangling links, pipes or devices", f"{len(more):,}")


def _warn_of_missing_shards(paths: Sequence[Path]) -> None:
    """A name such as `train-00003-of-00008.parquet` tells how many shards there should be."""

    def series(path: Path) -> tuple[Path, str, int, str] | None:
        found = _SHARD_NUMBER.fullmatch(path.name)
        return found and (path.parent, found[1], int(found[4]), found[5])

    for each in filter(None, dict.fromkeys(map(series, paths))):
        folder, prefix, expected, suffix = each
        if (present := sum(series(path) == each for path in folder.iterdir())) < expected:
            shards = folder / f"{prefix}*-of-{expected:05}{suffix}"
            logger.warning("only %d of the %d shards %s are there", present, expected, shards)


def without_eval_files(training: Sequence[Path], evaluation: Sequence[Path]) -> set[Path]:
    """`--input_files corpus/ --eval_files corpus/test.txt` does not mean to train on the test."""
    held_out = set(map(identity_of, evaluation))
    kept = {path for path in training if identity_of(path) not in held_out}
    if training and not kept:
        logger.warning("the files to evaluate on are those to train on; the metrics will flatter")
    return kept or {*training}


def _walk(
    folder: Path, excluded: Collection[Path], visited: set[Path], not_files: list[Path]
) -> Iterator[Path]:
    real = folder.resolve()
    if real in visited:  # a loop of symbolic links
        return
    visited.add(real)
    with reporting_os_errors(folder):
        paths = sorted(folder.iterdir())
    for path in paths:
        if path.name.startswith(".") or path.name == _SPARK_MARK or real / path.name in excluded:
            continue
        if path.is_file():
            yield path
        elif not path.is_dir():
            not_files.append(path)
        elif not _is_foreruns(path):
            yield from _walk(path, excluded, visited, not_files)


def _is_foreruns(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in names) for names in _FORERUN_FOLDER_MARKS)


def _describe(
    path: Path, named: bool, folders: tuple[str, ...], known_digests: Mapping[str, str]
) -> Source:
    with reporting_os_errors(path):
        if not path.is_file():
            raise UserError(f"{_why_no_file(path)}; the corpus must be in files", path)
        status = path.stat()
        stamp = stamp_of(path)
        digest = known_digests.get(stamp) or file_digest(path)
    return Source(path, named, status.st_size, stamp, digest, folders)
