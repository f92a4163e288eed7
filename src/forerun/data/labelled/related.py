"""Texts that belong together, for an embedding model: pairs, triplets and scored pairs."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from forerun.data.labelled.columns import BOOLEANS, choose_columns, names_a_text
from forerun.data.labelled.labels import NO_LABEL_MARKS, number
from forerun.data.labelled.sentences import Labelled, read_labelled
from forerun.data.labelled.tables import (
    ID_COLUMNS,
    Table,
    Tally,
    as_text,
    check_size,
    find_column,
    is_columnar,
    is_json,
    open_table,
    suffix_of,
    text_head,
)
from forerun.data.tabular import fold_name, quote_names
from forerun.files.errors import UserError
from forerun.settings.finetune import ColumnFlags, LabelSettings

logger = logging.getLogger(__name__)

_ANCHORS = "anchor", "query", "question", "sent0"
_POSITIVES = "positive", "pos", "answer", "passage", "document", "sent1"
_NEGATIVE = re.compile(r"(hard_)?neg(atives?)?(_?\d+)?")
_SCORES = "label", "score", "labels", "gold_label"
_JUDGEMENT = re.compile(r"relevan|similar|^(rel|grade|rating|target)$")
_DOCUMENTS = "text", "content", "body", "article", "document", "sentence"
_SECOND_TEXTS = "text_pair", *_ANCHORS
_SIMILARITY_OF_WORDS = {
    **dict.fromkeys(("contradiction", "false", "no"), 0.0),
    "neutral": 0.5,
    **dict.fromkeys(("entailment", "true", "yes"), 1.0),
}


@dataclass(frozen=True)
class Related:
    rows: list[tuple[str, ...]]
    """An anchor, its positive and any negatives, or else the two texts of a scored pair."""
    scores: list[float] | None = None

    def subset(self, numbers: Sequence[int]) -> Self:
        scores = self.scores and [self.scores[n] for n in numbers]
        return replace(self, rows=[self.rows[n] for n in numbers], scores=scores)

    def __str__(self) -> str:
        negatives = len(self.rows[0]) - 2
        kind = "pairs" if not negatives else "triplets" if negatives == 1 else "tuples"
        return f"{len(self.rows):,} {'scored ' if self.scores else ''}{kind}"


def is_table(path: Path) -> bool:
    suffix = suffix_of(path)
    if suffix in (".csv", ".tsv") or is_columnar(path):
        return True
    if suffix == ".pdf":
        return False
    head = text_head(path)
    lines = [line.strip() for line in head.split("\n", 100)[:100]]
    return is_json(path, head) or 2 * sum("\t" in line for line in lines) > sum(map(bool, lines))


def holds_documents(path: Path, flags: ColumnFlags) -> bool:
    """Tell plain text, or a table with one text in a row, from a table of related texts."""
    if flags.text_columns or flags.label_column:
        return len(flags.text_columns) == 1
    if not is_table(path):
        return True
    table = _open(path)
    return table.find(*_DOCUMENTS) is not None and table.find(*_SECOND_TEXTS) is None


def starts_as_labelled(path: Path) -> bool:
    """Tell a `.txt` file whose labels could not be found from prose, by its start: a header
    that names a text beside other columns, or a row that is meant for fastText."""
    first, _, rest = text_head(path).lstrip().partition("\n")
    names = re.split("[,;|]", first.replace('"', ""))
    is_header = bool(names[1:]) and names_a_text(names) and all(len(n.split()) < 3 for n in names)
    return is_header or "__label__" in first or rest.lstrip().startswith("__label__")


def has_positives(path: Path) -> bool:
    """Tell whether the columns are named as anchors and positives, with no label beside them."""
    return is_table(path) and bool(_named_columns(_open(path)))


def read_related(path: Path, settings: LabelSettings) -> Related:
    check_size(path)
    table, given = _open(path), settings.text_columns
    names = [] if given or settings.label_column else _named_columns(table)
    if names:
        _refuse_a_judgement(table, names)
    else:
        flags = ColumnFlags(text_columns=given[:2], label_column=settings.label_column)
        table, columns = choose_columns(path, flags, like=None, multi_hot=False, needs_labels=False)
        if len(columns.texts) < 2:
            cause = "has one text in a row, where pairs are needed; name them with --text_columns"
            raise UserError(cause, path, table.line)
        if columns.labels and (settings.label_column or not given[2:]):
            return _scored(read_labelled(path, settings), settings)
        names = [*columns.texts, *(_column(table, name) for name in given[2:])]
    negatives = f", negatives from {quote_names(names[2:])}" if names[2:] else ""
    logger.info(f"{path}: anchors from {names[0]!r}, positives from {names[1]!r}{negatives}.")
    tally = Tally(path)
    rows = list(_tuples(table, names, tally))
    if not rows:
        raise UserError("holds no examples", path)
    tally.warn()
    return Related(rows)


def similarity(rows: Labelled, row: int) -> float | None:
    """Return a pair's label as a number that is higher for texts that are more alike."""
    label = rows.labels[row]
    if isinstance(label, str) and label.casefold() in _SIMILARITY_OF_WORDS:
        return _SIMILARITY_OF_WORDS[label.casefold()]
    return rows.column.value(row) if label else None


