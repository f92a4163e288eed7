"""Predicting and scoring a class, a number or several labels for each sentence or pair."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.console.messages import warnings_muted
from forerun.data.batching.labelled import TokenizedSequences
from forerun.data.labelled.columns import Columns
from forerun.data.labelled.labels import NO_LABEL_MARKS, Classes, is_among, number
from forerun.data.labelled.sentences import Labelled, Sentence, SentenceFile, plain_lines
from forerun.data.labelled.tables import Tally
from forerun.data.tabular import quote_names, without_lone_surrogates
from forerun.files.errors import UserError
from forerun.models.classifier import Classifier
from forerun.models.heads import PretrainingModel
from forerun.settings.finetune import PredictSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.metrics import Counts, class_scores, confusion, correlations
from forerun.tasks.finetune.pipeline import SHOWN_CHARACTERS, Pipeline, Record, origin
from forerun.tasks.finetune.problem import Evaluation
from forerun.tasks.finetune.trained_head import TrainedHead

logger = logging.getLogger(__name__)

Target = float | list[int]
_ROWS_JUDGED_TOGETHER, _ROWS_TO_TELL_A_TABLE = 10_000, 50
_MAX_LISTED_SCORES = 100


class Example(NamedTuple):
    sentence: Sentence
    target: Target | None = None
    """A class's index, a score, or the indices of several labels."""


@dataclass(frozen=True)
class SequenceHead:
    problem: str
    classes: list[str] | None
    has_one_logit: bool = False
    """A reranker has one output, whose sigmoid is the score, or the chance of the second class."""
    columns: Columns | None = None
    """The columns that it was trained on."""
    group_mark: str | None = None
    """The thousands separator of the scores that it was trained on."""

    @classmethod
    def of(cls, head: TrainedHead) -> Self:
        kind, notes = head.description.get("problem_type"), head.notes
        columns = Columns(*map(tuple, notes["columns"])) if "columns" in notes else None
        if head.labels[1:]:
            problem = "multilabel" if kind == "multi_label_classification" else "classification"
            if kind == "regression":
                cause = f"predicts {len(head.labels)} numbers at once, which is not supported"
                raise UserError(cause, head.source.config_path)
            return cls(problem, head.labels, False, columns)
        classes = notes.get("classes")
        problem = "classification" if classes else "regression"
        return cls(problem, classes, kind != "regression", columns, notes.get("group_mark"))

    @property
    def has_sigmoid(self) -> bool:
        return self.has_one_logit or self.problem == "multilabel"


