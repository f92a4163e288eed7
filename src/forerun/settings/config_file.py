"""A `--config` file: settings by name in TOML, YAML or JSON, at the top or in sections."""

from pathlib import Path
from typing import Any

from forerun.files.errors import UserError
from forerun.files.structured import LIMIT_CHARACTERS, line_of_key, parse_mapping
from forerun.files.text import read_text
from forerun.settings.base import Settings, declarations, find_declaration
from forerun.settings.blocks import JsonObject
from forerun.settings.values import without_none

_LANGUAGES = {".json": "json", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}


def read_config(path: Path, settings: type[Settings]) -> dict[str, Any]:
    language = _LANGUAGES.get(path.suffix.lower())
    if language is None:
        raise UserError(f"a config file's name must end in {', '.join(_LANGUAGES)}", path)
    # JSON parses fast, and carries a command's settings, with all its paths, to its workers.
    text = read_text(path, limit=LIMIT_CHARACTERS * (64 if language == "json" else 1))
    values: dict[str, Any] = {}
    for title, content in parse_mapping(text, language, path).items():
        is_section = isinstance(content, dict) and not _is_mapping_setting(settings, str(title))
        for key, value in (content if is_section else {title: content}).items():
            try:
                declaration = find_declaration(settings, str(key))
                if declaration.name in values:
                    raise UserError(f"{key} is set twice")
                values[declaration.name] = value = declaration.check(value)
                if isinstance(value, JsonObject):
                    value.file = path  # Its keys are checked later.
            except UserError as error:
                raise UserError(error.cause, path, line_of_key(text, str(key))) from None
    return values


def _is_mapping_setting(settings: type[Settings], key: str) -> bool:
    declaration = declarations(settings).get(key.replace("-", "_").lower())
    kind = declaration and without_none(declaration.type)
    return isinstance(kind, type) and issubclass(kind, dict)
