"""The public API and the flags, a line for each promise. Run it to add to surface.txt the new ones
that the manual documents."""

import inspect
import re
import typing
from pathlib import Path

import forerun
import forerun.simulator
from forerun.cli.arguments import GENERAL_FLAGS
from forerun.cli.reference import commands
from forerun.settings.base import Settings, declarations
from forerun.settings.values import without_none

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_suffix(".txt")


def _flags(command, declared):
    places = [each.name for each in declared if each.positional]
    yield from (f"forerun {command} argument {place}: {name}" for place, name in enumerate(places))
    for each in declared:
        yield from (f"forerun {command} --{name}" for name in (each.name, *each.aliases))
        if typing.get_origin(kind := without_none(each.type)) is typing.Literal:
            yield from (f"forerun {command} --{each.name} {word}" for word in typing.get_args(kind))


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            position = "*" if each.kind is each.KEYWORD_ONLY else place
            yield f"{name}({position}: {each.name}{'=' * (each.default is not each.empty)})"


def _members(name, thing):
    yield name
    if not inspect.isclass(thing):
        yield from _parameters(name, thing)
        return
    own = [each for each in thing.__mro__ if each.__module__.startswith("forerun")]
    members = {each for kind in own for each in (*vars(kind), *inspect.get_annotations(kind))}
    if issubclass(thing, Settings):
        members = {"from_mapping", "replace", "to_dict"}  # its keywords are its command's flags
    elif any({"__init__", "_fields"} & vars(each).keys() for each in own):
        yield from _parameters(name, thing)
    for member in (each for each in members if not each.startswith("_")):
        yield f"{name}.{member}"
        if inspect.isroutine(method := getattr(thing, member, None)) and callable(method):
            yield from _parameters(f"{name}.{member}", method)


def surface():
    lines = set(_flags("COMMAND", GENERAL_FLAGS))
    for command, _, settings in commands():
        lines |= {f"forerun {command}", *_flags(command, declarations(settings).values())}
    for module in (forerun, forerun.simulator):
        for name in module.__all__:
            lines.update(_members(f"{module.__name__}.{name}", getattr(module, name)))
    return lines


def documented():
    """The flags, and the names that the manual shows as code together with their owners'."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    code = re.findall(r"```.*?```|`[^`]+`", "".join(map(Path.read_text, pages)), re.DOTALL)
    words = set(re.findall(r"\w+", " ".join(code)))
    return {
        line
        for line in surface()
        if line.startswith("forerun ") or words.issuperset(line.partition("(")[0].split("."))
    }


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | documented())))