class SequencePipeline(Pipeline[Example]):
    def __init__(self, base: BaseModel, length: int, head: SequenceHead) -> None:
        super().__init__(base, length)
        self.name, self._head, self._classes = head.problem, head, head.classes or []
        self._counts = Counts(self._classes if head.problem == "multilabel" else ())
        self._pairs, self._loss, self._wholly_right = Counter[tuple[str, str]](), 0.0, 0
        self._guesses: list[Tensor] = []
        self._targets: list[Tensor] = []

    @classmethod
    def of_head(
        cls, head: TrainedHead, base: BaseModel, length: int, settings: PredictSettings
    ) -> Self:
        return cls(base, length, SequenceHead.of(head))

    def new_model(self, encoder: PretrainingModel, generator: torch.Generator) -> Classifier:
        head = self._head
        classes = None if head.has_one_logit else head.classes
        return Classifier(encoder, classes, generator, sigmoid=head.has_sigmoid)

    def read(self, path: Path, settings: PredictSettings) -> Iterator[Example]:
        like = self._head.columns
        lines = None if self._has_labelled_rows(path, settings) else plain_lines(path, settings)
        if lines is not None:
            if like and like.texts[1:]:
                raise UserError("has one text on each line, but the model takes pairs", path)
            yield from map(Example, lines)
            return
        multi_hot = self.name == "multilabel"
        file = SentenceFile(path, settings, like=like, multi_hot=multi_hot, needs_labels=False)
        logger.info("%s: %s.", path, file.columns)
        rows, tally, classes = iter(file), Tally(path), Classes(self._classes)
        marks = NO_LABEL_MARKS if settings.ignore_labels is None else settings.ignore_labels
        while part := list(islice(rows, _ROWS_JUDGED_TOGETHER)):
            labelled = Labelled(file, part, self._head.group_mark)
            if not self._classes and settings.ignore_labels is None:
                marks = tuple(labelled.column.marks_for_no_label())
            for row, sentence in enumerate(part):
                target = self._target(labelled, row, classes, tally)
                is_marked = is_among(sentence.label or "", marks)
                if is_marked and (target is None or settings.ignore_labels or not self._classes):
                    target = None
                elif target is None and sentence.label:
                    tally.add("this label is none of the model's, and is not scored", sentence.line)
                yield Example(sentence, target)
        tally.warn()

    def _has_labelled_rows(self, path: Path, settings: PredictSettings) -> bool:
        """A `.txt` file without a header may hold rows such as `a fine film;good`. Commas in
        prose look the same, so most of the labels must be ones that the model can give."""
        try:
            with warnings_muted():
                file = SentenceFile(path, settings, like=self._head.columns)
                labels = [each.label or "" for each in islice(file, _ROWS_TO_TELL_A_TABLE)]
        except UserError:
            return False
        if not self._classes:
            known = [isinstance(label, str) and number(label) is not None for label in labels]
        else:
            classes = Classes(self._classes)
            known = [bool(classes.find_all(label)) for label in labels]
        return 2 * sum(known) > len(known)

    def _target(self, rows: Labelled, row: int, classes: Classes, tally: Tally) -> Target | None:
        label, line = rows.sentences[row].label, rows.sentences[row].line
        if label is None:
            return None
        if self.name == "regression":
            return rows.column.value(row)
        found = classes.find_all(label) if self.name == "multilabel" else None
        if self.name == "classification":
            index = classes.find(label := rows.column.single(row))
            found = None if index is None else [index]
        if found is None and (found := classes.by_position(label)) is not None:
            tally.add(f"labels from 0 are taken for {quote_names(self._classes)}", line)
        if self.name == "multilabel" or found is None:
            return found
        return found[0] if len(found) == 1 else None

    def item_of(self, value: object) -> Example:
        if isinstance(value, dict):
            value = [value[key] for key in ("text", "text_pair") if key in value]
        texts = tuple(value) if isinstance(value, list | tuple) else (value,)
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"an input must be a text or a pair of texts, not {value!r:.60}")
        if (like := self._head.columns) and len(like.texts) != len(texts):
            raise UserError(f"the model takes {'pairs' if like.texts[1:] else 'single texts'}")
        return Example(Sentence(tuple(without_lone_surrogates(text).strip() for text in texts)))

    def predict(self, items: Sequence[Example], inference: Inference) -> list[Record]:
        texts, base = [item.sentence.texts for item in items], self.base
        sequences = TokenizedSequences.of_texts(
            texts, base.vocabulary, self.length, has_segments=base.config.has_segments
        )
        self.cut += sequences.cut
        logits = torch.from_numpy(inference.per_sequence(sequences))
        if self.name == "classification":
            logits = F.pad(logits, (1, 0)) if self._head.has_one_logit else logits
            values = logits.softmax(1)
        else:
            values = logits.sigmoid() if self._head.has_sigmoid else logits
        records = [
            origin(item.sentence.line, item.sentence.id)
            | dict(zip(("text", "text_pair"), item.sentence.texts, strict=False))
            | self._record(row)
            for item, row in zip(items, values.tolist(), strict=True)
        ]
        if rows := [row for row, item in enumerate(items) if item.target is not None]:
            self.labelled += len(rows)
            add = self._add_label_sets if self.name == "multilabel" else self._add_single
            add(
                [items[n].target for n in rows],
                logits[rows],
                values[rows],
                [records[n] for n in rows],
            )
        return records

    def _record(self, values: list[float]) -> Record:
        if self.name == "regression":
            return {"score": values[0]}
        ranked = sorted(zip(self._classes, values, strict=True), key=lambda each: -each[1])
        scores = dict(ranked[:_MAX_LISTED_SCORES])
        if self.name == "multilabel":
            return {"labels": [name for name, value in ranked if value > 0.5], "scores": scores}
        return {"label": ranked[0][0], "score": ranked[0][1], "scores": scores}

    def _add_single(
        self, targets: list[Any], logits: Tensor, values: Tensor, records: list[Record]
    ) -> None:
        self._targets.append(true := torch.tensor(targets))
        if self.name == "regression":
            self._guesses.append(values[:, 0])
            self._loss += float((values[:, 0].double() - true).square().sum())
            pairs = zip(records, targets, strict=True)
            errors = [_mistake(r, t, r["score"]) | {"error": abs(r["score"] - t)} for r, t in pairs]
            self._keep_worst(errors, "error")
            return
        self._guesses.append(values.argmax(1))
        self._loss += float(F.cross_entropy(logits, true, reduction="sum"))
        mistakes = []
        for record, target in zip(records, targets, strict=True):
            label, guess = self._classes[target], record["label"]
            self._counts.add([(0, label)], [(0, guess)])
            self._pairs[label, guess] += 1
            if label != guess:
                mistakes.append(_mistake(record, label, guess) | {"score": record["score"]})
        self._keep_worst(mistakes)

    def _add_label_sets(
        self, targets: list[Any], logits: Tensor, values: Tensor, records: list[Record]
    ) -> None:
        true, mistakes = torch.zeros_like(logits), []
        for row, (record, target) in enumerate(zip(records, targets, strict=True)):
            true[row, target] = 1
            labels, guesses = [self._classes[index] for index in target], record["labels"]
            self._counts.add([(0, each) for each in labels], [(0, each) for each in guesses])
            if set(labels) != set(guesses):
                worst = float((values[row] - true[row]).abs().max())
                mistakes.append(_mistake(record, labels, guesses) | {"score": worst})
        self._wholly_right += len(records) - len(mistakes)
        self._loss += float(F.binary_cross_entropy_with_logits(logits, true)) * len(records)
        self._keep_worst(mistakes)

    def evaluation(self) -> Evaluation:
        loss, counts = {"loss": self._loss / self.labelled}, self._counts
        details: Record = {"examples": self.labelled, "mistakes": self._mistakes}
        if self.name == "multilabel":
            micro = counts.micro()
            metrics = {"micro_f1": micro.pop("f1"), "macro_f1": counts.macro_f1(), **micro}
            metrics["exact_match"] = self._wholly_right / self.labelled
            return Evaluation(metrics | loss, details | {"classes": counts.by_label()})
        guesses, targets = torch.cat(self._guesses), torch.cat(self._targets)
        if self.name == "regression":
            metrics = correlations(guesses, targets)
            if self._head.has_one_logit and ((targets == 0) | (targets == 1)).all():
                metrics |= class_scores((guesses > 0.5).long(), targets.long(), 2)
            return Evaluation(metrics | loss, details)
        details["classes"] = counts.by_label()
        details["confusion"] = confusion(self._pairs, [row["label"] for row in details["classes"]])
        metrics = class_scores(guesses, targets, len(self._classes))
        return Evaluation(metrics | {"macro_f1": counts.macro_f1()} | loss, details)


def _mistake(record: Record, label: object, prediction: object) -> Record:
    texts = {key: record[key][:SHOWN_CHARACTERS] for key in ("text", "text_pair") if key in record}
    return texts | {"label": label, "prediction": prediction}
