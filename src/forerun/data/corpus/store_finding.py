"""Telling the inputs that are prepared token stores from those that are text, and naming inputs."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from forerun.data.corpus.sources import ExcludedGlobs, root_of
from forerun.data.corpus.store import BUILDING, LOCK, MANIFEST, MIXTURE, TOKENS
from forerun.files.addresses import redacted
from forerun.files.errors import UserError
from forerun.files.remote import DOWNLOADS

logger = logging.getLogger(__name__)


def find_stores(
    pattern: str, own: Path, exclude: Collection[Path] = (), globs: ExcludedGlobs | None = None
) -> list[Path]:
    """Return the stores that a path, a folder or a glob stands for, or none if it stands for text.
    `own` is the folder that is being prepared, which may lie among its own text."""
    path, excluded = Path(pattern).expanduser(), {each.resolve() for each in exclude}
    if is_named := os.path.lexists(path):
        if (path / MIXTURE).is_file() and path.resolve() != own.resolve():
            raise UserError("holds a prepared mixture; give it as --data_dir", path)
        matches = [path]
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    stores: list[Path] = []
    others: list[Path] = []
    visited: set[Path] = set()
    for match in matches:
        if is_named or excluded.isdisjoint(match.resolve().parents):
            for each in _stores_and_files(match, own.resolve(), excluded, visited):
                (stores if each.is_dir() else others).append(each)
    found = {*stores}
    other = next((each for each in others if found.isdisjoint(each.parents)), None)
    if not (stores and other):
        root = root_of(pattern)
        kept = [each for each in stores if not (globs and globs.leaves_out(each / MANIFEST, root))]
        if stores and not kept:
            raise UserError("--exclude leaves out all the token stores", pattern)
        return kept
    if not found.isdisjoint(matches):
        cause = f"matches both token stores, such as {stores[0]}, and files, such as {other}"
        raise UserError(f"{cause}; give them as separate inputs", pattern)
    logger.warning(
        f"{pattern} is read as text, since it holds {other}, so the token stores in it, such as "
        f"{stores[0]}, are skipped; to train on those, give a glob that matches only them"
    )
    return []


def _stores_and_files(
    path: Path, own: Path, excluded: Collection[Path], visited: set[Path]
) -> Iterator[Path]:
    """Yield the stores under `path`, and one file of each folder that is no store."""
    real = path.resolve()
    if real in excluded or real in visited:
        return
    if not path.is_dir():
        yield path
        return
    visited.add(real)
    if real != own and _is_store(path):
        yield path
    elif not ((path / MIXTURE).exists() or (path / "run.json").exists()) or real == own:
        with os.scandir(path) as listing:
            entries = [each for each in listing if not each.name.startswith(".")]
        if real == own and _is_store(path):
            return  # Its files are its own, or the text that it was made from.
        files = (Path(each) for each in entries if not each.is_dir())
        if file := next((each for each in files if real / each.name not in excluded), None):
            yield file
        for folder in sorted(Path(each) for each in entries if each.is_dir()):
            yield from _stores_and_files(folder, own, excluded, visited)


def _is_store(folder: Path) -> bool:
    """One that a job has begun counts too, so that it is reported and not passed over."""
    is_complete = (folder / MANIFEST).is_file() and (folder / TOKENS).exists()
    return is_complete or any((folder / name).exists() for name in (BUILDING, LOCK, DOWNLOADS))


def input_names(patterns: Sequence[str]) -> list[str]:
    """Name each input by the end of its path: as much of it as tells the inputs apart."""
    paths = [_name_parts(pattern) for pattern in patterns]
    for depth in (1, 2):
        names = ["-".join(parts[-depth:]) for parts in paths]
        if len({name.casefold() for name in names}) == len(names):
            return names
    return [f"{parts[-1]}-{number}" for number, parts in enumerate(paths, 1)]


def _name_parts(pattern: str) -> list[str]:
    """`data/web-*.jsonl` gives `data` and `web`, and `books/*.txt` gives `books`."""
    pattern = redacted(pattern).replace("***@", "").removesuffix("?***")
    stem = "".join(takewhile(lambda character: character not in "*?[", pattern))
    parts = list(Path(stem).parts)
    if parts and stem == pattern and not (pattern.endswith("/") or Path(pattern).is_dir()):
        parts[-1] = parts[-1].partition(".")[0]
    names = (re.sub(r"[\s./\\:]+", "_", part).strip("_-")[:60] for part in parts)
    return [name for name in names if name] or ["input"]
