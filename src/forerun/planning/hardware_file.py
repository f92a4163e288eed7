"""A GPU and its node, as a user describes them in TOML, YAML or JSON."""

import reprlib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.files.errors import UserError, suggestion
from forerun.files.structured import line_of_key, parse_mapping
from forerun.files.text import read_text
from forerun.planning import hardware, profile
from forerun.planning.hardware import GPUS, DataSheet
from forerun.settings.values import convert

_LANGUAGES = {".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}
_TYPES = {"like": str, **typing.get_type_hints(DataSheet)}
_NODE_KEYS = {"network", "gpus_per_node", "memory_gib"}  # These leave the GPU's speed alone.
_SMALLEST, _LARGEST = 1e-3, 1e6


def read_profile_or_hardware(path: Path) -> profile.Profile:
    """A hardware file is told from a measured profile by its suffix, or else by its keys."""
    language = _LANGUAGES.get(path.suffix.lower(), "json")
    text = read_text(path, limit=profile.LIMIT_CHARACTERS)
    content = parse_mapping(text, language, path)
    if "format_version" in content or (
        language == "json" and not content.keys() & {"like", "teraflops"}
    ):
        return profile.from_json(content, path)
    values = {}
    for key, value in content.items():
        try:
            values[key] = _checked(str(key), value)
        except ValueError as error:
            raise UserError(str(error), path, line_of_key(text, str(key))) from None
    return hardware.described(_data_sheet(values, path))


def _checked(key: str, value: object) -> Any:
    if key not in _TYPES:
        hint = suggestion(key, _TYPES) or f"; the keys are {', '.join(_TYPES)}"
        raise ValueError(f"unknown key {reprlib.repr(key)}{hint}")
    try:
        checked = convert(value, _TYPES[key])
        if key == "network":
            hardware.network_links(checked)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    except UserError as error:
        raise ValueError(error.cause.removeprefix("--")) from None
    if key == "like" and checked.lower() not in GPUS:
        raise ValueError(f"like: expected one of {', '.join(GPUS)}, got {reprlib.repr(value)}")
    if type(checked) in (int, float) and not _SMALLEST <= checked <= _LARGEST:
        raise ValueError(f"{key}: must be between {_SMALLEST} and {_LARGEST:,.0f}, not {checked}")
    return checked


def _data_sheet(given: Mapping[str, Any], path: Path) -> DataSheet:
    values: dict[str, Any] = {"name": path.stem, "precision": "bf16"}
    if like := GPUS.get(given.get("like", "").lower()):
        values = like._asdict()
        if given.keys() - _NODE_KEYS - {"like"}:
            values["name"] = f"GPU of {path.name}"
        if like.measured_teraflops and "teraflops" in given:
            values["measured_teraflops"] *= given["teraflops"] / like.teraflops
    values |= {key: value for key, value in given.items() if key != "like"}
    required = [key for key in DataSheet._fields if key not in DataSheet._field_defaults]
    if missing := [key for key in required if key not in values]:
        raise UserError(f"lacks {', '.join(missing)}; add them, or `like` with a known GPU", path)
    sheet = DataSheet(**values)
    if (sheet.measured_teraflops or 0) > sheet.teraflops:
        raise UserError(f"measured_teraflops is above the peak of {sheet.teraflops:g}", path)
    return sheet
