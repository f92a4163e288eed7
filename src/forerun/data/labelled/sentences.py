"""Sentences or pairs with their labels, from GLUE's files and their like."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from forerun.data.labelled.columns import BOOLEANS, Columns, choose_columns, names_a_text
from forerun.data.labelled.labels import (
    NO_LABEL_MARKS,
    Classes,
    Label,
    LabelColumn,
    is_among,
    number,
)
from forerun.data.labelled.tables import (
    ID_COLUMNS,
    Record,
    Tally,
    as_list,
    as_text,
    check_size,
    is_json,
    lines_of,
    suffix_of,
    text_head,
)
from forerun.data.tabular import quote_names
from forerun.files.errors import UserError
from forerun.files.text import TextFile
from forerun.settings.finetune import ColumnFlags, LabelSettings

logger = logging.getLogger(__name__)


class Sentence(NamedTuple):
    texts: tuple[str, ...]
    label: Label | None = None
    line: int = 0
    id: str | None = None


class SentenceFile:
    """A table as a stream of sentences."""

    def __init__(
        self,
        path: Path,
        flags: ColumnFlags,
        *,
        like: Columns | None = None,
        multi_hot: bool = False,
        needs_labels: bool = True,
    ) -> None:
        self.path, self._needs_labels = path, needs_labels
        self.table, self.columns = choose_columns(
            path, flags, like=like, multi_hot=multi_hot, needs_labels=needs_labels
        )
        if like and len(like.texts) != len(self.columns.texts):
            cause = f"gives {self.columns}, where training had {len(like.texts)} texts in a row"
            raise UserError(f"{cause}; choose as many with --text_columns", path)
        table, labels = self.table, self.columns.labels
        self._indices = [table.names.index(name) for name in (*self.columns.texts, *labels)]
        self.class_names = list(labels) if labels[1:] else None
        """The classes in their order, if the file itself names them."""
        self._is_multi_hot_list = False
        if len(labels) == 1:
            self.class_names = table.class_names(self._indices[-1])
            self._is_multi_hot_list = _are_multi_hot(table.column(self._indices[-1]))

    def __iter__(self) -> Iterator[Sentence]:
        id_column = None if self._needs_labels else self.table.find(*ID_COLUMNS)
        names = self.columns.texts
        for row in self.table.rows(self._indices + ([] if id_column is None else [id_column])):
            is_empty = all(value is None for value in row.values[: len(names)])
            texts = tuple(
                "" if is_empty else as_text(value, name, self.path, row.line).strip()
                for name, value in zip(names, row.values, strict=False)
            )
            label = self._label(Record(row.line, row.values[len(names) : len(self._indices)]))
            yield Sentence(
                texts, label, row.line, None if id_column is None else str(row.values[-1])
            )

    def _label(self, row: Record) -> Label | None:
        names = self.columns.labels
        if not names or (row.values == [None] and not self._needs_labels):
            return None
        if names[1:]:
            return self._switched_on(names, row)
        (value,) = row.values
        if self._is_multi_hot_list and (switches := as_list(value)) is not None:
            return self._switched_on(
                list(map(str, range(len(switches)))), Record(row.line, switches)
            )
        if isinstance(value, list):
            return tuple(self._named(member, row.line) for member in value)
        return self._named(value, row.line)

    def _named(self, value: Any, line: int) -> str:
        if self.class_names and isinstance(value, int) and 0 <= value < len(self.class_names):
            return self.class_names[value]
        return as_text(value, self.columns.labels[0], self.path, line).strip()

    def _switched_on(self, names: Sequence[str], row: Record) -> Label:
        cells = [str(value).strip().casefold() for value in row.values]
        if all(cell in NO_LABEL_MARKS for cell in cells):
            return NO_LABEL_MARKS[0]
        for name, cell in zip(names, cells, strict=True):
            if cell not in BOOLEANS:
                cause = f"the label {name!r} is {cell[:40]!r}, where 0 or 1 is needed"
                raise UserError(cause, self.path, row.line)
        return tuple(name for name, cell in zip(names, cells, strict=True) if BOOLEANS[cell])


def _are_multi_hot(cells: list[Any]) -> bool:
    """Tell lists such as [0, 1, 0], which have a place for every label, from lists of labels."""
    lists = [[str(each).casefold() for each in as_list(cell) or ()] for cell in cells]
    if len(set(map(len, lists))) != 1 or not {each for one in lists for each in one} <= {*BOOLEANS}:
        return False
    return len(lists[0]) > 1 and any(members != ["0", "1"] for members in lists)


@dataclass(frozen=True)
class Labelled:
    """Sentences of one file, in memory."""

    file: SentenceFile
    sentences: list[Sentence]
    usual_group_mark: str | None = None

    @property
    def path(self) -> Path:
        return self.file.path

    @cached_property
    def texts(self) -> list[tuple[str, ...]]:
        return [each.texts for each in self.sentences]

    @cached_property
    def labels(self) -> list[Label]:
        return ["" if each.label is None else each.label for each in self.sentences]

    @cached_property
    def column(self) -> LabelColumn:
        name, lines = "".join(self.file.columns.labels[:1]), [s.line for s in self.sentences]
        delimiter = self.file.table.delimiter
        return LabelColumn(self.path, name, self.labels, lines, delimiter, self.usual_group_mark)

    def subset(self, rows: Iterable[int]) -> Self:
        return replace(self, sentences=[self.sentences[row] for row in rows])

    def without(self, marks: Sequence[str]) -> Self:
        """Leave out and count the rows whose label stands for none."""
        dropped = [each for each in self.sentences if is_among(each.label or "", marks)]
        if not dropped:
            return self
        shown = quote_names(list(dict.fromkeys(str(each.label) for each in dropped)))
        if len(dropped) == len(self.sentences):
            raise UserError(f"has no labels but {shown}, which stands for none", self.path)
        logger.warning(
            f"{self.path}:{dropped[0].line}: {len(dropped):,} rows labelled {shown} are left out "
            "as unlabelled; --ignore_labels decides"
        )
        return self.subset(n for n, label in enumerate(self.labels) if not is_among(label, marks))

    def classes(self, problem: str) -> list[str] | None:
        """Return the class names in order, or None for a regression."""
        problem = self.column.problem() if problem == "auto" else problem
        if problem == "regression":
            return None
        found, named = self.column.classes(problem), self.file.class_names
        return named if named and set(named) >= set(found) else found

    def targets(self, classes: Classes | Sequence[str] | None) -> list[float]:
        """Return each label's value, or its index in `classes`."""
        known = Classes(classes) if isinstance(classes, Sequence) else classes
        found = []
        for row, line in enumerate(self.column.lines):
            if not (label := self.column.single(row)):
                raise UserError("this row has no label", self.path, line)
            target = known.find(label) if known else self.column.value(row)
            if target is None:
                cause = "is not among the training file's" if known else "is not a number"
                raise UserError(f"the label {label[:40]!r} {cause}", self.path, line)
            found.append(target)
        return found

    def label_sets(self, classes: Classes) -> list[list[int]]:
        """Return the indices of each row's labels. An empty cell is a row to which none applies."""
        found = []
        for label, line in zip(self.labels, self.column.lines, strict=True):
            if (indices := classes.find_all(label)) is None:
                cause = f"the labels {str(label)[:60]!r} are not all among the training file's"
                raise UserError(cause, self.path, line)
            found.append(indices)
        return found


