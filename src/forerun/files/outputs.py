"""Refusing a file to write before the work for it is done."""

import os
from collections.abc import Iterable
from pathlib import Path

from forerun.files.errors import UserError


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
