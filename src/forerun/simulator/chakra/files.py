"""The names of a trace's files: `PREFIX.0.et` and so on, and `PREFIX.groups.json` beside them."""

import re
from pathlib import Path

from forerun.files.errors import UserError, reporting_os_errors

SUFFIX = ".et"


def is_trace(path: Path) -> bool:
    """Tell whether `path` is a trace's prefix, one of its files, or the folder that holds it."""
    if path.is_file():
        return path.suffix.lower() == SUFFIX
    return bool(rank_files(prefix_of(path)))


def prefix_of(path: Path) -> Path:
    if path.is_dir() and not rank_files(path):
        firsts = sorted(path.glob(f"*.0{SUFFIX}"))
        if len(firsts) > 1:
            example = str(firsts[0]).removesuffix(f".0{SUFFIX}")
            raise UserError(f"holds {len(firsts):,} traces; name one, such as {example}", path)
        path = firsts[0] if firsts else path
    return Path(re.sub(r"(\.\d+)?\.et$", "", str(path)))


def rank_file(prefix: Path, rank: int) -> Path:
    return Path(f"{prefix}.{rank}{SUFFIX}")


def groups_file(prefix: Path) -> Path:
    return Path(f"{prefix}.groups.json")


def rank_files(prefix: Path) -> dict[int, Path]:
    """Find the files that exist, by rank."""
    if not prefix.parent.is_dir():
        return {}
    pattern = re.compile(rf"{re.escape(prefix.name)}\.(0|[1-9][0-9]*)\.et")
    with reporting_os_errors(prefix.parent):
        matches = ((pattern.fullmatch(path.name), path) for path in prefix.parent.iterdir())
        return {int(match[1]): path for match, path in matches if match}


def files_behind(output: Path | None) -> list[Path]:
    """List what writing a timeline to `output` would replace: for `.et`, a whole trace."""
    if output is None or output.suffix != SUFFIX:
        return [output] if output else []
    prefix = prefix_of(output)
    return [*(rank_files(prefix) | {0: rank_file(prefix, 0)}).values(), groups_file(prefix)]
