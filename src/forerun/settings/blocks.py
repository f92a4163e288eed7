"""Nested settings, as in a DeepSpeed config, where an error names its JSON path.

A block is declared as a dataclass: a field is a key, its type says what the key takes, and a field
without a default is required. A field of the type `OptInBlock | None` is None when switched off.
"""

import dataclasses
import difflib
import reprlib
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from forerun.files.errors import UserError, suggestion
from forerun.files.structured import parse_mapping
from forerun.settings.values import convert, without_none

LARGEST = 2**53  # Schedules are computed in doubles.
Whole = Annotated[int, -LARGEST]
Count = Annotated[int, 0]
Positive = Annotated[int, 1]

_MISSPELLING_SIMILARITY = 0.8


class ConfigKeyError(Exception):
    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause


class JsonObject(dict[str, Any]):
    """A setting that holds a block has this type. On a command line it is JSON text."""

    file: Path | None = None

    @classmethod
    def from_value(cls, value: object) -> Self:
        if isinstance(value, str):
            try:
                value = parse_mapping(value, "json", None)
            except UserError as error:
                raise ValueError(error.cause) from None
        if not isinstance(value, Mapping):
            raise ValueError(f"expected names and their values, got {reprlib.repr(value)}")
        return value if isinstance(value, cls) else cls(value)


@dataclass(frozen=True, kw_only=True)
class ConfigBlock:
    UNUSED: ClassVar[tuple[str, ...]] = ()
    """These keys are accepted, with any value, and have no effect."""

    def check(self) -> None:
        """Raise `ConfigKeyError`, with a path from this block, for a contradiction."""

    def idle_keys(self) -> Collection[str]:
        """List the paths, from this block, of the keys that the others leave without effect."""
        return ()


@dataclass(frozen=True, kw_only=True)
class OptOutBlock(ConfigBlock):
    """Only `"enabled": false` switches it off, and with it all that is inside."""


@dataclass(frozen=True, kw_only=True)
class OptInBlock(ConfigBlock):
    """Only `"enabled": true` switches it on."""


B = TypeVar("B", bound=ConfigBlock)


class BlockReader:
    """The reader collects in `unused` the paths of the keys that have no effect."""

    def __init__(self) -> None:
        self.unused: list[str] = []

    def value(self, kind: Any, content: object, path: str) -> Any:
        plain = without_none(kind)
        if isinstance(plain, type) and issubclass(plain, ConfigBlock):
            return self._switchable_block(plain, {} if content is None else content, path)
        if typing.get_origin(plain) is dict:
            return {
                str(name): self.value(typing.get_args(plain)[1], item, f"{path}.{name}")
                for name, item in as_object(content, path).items()
            }
        return read_scalar(kind, content, path)

    def _switchable_block(self, kind: type[B], value: object, path: str) -> B | None:
        content = dict(as_object(value, path))
        if not issubclass(kind, OptOutBlock | OptInBlock):
            return self._block(kind, content, path)
        enabled = read_scalar(bool | None, content.pop("enabled", None), f"{path}.enabled")
        if enabled is None:
            _check_names(kind, content, path)
        if enabled or (enabled is None and issubclass(kind, OptOutBlock)):
            return self._block(kind, content, path)
        for key in content:  # The values may be placeholders, so only the keys are checked.
            refuse_misspelling(str(key), _names(kind), path)
        if (enabled is None and content) or _switches_something_on(content):
            self.unused.append(f"{path} (not enabled)")
        return kind() if issubclass(kind, OptOutBlock) else None

    def _block(self, kind: type[B], content: Mapping[str, Any], path: str) -> B:
        _check_names(kind, content, path)
        values = {}
        for field in dataclasses.fields(kind):
            inner = f"{path}.{field.name}"
            if field.name in content:
                values[field.name] = self.value(field.type, content[field.name], inner)
            elif field.default is MISSING:
                raise ConfigKeyError(inner, "is required")
        block = kind(**values)
        try:
            block.check()
        except ConfigKeyError as error:
            raise ConfigKeyError(f"{path}.{error.path}", error.cause) from None
        unused = *kind.UNUSED, *block.idle_keys()
        self.unused += [f"{path}.{key}" for key in unused if has_key(content, key)]
        return block


