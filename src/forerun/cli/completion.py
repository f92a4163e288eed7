"""Completing a command line in bash, zsh and fish.

Each shell's script only calls `forerun --complete WORD…`, so it never goes out of date. Where that
prints nothing, the shell completes a file's name.
"""

import importlib
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from forerun.cli.arguments import GENERAL_FLAGS
from forerun.cli.main import COMMANDS
from forerun.cli.output import print_result
from forerun.settings.base import REQUIRED, Declaration, Settings, declarations, setting
from forerun.settings.values import without_none

_SCRIPTS = {
    "bash": """\
_forerun() {
    local word
    COMPREPLY=()
    while IFS=$'\\t' read -r word _; do
        COMPREPLY+=("$word")
    done < <(forerun --complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _forerun forerun""",
    "zsh": """\
_forerun() {
    local -a found=(${(f)"$(forerun --complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then
        found=("${(@)found//$'\\t'/:}")
        _describe forerun found
    else
        compset -P '--*='
        _files
    fi
}
compdef _forerun forerun""",
    "fish": """\
function __forerun_finds
    set -l current (commandline -ct)
    set -g __forerun_found (forerun --complete (commandline -opc)[2..] "$current" 2>/dev/null)
    set -q __forerun_found[1]
end
complete -c forerun -n __forerun_finds -f -a '$__forerun_found'""",
}

Candidates = dict[str, str]
"""Words, each with a line on what it means."""


@dataclass(frozen=True, kw_only=True)
class CompletionSettings(Settings):
    """The shell."""

    shell: Literal["bash", "zsh", "fish"] = setting(REQUIRED, "bash, zsh or fish", positional=True)


SETTINGS = CompletionSettings


def run(settings: CompletionSettings, as_json: bool) -> None:
    print_result(script := _SCRIPTS[settings.shell], as_json, script)


def complete(words: Sequence[str]) -> Candidates:
    """What the last of the words after `forerun` may become."""
    *before, current = words or [""]
    prefix = ""
    if current == "=":  # bash makes three words of `--flag=value`
        current = ""
    elif current.startswith("--") and "=" in current:
        flag, _, current = current.partition("=")
        before, prefix = [*before, flag], f"{flag}="
    if current.startswith("--"):
        current = "--" + current[2:].replace("-", "_")
    found = _candidates([word for word in before if word != "="], current)
    return {prefix + word: line for word, line in found.items() if word.startswith(current)}


def _candidates(before: list[str], current: str) -> Candidates:
    if not before:
        return {"--help": "", "--version": ""} if current.startswith("-") else COMMANDS
    name, *rest = before
    if name not in COMMANDS:
        return COMMANDS if before == ["help"] else {}
    command = importlib.import_module(f"forerun.cli.{name}")
    variants = getattr(command, "VARIANTS", {})
    kind = variants.get(rest[0] if rest else None, command.SETTINGS)
    declared = [*declarations(kind).values(), *GENERAL_FLAGS]
    flags = {
        f"--{spelling}": each
        for each in declared
        if not each.positional
        for spelling in (each.name, *each.aliases)
    }
    awaiting = None
    for index, word in enumerate(rest):
        if name == "launch" and not (awaiting or word.startswith("-")):
            return _candidates(rest[index + (word == "forerun") :], current)
        awaiting = flags.get("--" + word[2:].replace("-", "_")) if word.startswith("--") else None
        if awaiting and without_none(awaiting.type) is bool:
            awaiting = None
    if awaiting:
        return _choices(awaiting)
    if current.startswith("-"):
        return {"--help": "", **{flag: each.help for flag, each in flags.items()}}
    if name == "launch":
        return COMMANDS
    if rest:
        return {}
    return _choices(declared[0]) if declared[0].positional else dict.fromkeys(variants, "")


def _choices(declaration: Declaration) -> Candidates:
    kind = without_none(declaration.type)
    return dict.fromkeys(typing.get_args(kind) if typing.get_origin(kind) is Literal else (), "")
