"""Files with a word on each line and a blank line after each sentence: CoNLL and CoNLL-U."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from forerun.data.labelled.columns import names_a_text_and_a_label
from forerun.data.labelled.entities import OUTSIDE, UNSPACED, prefix_of
from forerun.data.labelled.tables import find_column, is_json, lines_of, suffix_of, text_head
from forerun.data.tabular import Row, is_number
from forerun.files.errors import UserError
from forerun.files.text import TextFile
from forerun.settings.finetune import ColumnFlags

logger = logging.getLogger(__name__)

WORD_COLUMNS = "token", "word", "form", "tokens", "words"
TAG_COLUMNS = "ner_tags", "ner", "tags", "tag", "labels", "label", "upos", "pos_tags", "pos"
SENTENCE_COLUMNS = "sentence #", "sentence_id", "sent_id", "sentence_idx", "sentence"
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_SUFFIXES = ".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes"
_NO_WORD_ID = re.compile(r"\d+[-.]\d+")  # CoNLL-U has ranges for contractions, and empty nodes.
# Between spaces, a comment may happen to have as many fields as the line of a word.
_COMMENT = re.compile(r"# (\S+ =|id|newdoc|newpar)( |$)")
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
_CHUNK_TAGS = {"NP", "VP"}
_SAMPLE_SENTENCES, _LONGEST_USUAL_WORD = 500, 7


class ConllFile:
    """The first sentences decide which column holds the words, and which the tags."""

    def __init__(self, path: Path, flags: ColumnFlags) -> None:
        self.path, head = path, text_head(path)
        self._separator = _separator(head)
        self._width = _commonest_width(_blocks(head.split("\n"), self._separator))
        sample = list(islice(self._sentences(head.split("\n")[:-1] or [head]), _SAMPLE_SENTENCES))
        if not sample:
            raise UserError("holds no examples", path)
        self._header = None
        self.names = [str(number + 1) for number in range(self._width)]
        first = sample[0][0].fields
        if self._width == len(_CONLLU) and first[0] == "1" and self._separator:
            self.names = _CONLLU
        elif None not in (find_column(first, WORD_COLUMNS), find_column(first, TAG_COLUMNS)):
            self._header, self.names = sample[0].pop(0), first
        sample = [rows for rows in sample if rows]
        if len(sample) > 3 and all(len(rows) == 1 for rows in sample):
            cause = "has a blank line after every word, so its sentences cannot be told apart"
            raise UserError(cause, path)
        columns = [[row.fields[n] for rows in sample for row in rows] for n in range(self._width)]
        given = self._given(flags.label_column)
        self.word = self._given(flags.text_columns[0] if flags.text_columns else None)
        if self.word is None:
            self.word = find_column(self.names, WORD_COLUMNS)
        if self.word is None:
            self.word = _word_column(columns, given)
        self.tag = self._tag_column(columns) if given is None else given

    def __str__(self) -> str:
        assert self.word is not None
        tags = "no tags" if self.tag is None else f"tags from column {self.names[self.tag]}"
        return f"CoNLL, words from column {self.names[self.word]}, {tags}"

    def __iter__(self) -> Iterator[tuple[int, list[str], list[str] | None]]:
        """Yield each sentence's first line, words and tags."""
        assert self.word is not None
        for rows in self._sentences(lines_of(TextFile(self.path))):
            if rows := [row for row in rows if not self._header or row.fields != self.names]:
                tags = None if self.tag is None else [row.fields[self.tag] for row in rows]
                yield rows[0].line, [row.fields[self.word] for row in rows], tags

    def _sentences(self, lines: Iterable[str]) -> Iterator[list[Row]]:
        for block in _blocks(lines, self._separator):
            rows: list[Row] = []
            for row in block:
                first, is_whole = row.fields[0], len(row.fields) == self._width
                # A word may start with # too, as a hashtag does.
                is_comment = not rows and first[:1] == "#" and (not is_whole or _is_comment(row))
                is_no_word = self._width == len(_CONLLU) and _NO_WORD_ID.fullmatch(first)
                if is_comment or is_no_word or first == "-DOCSTART-":
                    continue
                if not is_whole:
                    cause = (
                        f"the line has {row.describe_width()}, but the others have {self._width}"
                    )
                    raise UserError(cause, self.path, row.line)
                rows.append(row)
            if rows:
                yield rows

    def _given(self, name: str | None) -> int | None:
        if name is None:
            return None
        if name.isdecimal() and 1 <= int(name) <= self._width:
            return int(name) - 1
        if (column := find_column(self.names, [name])) is None:
            cause = f"has no column {name!r}; give its number, from 1 to {self._width}"
            raise UserError(cause, self.path)
        return column

    def _tag_column(self, columns: list[list[str]]) -> int | None:
        if (named := find_column(self.names, TAG_COLUMNS)) is not None:
            return None if set(columns[named]) == {"_"} else named
        others = [n for n, cells in enumerate(columns) if n != self.word and not _is_index(cells)]
        varied = [n for n in others if len(set(columns[n])) > 1]
        candidates = [n for n in varied if _has_entity_tags(columns[n])] or varied or others
        if not candidates:
            return None
        types = {n: {tag[2:] for tag in columns[n]} - {""} for n in candidates}
        last = ([n for n in candidates if not types[n] >= _CHUNK_TAGS] or candidates)[-1]
        # An inner level of nested entities comes after the outer level.
        chosen = next(n for n in candidates if n == last or _shares(columns[n], types[last]))
        if candidates[1:]:
            rivals = ", ".join(str(n + 1) for n in candidates if n != chosen)
            message = "%s: taking the tags from column %d, and not from %s; --label_column decides"
            logger.warning(message, self.path, chosen + 1, rivals)
        return chosen


