"""Any input file as a stream of blocks: pieces of bounded size that workers parse on their own."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from forerun.data.corpus import plain_text, records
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
FORMAT_NAMES = {**plain_text.LAYOUTS, "jsonl": "JSONL", "csv": "CSV", "parquet": "Parquet"}
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}


@dataclass(frozen=True)
class TextBlock:
    path: Path
    format: str
    texts: list[str]
    """CSV and Parquet have one text per document; other formats have one stretch of the file."""
    bytes_read: int
    first_line: int = 1
    continues: bool = False
    """This is true if the last document continues in the next block."""
    resumes: bool = False
    """This is true if the first document began in the previous block."""

    @property
    def characters(self) -> int:
        return sum(map(len, self.texts))

    def documents(self, text_column: str | None) -> list[Document]:
        if self.format in plain_text.LAYOUTS:
            return plain_text.split_documents(self.texts[0], self.format, self.resumes)
        texts: Iterable[str] = self.texts
        if self.format == "jsonl":
            texts = records.jsonl_texts(self.texts[0], self.first_line, text_column, self.path)
        return [Document.from_prose(text) for text in texts]


def read_blocks(source: Source, settings: ReadingSettings) -> Iterator[TextBlock]:
    """A file that was named must hold text. Pictures and empty files in a folder are skipped."""
    has_text = False
    try:
        for block in _blocks(source, settings):
            has_text = has_text or any(text and not text.isspace() for text in block.texts)
            yield block
    except NotTextError as error:
        if source.named or source.suffix in (".txt", *_FORMATS_BY_SUFFIX):
            raise
        logger.warning("skipping %s, which %s", source.path, error.cause)
        return
    if not has_text and source.named:
        raise UserError("is empty: it holds no text", source.path)
    if not has_text:
        logger.warning("skipping %s, which is empty", source.path)


def _blocks(source: Source, settings: ReadingSettings) -> Iterator[TextBlock]:
    path, column = source.path, settings.text_column
    kind: str = settings.input_format
    if kind == "auto" or kind in plain_text.LAYOUTS:
        kind = "parquet" if is_parquet(path) else _FORMATS_BY_SUFFIX.get(source.suffix, kind)
    if kind == "parquet":
        for texts, share in records.parquet_texts(path, column) if source.size else ():
            yield TextBlock(path, kind, texts, int(share * source.size))
        return

    file = TextFile(path, settings.encoding, replace_bad_bytes=settings.replace_bad_bytes)
    rest = file.chunks(BLOCK_CHARACTERS)
    first = list(islice(rest, _BLOCKS_TO_LOOK_AT))
    head = first[0] if first else ""
    chunks = chain(iter(first), rest)
    if kind == "auto":
        kind = "jsonl" if looks_like_jsonl(head) else plain_text.detect_layout(first)
    del first  # so that these chunks are freed once they have been read
    if kind == "jsonl":
        for lines, first_line in whole_lines(chunks, MAX_RECORD_CHARACTERS, path):
            yield TextBlock(path, kind, [lines], file.bytes_read, first_line)
    elif kind == "csv":
        rows = records.csv_texts(chunks, head, column, path) if head.strip() else ()
        for texts in group_by_size(rows, lambda text: len(text) + 1, BLOCK_CHARACTERS):
            yield TextBlock(path, kind, texts, file.bytes_read)
    else:
        resumes = False
        for text, continues in plain_text.cut_blocks(chunks, kind, BLOCK_CHARACTERS):
            yield TextBlock(
                path, kind, [text], file.bytes_read, continues=continues, resumes=resumes
            )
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
