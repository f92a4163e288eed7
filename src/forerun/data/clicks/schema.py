"""What each column of a click log is for, and the file in which a user can read and change that."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import xxhash

from forerun.files.atomic import write_text
from forerun.files.errors import UserError, suggestion
from forerun.files.structured import LIMIT_CHARACTERS, line_of_key, parse_mapping
from forerun.files.text import read_text

logger = logging.getLogger(__name__)

MAX_VECTOR_WIDTH = 8192
TIME_FEATURES = "hour", "weekday"
_POOLINGS = "sum", "mean"
_OPTIONS = {"dense": ("width",), "categorical": ("separator", "pooling"), "ignored": ()}
_TEXT_KEYS = "label", "time", "time_format", "weight", "user", "value_separator", "pooling"
_KEYS = *_TEXT_KEYS, "label_threshold", "time_features", "columns"
_HEADING = "# forerun's schema {}. Edit a copy, and give it to a new run as --schema.\n"


@dataclass(frozen=True)
class Columns:
    label: str
    dense: Sequence[str]
    categorical: Sequence[str]
    value_separator: str | None
    pooling: str = "sum"
    separators: Mapping[str, str | None] = field(default_factory=dict)
    poolings: Mapping[str, str] = field(default_factory=dict)
    """Like `separators`, this holds the categorical columns that differ from the others."""
    vectors: Mapping[str, int] = field(default_factory=dict)
    """The width of each dense column whose cells are vectors."""
    label_threshold: float | None = None
    time: str | None = None
    time_format: str | None = None
    time_features: Sequence[str] = field(default_factory=list)
    weight: str | None = None
    user: str | None = None
    guesses: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What a column was taken for and why, where that is uncertain. It is not stored."""

    @property
    def inputs(self) -> list[str]:
        """The columns that the model cannot do without."""
        time = [self.time] if self.time and self.time_features else []
        return list(dict.fromkeys([*self.dense, *self.categorical, *time]))

    @property
    def names(self) -> list[str]:
        others = filter(None, (self.time, self.weight, self.user))
        return list(dict.fromkeys([self.label, *self.inputs, *others]))

    @property
    def dense_width(self) -> int:
        return sum(self.vectors.get(name, 1) for name in self.dense)

    @property
    def tables(self) -> list[str]:
        """The name of each embedding table."""
        return [*self.categorical, *(f"{part} of {self.time}" for part in self.time_features)]

    @property
    def mean_pooled(self) -> list[bool]:
        return [self.poolings.get(name, self.pooling) == "mean" for name in self.tables]

    def separator_of(self, name: str) -> str | None:
        return self.separators.get(name, self.value_separator)

    def agrees_with(self, stored: "Columns") -> bool:
        """Compare a schema file, which may leave the time's format to be found, with a model's."""
        return replace(self, time_format=self.time_format or stored.time_format) == stored

    def to_json(self) -> dict[str, Any]:
        """Defaults are left out, so a schema of the first format still has the same digest."""
        plain = Columns(self.label, self.dense, self.categorical, self.value_separator)
        return {
            key.name: getattr(self, key.name)
            for index, key in enumerate(fields(self))
            if index < 4 or (key.compare and getattr(self, key.name) != getattr(plain, key.name))
        }


def write_schema(path: Path, columns: Columns, unused: Sequence[str]) -> None:
    """The heading holds a digest of the rest, so that a file that the user has edited is kept."""
    if path.exists():
        heading, _, body = path.read_text("utf-8", "replace").partition("\n")
        if f"{heading}\n" != _heading(body):
            logger.warning("%s has been edited, and is read only if --schema names it", path)
            return
    body = _as_yaml(columns, unused)
    write_text(path, _heading(body) + body)


def _heading(body: str) -> str:
    return _HEADING.format(xxhash.xxh32_hexdigest(body.encode()))


