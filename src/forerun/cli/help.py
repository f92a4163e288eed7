"""`--help` and the flag reference, from the settings' declarations."""

import shutil
import textwrap
import typing
from pathlib import Path
from typing import Literal

from forerun.cli.arguments import GENERAL_FLAGS
from forerun.settings.base import REQUIRED, Declaration, Settings, declarations
from forerun.settings.values import without_none

_HELP_COLUMN = 34
IGNORED = "The other flags of `train` are taken too, and have no effect here."
_NAMES_OF_PATHS = "_file", "_files", "checkpoint", "profile", "_config"


def command_help(command: str, summary: str, settings: type[Settings]) -> str:
    positionals = [flag.label for flag in declarations(settings).values() if flag.positional]
    lines = [" ".join(["usage: forerun", command, *positionals, "[flags]"]), "", summary]
    width = max(60, min(shutil.get_terminal_size().columns, 110)) - _HELP_COLUMN
    for title, members in {**groups(settings), "General": list(GENERAL_FLAGS)}.items():
        lines += ["", f"{title}:"]
        for declaration in members:
            usage = f"  {usage_of(declaration)}"
            default = default_of(declaration)
            text = textwrap.wrap(declaration.help + (f" [{default}]" if default else ""), width)
            if len(usage) < _HELP_COLUMN - 1:
                usage = usage.ljust(_HELP_COLUMN) + text.pop(0)
            lines += [usage, *(" " * _HELP_COLUMN + line for line in text)]
    return "\n".join(lines + (["", IGNORED] if settings.ignored() else []))


def groups(settings: type[Settings]) -> dict[str, list[Declaration]]:
    grouped: dict[str, list[Declaration]] = {"Start here": []}
    ignored = settings.ignored()
    for name, declaration in declarations(settings).items():
        first = declaration.common or declaration.positional
        if name not in ignored:
            grouped.setdefault("Start here" if first else declaration.group, []).append(declaration)
    return {title: members for title, members in grouped.items() if members}


def usage_of(declaration: Declaration) -> str:
    if declaration.positional:
        return declaration.label
    names = ", ".join(f"--{name}" for name in (declaration.name, *declaration.aliases))
    return f"{names} {_placeholder(without_none(declaration.type), declaration.name)}".rstrip()


def default_of(declaration: Declaration) -> str:
    default = declaration.default
    if default is REQUIRED:
        return "required"
    if default is None or default == () or default is False:
        return ""
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "true" if default is True else str(default)


def _placeholder(kind: typing.Any, name: str) -> str:
    if typing.get_origin(kind) is Literal:
        return "|".join(typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        return _placeholder(typing.get_args(kind)[0], name) + ",…"
    if hasattr(kind, "from_value"):
        return "TIME" if issubclass(kind, float) else "VALUE"
    text = "PATH" if name.endswith(_NAMES_OF_PATHS) else "NAME"
    return {bool: "", int: "N", float: "X", Path: "PATH"}.get(kind, text)
