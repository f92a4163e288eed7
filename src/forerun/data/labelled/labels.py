"""What a column of labels means: classes, scores, or several labels for each example.

A column is judged as a whole, since `1,200` may be a price, a decimal or two labels, and only the
other rows can tell. Where they cannot, the file is refused with the flag that settles it.
"""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from forerun.data.labelled.tables import as_list
from forerun.data.tabular import fold_name, is_number, quote_names
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

Label = str | tuple[str, ...]
"""A cell as it is written, or the members of a list. An empty text is no label at all."""

MAX_CLASSES = 10_000
NO_LABEL_MARKS = "-1", "-1.0", "-100", "-"
_SEPARATORS = "|", ";", ",", " "
_PLURAL_COLUMNS = "labels", "tags", "categories", "classes", "topics"
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,99})([.,]0+)?")
_LEADING_ZERO = re.compile(r"0\d+(\.\d+)?")
_NUMBERS = re.compile(r"\d+(, ?\d+)+")
_GROUPED = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
    " ": re.compile(r"[-+]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d+)?"),
}
_RARE_SHARE = 0.1
_FEW_VALUES = 100


class Classes:
    """Finds a label among the names of classes, as a spreadsheet may have respelled it."""

    def __init__(self, names: Sequence[str], *, by_value: bool = False) -> None:
        """With `by_value`, any spelling of a number finds its class, as in the first release."""
        self.names, self._by_value = list(names), by_value
        self._exact = {name: index for index, name in enumerate(names)}
        self._are_whole = all(_WHOLE.fullmatch(_plain(name)) for name in names)
        self._folded = {self._key(name): index for name, index in reversed(self._exact.items())}

    def find(self, label: str) -> int | None:
        index = self._exact.get(label)
        return self._folded.get(self._key(label)) if index is None else index

    def find_all(self, label: Label) -> list[int] | None:
        """Split a cell in the first way that gives only known labels."""
        for members in _ways_to_split(label):
            found = [self.find(member) for member in members]
            if None not in found:
                return sorted({index for index in found if index is not None})
        return None

    def by_position(self, label: Label) -> list[int] | None:
        """Take numbers for the places of classes that have other names."""
        for members in () if self._are_whole else _ways_to_split(label):
            if members and all(re.fullmatch(r"\d{1,5}", member) for member in members):
                found = sorted(set(map(int, members)))
                return found if found[-1] < len(self.names) else None
        return None

    def _key(self, label: str) -> object:
        if self._by_value and (value := number(label)) is not None:
            return value
        return _class_key(label, self._are_whole)