def _scored(rows: Labelled, settings: LabelSettings) -> Related:
    marks: Sequence[str] | None = settings.ignore_labels
    if marks is None:
        marks = NO_LABEL_MARKS if rows.file.class_names else rows.column.marks_for_no_label()
    rows = rows.without(marks)
    is_inference = fold_name(rows.file.columns.texts[0]) == "premise"
    if is_inference and set(rows.labels) == {"0", "1", "2"}:
        cause = (
            "has inference labels as numbers, which do not say how alike the texts are; "
            "write them as entailment, neutral and contradiction"
        )
        raise UserError(cause, rows.path)
    scores = []
    for row, sentence in enumerate(rows.sentences):
        if (score := similarity(rows, row)) is None:
            cause = f"the label {str(sentence.label)[:40]!r} is no measure of likeness"
            raise UserError(cause, rows.path, sentence.line)
        scores.append(score)
    if len(set(scores)) == 1:
        raise UserError("gives every pair the same score; remove that column", rows.path)
    logger.info("%s: %s; a higher label means more alike.", rows.path, rows.file.columns)
    return Related(rows.texts, scores)


def _open(path: Path) -> Table:
    known = {*_ANCHORS, *_POSITIVES, *_DOCUMENTS, *_SCORES}
    return open_table(path, lambda names: len(known & {*map(fold_name, names)}))


def _named_columns(table: Table) -> list[str]:
    anchor, positive = table.find(*_ANCHORS), table.find(*_POSITIVES)
    if anchor is None or positive is None or table.find(*_SCORES) is not None:
        return []
    negatives = [name for name in table.names if _NEGATIVE.fullmatch(fold_name(name))]
    return [table.names[anchor], table.names[positive], *negatives]


def _refuse_a_judgement(table: Table, names: Sequence[str]) -> None:
    """A column such as `relevance` says that some rows are no pairs to be learned as such."""
    for index, name in enumerate(table.names):
        if name in names or fold_name(name) in ("", *ID_COLUMNS):
            continue
        cells = {str(cell).strip().casefold() for cell in table.column(index)}
        is_graded = _JUDGEMENT.search(fold_name(name)) and None not in map(number, cells)
        if is_graded or set(map(BOOLEANS.get, cells)) == {False, True}:
            cause = (
                f"{name!r} may tell which of its pairs belong together; give --problem embedding "
                f"and --text_columns {','.join(names[:2])}, with --label_column {name} if it does"
            )
            raise UserError(cause, table.path, table.line)


def _column(table: Table, name: str) -> str:
    index = find_column(table.names, [name])
    if index is None and name.isdecimal() and 1 <= int(name) <= len(table.names):
        index = int(name) - 1
    if index is None:
        cause = f"has no column {name!r} (found {quote_names(table.names)})"
        raise UserError(cause, table.path, table.line)
    return table.names[index]


def _tuples(table: Table, names: Sequence[str], tally: Tally) -> Iterator[tuple[str, ...]]:
    """A list of positives gives an example for each, and a list of negatives is used in turn."""

    def texts(value: Any, name: str, line: int) -> list[str]:
        members = value if isinstance(value, list) else [] if value is None else [value]
        return list(filter(None, (as_text(m, name, table.path, line).strip() for m in members)))

    for line, values in table.rows([table.names.index(name) for name in names]):
        cells = [texts(value, name, line) for value, name in zip(values, names, strict=True)]
        if not all(cells):
            tally.add("this row lacks one of its texts, and is skipped", line)
            continue
        anchors, positives, *negatives = cells
        if anchors[1:]:
            raise UserError(
                f"{names[0]!r} holds a list, where one text is needed", table.path, line
            )
        if any(len(listed) > len(positives) for listed in negatives):
            tally.add("this row lists more negatives than positives; the rest go unused", line)
        for turn, positive in enumerate(positives):
            yield anchors[0], positive, *(listed[turn % len(listed)] for listed in negatives)
