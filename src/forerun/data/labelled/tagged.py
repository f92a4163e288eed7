"""Tagged text: CoNLL files, and tables with lists of words and tags or with spans of characters."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

from forerun.data.labelled.columns import labels_whole_texts
from forerun.data.labelled.conll import (
    SENTENCE_COLUMNS,
    TAG_COLUMNS,
    WORD_COLUMNS,
    ConllFile,
    is_conll,
)
from forerun.data.labelled.entities import (
    OUTSIDE,
    Entity,
    entities_of,
    prefix_of,
    split_words,
    tags_of,
)
from forerun.data.labelled.labels import MAX_CLASSES
from forerun.data.labelled.tables import (
    ID_COLUMNS,
    Record,
    Table,
    Tally,
    as_list,
    as_nested,
    as_text,
    check_size,
    find_column,
    open_table,
    text_head,
)
from forerun.data.tabular import quote_names
from forerun.files.errors import UserError
from forerun.settings.finetune import ColumnFlags

_TEXT_COLUMNS = "text", "sentence", "content"
_SPAN_COLUMNS = "spans", "entities", "ents", "labels", "label", "annotations"
_SPAN_KEYS = (
    ("start", "start_offset", "begin", "start_char"),
    ("end", "end_offset", "end_char"),
    ("label", "type", "entity_group", "entity", "tag", "labels"),
)
_SUFFIXED = re.compile(r"(.+)[-_]([BIES])")


class Tagged(NamedTuple):
    text: str
    words: list[tuple[int, int]]
    """The first character of each word, and the one after its last."""
    tags: list[str] | None = None
    spans: list[Entity] | None = None
    """The entities by characters, if the file gives them so. They need not end where words do."""
    line: int = 0
    id: str | None = None

    @classmethod
    def of_words(cls, words: Sequence[str], tags: list[str] | None = None, line: int = 0) -> Self:
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        places = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        return cls(" ".join(words), places, tags, line=line)

    @classmethod
    def of_text(cls, text: str, spans: list[Entity] | None = None, line: int = 0) -> Self:
        words = split_words(text)
        return cls(text, words, None if spans is None else tags_of(words, spans), spans, line)

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        """Return, by characters, the entities that these tags of the words spell."""
        return [
            Entity(self.words[start][0], self.words[end - 1][1], label)
            for start, end, label in entities_of(tags)
        ]


class TaggedFile:
    """A stream of sentences, from any of the layouts."""

    def __init__(self, path: Path, flags: ColumnFlags, *, needs_tags: bool = True) -> None:
        self.path, self._tally = path, Tally(path)
        self._conll: ConllFile | None = None
        if is_conll(path, text_head(path), needs_tags=needs_tags):
            self._conll = ConllFile(path, flags)
            if needs_tags and self._conll.tag is None:
                raise UserError("has no column of tags beside its words", path)
            return
        self._table = table = _open(path, flags)
        self._layout, text, self._labels = _find_layout(table, flags)
        if text is None or (self._labels is None and (needs_tags or flags.label_column)):
            cause = (
                "is not a CoNLL file, and has neither words and tags nor a text and spans among "
                f"{quote_names(table.names)}; name them with --text_columns and --label_column"
            )
            raise UserError(cause, path, table.line)
        self._text, self._needs_tags = text, needs_tags
        self._tag_names = None if self._labels is None else table.class_names(self._labels)

    def __str__(self) -> str:
        if self._conll:
            return str(self._conll)
        names = self._table.names
        words, tags = ("text", "spans") if self._layout == "spans" else ("words", "tags")
        labels = f"no {tags}" if self._labels is None else f"{tags} from {names[self._labels]!r}"
        return f"{words} from {names[self._text]!r}, {labels}"

    def __iter__(self) -> Iterator[Tagged]:
        if self._conll:
            for line, words, tags in self._conll:
                yield Tagged.of_words(words, tags and list(map(_respelled, tags)), line)
            return
        table = self._table
        key = table.find(*(SENTENCE_COLUMNS if self._layout == "rows" else ID_COLUMNS))
        columns = [self._text, self._labels, key]
        rows = table.rows([self._text if column is None else column for column in columns])
        for line, (text, labels, name) in _grouped(rows) if self._layout == "rows" else rows:
            has_labels = self._labels is not None and (labels is not None or self._needs_tags)
            read = self._with_spans if self._layout == "spans" else self._with_tags
            sentence = read(text, labels, line, has_labels)
            yield sentence if key is None else sentence._replace(id=str(name))
        self._tally.warn()

    def _with_tags(self, cell: Any, labels: Any, line: int, has_labels: bool) -> Tagged:
        words = self._listed(cell, self._text, line)
        if not has_labels:
            return Tagged.of_words(words, None, line)
        assert self._labels is not None
        tags = self._listed(labels, self._labels, line)
        if len(tags) != len(words):
            raise UserError(
                f"this row has {len(words)} words, but {len(tags)} tags", self.path, line
            )
        if names := self._tag_names:
            tags = [names[int(t)] if t.isdecimal() and int(t) < len(names) else t for t in tags]
        return Tagged.of_words(words, [_respelled(tag.strip()) for tag in tags], line)

    def _listed(self, cell: Any, column: int, line: int) -> list[str]:
        name, members = self._table.names[column], as_list(cell)
        if members is None:
            return as_text(cell, name, self.path, line).split()
        return [as_text(member, name, self.path, line) for member in members]

    def _with_spans(self, cell: Any, labels: Any, line: int, has_labels: bool) -> Tagged:
        text = as_text(cell or "", self._table.names[self._text], self.path, line)
        if not has_labels:
            return Tagged.of_text(text, None, line)
        listed = _span_list(labels) if labels else []
        if listed is None:
            raise UserError("the spans of this row are not a list", self.path, line)
        spans = sorted({self._span(each, text, line) for each in listed})
        sentence = Tagged.of_text(text, spans, line)
        for _ in set(spans).difference(sentence.entities(sentence.tags or [])):
            what = "a span overlaps another or cuts a word, so that no tags give it exactly"
            self._tally.add(what, line)
        return sentence

    def _span(self, value: Any, text: str, line: int) -> Entity:
        start, end, label = _span_parts(value) or (None, None, None)
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(label, str | int)):
            cause = f"a span needs a start, an end and a label, and this is {str(value)[:80]}"
            raise UserError(cause, self.path, line)
        covered = text[start:end]
        if not (0 <= start < end <= len(text) and covered.strip()):
            cause = f"the span from {start} to {end} holds none of the {len(text)} characters"
            raise UserError(f"{cause} of the text, or goes past them", self.path, line)
        quoted = value.get("text") if isinstance(value, dict) else None
        if isinstance(quoted, str) and quoted.strip() != covered.strip():
            cause = f"the span from {start} to {end} is {covered[:40]!r}, and not {quoted[:40]!r}"
            raise UserError(f"{cause}; offsets count characters from 0", self.path, line)
        start, end = end - len(covered.lstrip()), start + len(covered.rstrip())
        return Entity(start, end, as_text(label, "label", self.path, line))


def is_tagged(path: Path, flags: ColumnFlags) -> bool:
    if is_conll(path, text_head(path)):
        return True
    layout, text, labels = _find_layout(table := _open(path, flags), flags, is_sure=False)
    if text is None or labels is None:
        return False
    return layout == "rows" or not labels_whole_texts(table, flags, labels, "tagging")


def read_tagged(path: Path, flags: ColumnFlags) -> tuple[TaggedFile, list[Tagged]]:
    check_size(path)
    file, sentences, tally = TaggedFile(path, flags), [], Tally(path)
    for sentence in file:
        if sentence.text.strip():
            sentences.append(sentence)
        else:
            tally.add("this row has no words, and is skipped", sentence.line)
    if not sentences:
        raise UserError("holds no examples", path)
    tally.warn()
    _check_scheme(sentences, path)
    return file, sentences


def tag_names(sentences: Sequence[Tagged], path: Path) -> list[str]:
    """Return the tags in order, with O first. A span may be one word or several, so each label
    of spans gets both of its tags."""
    tags = {tag for sentence in sentences for tag in sentence.tags or ()}
    tags |= {f"{p}-{span.label}" for each in sentences for span in each.spans or () for p in "BI"}
    if not 2 <= len(tags) <= MAX_CLASSES:
        cause = f"has {len(tags):,} different tags, where 2 to {MAX_CLASSES:,} are needed"
        raise UserError(cause, path)
    return sorted(tags, key=lambda tag: (tag != OUTSIDE, tag[2:] if prefix_of(tag) else tag, tag))


def _check_scheme(sentences: Sequence[Tagged], path: Path) -> None:
    """Among tags such as B-PER, a 0 for an O or a bare PER would silently become an entity."""
    counts = Counter(tag for sentence in sentences for tag in sentence.tags or ())
    odd = {tag for tag in counts if tag != OUTSIDE and not prefix_of(tag)}
    typed = sum(bool(prefix_of(tag) and tag[2:]) for tag in counts)
    # With the B after the type, as in PER-B, each word would count as an entity.
    types = odd - {"-"}
    is_backwards = all(map(_SUFFIXED.fullmatch, types)) and any(tag[-1] == "B" for tag in types)
    if "" in odd or (odd and typed > len(odd)) or is_backwards:
        sentence, tag = next((s, tag) for s in sentences for tag in s.tags or () if tag in odd)
        cause = f"this sentence has the tag {tag[:40]!r}, which is neither O nor like B-PER"
        raise UserError(cause if tag else "a word of this sentence has no tag", path, sentence.line)


def _respelled(tag: str) -> str:
    """A prefix or an O may be in lower case."""
    is_prefixed = tag[1:2] == "-" and prefix_of(tag.capitalize())
    return tag[0].upper() + tag[1:] if is_prefixed or tag == "o" else tag


def _open(path: Path, flags: ColumnFlags) -> Table:
    groups = flags.text_columns or WORD_COLUMNS + _TEXT_COLUMNS, TAG_COLUMNS + _SPAN_COLUMNS
    return open_table(path, lambda row: sum(find_column(row, each) is not None for each in groups))


def _find_layout(
    table: Table, flags: ColumnFlags, *, is_sure: bool = True
) -> tuple[str, int | None, int | None]:
    """Return the layout, the column of the text or words, and that of the spans or tags. Unless
    it `is_sure` that the file is tagged, a column of labels must look the part."""
    given = (flags.label_column,) if flags.label_column else ()
    words = table.find(*(flags.text_columns or WORD_COLUMNS))
    text = table.find(*(flags.text_columns or _TEXT_COLUMNS))
    tags = table.find(*(given or TAG_COLUMNS))
    span_columns = [n for name in given or _SPAN_COLUMNS if (n := table.find(name)) is not None]
    for column in span_columns if text is not None else ():
        if any(any(map(_span_parts, _span_list(cell) or ())) for cell in table.column(column)):
            return "spans", text, column
    if words is not None and (key := table.find(*SENTENCE_COLUMNS)) not in (None, words):
        are_words = all(as_list(c) is None and len(str(c).split()) < 2 for c in table.column(words))
        if are_words and all(len(str(row[key or 0]).split()) < 3 for row in table.sample):
            return "rows", words, tags
    for listed in (words, text):
        if listed is not None and tags is not None and _are_aligned(table, listed, tags):
            return "lists", listed, tags
    if words is not None and any(as_list(cell) for cell in table.column(words)):
        has_lists = tags is not None and any(map(as_list, table.column(tags)))
        return "lists", words, tags if is_sure or has_lists else None
    # The first rows may happen to have no spans.
    empty = [n for n in span_columns if not any(map(_span_list, table.column(n)))]
    is_named_for_spans = [n for n in empty if table.names[n].casefold() in _SPAN_COLUMNS[:3]]
    return "spans", text, next(iter(is_named_for_spans if is_sure else ()), None)


def _are_aligned(table: Table, words: int, tags: int) -> bool:
    """Tell whether the rows have a tag for each word."""

    def count(cell: Any) -> int:
        return len(as_list(cell) or str(cell or "").split())

    counts = [(count(row[words]), count(row[tags])) for row in table.sample]
    # A text of one word, or in a script without spaces, has as many labels as words too.
    aligned = [first for first, second in counts if first == second]
    return len(aligned) > 0.8 * len(counts) and 2 * aligned.count(1) < len(aligned)


def _grouped(rows: Iterator[Record]) -> Iterator[Record]:
    """Join the rows of single words into sentences. Only the first may name its sentence."""
    sentence: Record | None = None
    for line, (word, tag, name) in rows:
        if not sentence or name not in (sentence.values[2], "", None):
            if sentence:
                yield sentence
            sentence = Record(line, [[], [], name])
        sentence.values[0].append(word)
        sentence.values[1].append(tag)
    if sentence:
        yield sentence


def _span_list(cell: Any) -> list[Any] | None:
    cell = as_nested(cell) if isinstance(cell, str) else cell
    if isinstance(cell, dict) and all(isinstance(each, list) for each in cell.values()):
        # `datasets` stores a list of records as a record of lists.
        return [dict(zip(cell, each, strict=True)) for each in zip(*cell.values(), strict=False)]
    return cell if isinstance(cell, list) else None


def _span_parts(value: Any) -> tuple[Any, Any, Any] | None:
    """A span is [start, end, label], as doccano and spaCy write it, or a record."""
    if isinstance(value, list | tuple):
        return (value[0], value[1], value[2]) if len(value) == 3 else None
    if not isinstance(value, dict):
        return None
    start, end, label = (next((value[k] for k in keys if k in value), None) for keys in _SPAN_KEYS)
    return start, end, label[0] if isinstance(label, list) and len(label) == 1 else label