@dataclass(frozen=True)
class LabelColumn:
    path: Path
    name: str
    labels: Sequence[Label]
    lines: Sequence[int]
    delimiter: str | None = None
    usual_group_mark: str | None = None
    """The thousands separator of the training file, which settles what these rows leave open."""

    def problem(self) -> str:
        """Tell `classification`, `regression` or `multilabel`."""
        if self._lists:
            return "multilabel" if any(len(each) != 1 for each in self._lists) else "classification"
        cells = self._cells
        if self._are_lists_of_numbers():
            return "multilabel"
        if not all(number(cell) is not None or is_number(cell) for cell in cells):
            self._refuse_a_word_among_numbers()
            return "multilabel" if self._are_lists_of_words() else "classification"
        if any(map(_LEADING_ZERO.fullmatch, cells)):
            return "classification"
        if self.group_mark:
            return "regression"
        if not any((number(cell) or 0) % 1 for cell in cells):
            if len(cells) > max(_FEW_VALUES, len(self.labels) / 10):
                message = "%s: %d different whole numbers are taken for classes; if they are %s"
                logger.warning(message, self.path, len(cells), "amounts, give --problem regression")
            return "classification"
        self._refuse_codes_among_scores()
        return "regression"

    def classes(self, problem: str) -> list[str]:
        """Return the names in order. Spellings that are merged are told."""
        if problem == "multilabel":
            names = Counter(member for members in self._members() for member in members)
        else:
            names = Counter(map(self.single, range(len(self.labels))))
            if any(len(members) > 1 for members in self._lists):
                logger.warning("%s: each list of labels is one class, as --problem asks", self.path)
        names.pop("", None)
        are_whole = all(_WHOLE.fullmatch(_plain(name)) for name in names)
        kept: dict[object, str] = {}
        for name in names:
            kept.setdefault(_class_key(name, are_whole), name)
        if merged := [name for name in names if kept[_class_key(name, are_whole)] != name]:
            logger.warning(
                f"{self.path}: the label {merged[0]!r} is taken for "
                f"{kept[_class_key(merged[0], are_whole)]!r} "
                f"({sum(names[name] for name in merged):,} respelled labels in all)"
            )
        if not 2 <= len(kept) <= MAX_CLASSES:
            cause = f"has {len(kept):,} different labels, where 2 to {MAX_CLASSES:,} are needed"
            raise UserError(cause, self.path)
        return sorted(kept.values(), key=lambda name: (number(name) or 0, name.casefold()))

    def single(self, row: int) -> str:
        """Return a row's one label, which a list may hold."""
        label = self.labels[row]
        if isinstance(label, str):
            return self._unwrapped.get(label, label)
        if len(label) != 1:
            cause = f"this row has {len(label)} labels, which needs --problem multilabel"
            raise UserError(cause, self.path, self.lines[row])
        return label[0]

    def value(self, row: int) -> float | None:
        """Return a row's score, or None if it is not a number."""
        cell = _plain(self.single(row))
        if (mark := self.group_mark) and _GROUPED[mark].fullmatch(cell):
            cell = re.sub("[ '’]" if mark == " " else re.escape(mark), "", cell)
        return number(cell)

    def marks_for_no_label(self) -> list[str]:
        """Data sets give -1 or `-` to an example that has no label, but -1 may be a class too."""
        counts = self._cells
        marks = [mark for mark in NO_LABEL_MARKS if mark in counts]
        others = [number(cell) for cell in counts if cell not in marks]
        values = [value for value in others if value is not None]
        if "+" in counts or (len(others) < 2 and not self._lists):
            return []
        if len(values) < len(others) or not set(marks) - {"-"}:
            return marks
        is_rare = sum(counts[mark] for mark in marks) < _RARE_SHARE * len(self.labels)
        are_on_a_scale = min(values, default=0) < 0
        if max(values, default=2) <= 1 and not are_on_a_scale and "-100" not in marks:
            are_on_a_scale = not is_rare
            if are_on_a_scale:
                message = "%s: -1 is taken for a label; if it stands for none, give %s"
                logger.warning(message, self.path, "--ignore_labels=-1")
        return [mark for mark in marks if mark == "-" or not are_on_a_scale]

    @cached_property
    def _cells(self) -> Counter[str]:
        return Counter(_plain(each) for each in self.labels if isinstance(each, str) and each)

    @cached_property
    def _lists(self) -> list[Sequence[str]]:
        """Return the different lists in the column, also those that are written as text."""
        real = {label for label in self.labels if isinstance(label, tuple)}
        written = [members for cell in self._cells if (members := _written_list(cell)) is not None]
        return [*real, *written] if real or 2 * len(written) > len(self._cells) else []

    @cached_property
    def _unwrapped(self) -> dict[str, str]:
        if not self._lists or any(len(members) != 1 for members in self._lists):
            return {}
        lists = {cell: _written_list(cell) for cell in set(self.labels) if isinstance(cell, str)}
        return {cell: members[0] for cell, members in lists.items() if members}

    def _members(self) -> Iterable[Sequence[str]]:
        cells = [cell for cell in self._cells if _written_list(cell) is None]
        separator = next((each for each in "|;," if any(each in cell for cell in cells)), None)
        for label in self.labels:
            members = label if isinstance(label, tuple) else _written_list(label)
            if members is None:
                assert isinstance(label, str)
                is_numbered = all(map(str.isdecimal, label.split()))
                members = _split(label, separator or (" " if is_numbered else "|"))
            yield members

    def _are_lists_of_numbers(self) -> bool:
        """Tell `1,2` as two labels from `1,2` as a decimal, or refuse to guess."""
        listed = [cell for cell in self._cells if _NUMBERS.fullmatch(cell)]
        if not listed or not all(cell.isdecimal() for cell in self._cells.keys() - listed):
            return False
        if all(map(_GROUPED[","].fullmatch, listed)):
            return False
        if any(" " in cell or cell.count(",") > 1 for cell in listed):
            return True
        pairs = [cell.split(",") for cell in listed]
        if any(whole == part or _LEADING_ZERO.fullmatch(part) for whole, part in pairs):
            return False
        if all(len(part) == 3 for _, part in pairs):  # One of them is like 0,875.
            return False
        name = fold_name(self.name)
        says_list, says_decimal = name in _PLURAL_COLUMNS, name == "score" or self.delimiter == ";"
        if says_list == says_decimal:
            cause = "may be two labels or a decimal; give --problem multilabel or regression"
            raise self._ambiguous(listed[0], cause)
        if says_decimal and name != "score":
            message = "%s: %r is taken for a decimal; if it is two labels, give %s"
            logger.warning(message, self.path, listed[0], "--problem multilabel")
        return says_list

    def _are_lists_of_words(self) -> bool:
        """A name such as `Arts, Music` has a comma too, but its parts do not move about."""
        for separator in _SEPARATORS:
            lists = [_split(cell, separator) for cell in self._cells]
            if separator == " " and not all(each.isdecimal() for found in lists for each in found):
                continue
            several = [members for members in lists if members[1:]]
            alone = {members[0] for members in lists if len(members) == 1}
            firsts = {members[0] for members in several}
            later = [member for members in several for member in members[1:]]
            if firsts.intersection(later) or any(alone.issuperset(each) for each in several):
                return True
            if several and fold_name(self.name) in _PLURAL_COLUMNS:
                return True
            if several:
                message = "%s: %r is taken for one class; if it is a list, give %s"
                cell = separator.join(several[0])
                logger.warning(message, self.path, cell[:60], "--problem multilabel")
        return False

    @cached_property
    def group_mark(self) -> str | None:
        """Return the column's thousands separator, if it has one."""
        for mark, grouped in _GROUPED.items():
            marked = [c for c in self._cells if mark in c or (mark == " " and re.search("['’]", c))]
            if not marked or not all(map(grouped.fullmatch, marked)):
                continue
            other = "." if mark == "," else ","
            is_plain = mark in (" ", self.usual_group_mark)
            if is_plain or any(other in c or c.count(mark) > 1 for c in self._cells):
                return mark
            # A point is a decimal point, unless other values are nearly as large as 1.200.
            rest = [abs(number(cell) or 0) for cell in self._cells.keys() - marked]
            if mark == "," or max(rest, default=0) >= 100:
                cause = (
                    "may have a thousands separator or a decimal one; write the labels like 1200 "
                    "or 1.2, or give --problem classification or multilabel"
                )
                raise self._ambiguous(marked[0], cause)
        return None

    def _refuse_a_word_among_numbers(self) -> None:
        """One `n/a` would otherwise become a class, and make a class of every score."""
        words = [cell for cell in self._cells if not re.fullmatch(r"[-+\d.,;|'’ e]*\d", cell)]
        if words and 2 * sum(self._cells[word] for word in words) < self._cells.total():
            cause = (
                "is not a number, as most are; mend it, leave it out with --ignore_labels, "
                "or make it a class with --problem classification"
            )
            raise self._ambiguous(words[0], cause)

    def _refuse_codes_among_scores(self) -> None:
        """A program writes all scores with as many digits or with no zero at the end, so 4.10
        beside 4.1 or 4.9 is likely a code."""
        parts = {cell: found[1] for cell in self._cells if (found := re.search(r"\.(\d+)$", cell))}
        fractions = {cell: digits for cell, digits in parts.items() if digits.strip("0")}
        shortest = min(map(len, fractions.values()), default=0)
        odd = [cell for cell, each in fractions.items() if each[-1] == "0" and len(each) > shortest]
        if odd and len(self._cells) <= _FEW_VALUES:
            cause = "may be a code or a score; give --problem classification or regression"
            raise self._ambiguous(odd[0], cause)
        if odd:
            message = "%s: labels such as %s are taken for scores; if they are codes, give %s"
            logger.warning(message, self.path, quote_names(odd[:3]), "--problem classification")

    def _ambiguous(self, cell: str, cause: str) -> UserError:
        rows = zip(self.labels, self.lines, strict=True)
        line = next(line for label, line in rows if is_among(label, [cell]))
        return UserError(f"the label {cell[:40]!r} {cause}", self.path, line)


def is_among(label: Label, marks: Collection[str]) -> bool:
    return isinstance(label, str) and _plain(label) in marks


def number(label: str) -> float | None:
    if "_" in label:  # Python alone reads 1_2 as a number.
        return None
    try:
        value = float(_plain(label).replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _plain(label: str) -> str:
    return label if label.isascii() else unicodedata.normalize("NFKC", label).replace("−", "-")


def _class_key(label: str, are_whole: bool) -> object:
    """A spreadsheet may turn 1 into 1.0 and true into TRUE, but 0389 and 4.10 are codes."""
    if are_whole and _WHOLE.fullmatch(plain := _plain(label)):
        return int(re.split("[.,]", plain)[0])
    return unicodedata.normalize("NFC", label).casefold()


def _written_list(cell: str) -> list[str] | None:
    members = as_list(cell)
    return None if members is None else [str(member).strip() for member in members]


def _split(cell: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, cell.split(separator))))


def _ways_to_split(label: Label) -> list[Sequence[str]]:
    if isinstance(label, tuple):
        return [label]
    if (members := _written_list(label)) is not None:
        return [members]
    return [_split(label, separator) for separator in _SEPARATORS]
