"""Questions on passages: SQuAD's JSON, and tables with a question in each row."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forerun.data.labelled.columns import labels_whole_texts
from forerun.data.labelled.tables import (
    ID_COLUMNS,
    JsonLines,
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
from forerun.data.tabular import looks_like_jsonl, quote_names
from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.settings.finetune import ColumnFlags

MAX_SQUAD_CHARACTERS = 1 << 28
_QUESTIONS, _PASSAGES = ("question", "query"), ("context", "passage", "paragraph")
_ANSWERS = "answers", "answer", "answer_text"
_NESTED = "data", "paragraphs", "qas"
_SQUAD = re.compile(r'(?:\s|//[^\n]*+)*+\{[^\[]*?"data"\s*:\s*\[\s*[{\]]')


class Question(NamedTuple):
    question: str
    context: str
    answers: list[str] | None = None
    """Each accepted answer. The list is empty if the passage has none, and None if not known."""
    start: int | None = None
    """The character at which the first answer starts, if it is in the passage."""
    line: int | None = None
    id: str | None = None

    @property
    def is_answer_lost(self) -> bool:
        return bool(self.answers) and self.start is None


class QuestionFile:
    """A stream of questions. SQuAD's JSON is one value, and so is read whole."""

    def __init__(self, path: Path, flags: ColumnFlags, *, needs_answers: bool = True) -> None:
        self.path, self._needs_answers, self._tally = path, needs_answers, Tally(path)
        self._keys = _QUESTIONS[0], _PASSAGES[0], _ANSWERS[0]
        self._table = None if _is_squad(path) else _open(path, flags)
        if self._table and self._table.find(*_NESTED) is None:
            names, columns = self._table.names, _find_columns(self._table.names, flags)
            if None in columns[: 3 if needs_answers or flags.label_column else 2]:
                cause = f"has no question, context and answers among {quote_names(names)}"
                hint = "name them with --text_columns QUESTION,CONTEXT and --label_column"
                raise UserError(f"{cause}; {hint}", path, self._table.line)
            question, context, answers = ("" if n is None else names[n] for n in columns)
            self._keys = question, context, answers

    def __str__(self) -> str:
        if not self._table:
            return "SQuAD's JSON"
        question, context, answers = self._keys
        labels = f"answers from {answers!r}" if answers else "no answers"
        return f"questions from {question!r}, passages from {context!r}, {labels}"

    def __iter__(self) -> Iterator[Question]:
        for line, record in self._records():
            yield from self._within(record, {}, line)
        self._tally.warn()

    def _records(self) -> Iterator[tuple[int | None, Mapping[str, Any]]]:
        if not (table := self._table):
            yield None, read_json(self.path, limit=MAX_SQUAD_CHARACTERS)
        elif isinstance(table, JsonLines):
            # The files of MRQA start with a record that describes them.
            yield from (each for each in table.records() if each[1].keys() != {"header"})
        else:
            for line, values in table.rows(range(len(table.names))):
                yield line, dict(zip(table.names, values, strict=True))

    def _within(self, record: Any, outer: dict[str, Any], line: int | None) -> Iterator[Question]:
        """An article holds paragraphs, and a paragraph its passage and its questions."""
        if not isinstance(record, dict):
            raise UserError(f"{str(record)[:40]!r} stands where a record should", self.path, line)
        if key := next((key for key in _NESTED if isinstance(record.get(key), list)), None):
            passage = {name: value for name, value in record.items() if name == self._keys[1]}
            for member in record[key]:
                yield from self._within(member, passage, line)
            return
        found = find_column(names := list(record), ID_COLUMNS)
        name = None if found is None else str(record[names[found]])
        try:
            yield self._question({**outer, **record}, line)._replace(id=name)
        except UserError as error:
            cause = f"question {name}: {error.cause}" if name and not line else error.cause
            raise UserError(cause, self.path, line) from None

    def _question(self, record: Mapping[str, Any], line: int | None) -> Question:
        question, context = (as_text(record.get(key), key, None, None) for key in self._keys[:2])
        key, is_impossible = self._keys[2], str(record.get("is_impossible")).casefold() == "true"
        if record.get(key) is None and not is_impossible:
            if self._needs_answers:
                raise UserError(f"{key!r} is missing")
            return Question(question.strip(), context, line=line)
        found = [] if is_impossible else _answers(record[key], record.get("answer_start"))
        answers = [(as_text(text, key, None, None), start) for text, start in found]
        answers = [(text, start) for text, start in answers if text.strip()]
        start = self._locate(*answers[0], context, line) if answers else None
        texts = [text.strip() for text, _ in answers]
        return Question(question.strip(), context, texts, start, line)

    def _locate(self, answer: str, given: Any, context: str, line: int | None) -> int | None:
        """Offsets often count bytes, or other line ends, so the nearest match is taken."""
        start = int(given) if re.fullmatch(r"\d{1,12}", str(given)) else None
        if start is not None and context.startswith(answer, start):
            return start + len(answer) - len(answer.lstrip())
        places = [found.start() for found in re.finditer(re.escape(answer.strip()), context)]
        if places and start is not None:
            self._tally.add("an answer is not at its offset, so the nearest match is taken", line)
        elif places[1:]:
            self._tally.add("an answer has no offset and several matches; the first is taken", line)
        return min(places, key=lambda place: abs(place - (start or 0)), default=None)


