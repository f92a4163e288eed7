"""Extractive question answering: where in a passage the answer starts, and where it ends."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from forerun.data.batching.labelled import ShuffledExamples, fitting_length
from forerun.data.batching.ragged import Ints
from forerun.data.batching.windows import WindowedText, Windows
from forerun.data.labelled.held_out import hold_out
from forerun.data.labelled.questions import Question, QuestionFile, has_questions, read_questions
from forerun.data.labelled.tables import Tally
from forerun.data.tabular import without_lone_surrogates
from forerun.files.errors import UserError
from forerun.models.heads import PretrainingModel
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.losses import NO_LABEL
from forerun.models.token_heads import Answerer, AnswerTargets
from forerun.settings.finetune import FinetuneSettings, PredictSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.inference import Floats, Inference
from forerun.tasks.finetune.metrics import answer_scores
from forerun.tasks.finetune.pipeline import SHOWN_CHARACTERS, Pipeline, Record, origin
from forerun.tasks.finetune.problem import Evaluation, Problem, Share
from forerun.tasks.finetune.trained_head import TrainedHead

logger = logging.getLogger(__name__)

_MAX_ANSWER_TOKENS = 30  # This is BERT's limit, which its successors keep.
_LONGEST_DEFAULT = 384


class _Candidate(NamedTuple):
    """The best answer in one window."""

    logit: float
    chance: float
    start: int
    end: int
    no_answer_logit: float
    no_answer_chance: float
    loss: float


def _counting_lost(questions: Iterable[Question], path: Path) -> Iterator[Question]:
    """Pass on the questions to score, and then warn of those that no model can get right."""
    tally = Tally(path)
    for question in questions:
        if question.is_answer_lost:
            tally.add("an answer is not in its passage, and is scored all the same", question.line)
        yield question
    tally.warn()


def _windows(questions: Sequence[Question], base: BaseModel, length: int) -> tuple[Windows, Ints]:
    """Return the windows, and [windows, 2] positions of the answer's first and last token. A
    window without the whole answer points at its first token, which stands for none."""
    pairs = [(each.question, each.context) for each in questions]
    windows = Windows(pairs, base.vocabulary, length, has_segments=base.config.has_segments)
    positions = np.zeros((len(windows.sequences), 2), np.int64)
    for question, text in zip(questions, windows.texts, strict=True):
        if question.answers and question.start is not None:
            end = question.start + len(question.answers[0])
            first = np.searchsorted(text.characters[:, 1], question.start, "right")
            last = np.searchsorted(text.characters[:, 0], end) - 1
            holds = (text.firsts <= first) & (first <= last) & (last < text.firsts + text.size)
            found = text.prefix + np.array([first, last]) - text.firsts[:, None]
            positions[text.sequences.start : text.sequences.stop] = found * holds[:, None]
    return windows, positions


def _best_answer(logits: Floats, text: WindowedText, window: int, true: Ints) -> _Candidate:
    """`logits` are [tokens, 2], of one window. The chances are among all of its tokens."""
    logs = logits - np.logaddexp.reduce(logits, axis=0)
    rest = float(logits[0].sum()), float(np.exp(logs[0].sum())), float(-logs[true, [0, 1]].mean())
    characters = text.characters[text.firsts[window] :][: text.size]
    if not len(characters):
        return _Candidate(-np.inf, 0.0, 0, 0, *rest)
    starts, ends = logits[text.prefix :][: len(characters)].T
    padded_ends = np.append(ends, np.full(_MAX_ANSWER_TOKENS - 1, -np.inf))
    sums = starts[:, None] + sliding_window_view(padded_ends, _MAX_ANSWER_TOKENS)
    first, more = np.unravel_index(sums.argmax(), sums.shape)
    chance = np.exp(logs[text.prefix + first, 0] + logs[text.prefix + first + more, 1])
    start, end = int(characters[first, 0]), int(characters[first + more, 1])
    return _Candidate(float(sums[first, more]), float(chance), start, end, *rest)


class QaPipeline(Pipeline[Question]):
    name = "qa"

    def __init__(self, base: BaseModel, length: int, allow_no_answer: bool) -> None:
        super().__init__(base, length)
        self._allow_no_answer, self._loss, self._windows = allow_no_answer, 0.0, 0
        self._sums = np.zeros((2, 3))  # These are the count, exact match and F1, by answerability.

    @classmethod
    def of_head(
        cls, head: TrainedHead, base: BaseModel, length: int, settings: PredictSettings
    ) -> Self:
        allowed = settings.allow_no_answer
        allowed = bool(head.notes.get("allow_no_answer")) if allowed is None else allowed
        return cls(base, length, allowed)

    def new_model(self, encoder: PretrainingModel, generator: torch.Generator) -> Answerer:
        return Answerer(encoder, generator)

    def read(self, path: Path, settings: PredictSettings) -> Iterator[Question]:
        file, unanswerable = QuestionFile(path, settings, needs_answers=False), 0
        logger.info("%s: %s.", path, file)
        for question in _counting_lost(file, path):
            unanswerable += question.answers == []
            yield question
        if unanswerable and not self._allow_no_answer:
            message = "%s: %d questions have no answer, but each got one; see --allow_no_answer"
            logger.warning(message, path, unanswerable)

    def item_of(self, value: object) -> Question:
        pair = [value.get("question"), value.get("context")] if isinstance(value, dict) else value
        if not isinstance(pair, list | tuple) or [type(text) for text in pair] != [str, str]:
            raise UserError(f"an input must be a question and its context, not {value!r:.60}")
        return Question(without_lone_surrogates(pair[0]).strip(), without_lone_surrogates(pair[1]))

    def predict(self, items: Sequence[Question], inference: Inference) -> list[Record]:
        windows, positions = _windows(items, self.base, self.length)
        owners, self.cut = windows.owners(), self.cut + windows.cut_questions

        def decode(logits: Floats, numbers: Ints) -> list[Any]:
            parts = np.split(logits, windows.sequences.lengths[numbers].cumsum())
            return [
                _best_answer(part, windows.texts[owners[n][0]], owners[n][1], positions[n])
                for n, part in zip(numbers, parts, strict=False)
            ]

        found = [_Candidate(*each) for each in inference.map(windows.sequences, decode)]
        return [
            self._record(question, found[text.sequences.start : text.sequences.stop])
            for question, text in zip(items, windows.texts, strict=True)
        ]

    def _record(self, question: Question, candidates: list[_Candidate]) -> Record:
        best = max(candidates, key=lambda each: each.logit)
        # A passage lacks the answer only if each of its windows does.
        least = min(candidates, key=lambda each: each.no_answer_logit)
        text = question.context[best.start : best.end]
        answer, start = text.strip(), best.end - len(text.lstrip())
        found = {"answer": answer, "start": start, "end": start + len(answer), "score": best.chance}
        if self._allow_no_answer and least.no_answer_logit > best.logit:
            found = {"answer": "", "start": None, "end": None, "score": least.no_answer_chance}
        if question.answers is not None:
            self.labelled, self._windows = self.labelled + 1, self._windows + len(candidates)
            self._loss += sum(each.loss for each in candidates)
            exact, f1 = answer_scores(str(found["answer"]), question.answers)
            self._sums[int(not question.answers)] += 1, exact, f1
            if not f1:
                mistake = {"text": question.question[:SHOWN_CHARACTERS], "label": question.answers}
                self._keep_worst(
                    [mistake | {"prediction": found["answer"], "score": found["score"]}]
                )
        return origin(question.line, question.id) | {"question": question.question} | found

    def evaluation(self) -> Evaluation:
        count, exact, f1 = self._sums.sum(axis=0).tolist()
        metrics = {"exact_match": exact / count, "f1": f1 / count}
        answerable, unanswerable = self._sums.tolist()
        if answerable[0] and unanswerable[0]:
            metrics["has_answer_f1"] = answerable[2] / answerable[0]
            metrics["no_answer_accuracy"] = unanswerable[1] / unanswerable[0]
        details = {"examples": self.labelled, "mistakes": self._mistakes}
        return Evaluation(metrics | {"loss": self._loss / self._windows}, details)


class QaProblem(Problem):
    @classmethod
    def recognizes(cls, settings: FinetuneSettings, base: BaseModel) -> bool:
        return has_questions(settings.train_file, settings)

    def read(self) -> None:
        settings, path = self.settings, self.settings.train_file
        file, questions = read_questions(path, settings)
        logger.info("%s: %s; the problem is qa.", path, file)
        self.name, self.target_metric = "qa", "f1"
        self.follow_the_models_dropout()
        if settings.eval_file:
            _, self._evaluation = read_questions(settings.eval_file, settings)
        else:
            sides = hold_out([each.context for each in questions], path)
            questions, self._evaluation = ([questions[n] for n in rows] for rows in sides)
        self._evaluation = list(_counting_lost(self._evaluation, settings.eval_file or path))
        if lost := [each for each in questions if each.is_answer_lost]:
            cause = (
                f"the answer to {lost[0].question[:60]!r} is not in its passage "
                f"({len(lost):,} of {len(questions):,} questions)"
            )
            if 2 * len(lost) > len(questions):
                raise UserError(f"{cause}; an answer must be a part of it", path, lost[0].line)
            logger.warning("%s; they are left out", UserError(cause, path, lost[0].line))
        self._questions = [each for each in questions if not each.is_answer_lost]
        self._unanswerable = sum(not each.answers for each in self._questions)
        self._trained = self.base.head_for(Answerer.architecture, settings)
        if self._trained and not self.base.is_checkpoint:
            logger.info("Keeping the model's head, which answers questions.")

    def default_length(self) -> int:
        pairs = [(each.question, each.context) for each in self._questions]
        limit = min(_LONGEST_DEFAULT, self.base.config.max_length)
        return fitting_length(pairs, self.base.vocabulary, limit)

    def tokenize(self, length: int) -> None:
        windows, self._positions = _windows(self._questions, self.base, length)
        self._sequences, self._length = windows.sequences, length
        self.training = ShuffledExamples(self._sequences.lengths, self.settings.seed)
        self.evaluation_size = len(self._evaluation)
        pairs = zip(self._questions, windows.texts, strict=True)
        missed = sum(bool(q.answers) and not self._positions[t.sequences].any() for q, t in pairs)
        logger.info(
            f"{sum(len(text.sequences) > 1 for text in windows.texts):,} of {len(windows.texts):,} "
            f"training passages are cut into windows of {length} tokens; {windows.cut_questions:,} "
            f"questions are truncated, and {missed:,} answers lie whole in no window."
        )

    def describe(self) -> str:
        return f"{len(self._questions):,} questions, {self._unanswerable:,} without an answer"

    def model(self, encoder: PretrainingModel, generator: torch.Generator) -> Answerer:
        model = Answerer(encoder, generator)
        model.notes["allow_no_answer"] = self._unanswerable > 0
        if self._trained:
            self._trained.load_into(model, self._trained.whole())
        return model

    def collate(self, share: Share, collator: Collator) -> tuple[EncoderInputs, AnswerTargets]:
        batch, positions = self._sequences.pack(share.numbers), self._positions[share.numbers]
        return collator(batch, batch.offsets[:-1]), AnswerTargets(
            firsts=collator.per_sequence(batch.offsets[:-1], 0),
            lengths=collator.per_sequence(np.diff(batch.offsets), 1),
            starts=collator.per_sequence(positions[:, 0].copy(), NO_LABEL),
            ends=collator.per_sequence(positions[:, 1].copy(), NO_LABEL),
            max_length=self._length,
        )

    def evaluate(self, inference: Inference) -> Evaluation:
        pipeline = QaPipeline(self.base, self._length, allow_no_answer=self._unanswerable > 0)
        return pipeline.evaluate(self._evaluation, inference)
