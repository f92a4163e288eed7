"""Finding a checkpoint's prefix, which is not itself a file, from the path that a user gives."""

import logging
import re
from pathlib import Path, PureWindowsPath

from google.protobuf import text_format

from forerun.files.errors import UserError, reporting_os_errors
from forerun.files.text import read_text
from forerun.formats.protobuf import Field, message_classes
from forerun.formats.tf_checkpoint.table import is_table

logger = logging.getLogger(__name__)

LIMIT_STATE_CHARACTERS = 1 << 24

_STATE_NAME = "checkpoint"
_State = message_classes({"State": [Field(1, "model_checkpoint_path", "string")]})["State"]
_PART = re.compile(r"(.+)\.(?:index|meta|data-\d{5}-of-\d{5})")


def find_checkpoint(path: Path) -> Path | None:
    """Return the prefix, given it, one of the checkpoint's files or its folder; otherwise None.

    What is plainly meant as a checkpoint but is incomplete or ambiguous is an error.
    """
    with reporting_os_errors(path):
        if _has_index(path):
            return path
        if path.is_dir():
            return _in_folder(path)
        if path.name == _STATE_NAME and path.is_file():
            return _in_folder(path.parent)
        part = _PART.fullmatch(path.name)
        prefix = path.parent / part[1] if part else path
        if _has_index(prefix) or _has_data(prefix) or (part and path.is_file()):
            return _complete(prefix)
    return None


def _has_index(prefix: Path) -> bool:
    return Path(f"{prefix}.index").is_file()


def _has_data(prefix: Path) -> bool:
    start = f"{prefix.name}.data-00000-of-"
    return any(path.name.startswith(start) for path in prefix.parent.glob("*.data-00000-of-*"))


def _in_folder(folder: Path) -> Path | None:
    state_path = folder / _STATE_NAME
    newest = _newest(state_path) if state_path.is_file() else None
    if newest:
        # The file often holds an absolute path from before the folder was copied or moved.
        for prefix in (folder / PureWindowsPath(newest).name, folder / newest):
            if _has_index(prefix):
                return prefix
    prefixes = _prefixes(folder)
    if len(prefixes) > 1:
        cause = f"holds {len(prefixes)} checkpoints; name one of them, such as {prefixes[-1]}"
        raise UserError(cause, folder)
    if newest and not prefixes:
        raise UserError(f"names the checkpoint {newest}, which is not there", state_path)
    if newest:
        logger.warning("%s names %s, which is not there; using %s", state_path, newest, prefixes[0])
    return _complete(prefixes[0]) if prefixes else None


def _prefixes(folder: Path) -> list[Path]:
    """Other tools write .index files too, and macOS adds a "._" twin of each file to archives."""
    shards = folder.glob("?*.data-00000-of-?????")
    indexes = (path for path in folder.glob("?*.index") if path.is_file() and is_table(path))
    parts = (path for path in (*shards, *indexes) if not path.name.startswith("._"))
    return sorted({path.with_suffix("") for path in parts})


def _complete(prefix: Path) -> Path:
    if not _has_index(prefix):
        raise UserError("is missing, and the checkpoint needs it", f"{prefix}.index")
    return prefix


def _newest(state_path: Path) -> str | None:
    """Read the newest checkpoint's path, or return None if the file is some other program's."""
    state = _State()
    try:
        text = read_text(state_path, limit=LIMIT_STATE_CHARACTERS)
        text_format.Merge(text, state, allow_unknown_field=True)
    except (UserError, text_format.ParseError, RecursionError):
        return None
    return state.model_checkpoint_path or None
