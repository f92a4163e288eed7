"""Any input file as a stream of blocks: pieces of bounded size that workers parse on their own."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from forerun.data.corpus import extraction, file_kinds, plain_text, records
from forerun.data.corpus.file_kinds import SKIPPED_KINDS, NoCorpusError
from forerun.data.corpus.private_keys import stream_without_private_keys
from forerun.data.corpus.records import Notes
from forerun.data.corpus.sentences import Document
from forerun.data.corpus.sources import Source
from forerun.data.tabular import MAX_RECORD_CHARACTERS, is_parquet, looks_like_jsonl
from forerun.files.errors import UserError
from forerun.files.text import NotTextError, TextFile, whole_lines
from forerun.settings.corpus import ReadingSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")
BLOCK_CHARACTERS = 1 << 20
_BLOCKS_TO_LOOK_AT = 8  # for a blank line, since the first document may be a whole book
_SMALL_FILE_BYTES = 1 << 20
_WHOLE_FILE_FORMATS = {
    "file": "a document per file",
    "markdown": "Markdown",
    "rst": "reStructuredText",
    "code": "source code",
    "html": "HTML",
    "pdf": "PDF",
}
_RECORD_FORMATS = {
    "jsonl": "JSONL",
    "json": "JSON",
    "csv": "CSV",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "wikiextractor": "WikiExtractor's output",
}
FORMAT_NAMES = {**plain_text.LAYOUTS, **_WHOLE_FILE_FORMATS, **_RECORD_FORMATS}
_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\s*\ufeff?\{")


@dataclass(frozen=True)
class TextBlock:
    path: Path
    format: str
    texts: list[str]
    """Plain text and JSONL have one stretch of the file; other formats have a text per document."""
    bytes_read: int
    first_line: int = 1
    continues: bool = False
    """This is true if the last document continues in the next block."""
    resumes: bool = False
    """This is true if the first document began in the previous block."""
    notes: Notes = field(default_factory=Notes)
    skipped: NoCorpusError | None = None
    """A file that is skipped has a last block without texts, which says why."""

    @property
    def characters(self) -> int:
        return sum(map(len, self.texts))

    def documents(self, text_column: str | None, notes: Notes | None = None) -> list[Document]:
        """What parsing chooses and drops is added to `notes`."""
        if not self.texts:
            return []
        if self.format in plain_text.LAYOUTS:
            return plain_text.split_documents(self.texts[0], self.format, self.resumes)
        if self.format == "code":
            return [Document.from_lines(self.texts[0], is_code=True)]
        texts: Iterable[str] = self.texts
        if self.format == "jsonl":
            lines = self.texts[0]
            texts = records.jsonl_texts(lines, self.first_line, text_column, self.path, notes)
        return [Document.from_prose(text) for text in texts]


def read_blocks(source: Source, settings: ReadingSettings) -> Iterator[TextBlock]:
    """A file that was named must hold text. In a folder, one that is no corpus is skipped."""
    notes, has_text = Notes(), False
    try:
        for block in _blocks(source, settings, notes):
            has_text = has_text or any(text and not text.isspace() for text in block.texts)
            yield replace(block, notes=notes.take())
        if not has_text:
            is_shard = file_kinds.format_by_name(source) in _RECORD_FORMATS
            cause = "is empty: it holds no text"
            raise NoCorpusError("unreadable" if is_shard else "empty", source.path, cause)
        if notes.dropped:
            yield TextBlock(source.path, block.format, [], source.size, notes=notes)
    except NoCorpusError as error:
        if source.named:
            raise UserError(error.cause, error.path, error.line) from None
        why = NoCorpusError(*error.args)  # The traceback would keep the file's text alive.
        yield TextBlock(source.path, "file", [], source.size, notes=notes, skipped=why)


def _blocks(source: Source, settings: ReadingSettings, notes: Notes) -> Iterator[TextBlock]:
    path, column = source.path, settings.text_column
    unwanted = file_kinds.skipped_by_name(source)
    if unwanted == "key" or (unwanted and not source.named):
        raise NoCorpusError(unwanted, path)
    kind = _format_by_name(source, settings.input_format)
    if kind in ("parquet", "arrow", "pdf") and not source.size:
        return
    if kind in ("parquet", "arrow"):
        read = records.parquet_texts if kind == "parquet" else records.arrow_texts
        for texts, share in read(path, column, notes):
            yield TextBlock(path, kind, texts, int(share * source.size))
        return
    if kind == "pdf":
        for block in _text_blocks(path, kind, [extraction.pdf_text(path)], notes):
            yield replace(block, bytes_read=source.size)
        return

    file, first, rest = _open_text(source, settings, kind)
    notes.guessed_encoding = file.encoding if file.is_guessed else None
    head = first[0] if first else ""
    if kind == "auto":
        kind = _format_by_content(source, first)
    elif kind == "json" and _JSON_LINES.match(head):
        kind = "jsonl"
    if kind == "html" and settings.input_format != "html" and file_kinds.is_template(head):
        kind = "code"
    if kind not in _RECORD_FORMATS:
        by_content = file_kinds.skipped_by_content(head, is_code=kind == "code")
        if by_content == "key" or (by_content and not source.named):
            raise NoCorpusError(by_content, path)
        if unwanted := unwanted or by_content:
            logger.warning(
                "%s %s; it is read since it was named", path, SKIPPED_KINDS[unwanted].cause
            )
    chunks = chain(iter(first), rest)
    del first  # so that these chunks are freed once they have been read

    if kind == "jsonl":
        for lines, first_line in whole_lines(chunks, MAX_RECORD_CHARACTERS, path):
            if first_line == 1:
                records.check_jsonl_has_text(lines, column, path)
            yield TextBlock(path, kind, [lines], file.bytes_read, first_line)
    elif kind in _RECORD_FORMATS:
        rows: Iterable[str]
        if kind == "csv":
            rows = records.csv_texts(chunks, head, column, path, notes) if head.strip() else ()
        elif kind == "json":
            rows = records.json_texts(chunks, column, path, notes, named=source.named)
        else:
            rows = records.wikiextractor_texts(chunks, path, notes)
        for texts in group_by_size(rows, lambda text: len(text) + 1, BLOCK_CHARACTERS):
            yield TextBlock(path, kind, texts, file.bytes_read)
    else:
        parts = [extraction.html_text(chunks, path)] if kind == "html" else chunks
        for block in _text_blocks(path, kind, parts, notes):
            yield replace(block, bytes_read=file.bytes_read)


def _format_by_name(source: Source, asked: str) -> str:
    """A layout of plain text that was asked for leaves records, web pages and PDFs alone."""
    if asked in _RECORD_FORMATS or asked == "html":
        return asked
    known = "parquet" if is_parquet(source.path) else file_kinds.format_by_name(source)
    is_plain = known not in (*_RECORD_FORMATS, "pdf", "html") or (known, asked) == ("html", "code")
    return asked if known is None or (is_plain and asked != "auto") else known


def _format_by_content(source: Source, first: list[str]) -> str:
    head = first[0] if first else ""
    if looks_like_jsonl(head):
        is_one_record = head.lstrip().partition("\n")[0].strip() == "{"
        return "json" if is_one_record else "jsonl"
    if re.match(r'\s*\[\s*\{\s*"', head):
        return "json"
    if known := file_kinds.format_by_content(source, head):
        return known
    if not source.named and file_kinds.is_listing(source, head):
        raise NoCorpusError(
            file_kinds.skipped_by_content(head, is_code=False) or "listing", source.path
        )
    layout = plain_text.detect_layout(first)
    may_be_document = not source.named and source.size <= _SMALL_FILE_BYTES
    return "file" if may_be_document and plain_text.is_one_document(head, layout) else layout


def _open_text(
    source: Source, settings: ReadingSettings, kind: str
) -> tuple[TextFile, list[str], Iterator[str]]:
    """Return the file, its first chunks and the rest. A file that may be a shard of a corpus must
    be readable, since a run would otherwise go on without a large part of its text."""
    is_shard = kind in ("jsonl", "csv") or source.named
    try:
        file = TextFile(
            source.path,
            settings.encoding,
            replace_bad_bytes=settings.replace_bad_bytes,
            warns=False,
        )
        rest = file.chunks(BLOCK_CHARACTERS)
        return file, list(islice(rest, _BLOCKS_TO_LOOK_AT)), rest
    except NotTextError as error:
        if is_shard or source.suffix in (".txt", ".json"):
            raise
        raise NoCorpusError("binary", source.path, error.cause) from None
    except UserError as error:
        is_large = kind not in _WHOLE_FILE_FORMATS and source.size > _SMALL_FILE_BYTES
        if is_shard or is_large or error.line is None:  # Only a bad byte has a line.
            raise
        raise NoCorpusError("unreadable", source.path, error.cause, error.line) from None


def _text_blocks(path: Path, kind: str, chunks: Iterable[str], notes: Notes) -> Iterator[TextBlock]:
    chunks = stream_without_private_keys(chunks, notes.dropped)
    if kind in plain_text.LAYOUTS:
        pieces = plain_text.cut_blocks(chunks, kind, BLOCK_CHARACTERS)
    else:
        pieces = plain_text.cut_document(chunks, BLOCK_CHARACTERS)
    resumes = False
    for text, continues in pieces:
        yield TextBlock(path, kind, [text], 0, continues=continues, resumes=resumes)
        resumes = continues


def group_by_size(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Yield consecutive groups, each of which ends as soon as it reaches `size`."""
    group: list[T] = []
    total = 0
    for item in items:
        group.append(item)
        total += size_of(item)
        if total >= size:
            yield group
            group, total = [], 0
    if group:
        yield group
