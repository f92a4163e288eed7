"""An embedding model's outputs: a text's vector, a pair's cosine, and a search's ten best hits."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from math import log2
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.data.batching.labelled import TokenizedSequences
from forerun.data.batching.ragged import Ints
from forerun.data.labelled.beir import Retrieval, read_beir
from forerun.data.labelled.labels import is_among
from forerun.data.labelled.related import similarity
from forerun.data.labelled.sentences import Labelled, Sentence, SentenceFile, plain_lines
from forerun.data.tabular import without_lone_surrogates
from forerun.files.errors import UserError
from forerun.models.embedder import Embedder
from forerun.models.heads import PretrainingModel
from forerun.models.sentence_head import SentenceHead
from forerun.settings.finetune import PredictSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.inference import Floats, Inference
from forerun.tasks.finetune.metrics import correlations
from forerun.tasks.finetune.pipeline import SHOWN_CHARACTERS, Pipeline, Record, origin
from forerun.tasks.finetune.problem import Evaluation
from forerun.tasks.finetune.sequence_pipeline import Example

logger = logging.getLogger(__name__)

HITS = 10
EVALUATION_SPLITS = "test", "dev"
_ROWS_JUDGED_TOGETHER = 10_000
_SHOWN_QUERIES, _SHOWN_HITS = 5, 3


class EmbeddingPipeline(Pipeline[Example | Retrieval]):
    name = "embedding"

    def __init__(self, base: BaseModel, length: int, head: SentenceHead) -> None:
        super().__init__(base, length)
        self._head = head
        self._cosines: list[float] = []
        self._scores: list[Any] = []
        self._rankings: list[dict[str, float]] = []
        self._searches: list[Record] = []

    def new_model(self, encoder: PretrainingModel, generator: torch.Generator) -> Embedder:
        return Embedder(encoder, self._head)

    def read(self, path: Path, settings: PredictSettings) -> Iterator[Example | Retrieval]:
        if path.is_dir():
            yield read_beir(path, EVALUATION_SPLITS)
            return
        if (lines := plain_lines(path, settings)) is not None:
            yield from map(Example, lines)
            return
        rows = iter(file := SentenceFile(path, settings, needs_labels=False))
        is_scored = len(file.columns.texts) == 2 and bool(file.columns.labels)
        logger.info(
            "%s: %s.", path, file.columns if is_scored else file.columns._replace(labels=())
        )
        while part := list(islice(rows, _ROWS_JUDGED_TOGETHER)):
            labelled, marks = Labelled(file, part), settings.ignore_labels
            marks = tuple(labelled.column.marks_for_no_label()) if marks is None else marks
            for row, sentence in enumerate(part):
                has_score = is_scored and not is_among(labelled.labels[row], marks)
                yield Example(sentence, similarity(labelled, row) if has_score else None)

    def item_of(self, value: object) -> Example:
        texts = tuple(value) if isinstance(value, list | tuple) else (value,)
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"an input must be a text or a pair of texts, not {value!r:.60}")
        return Example(Sentence(tuple(map(without_lone_surrogates, texts))))

    def predict(self, items: Sequence[Example | Retrieval], inference: Inference) -> list[Record]:
        examples = [item for item in items if isinstance(item, Example)]
        texts = [text for example in examples for text in example.sentence.texts]
        vectors = iter(inference.per_sequence(self._tokenized(texts)) if texts else ())
        records = []
        for item in items:
            if isinstance(item, Retrieval):
                records += self._search(item, inference)
                continue
            sentence = item.sentence
            record = origin(sentence.line, sentence.id)
            record |= dict(zip(("text", "text_pair"), sentence.texts, strict=False))
            if len(sentence.texts) == 1:
                # A float32 shows as its shortest digits, where a Python float would show 17.
                records.append(record | {"embedding": list(map(float, map(str, next(vectors))))})
                continue
            pair = torch.from_numpy(next(vectors)), torch.from_numpy(next(vectors))
            records.append(record | {"score": float(F.cosine_similarity(*pair, dim=0))})
            if item.target is not None:
                self.labelled += 1
                self._cosines.append(records[-1]["score"])
                self._scores.append(item.target)
        return records

    def _tokenized(self, texts: Sequence[str]) -> TokenizedSequences:
        rows, vocabulary = [(text,) for text in texts], self.base.vocabulary
        sequences = TokenizedSequences.of_texts(rows, vocabulary, self.length, has_segments=False)
        self.cut += sequences.cut
        return sequences

    def _search(self, task: Retrieval, inference: Inference) -> list[Record]:
        queries = torch.from_numpy(inference.per_sequence(self._tokenized(task.queries)))
        cosines, numbers = nearest(queries, self._tokenized(task.documents), inference)
        records = []
        for row, (query, grades) in enumerate(zip(task.queries, task.relevance, strict=True)):
            hits, ids = numbers[row].tolist(), task.document_ids
            self._rankings.append(ranking_scores(hits, grades))
            listed = [
                {"id": ids[hit] if ids else hit, "score": cosine}
                for hit, cosine in zip(hits, cosines[row].tolist(), strict=True)
            ]
            name = task.query_ids[row] if task.query_ids else None
            records.append(origin(None, name) | {"text": query, "hits": listed})
            if len(self._searches) < _SHOWN_QUERIES:
                shown = [
                    {"text": task.documents[hit][:SHOWN_CHARACTERS], "is_relevant": hit in grades}
                    for hit in hits[:_SHOWN_HITS]
                ]
                self._searches.append({"query": query[:SHOWN_CHARACTERS], "hits": shown})
        self.labelled += len(records)
        return records

    def evaluation(self) -> Evaluation:
        metrics = {
            name: fmean(each[name] for each in self._rankings)
            for name in next(iter(self._rankings), ())
        }
        if self._scores:
            pair = (torch.tensor(v, dtype=torch.float64) for v in (self._cosines, self._scores))
            metrics |= correlations(*pair)
        return Evaluation(metrics, {"examples": self.labelled, "searches": self._searches})


def nearest(
    queries: Tensor, documents: TokenizedSequences, inference: Inference
) -> tuple[Tensor, Tensor]:
    """Return the cosines and the numbers of each query's best documents, as [queries, HITS].
    Each rank keeps only the best so far, so no document's vector outlives its batch."""
    units = F.normalize(queries, dim=1)
    best = torch.empty(len(units), 0), torch.empty(len(units), 0, dtype=torch.int64)

    def add(outputs: Floats, numbers: Ints) -> list[None]:
        nonlocal best
        vectors = F.normalize(torch.from_numpy(outputs[: len(numbers)]), dim=1)
        with torch.autocast("cpu", enabled=False):
            found = units @ vectors.T, torch.from_numpy(numbers).expand(len(units), -1)
        best = _best_of([best, found])
        return [None] * len(numbers)

    inference.map(documents, add)
    by_rank = inference.comm.gather([each.tolist() for each in best])
    return _best_of([(torch.tensor(c), torch.tensor(n, dtype=torch.int64)) for c, n in by_rank])


def _best_of(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    cosines, numbers = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
    top = cosines.topk(min(HITS, cosines.shape[1]))
    return top.values, numbers.gather(1, top.indices)


def ranking_scores(hits: Sequence[int], grades: dict[int, float]) -> dict[str, float]:
    """Score one query's hits. A document's gain is its grade, as in trec_eval and BEIR."""

    def discounted(gains: Sequence[float]) -> float:
        return sum(gain / log2(rank + 1) for rank, gain in enumerate(gains[:HITS], 1))

    ideal = discounted(sorted(grades.values(), reverse=True))
    ranks = [rank for rank, hit in enumerate(hits, 1) if hit in grades]
    return {
        f"ndcg_at_{HITS}": discounted([grades.get(hit, 0.0) for hit in hits]) / ideal,
        f"mrr_at_{HITS}": 1 / ranks[0] if ranks else 0.0,
        f"recall_at_{HITS}": len(ranks) / len(grades),
    }
