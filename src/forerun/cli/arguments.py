"""The parser that turns a command line into settings."""

import re
import typing
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import forerun
from forerun.files.errors import UserError
from forerun.launcher.exits import ExitReason, ExitStatus
from forerun.settings.base import Declaration, Settings, declarations, find_declaration
from forerun.settings.values import BOOLEAN_WORDS, without_none

GENERAL_FLAGS = (
    Declaration(None, "read settings from a TOML, YAML or JSON file; flags win over it",
                name="config", type=Path),
    Declaration(False, "print the result as one JSON value", name="json", type=bool),
    Declaration(False, "show only warnings and errors", name="quiet", type=bool),
)  # fmt: skip


class HelpRequested(Exception):
    """Only the parser can tell whether a `--help` is meant for a command that is launched."""


class ParsedCommand(NamedTuple):
    """A function whose docstring is its summary, and whose `settings` annotation has its flags."""

    run: Callable[[Any, bool], None]
    variants: Callable[[], Mapping[str, type[Settings]]] = dict  # `plan` has several sets of flags.

    @property
    def summary(self) -> str:
        return self.run.__doc__ or ""

    def settings(self) -> type[Settings]:
        """Import the settings class, which a quoted annotation has put off until now."""
        return typing.cast(type[Settings], typing.get_type_hints(self.run)["settings"])


class Invocation(NamedTuple):
    settings: Settings
    as_json: bool
    quiet: bool


def parse_arguments(settings: type[Settings], arguments: Sequence[str]) -> Invocation:
    """Flags take underscores or dashes; booleans take `--x`, `--x=True`, `--x false`, `--nox`.
    A repeated flag adds to a list, and otherwise replaces the earlier value."""
    positionals = deque(flag for flag in declarations(settings).values() if flag.positional)
    values: dict[str, Any] = {}
    words = deque(arguments)
    while words:
        word = words.popleft()
        if word in ("-h", "--help"):
            raise HelpRequested
        if positionals and positionals[0].verbatim and (word == "--" or not _is_flag(word)):
            values[positionals.popleft().name] = [*words] if word == "--" else [word, *words]
            break
        if _is_flag(word):
            key, equals, value = word.lstrip("-").partition("=")
            declaration, negated = _find_flag(settings, key)
            if negated and equals:
                raise UserError(f"--{key} takes no value")
            given: object = False
            if not negated:
                given = value if equals else _take_value(declaration, words, positionals)
            if declaration.name == "config" and "config" in values:
                raise UserError("--config is given twice; put the settings in one file")
            if declaration.name in values and _is_list(declaration):
                earlier = declaration.check(values[declaration.name]) or ()
                given = [*earlier, *(declaration.check(given) or ())]
            values[declaration.name] = given
        elif positionals and _is_list(positionals[0]):
            values.setdefault(positionals[0].name, []).append(word)
        elif positionals:
            values[positionals.popleft().name] = word
        else:
            raise UserError(f"unexpected argument {word!r}")

    config, as_json, quiet = (
        flag.check(values.pop(flag.name)) if flag.name in values else flag.default
        for flag in GENERAL_FLAGS
    )
    if config is not None:
        from forerun.settings.blocks import apply_overrides
        from forerun.settings.config_file import read_config

        flags = {name: declarations(settings)[name].check(raw) for name, raw in values.items()}
        values = apply_overrides(read_config(config, settings), flags)
    return Invocation(settings(**values), as_json, quiet)


def pick_variant(
    variants: Mapping[str, type[Settings]], arguments: Sequence[str]
) -> tuple[type[Settings], list[str]]:
    """Return the settings class that the first word names, and the remaining words. If none is
    named, it is the first class that knows the most of the flags, a config file's included."""
    if arguments and arguments[0] in variants:
        return variants[arguments[0]], list(arguments[1:])
    words = [part for word in arguments for part in word.split("=", 1)]
    keys = {word.lstrip("-").replace("-", "_") for word in words if _is_flag(word)}
    for word, value in pairwise(words):
        if word == "--config":
            from forerun.files.structured import LIMIT_CHARACTERS
            from forerun.files.text import read_text

            text = read_text(Path(value).expanduser(), limit=LIMIT_CHARACTERS)
            keys.update(
                re.findall(r"(?m)(?:^|[{,])\s*[\"']?(\w+)[\"']?\s*[:=]", text.replace("-", "_"))
            )
    best = max(variants.values(), key=lambda kind: len(keys & declarations(kind).keys()))
    return best, list(arguments)


def usage_error(cause: str | UserError) -> BaseException:
    """Every rank of a job has the same command line, so only one of them shows this error."""
    is_repeat = False
    with suppress(UserError):
        cluster = forerun.discover()
        is_repeat = cluster.is_follower or bool(cluster.is_worker and cluster.local_rank)
    reason = ExitReason("user_error", str(cause), ExitStatus.WRONG_USAGE)
    return reason.as_exception(is_repeat=is_repeat)


def _is_flag(word: str) -> bool:
    return word.startswith("--") or (word.startswith("-") and word[1:2].isalpha())


def _is_list(declaration: Declaration) -> bool:
    return typing.get_origin(without_none(declaration.type)) is tuple


def _find_flag(settings: type[Settings], key: str) -> tuple[Declaration, bool]:
    name = key.replace("-", "_")
    if name.startswith("no"):
        negated = declarations(settings).get(name[2:].removeprefix("_"))
        if negated and without_none(negated.type) is bool:
            return negated, True
    return find_declaration(settings, key, *GENERAL_FLAGS), False


def _take_value(declaration: Declaration, words: deque[str], positionals: Sized) -> object:
    """Take a flag's value from the words that follow it."""
    kind = without_none(declaration.type)
    has_value = bool(words) and not _is_flag(words[0])
    if kind is bool:
        # A word that is no boolean is left for a positional argument, if one is still open.
        takes_word = has_value and (not positionals or words[0].lower() in BOOLEAN_WORDS)
        return words.popleft() if takes_word else True
    if not has_value:
        raise UserError(f"{declaration.label} needs a value: {declaration.help}")
    if not _is_list(declaration) or positionals:
        return words.popleft()
    items = []  # The shell may have expanded a glob into many words.
    while words and not _is_flag(words[0]):
        items.append(words.popleft())
    return items
