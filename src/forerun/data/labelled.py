"""Labelled sentences or pairs, from GLUE's files and their like. They are held in memory."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.data.tabular import (
    MAX_ROW_CHARACTERS,
    DelimitedTable,
    Row,
    looks_like_jsonl,
    matching_columns,
    parse_record,
    quote_names,
    without_lone_surrogates,
)
from forerun.files.errors import UserError
from forerun.files.text import TextFile, split_lines
from forerun.settings.finetune import LabelSettings

logger = logging.getLogger(__name__)

MAX_CHARACTERS, MAX_CLASSES = 1 << 30, 10_000
_TEXTS = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("#1 string", "#2 string"),
    ("question", "sentence"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    *((name,) for name in ("sentence", "text", "text_a", "review", "content")),
]
_LABELS = "label", "gold_label", "is_duplicate", "quality", "labels", "target", "class", "score"
_COLA = ["source", "label", "original", "sentence"]


@dataclass(frozen=True)
class Labelled:
    path: Path
    texts: list[tuple[str, ...]]
    labels: list[str]
    lines: list[int]

    def classes(self, problem: str) -> list[str] | None:
        """Return the class names in order, or None for a regression."""
        numbers = {label: _number(label) for label in self.labels}
        is_numeric = None not in numbers.values()
        if problem == "auto" and not is_numeric:
            self._refuse_a_word_among_numbers(numbers)
        has_fractions = is_numeric and any(each % 1 for each in filter(None, numbers.values()))
        if problem == "regression" or (problem == "auto" and has_fractions):
            return None
        names = {_class_key(label): label for label in reversed(self.labels)}
        if not 2 <= len(names) <= MAX_CLASSES:
            cause = f"has {len(names):,} different labels, where 2 to {MAX_CLASSES:,} are needed"
            raise UserError(cause, self.path)
        return sorted(names.values(), key=lambda label: (numbers[label] or 0, label.casefold()))

    def _refuse_a_word_among_numbers(self, numbers: dict[str, float | None]) -> None:
        """One `n/a` would otherwise become a class, and make a class of every score."""
        words = [row for row, label in enumerate(self.labels) if numbers[label] is None]
        if 2 * len(words) < len(self.labels):
            cause = (
                f"the label {self.labels[words[0]][:40]!r} is not a number, as most are; "
                "mend it, or make it a class with --problem classification"
            )
            raise UserError(cause, self.path, self.lines[words[0]])

    def targets(self, classes: Sequence[str] | None) -> list[float]:
        """Return each label's value, or its index in `classes`."""
        class_ids = {_class_key(name): index for index, name in enumerate(classes or ())}
        found = []
        for label, line in zip(self.labels, self.lines, strict=True):
            target = class_ids.get(_class_key(label)) if classes else _number(label)
            if target is None:
                cause = "is not among the training file's" if classes else "is not a number"
                raise UserError(f"the label {label[:40]!r} {cause}", self.path, line)
            found.append(target)
        return found


def read_labelled(path: Path, settings: LabelSettings) -> Labelled:
    file = TextFile(path)
    file.check_length(MAX_CHARACTERS)
    head = next(file.chunks(), "")
    if path.suffix.lower() == ".jsonl" or looks_like_jsonl(head) or re.match(r"\s*\[\s*{", head):
        rows = _from_jsonl(split_lines(file.chunks(), MAX_ROW_CHARACTERS, path), path, settings)
    else:
        rows = _from_table(file, head, settings)
    result, without_text = Labelled(path, [], [], []), []
    for line, fields in rows:
        *texts, label = map(str.strip, fields)
        if not any(texts):
            without_text.append(line)
            continue
        if not label:
            raise UserError("this row has no label", path, line)
        result.texts.append(tuple(texts))
        result.labels.append(label)
        result.lines.append(line)
    if not result.labels:
        raise UserError("holds no examples", path)
    if without_text:
        message = "%s:%d: this row has no text, and is skipped (%d such rows)"
        logger.warning(message, path, without_text[0], len(without_text))
    if _ends_with_a_total(result):
        raise UserError("this row is the total of those above; remove it", path, result.lines[-1])
    return result


def _ends_with_a_total(found: Labelled) -> bool:
    if "".join(found.texts[-1]).casefold().rstrip(":") not in ("total", "grand total", "sum"):
        return False
    *others, last = (_number(label) or 0 for label in found.labels)
    return last > max(others, default=last) and math.isclose(last, sum(others))


def _from_jsonl(lines: Iterable[str], path: Path, settings: LabelSettings) -> Iterator[Row]:
    keys: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        record = parse_record(line, path, number)
        if not keys:
            names = list(record)
            keys = [names[column] for column in _require_columns(names, settings, path, number)]
        for key in keys:
            if not isinstance(record.get(key), str | int | float):
                raise UserError(f"{key!r} is missing, or holds no text or number", path, number)
        yield Row(number, [without_lone_surrogates(str(record[key])) for key in keys])


def _from_table(file: TextFile, head: str, settings: LabelSettings) -> Iterator[Row]:
    table = DelimitedTable(file.path, head, lambda row: len(_find_columns(row.fields, settings)))
    is_cola = all(len(row.fields) == 4 and row.fields[1] in ("0", "1") for row in table.sample)
    if is_cola and table.dialect.delimiter == "\t" and _find_columns(_COLA, settings):
        table.name_columns(_COLA)  # GLUE's CoLA has no header
    columns = _require_columns(table.names, settings, file.path, table.top.line)
    return table.rows(file.chunks(), columns)


def _find_columns(names: Sequence[str], settings: LabelSettings) -> list[int]:
    """Return the indices of the text columns and then of the label; none if one is missing."""
    labels = [settings.label_column] if settings.label_column else _LABELS
    label = next((name for name in labels if matching_columns(names, name)), None)
    for texts in [settings.text_columns] if settings.text_columns else _TEXTS:
        if label and all(matching_columns(names, name) for name in texts):
            return [matching_columns(names, name)[0] for name in (*texts, label)]
    return []


def _require_columns(
    names: Sequence[str], settings: LabelSettings, path: Path, line: int
) -> list[int]:
    if columns := _find_columns(names, settings):
        return columns
    cause = f"has no text and label among its columns ({quote_names(names)})"
    raise UserError(f"{cause}; name them with --text_columns and --label_column", path, line)


def _number(label: str) -> float | None:
    try:
        number = float(unicodedata.normalize("NFKC", label).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _class_key(label: str) -> object:
    """A spreadsheet may turn 1 into 1.0, and true into TRUE."""
    return label.casefold() if (number := _number(label)) is None else number