def _as_yaml(columns: Columns, unused: Sequence[str]) -> str:
    def quoted(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    keys = "label", "label_threshold", "weight", "user", "time", "time_format", "time_features"
    lines = [f"{key}: {quoted(getattr(columns, key))}" for key in keys]
    lines += [
        f"value_separator: {quoted(columns.value_separator)}",
        f"pooling: {columns.pooling}",
        "# A column is dense, categorical or ignored. With options, that is written as",
        '# {kind: dense, width: 64} or {kind: categorical, separator: "^", pooling: mean}.',
        "columns:",
    ]
    by_option = {"width": columns.vectors, "separator": columns.separators}
    by_option |= {"pooling": columns.poolings}
    for kind, names in zip(_OPTIONS, (columns.dense, columns.categorical, unused), strict=True):
        for name in names:
            options = [f"{key}: {quoted(of[name])}" for key, of in by_option.items() if name in of]
            entry = f"{{kind: {kind}, {', '.join(options)}}}" if options else kind
            guess = f"  # a guess: {columns.guesses[name]}" if name in columns.guesses else ""
            lines.append(f"  {quoted(name)}: {entry}{guess}")
    return "\n".join(lines) + "\n"


def read_schema(path: Path) -> Columns:
    text = read_text(path, limit=LIMIT_CHARACTERS)
    content = parse_mapping(text, "yaml", path)

    def require(holds: object, key: object, cause: str) -> None:
        if not holds:
            raise UserError(f"{str(key)[:100]}: {cause}", path, line_of_key(text, str(key)))

    for key, value in content.items():
        require(key in _KEYS, key, f"is no key of a schema{suggestion(str(key), _KEYS)}")
        if key in _TEXT_KEYS and value is not None:
            require(value and isinstance(value, str), key, "expected text in quotes, or null")
    require(content.get("label"), "label", "the schema must name the label's column")
    threshold, parts = content.get("label_threshold"), content.get("time_features") or []
    is_number = type(threshold) in (int, float) and abs(threshold or 0) < math.inf
    require(threshold is None or is_number, "label_threshold", "expected a number, or null")
    are_known = isinstance(parts, list) and all(each in TIME_FEATURES for each in parts)
    require(are_known, "time_features", "expected a list of hour and weekday")
    require(content.get("time") or not parts, "time_features", "these need a time column")
    require(content.get("pooling", "sum") in _POOLINGS, "pooling", "expected sum or mean")
    require(isinstance(content.get("columns"), dict), "columns", "expected each column's kind")

    names: dict[str, list[str]] = {kind: [] for kind in _OPTIONS}
    options: dict[str, dict[str, Any]] = {"width": {}, "separator": {}, "pooling": {}}
    for name, entry in content["columns"].items():
        require(isinstance(name, str), name, "put this column's name in quotes")
        entry = dict(entry) if isinstance(entry, dict) else {"kind": entry}
        kind = str(entry.pop("kind", None)).lower()
        require(kind in names, name, f"expected dense, categorical or ignored, got {kind[:40]!r}")
        if kind == "ignored":
            continue
        require(name != content["label"], name, "the label cannot be a feature too")
        names[kind].append(name)
        for key, value in entry.items():
            require(key in _OPTIONS[kind], name, f"a {kind} column has no option {key!r:.40}")
            require(*_check_option(name, key, value))
            options[key][name] = value
    require(names["categorical"] or names["dense"] or parts, "columns", "none is a feature")
    texts: dict[str, Any] = {key: content[key] for key in _TEXT_KEYS if key in content}
    return Columns(
        dense=names["dense"],
        categorical=names["categorical"],
        separators=options["separator"],
        poolings=options["pooling"],
        vectors=options["width"],
        label_threshold=threshold,
        time_features=list(dict.fromkeys(parts)),
        value_separator=texts.pop("value_separator", "|"),
        **texts,
    )


def _check_option(name: str, key: str, value: object) -> tuple[bool, str, str]:
    if key == "width":
        fits = type(value) is int and 1 <= value <= MAX_VECTOR_WIDTH
        return fits, name, f"its width must be a whole number from 1 to {MAX_VECTOR_WIDTH:,}"
    if key == "pooling":
        return value in _POOLINGS, name, "its pooling must be sum or mean"
    is_text = value is None or (isinstance(value, str) and value != "")
    return is_text, name, "its separator must be text in quotes, or null"
