"""Which columns of a table hold the texts, and which the labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forerun.data.labelled.tables import (
    ID_COLUMNS,
    Delimited,
    Table,
    as_list,
    find_column,
    open_table,
)
from forerun.data.tabular import fold_name, is_number, quote_names
from forerun.files.errors import UserError
from forerun.settings.finetune import ColumnFlags

logger = logging.getLogger(__name__)

_TEXTS = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("#1 string", "#2 string"),
    ("question", "sentence"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    *((name,) for name in ("sentence", "text", "text_a", "review", "content")),
    ("text1", "text2"),
    ("query", "passage"),
    ("query", "document"),
    # Beside a pair, such a column is more likely a remark on it.
    *((name,) for name in ("comment_text", "comment", "tweet", "utterance", "message")),
]
_SURE_LABELS = "label", "gold_label", "is_duplicate"
_USUAL_LABELS = *_SURE_LABELS, "quality", "labels", "target", "class", "score"
_LABELS = *_USUAL_LABELS, "tags", "category", "categories", "sentiment", "intent", "coarse_label"
_MISSING = {fold_name(word) for word in ("n/a", "na", "nan", "none", "null", "unknown")}
_COLA = ["source", "label", "original", "sentence"]
BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_LONGEST_NAME, _SHORTEST_UNSPACED_TEXT, _ROWS_TO_TELL_AN_ID = 24, 5, 10


class Columns(NamedTuple):
    """The columns by name. Several labels are multi-hot: each column is a label, on or off."""

    texts: tuple[str, ...]
    labels: tuple[str, ...]

    def __str__(self) -> str:
        labels = quote_names(self.labels) + (", …" if self.labels[12:] else "")
        return f"text from {quote_names(self.texts)}, " + (
            f"labels from {labels}" if self.labels else "no labels"
        )


def choose_columns(
    path: Path, flags: ColumnFlags, *, like: Columns | None, multi_hot: bool, needs_labels: bool
) -> tuple[Table, Columns]:
    """The flags come first, then the columns that the model was trained on, which `like` gives,
    then the usual names. With `multi_hot`, several columns of 0 and 1 win over any single one."""

    def by_name(names: Sequence[str]) -> Columns:
        texts = [flags.text_columns] if flags.text_columns else [like.texts] if like else []
        labels = [like.labels] if like else []
        if given := flags.label_column:
            labels = [(given,), tuple(map(str.strip, given.split(",")))]
        return Columns(
            _first_present(names, texts + ([] if flags.text_columns else _TEXTS)),
            _first_present(names, labels + ([] if given else [(name,) for name in _LABELS])),
        )

    def count_known(names: list[str]) -> int:
        texts, labels = by_name(names)
        has_name = not all(name.isdecimal() for name in texts)
        return len(texts) + len(labels) if has_name else 0

    table = open_table(path, count_known)
    if isinstance(table, Delimited) and _is_cola(table) and all(by_name(_COLA)):
        table.read_without_header(_COLA)
    found = by_name(table.names)
    # Columns may have numbers for names, as pandas gives them, but a row of data has numbers too.
    has_numbers_for_names = all(found) and all(map(is_number, filter(None, table.names)))
    if isinstance(table, Delimited) and not (count_known(table.names) or has_numbers_for_names):
        found = _without_header(table, flags, like) or Columns((), ())
    elif found.texts and not flags.label_column and not (like and found.labels):
        found = found._replace(labels=_settle_labels(table, found, multi_hot))
    if not found.texts or (not found.labels and (needs_labels or flags.label_column)):
        wanted = "text and label" if needs_labels or flags.label_column else "text"
        cause = f"has no {wanted} among its columns ({quote_names(table.names)})"
        hint = "name them with --text_columns and --label_column, or number them from 1"
        raise UserError(f"{cause}; {hint}", path, table.line)
    return table, found


def names_a_text(names: Sequence[str]) -> bool:
    return bool(_first_present(names, _TEXTS))


def names_a_text_and_a_label(names: Sequence[str]) -> bool:
    return names_a_text(names) and find_column(names, _LABELS) is not None


def labels_whole_texts(table: Table, flags: ColumnFlags, rival: int | None, problem: str) -> bool:
    """Tell whether each row has one label for its text. That wins over the spans, tags or answers
    of `problem` in the column `rival`, and the user is told so."""
    label = None if flags.label_column else table.find(*_USUAL_LABELS)
    if label is None or rival in (None, label):
        return False
    texts = _first_present(table.names, [flags.text_columns] if flags.text_columns else _TEXTS)
    cells = table.column(label)
    if not texts or any(isinstance(c, dict) or as_list(c) is not None for c in cells):
        return False
    message = "%s: taking the labels from %r, though it also has %r; --problem %s takes those"
    logger.warning(message, table.path, table.names[label], table.names[rival or 0], problem)
    return True


def _is_cola(table: Delimited) -> bool:
    """GLUE's CoLA has no header, and its third column repeats the label as a star."""
    rows = table.all_rows
    has_shape = table.delimiter == "\t" and len(table.names) == len(_COLA) and bool(rows)
    return has_shape and all(row[1] in ("0", "1") and len(row[2]) < 4 for row in rows)


