"""Queries, documents and which documents answer which query: a folder in BEIR's layout."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from forerun.data.labelled.labels import number
from forerun.data.labelled.tables import Tally, as_text, check_size, open_table
from forerun.data.tabular import fold_name, quote_names
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

_JUDGEMENT_COLUMNS = "query-id", "corpus-id", "score"


@dataclass(frozen=True)
class Retrieval:
    queries: list[str]
    documents: list[str]
    relevance: list[dict[int, float]]
    """For each query, the grade of each document that answers it. There is at least one."""
    query_ids: list[str] | None = None
    document_ids: list[str] | None = None

    @classmethod
    def of_pairs(cls, rows: Iterable[Sequence[str]]) -> Self:
        """Each anchor is to find its positives among all the positives and negatives."""
        documents: dict[str, int] = {}
        relevance: dict[str, dict[int, float]] = defaultdict(dict)
        for anchor, *candidates in rows:
            positive, *_ = [documents.setdefault(text, len(documents)) for text in candidates]
            relevance[anchor][positive] = 1.0
        return cls(list(relevance), list(documents), list(relevance.values()))

    def pairs(self) -> list[tuple[str, ...]]:
        answers = zip(self.queries, self.relevance, strict=True)
        return [(query, self.documents[n]) for query, grades in answers for n in grades]


def find_part(folder: Path, name: str) -> Path | None:
    """Find `corpus` or `qrels/test`, in any format of a table and compressed or not."""
    return min((each for each in folder.glob(f"{name}.*") if each.is_file()), default=None)


def is_beir(path: Path) -> bool:
    return path.is_dir() and bool(find_part(path, "corpus") and find_part(path, "queries"))


def read_beir(folder: Path, splits: Sequence[str]) -> Retrieval:
    """Read the judgements of the first of `splits` that the folder has, and their queries."""
    parts = [find_part(folder, name) for name in ("corpus", "queries")]
    path = next(filter(None, (find_part(folder, f"qrels/{split}") for split in splits)), None)
    if not (parts[0] and parts[1] and path):
        wanted = f"corpus.jsonl, queries.jsonl and qrels/{splits[0]}.tsv"
        raise UserError(f"is not in BEIR's layout, which has {wanted}", folder)
    documents, queries = read_texts_by_id(parts[0]), read_texts_by_id(parts[1])
    numbers = {name: index for index, name in enumerate(documents)}
    relevance: dict[str, dict[int, float]] = defaultdict(dict)
    tally = Tally(path)
    for line, query, document, grade in read_judgements(path):
        if query not in queries or document not in numbers:
            tally.add("this row names a query or a document that is missing, and is skipped", line)
        elif grade > 0:
            relevance[query][numbers[document]] = grade
    if not relevance:
        raise UserError("judges none of the documents relevant to any of the queries", path)
    tally.warn()
    logger.info(
        f"{path}: {len(relevance):,} queries with answers, in {len(documents):,} documents."
    )
    return Retrieval(
        [queries[name] for name in relevance],
        list(documents.values()),
        list(relevance.values()),
        list(relevance),
        list(documents),
    )


def read_texts_by_id(path: Path) -> dict[str, str]:
    """A document is its title and its text with a space between, as in BEIR."""
    check_size(path)
    table = open_table(path, lambda names: len({"_id", "text"} & {*map(fold_name, names)}))
    key, title, text = table.find("_id", "id"), table.find("title"), table.find("text")
    if key is None or text is None:
        cause = f"needs the columns '_id' and 'text', but has {quote_names(table.names)}"
        raise UserError(cause, path, table.line)
    columns, texts = [key, text] if title is None else [key, title, text], dict[str, str]()
    for line, (name, *parts) in table.rows(columns):
        if (name := as_text(name, "_id", path, line).strip()) in texts:
            raise UserError(f"the id {name[:40]!r} stands twice", path, line)
        texts[name] = " ".join(as_text(each or "", "text", path, line) for each in parts).strip()
    return texts


def read_judgements(path: Path) -> Iterable[tuple[int, str, str, float]]:
    check_size(path)
    table = open_table(path, lambda names: len({*_JUDGEMENT_COLUMNS} & {*map(fold_name, names)}))
    found = [table.find(name, name.replace("-", "_")) for name in _JUDGEMENT_COLUMNS]
    if len(columns := [each for each in found if each is not None]) < len(found):
        cause = f"needs a header with {quote_names(_JUDGEMENT_COLUMNS)}"
        raise UserError(f"{cause}, but has {quote_names(table.names)}", path, table.line)
    for line, values in table.rows(columns):
        named = zip(values, _JUDGEMENT_COLUMNS, strict=True)
        query, document, score = (as_text(v, name, path, line).strip() for v, name in named)
        if (grade := number(score)) is None:
            raise UserError(f"the score {score[:40]!r} is not a number", path, line)
        yield line, query, document, grade
