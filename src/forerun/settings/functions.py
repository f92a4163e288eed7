"""A setting that names the user's own Python functions."""

import importlib
import reprlib
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from forerun.files.errors import UserError

Function = Callable[[Any], Any]


class Functions(dict[str, str | Function]):
    """Each name maps to a function, or to where it is: `file.py:function` or `module:function`. On
    a command line this is written `name=file.py:function,…`."""

    @classmethod
    def from_value(cls, value: object) -> Self:
        if isinstance(value, str):
            value = dict(pair.strip().partition("=")[::2] for pair in value.split(","))
        if not isinstance(value, Mapping) or not all(map(_is_function, value.values())):
            raise ValueError(f"expected NAME=FILE.py:FUNCTION, got {reprlib.repr(value)}")
        return cls(value)

    def load(self) -> dict[str, Function]:
        return {name: spec if callable(spec) else _load(spec) for name, spec in self.items()}


def _is_function(value: object) -> bool:
    return callable(value) or (isinstance(value, str) and all(value.rpartition(":")))


def _load(spec: str) -> Function:
    module, _, name = spec.rpartition(":")
    try:
        if module.endswith(".py"):
            names = runpy.run_path(str(Path(module).expanduser()))
        else:
            names = vars(importlib.import_module(module))
    except Exception as error:
        raise UserError(f"cannot be loaded: {type(error).__name__}: {error}", module) from error
    function: Function | None = names.get(name)
    if not callable(function):
        raise UserError(f"has no function {name}", module)
    return function
