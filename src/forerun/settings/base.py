"""How settings are declared.

A group of settings is a frozen dataclass whose fields are made by `setting`; its docstring is the
group's title. A command's settings inherit from the groups that it needs, so every name is flat,
and is the same as a flag, as a key in a config file and as a keyword in Python.

A flag of a training command also declares what a resume and `--resume_from` do with it.
`training/manifest.py` applies those policies.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from forerun.files.addresses import redacted
from forerun.files.errors import UserError, suggestion
from forerun.files.texts import with_iterables_as_texts
from forerun.settings.values import command_words, convert, expand_count

REQUIRED: Any = object()
_NOT_GIVEN: Any = object()


@dataclass(frozen=True)
class Declaration:
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    positional: bool = False
    verbatim: bool = False  # the rest of the command line, word for word
    abbreviated: bool = False  # a count that may be written as 300M
    takes_texts: bool = False  # documents in memory, in place of a path
    common: bool = False  # one of the few that a newcomer needs, listed first
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    resume: Literal["fixed", "free", "warn", "content", "early_stop"] = "fixed"
    """Whether it may change when a run is resumed. `warn` is for what changes only the rounding
    and dropout's draws. With `content` a path may move, and what it holds is compared.
    `early_stop` is free, unless the run stops early and so depends on it."""
    inherit: Literal["if_given", "path", "locked", "never"] = "if_given"
    """Whether `--resume_from` takes it from the parent run. A `path` is taken as the parent
    resolved it. `locked` is for what the weights depend on, and refuses another value."""
    one_of: str = ""
    """Flags with the same name here are alternatives: giving one drops those of the parent."""
    per_node: bool = False
    """Whether a node keeps its own value, in place of rank 0's."""
    # These are filled in from the dataclass field.
    name: str = ""
    type: Any = None
    group: str = ""

    @property
    def label(self) -> str:
        return self.name.upper() if self.positional else f"--{self.name}"

    def check(self, value: object) -> Any:
        """`value` as this setting's type; text is read as on a command line."""
        try:
            value = expand_count(value) if self.abbreviated else value
            value = with_iterables_as_texts(value) if self.takes_texts else value
            value = command_words(value) if self.verbatim else convert(value, self.type)
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, int | float):
                    self._check_range(item)
        except ValueError as error:
            raise UserError(f"{self.label}: {error}") from None
        return value

    def _check_range(self, number: float) -> None:
        if self.above is not None and number <= self.above:
            raise ValueError(f"must be above {self.above}, not {number}")
        if self.at_least is not None and number < self.at_least:
            raise ValueError(f"must be at least {self.at_least}, not {number}")
        if self.below is not None and number >= self.below:
            raise ValueError(f"must be below {self.below}, not {number}")
        if self.at_most is not None and number > self.at_most:
            raise ValueError(f"must be at most {self.at_most}, not {number}")


def setting(default: Any, help: str, **details: Any) -> Any:
    """Declare a field. `details` are the optional fields of `Declaration`."""
    metadata = {"declaration": Declaration(default, help, **details)}
    return dataclasses.field(default=_NOT_GIVEN, metadata=metadata)


# These say where a run executes and how it is watched, and leave its result alone.
runtime_setting = partial(setting, resume="free", inherit="never")


@dataclass(frozen=True, kw_only=True)
class Settings:
    given: Mapping[str, Any] = dataclasses.field(init=False, repr=False, compare=False)
    """What the user set, as opposed to what a default filled in."""

    def __post_init__(self) -> None:
        declared = declarations(type(self))
        given = {
            name: declaration.check(getattr(self, name))
            for name, declaration in declared.items()
            if getattr(self, name) is not _NOT_GIVEN
        }
        values = {name: declaration.default for name, declaration in declared.items()}
        values |= {**self.recipe_defaults(given), **given}
        for name, value in values.items():
            if value is REQUIRED or (value == () and declared[name].default is REQUIRED):
                raise UserError(f"{declared[name].label} is required: {declared[name].help}")
            object.__setattr__(self, name, value)
        object.__setattr__(self, "given", given)
        self.validate()

    def recipe_defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Defaults that depend on what was given, and win over the declared ones."""
        return {}

    def validate(self) -> None:
        """Refuse settings that contradict each other. Overrides call `super()`."""

    @classmethod
    def ignored(cls) -> set[str]:
        """The settings that are taken only because another command's flags are."""
        return set()

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """As the constructor, but with aliases, dashes and a suggestion for an unknown key."""
        return cls(**{find_declaration(cls, key).name: value for key, value in values.items()})

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed, and the defaults worked out again."""
        return self.from_mapping({**self.given, **changes})

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in declarations(type(self))}

    @property
    def asked_for(self) -> Mapping[str, Any]:
        """What the user set, by a flag or through a file that stands in for flags."""
        return self.given

    def gives(self, one_of: str) -> bool:
        """Tell whether the user set any flag of this set of alternatives."""
        declared = declarations(type(self))
        return any(declared[name].one_of == one_of for name in self.given)

    def recorded_values(self) -> dict[str, Any]:
        """Every value, in the form that `run.json` holds, which is without credentials."""
        return {name: _as_json(value) for name, value in self.to_dict().items()}


def _as_json(value: object) -> object:
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    return redacted(str(value)) if isinstance(value, str | Path) else value


def declarations(settings: type[Settings]) -> dict[str, Declaration]:
    """Every setting of a class by name, group by group in the order of its bases."""
    return dict(_declarations(settings))  # type: ignore[arg-type]


@functools.cache
def _declarations(settings: type[Settings]) -> dict[str, Declaration]:
    found: dict[str, Declaration] = {}
    fields = {field.name: field for field in dataclasses.fields(settings)}
    for group in settings.__mro__:
        for name in inspect.get_annotations(group):
            field = fields.get(name)
            if field and "declaration" in field.metadata and name not in found:
                title = (group.__doc__ or "").partition("\n")[0].rstrip(".")
                found[name] = dataclasses.replace(
                    field.metadata["declaration"], name=name, type=field.type, group=title
                )
    return found


def names_in(*groups: type[Settings]) -> set[str]:
    return {name for group in groups for name in declarations(group)}


def find_declaration(settings: type[Settings], key: str, *more: Declaration) -> Declaration:
    spellings = {
        spelling: declaration
        for declaration in (*declarations(settings).values(), *more)
        for spelling in (declaration.name, *declaration.aliases)
    }
    spelling = key.replace("-", "_").lower()
    if spelling not in spellings:
        raise UserError(f"unknown setting {key!r}{suggestion(spelling, spellings)}")
    return spellings[spelling]