def _first_present(names: Sequence[str], groups: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    for group in filter(None, groups):
        columns = [find_column(names, [name]) for name in group]
        if None not in columns:
            return tuple(names[column] for column in columns if column is not None)
    return ()


def _settle_labels(table: Table, found: Columns, multi_hot: bool) -> tuple[str, ...]:
    """Look for multi-hot columns, and warn where another column may be the label."""
    others = [name for name in table.names if name not in found.texts and name.strip()]
    switches = tuple(
        name
        for name in others
        if fold_name(name) not in ID_COLUMNS and _is_binary(table.column(table.names.index(name)))
    )
    if switches[1:] and (not found.labels or (multi_hot and found.labels[0] in switches)):
        return switches
    if not found.labels:
        return ()
    (chosen,) = found.labels
    rivals = [name for name in others if fold_name(name) in _LABELS and name != chosen]
    if chosen in switches and fold_name(chosen) not in _SURE_LABELS:
        rivals += [name for name in switches if name not in (chosen, *rivals)]
    if rivals:
        message = "%s: taking the labels from %r, though it also has %s; --label_column decides"
        logger.warning(message, table.path, chosen, quote_names(rivals))
    return found.labels


def _is_binary(values: list[Any]) -> bool:
    """A gap does not count, or a column with one would be left out of the labels unnoticed."""
    spelled = {str(value).strip().casefold() for value in values if value is not None} - {""}
    return bool(spelled & BOOLEANS.keys()) and spelled <= {*BOOLEANS, "-1"}


def _without_header(table: Delimited, flags: ColumnFlags, like: Columns | None) -> Columns | None:
    """Tell the columns by their numbers or their content. Return None if that is unclear, or if
    the first row is a header that the flags do not number."""
    rows, width = table.all_rows, len(table.names)
    if len(rows) <= 0.8 * (len(table.sample) + 1):  # This is prose with some commas in it.
        return None
    numbers = [str(number + 1) for number in range(width)]
    cells = dict(zip(numbers, zip(*rows, strict=True), strict=True))
    given_labels = (
        tuple(map(str.strip, flags.label_column.split(","))) if flags.label_column else ()
    )
    if not {*flags.text_columns, *given_labels} <= {*numbers}:
        return None
    texts, labels = flags.text_columns, given_labels
    if like and not (texts or labels) and _has_same_layout(like, cells):
        texts, labels = like
    texts = texts or tuple(n for n in numbers if n not in labels and _is_text(cells[n]))
    if not labels:
        labels = tuple(n for n in numbers if n not in texts and _may_be_labels(cells[n]))
        if labels[1:] and not all(_is_binary(list(cells[n])) for n in labels):
            return None
    if not 1 <= len(texts) <= 2:
        return None
    first_labels = [(cells[n][0], cells[n][1:]) for n in labels]
    if rows[0] == [str(number) for number in range(width)]:  # This is pandas' header.
        return Columns(*(tuple(rows[0][int(n) - 1] for n in each) for each in (texts, labels)))
    is_label = any(is_number(first) or first in rest for first, rest in first_labels)
    # A survey's header is a question, and as much prose as the answers are.
    is_header = not is_label and any(_names_numbers(*each) for each in first_labels)
    if is_label or (not is_header and any(_is_prose(cells[n][0]) for n in texts)):
        table.read_without_header(numbers)
        if not is_label and any(4 * len(set(rest)) <= len(rest) for _, rest in first_labels):
            logger.warning(
                f"{table.path}:{table.line}: this line is taken for an example, though the next "
                f"{len(rows) - 1} lack its label; if it is a header, give its names to "
                "--text_columns and --label_column"
            )
        return Columns(texts, labels)
    if not (flags.text_columns or given_labels):
        if not (is_header and _is_prose(cells[texts[0]][0])):
            return None
        logger.warning("%s:%s: this line is taken for a header", table.path, table.line)
    return Columns(*(tuple(table.names[int(n) - 1] for n in each) for each in (texts, labels)))


def _names_numbers(first: str, rest: Sequence[str]) -> bool:
    """Tell a column's name from a missing value, such as `n/a`, above a column of numbers."""
    is_word = sum(map(str.isalpha, first)) > 1 and fold_name(first) not in _MISSING
    return is_word and bool(rest) and all(map(is_number, rest))


def _has_same_layout(like: Columns, cells: dict[str, tuple[str, ...]]) -> bool:
    if not {*like.texts, *like.labels} <= cells.keys():
        return False
    return all(map(_is_text, (cells[n] for n in like.texts))) and not any(
        _is_id(cells[n]) for n in like.labels
    )


def _is_prose(cell: str) -> bool:
    """Tell a sentence from a column's name."""
    is_unspaced = not cell.isascii() and len(cell) > 2 * _SHORTEST_UNSPACED_TEXT
    return len(cell.split()) > 3 or (len(cell) > _LONGEST_NAME and " " in cell) or is_unspaced


def _is_text(cells: Sequence[str]) -> bool:
    def has_words(cell: str) -> bool:
        if as_list(cell) is not None or not any(map(str.isalpha, cell)):
            return False
        return " " in cell.strip() or (not cell.isascii() and len(cell) >= _SHORTEST_UNSPACED_TEXT)

    # A premise may stand in several rows, but the names of classes are shorter.
    is_varied = 2 * len(set(cells)) > len(cells) or 2 * sum(map(_is_prose, cells)) > len(cells)
    return is_varied and 2 * sum(map(has_words, cells)) > len(cells)


def _may_be_labels(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(cell.strip()) for cell in cells) > len(cells) and not _is_id(cells)


def _is_id(cells: Sequence[str]) -> bool:
    """Scores may all differ too, but they have fractions."""
    is_distinct = len(set(cells)) == len(cells) >= _ROWS_TO_TELL_AN_ID
    return is_distinct and not any(is_number(cell) and not cell.isdecimal() for cell in cells)
