"""Tab completion for bash, zsh and fish.

Each shell's script only calls `forerun --complete WORD…`, so it never goes out of date. Where that
prints nothing, the shell completes a file's name.
"""

import typing
from collections.abc import Mapping, Sequence
from typing import Literal

from forerun.cli.arguments import GENERAL_FLAGS, ParsedCommand
from forerun.settings.base import Declaration, declarations
from forerun.settings.values import without_none

SCRIPTS = {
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

Candidates = dict[str, str]  # It maps each word to a line on what the word means.


def complete(words: Sequence[str], commands: Mapping[str, ParsedCommand]) -> Candidates:
    """Return what the last of the words after `forerun` may become."""
    *before, current = words or [""]
    prefix = ""
    if current == "=":  # bash makes three words of `--flag=value`.
        current = ""
    elif current.startswith("--") and "=" in current:
        flag, _, current = current.partition("=")
        before, prefix = [*before, flag], f"{flag}="
    if current.startswith("--"):
        current = "--" + current[2:].replace("-", "_")
    found = _candidates([word for word in before if word != "="], current, commands)
    return {prefix + word: line for word, line in found.items() if word.startswith(current)}


def _candidates(
    before: list[str], current: str, commands: Mapping[str, ParsedCommand]
) -> Candidates:
    summaries = {name: command.summary for name, command in commands.items()}
    if not before:
        return {"--help": "", "--version": ""} if current.startswith("-") else summaries
    name, *rest = before
    if name not in commands:
        return summaries if before == ["help"] else {}
    variants = commands[name].variants()
    settings = variants.get(rest[0] if rest else "") or commands[name].settings()
    declared = [*declarations(settings).values(), *GENERAL_FLAGS]
    flags = {
        f"--{spelling}": flag
        for flag in declared
        if not flag.positional
        for spelling in (flag.name, *flag.aliases)
    }
    awaiting = None
    for index, word in enumerate(rest):
        if name == "launch" and not (awaiting or word.startswith("-")):
            return _candidates(rest[index + 1 if word == "forerun" else index :], current, commands)
        awaiting = flags.get("--" + word[2:].replace("-", "_")) if word.startswith("--") else None
        if awaiting and without_none(awaiting.type) is bool:
            awaiting = None
    if awaiting:
        return _choices(awaiting)
    if current.startswith("-"):
        return {"--help": "", **{word: flag.help for word, flag in flags.items()}}
    if name == "launch":
        return summaries
    if rest:
        return {}
    return _choices(declared[0]) if declared[0].positional else dict.fromkeys(variants, "")


def _choices(declaration: Declaration) -> Candidates:
    kind = without_none(declaration.type)
    return dict.fromkeys(typing.get_args(kind) if typing.get_origin(kind) is Literal else (), "")
