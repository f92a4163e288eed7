"""Small JSON, TOML and YAML files that hold one mapping."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from forerun.files.errors import UserError
from forerun.files.text import read_text

LIMIT_CHARACTERS = 1 << 20
MAX_NESTING = 100
MAX_YAML_VALUES = 1_000_000

_TOO_DEEP = f"is nested too deeply: the limit is {MAX_NESTING} levels"
_STRING = r'"(?:\\.|[^"\\\n]++)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])")
_DEEP_TOML_KEY = rf"""(?:\.[ \t]*+(?:[\w-]++|{_STRING}|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
# What copying from a page or a word processor brings along, and an editor hardly shows.
_PASTED = {
    "```": "a Markdown code fence",
    "\xa0": "a no-break space",
    "\u200b": "a zero-width space",
    "“": "a curly quote",
}


def read_json(path: Path, *, limit: int = LIMIT_CHARACTERS) -> dict[str, Any]:
    return parse_mapping(read_text(path, limit=limit), "json", path)


def read_json_array(path: Path, *, limit: int = LIMIT_CHARACTERS) -> list[Any]:
    content = parse_mapping(f'{{"items": {read_text(path, limit=limit)}\n}}', "json", path)
    if not isinstance(items := content["items"], list):
        raise UserError("must hold a list", path)
    return items


def read_versioned_json(path: Path, newest: int, *, limit: int = 1 << 30) -> dict[str, Any]:
    """Read one of forerun's own files, unless a later release wrote it."""
    content = read_json(path, limit=limit)
    check_version(content, newest, path)
    return content


def check_version(content: Mapping[str, Any], newest: int, path: Path | None) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError("has no format_version, so forerun did not write it", path)
    if version > newest:
        cause = f"has format version {version}, and this forerun reads up to {newest}; upgrade it"
        raise UserError(cause, path)


def parse_mapping(text: str, language: str, path: Path | None) -> dict[str, Any]:
    """In no language may a key stand twice. JSON may have comments and last commas."""
    parse = {"json": _parse_json, "toml": _parse_toml, "yaml": _parse_yaml}[language]
    try:
        content = parse(text)
    except UserError as error:
        raise UserError(error.cause + _pasted(text, error.line), path, error.line) from None
    except RecursionError:
        raise UserError(_TOO_DEEP, path) from None
    except (ValueError, OverflowError) as error:  # thousands of digits, a date that does not exist
        raise UserError(f"is not valid {language.upper()}: {error}", path) from None
    if not isinstance(content, dict):
        raise UserError("must hold names and their values", path)
    if _is_too_deep(content):
        raise UserError(_TOO_DEEP, path)
    return content


def line_of_key(text: str, key: str) -> int | None:
    """Find the line of a key for a message, since the parsers do not keep it."""
    pattern = rf"(?m)^[^#\n]*?(?<![\w-]){re.escape(key[:200])}[\"']?[ \t]{{0,99}}[:=]"
    found = re.search(pattern, text)
    return text.count("\n", 0, found.end()) + 1 if found else None


def _pasted(text: str, line: int | None) -> str:
    """A parser may notice such a character only on the next line."""
    near = "".join(text.split("\n", line)[max(line - 2, 0) : line]) if line else ""
    return next((f"; there is {name} here" for mark, name in _PASTED.items() if mark in near), "")


def _is_too_deep(content: object) -> bool:
    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for each in members for value in each if isinstance(value, dict | list)]
    return bool(level)


def _refuse_repeats(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise UserError(f"{key[:100]} is set twice in one object")


def _parse_json(text: str) -> object:
    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            _refuse_repeats(key for key, _ in pairs)
        return content

    def blank(found: re.Match[str]) -> str:
        return re.sub(".", " ", found[0]) if found[1] else found[0]  # lines keep their numbers

    if not text or text.isspace():
        raise UserError("is empty")
    load = partial(json.loads, object_pairs_hook=as_object)
    try:
        return load(text)
    except json.JSONDecodeError:
        text = _LAST_COMMA.sub(blank, _COMMENT.sub(blank, text))
    try:
        return load(text)
    except json.JSONDecodeError as error:
        raise UserError(f"is not valid JSON: {error.msg}", line=error.lineno) from None


def _parse_toml(text: str) -> object:
    import tomllib

    if re.search(_DEEP_TOML_KEY, text):  # tomllib's time grows with the square of a key's parts
        raise UserError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        raise UserError(f"is not valid TOML: {error}", line=line and int(line[1])) from None


def _parse_yaml(text: str) -> object:
    import yaml

    @cache
    def expanded_size(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(key.value for key, _ in node.value if key.tag.endswith(":str"))
            return 1 + sum(expanded_size(part) for pair in node.value for part in pair)
        return 1 + sum(map(expanded_size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return {}
        if expanded_size(root) > MAX_YAML_VALUES:
            raise UserError(f"its aliases expand past the limit of {MAX_YAML_VALUES:,} values")
        return loader.construct_document(root) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"is not valid YAML: {getattr(error, 'problem', None) or error}"
        raise UserError(cause, line=mark and mark.line + 1) from None
    except (LookupError, AttributeError, TypeError):  # as PyYAML meets `!!bool maybe`
        raise UserError("is not valid YAML: a value does not fit its !!tag") from None