def is_conll(path: Path, head: str, *, needs_tags: bool = True) -> bool:
    """Tell from the start of a file, without raising an error."""
    if not head or is_json(path, head):
        return False
    if suffix_of(path) in _SUFFIXES:
        return True
    blocks = list(islice(_blocks(head.split("\n"), _separator(head)), _SAMPLE_SENTENCES))
    width = _commonest_width(blocks)
    lines = [row.fields for rows in blocks for row in rows if not row.fields[0].startswith("#")]
    lines = [fields for fields in lines if not _NO_WORD_ID.fullmatch(fields[0])]
    whole = [fields for fields in lines if len(fields) == width]
    spaced = sum(any(" " in field for field in fields) for fields in whole)
    if len(whole) <= 0.9 * len(lines) or spaced > 0.2 * len(whole) or width < 1 + needs_tags:
        return False
    if width > 1 and any(_has_entity_tags(cells) for cells in zip(*whole, strict=True)):
        return len(blocks) > 1 or find_column(whole[0], ("text", *SENTENCE_COLUMNS)) is None
    return len(blocks) > 2 and len(whole) > 2 * len(blocks) and not _are_sentences(whole)


def _are_sentences(lines: list[list[str]]) -> bool:
    """In a script without spaces, sentences with some empty rows among them look like words."""
    if names_a_text_and_a_label(lines[0]) and find_column(lines[0], WORD_COLUMNS) is None:
        return True
    lengths = (max(len(_UNSPACED_CHARACTER.findall(cell)) for cell in each) for each in lines)
    return 2 * sum(length > _LONGEST_USUAL_WORD for length in lengths) > len(lines)


def _is_comment(row: Row) -> bool:
    return row.fields[0][:2] == "# " or _COMMENT.match(" ".join(row.fields)) is not None


def _separator(head: str) -> str | None:
    """Return a tab if most lines have one, and else None, for any spaces."""
    lines = [line.strip() for line in head.split("\n", 2000)[:2000] if not line.startswith("#")]
    return "\t" if 2 * sum("\t" in line for line in lines) > sum(map(bool, lines)) else None


def _blocks(lines: Iterable[str], separator: str | None) -> Iterator[list[Row]]:
    """A word may be a no-break or an ideographic space, so only plain ones separate fields."""
    rows: list[Row] = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            line = line.removeprefix("\ufeff").rstrip(" \t")
            fields = line.split(separator) if separator else re.split("[ \t]+", line.lstrip(" \t"))
            rows.append(Row(number, [field.strip(" ") for field in fields]))
        elif rows:
            yield rows
            rows = []
    if rows:
        yield rows


def _commonest_width(blocks: Iterable[list[Row]]) -> int:
    widths = Counter(len(r.fields) for rows in blocks for r in rows if r.fields[0][:1] != "#")
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _word_column(columns: list[list[str]], tag: int | None) -> int:
    """Words vary more than tags do, and stand before their lemmas."""
    variety = [
        0 if n == tag or _is_index(cells) or _has_entity_tags(cells) else len(set(cells))
        for n, cells in enumerate(columns)
    ]
    return next(n for n, count in enumerate(variety) if count >= 0.7 * max(variety))


def _is_index(cells: Sequence[str]) -> bool:
    """Tell word numbers, offsets or heads from tags that are numbers, which are mostly 0."""
    return all(map(is_number, cells)) and 2 * cells.count("0") < len(cells)


def _has_entity_tags(cells: Sequence[str]) -> bool:
    tags = Counter(cell.upper() for cell in cells if cell.casefold() not in TAG_COLUMNS)
    prefixed = sum(count for tag, count in tags.items() if prefix_of(tag))
    has_start = any(prefix_of(tag) in ("B", "I", "S") for tag in tags)
    is_marked = OUTSIDE in tags or any(tag[1:2] == "-" for tag in tags)
    return has_start and is_marked and prefixed + tags[OUTSIDE] >= 0.9 * tags.total()


def _shares(cells: Sequence[str], types: set[str]) -> bool:
    return _has_entity_tags(cells) and any(tag[2:] in types for tag in cells)
