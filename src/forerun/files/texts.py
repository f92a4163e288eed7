"""Text that a Python program has in memory, as an input."""

import atexit
import json
import os
import re
import reprlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any

from forerun.files.addresses import is_address
from forerun.files.errors import UserError, reporting_os_errors

_FOLDER_PREFIX = "forerun-texts-"


class Texts:
    """Documents to give in place of a path: strings, or records such as a `datasets.Dataset` has.

    They are read once, as a stream, into a temporary JSONL file that lasts until the program ends.
    So a generator will do, worker processes can read them, and a run knows them again by their
    content. `name` is what a mixture calls this input.
    """

    def __init__(self, documents: Iterable[str | Mapping[str, Any]], name: str = "texts") -> None:
        # Going through any of these would give characters or names, and not documents.
        if isinstance(documents, str | bytes | Mapping) or hasattr(documents, "columns"):
            kind = type(documents).__name__
            raise UserError(
                f"Texts needs documents, not a {kind}; give a list, a split or a column"
            )
        if isinstance(documents, Set):
            raise UserError("a set has another order in each process; sort the documents first")
        if not re.fullmatch(r"\w[\w-]{0,59}", name):
            raise UserError(f"the name {name!r} must be letters, digits and dashes")
        folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        atexit.register(_remove, folder, os.getpid())
        self._path = folder / f"{name}.jsonl"
        # A lone surrogate is written as JSON's own escape, and is the reader's to deal with.
        with self._path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for number, document in enumerate(documents, 1):
                line = json.dumps(_record(document, name, number), ensure_ascii=False)
                with reporting_os_errors(self._path):
                    print(line, file=file)

    def __fspath__(self) -> str:
        return str(self._path)


def with_iterables_as_texts(value: object) -> object:
    """Lists and tuples name files, as they always have. Any other iterable holds documents, unless
    it starts with a path, as the result of a glob does."""
    if isinstance(value, list | tuple):
        return [with_iterables_as_texts(item) for item in value]
    if isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable):
        return value
    rest = iter(value)
    first = list(islice(rest, 1))
    if any(map(_is_path, first)):
        raise ValueError(
            f"the first item, {str(first[0])!r}, names a file; give files as a sorted list, "
            "or documents as forerun.Texts"
        )
    return Texts(chain(first, rest) if rest is value else value)


def _is_path(item: object) -> bool:
    if isinstance(item, str):
        return os.path.lexists(item) or (is_address(item) and len(item.split()) == 1)
    return isinstance(item, os.PathLike)


def is_temporary(path: Path) -> bool:
    return path.parent.name.startswith(_FOLDER_PREFIX)


def _record(document: object, name: str, number: int) -> dict[str, object]:
    """Only a record's text is kept: its other columns may be pictures or long arrays."""
    if isinstance(document, str | None):
        return {"text": document}
    if not isinstance(document, Mapping):
        cause = f"document {number:,} is neither a string nor a record: {reprlib.repr(document)}"
        raise UserError(cause, name)
    return {str(key): value for key, value in document.items() if _is_text(value)}


def _is_text(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(line, str) for line in value)
    return isinstance(value, str | None)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the handler, but not the file.
        shutil.rmtree(folder, ignore_errors=True)