def has_questions(path: Path, flags: ColumnFlags) -> bool:
    if _is_squad(path):
        return True
    table = _open(path, flags)
    if flags.label_column and find_column([flags.label_column], _ANSWERS[:1]) is None:
        return False
    if None not in (columns := _find_columns(table.names, flags)):
        return not labels_whole_texts(table, flags, columns[2], "qa")
    return bool({"paragraphs", "qas"} & set(table.names))


def read_questions(path: Path, flags: ColumnFlags) -> tuple[QuestionFile, list[Question]]:
    check_size(path)
    file = QuestionFile(path, flags)
    if not (questions := list(file)):
        raise UserError("holds no examples", path)
    return file, questions


def _is_squad(path: Path) -> bool:
    head = text_head(path)
    has_more_records = looks_like_jsonl(head) and re.search(r"\}\s*\n\{", head)
    return _SQUAD.match(head) is not None and not has_more_records


def _open(path: Path, flags: ColumnFlags) -> Table:
    return open_table(path, lambda row: sum(n is not None for n in _find_columns(row, flags)))


def _find_columns(names: list[str], flags: ColumnFlags) -> list[int | None]:
    given = flags.text_columns
    texts = (given[:1], given[1:]) if given else (_QUESTIONS, _PASSAGES)
    answers = (flags.label_column,) if flags.label_column else _ANSWERS
    return [find_column(names, each) for each in (*texts, answers)]


def _answers(value: Any, start: Any) -> list[tuple[Any, Any]]:
    """Return each answer's text and offset, from SQuAD's list of records, the record of lists that
    `datasets` makes of it, a list of texts or one text."""
    if isinstance(value, str) and value.lstrip()[:2] in ('{"', "{'", "[{"):
        value = as_nested(value)
    elif isinstance(value, str) and value.lstrip()[:2] in ('["', "['", "[]"):
        value = value if (members := as_list(value)) is None else members
    if isinstance(value, dict):
        texts, starts = value.get("text"), as_list(value.get("answer_start"))
        if not isinstance(texts, list):
            return [(texts, value.get("answer_start"))]
        return list(zip(texts, [*(starts or ()), *[None] * len(texts)], strict=False))
    if isinstance(value, list):
        return [
            (each.get("text"), each.get("answer_start")) if isinstance(each, dict) else (each, None)
            for each in value
        ]
    return [(value, start)]