def read_scalar(kind: Any, content: object, path: str) -> Any:
    """Read a number, a string or a list of them. In `Annotated[int, n]`, n is the minimum."""
    plain, minimum = without_none(kind), None
    if typing.get_origin(plain) is tuple and (content is not None or plain is kind):
        if not isinstance(content, list | tuple):
            raise ConfigKeyError(path, f"expected a list, got {reprlib.repr(content)}")
        inner = typing.get_args(plain)[0]
        return tuple(read_scalar(inner, item, f"{path}[{i}]") for i, item in enumerate(content))
    if content is None and typing.get_origin(plain) is Literal and "none" in typing.get_args(plain):
        return "none"
    if typing.get_origin(plain) is Annotated:
        base, minimum = typing.get_args(plain)
        kind = base if plain is kind else base | None
    try:
        value = convert(content, kind)
    except ValueError as error:
        raise ConfigKeyError(path, str(error)) from None
    if minimum is not None and value is not None and not minimum <= value <= LARGEST:
        bound = f"at least {minimum}" if value < minimum else f"at most {LARGEST}"
        raise ConfigKeyError(path, f"must be {bound}, not {reprlib.repr(value)}")
    return value


def as_object(content: object, path: str) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise ConfigKeyError(path, f"expected names and their values, got {reprlib.repr(content)}")
    return content


def has_key(content: object, path: str) -> bool:
    for key in path.split("."):
        if not (isinstance(content, Mapping) and key in content):
            return False
        content = content[key]
    return True


def refuse_misspelling(key: str, known: Collection[str], path: str) -> None:
    """Where unknown keys are allowed, refuse only one that is nearly a known key."""
    nearest = difflib.get_close_matches(key.lower(), known, 1, _MISSPELLING_SIMILARITY)
    if nearest and key not in known:
        raise ConfigKeyError(
            f"{path}.{key}".lstrip("."), f"unknown key; did you mean {nearest[0]}?"
        )


def to_json(value: object) -> Any:
    """Write a block as JSON, with the defaults filled in. Reading that gives the same block."""
    if isinstance(value, ConfigBlock):
        keys = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        content = {key: to_json(item) for key, item in keys.items() if item is not None}
        return {"enabled": True, **content} if isinstance(value, OptInBlock) else content
    if isinstance(value, Mapping):
        return {name: to_json(item) for name, item in value.items()}
    return list(value) if isinstance(value, tuple) else value


def with_defaults(kind: type[ConfigBlock], block: ConfigBlock | None) -> dict[str, Any]:
    """Show a user every switch and every default, even of the blocks that are off."""
    content: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        inner, value = without_none(field.type), getattr(block or kind, field.name, MISSING)
        if isinstance(inner, type) and issubclass(inner, OptOutBlock | OptInBlock):
            content[field.name] = with_defaults(
                inner, value if isinstance(value, ConfigBlock) else None
            )
        elif value is not MISSING:
            content[field.name] = to_json(value)
    is_on = block is not None and (isinstance(block, OptInBlock) or _switches_something_on(content))
    return {"enabled": is_on, **content}


def merged(base: object, changes: object) -> object:
    """Return `base`, with each key that `changes` has replaced, at any depth."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: merged(base.get(key), item) for key, item in changes.items()}}


def apply_overrides(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Override settings by name. A block among the changes alters single keys of the base's."""
    values = {**base, **changes}
    for name, block in changes.items():
        if isinstance(block, JsonObject) and isinstance(base.get(name), Mapping):
            values[name] = JsonObject.from_value(merged(base[name], block))
    return values


def leaves(content: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of everything that is not itself an object."""
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def _names(kind: type[ConfigBlock]) -> list[str]:
    switch = ["enabled"] if issubclass(kind, OptOutBlock | OptInBlock) else []
    return [*switch, *(field.name for field in dataclasses.fields(kind)), *kind.UNUSED]


def _check_names(kind: type[ConfigBlock], content: Mapping[str, Any], path: str) -> None:
    names = _names(kind)
    for key in content:
        if key not in names:
            raise ConfigKeyError(
                f"{path}.{key}", f"unknown key{suggestion(str(key).lower(), names)}"
            )


def _switches_something_on(content: Mapping[str, Any], depth: int = 2) -> bool:
    return depth > 0 and any(
        item.get("enabled") is True or _switches_something_on(item, depth - 1)
        for item in content.values()
        if isinstance(item, Mapping)
    )