def read_labelled(path: Path, settings: LabelSettings, like: Columns | None = None) -> Labelled:
    check_size(path)
    file = SentenceFile(path, settings, like=like, multi_hot=settings.problem == "multilabel")
    sentences, tally = [], Tally(path)
    for sentence in file:
        if any(sentence.texts):
            sentences.append(sentence)
        else:
            tally.add("this row has no text, and is skipped", sentence.line)
    if not sentences:
        raise UserError("holds no examples", path)
    tally.warn()
    if _ends_with_a_total(sentences):
        raise UserError("this row is the total of those above; remove it", path, sentences[-1].line)
    return Labelled(file, sentences)


def plain_lines(path: Path, flags: ColumnFlags) -> Iterator[Sentence] | None:
    """Stream a text file as a text on each line, or return None if it is a table."""
    head = text_head(path)
    if not head or flags.text_columns or suffix_of(path) in (".csv", ".tsv") or is_json(path, head):
        return None
    lines = [line for line in head.split("\n", 100)[:100] if line.strip()]
    if not lines or 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        return None
    if names_a_text(re.split("[,;|]", lines[0].replace('"', ""))):
        return None
    logger.info("%s: a text on each line.", path)
    numbered = enumerate(lines_of(TextFile(path)), 1)
    return (Sentence((line.strip(),), line=number) for number, line in numbered if line.strip())


def _ends_with_a_total(sentences: list[Sentence]) -> bool:
    if "".join(sentences[-1].texts).casefold().rstrip(":") not in ("total", "grand total", "sum"):
        return False
    *others, last = (number(str(each.label)) or 0 for each in sentences)
    return last > max(others, default=last) and math.isclose(last, sum(others))
