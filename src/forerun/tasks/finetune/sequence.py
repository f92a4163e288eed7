"""Classification, regression and multi-label: what is learned for a whole sentence or pair."""

import logging
import math
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from forerun.data.batching.labelled import ShuffledExamples, TokenizedSequences, fitting_length
from forerun.data.labelled.held_out import hold_out
from forerun.data.labelled.labels import NO_LABEL_MARKS, Classes
from forerun.data.labelled.sentences import Labelled, read_labelled
from forerun.models.classifier import Classifier, SigmoidTargets
from forerun.models.heads import ClassificationTargets, PretrainingModel
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.losses import NO_LABEL
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.problem import Evaluation, Problem, Share
from forerun.tasks.finetune.sequence_pipeline import Example, SequenceHead, SequencePipeline
from forerun.tasks.finetune.trained_head import Fit

logger = logging.getLogger(__name__)

_TARGET_METRICS = {"classification": "accuracy", "regression": "pearson", "multilabel": "micro_f1"}
_NO_AND_YES = (["0", "1"], ["0.0", "1.0"], ["-1", "1"], ["false", "true"], ["no", "yes"])
# Scores with a standard deviation in this range are learned well enough as they are.
_USUAL_DEVIATIONS = 0.1, 3.0
_FEW_GROUPS = 20


class SequenceProblem(Problem):
    _fit: Fit | None = None

    def read(self) -> None:
        settings = self.settings
        trained = self.base.head if self.base.is_checkpoint else None
        saved = SequenceHead.of(trained) if trained else None
        training = read_labelled(settings.train_file, settings, saved.columns if saved else None)
        training = self._labelled_only(training, saved)
        head = saved or self._new_head(training)
        # Judged apart, 1.200 might be 1200 on one side of the split and 1.2 on the other.
        mark = None if head.classes else training.column.group_mark
        training = replace(training, usual_group_mark=mark)
        self._head = head = replace(head, columns=training.file.columns, group_mark=mark)
        self.name, self.target_metric = head.problem, _TARGET_METRICS[head.problem]
        self.follow_the_models_dropout()
        if self.name == "regression":
            # Dropout adds variance, which the norms turn into a shift of the scores when it is off.
            self.prefer_no_dropout()
        logger.info("%s: %s; the problem is %s.", training.path, head.columns, self.name)
        if settings.eval_file:
            evaluation = read_labelled(settings.eval_file, settings, head.columns)
            evaluation = self._labelled_only(replace(evaluation, usual_group_mark=mark), head)
        else:
            # A premise or a query stands in several pairs, which must stay on one side.
            keys = [texts[0] for texts in training.texts]
            keys = keys if len(set(keys)) >= _FEW_GROUPS else list(map("\n".join, training.texts))
            training, evaluation = map(training.subset, hold_out(keys, training.path))
        self._texts, self._targets = training.texts, self._targets_of(training)
        targets = self._targets_of(evaluation)
        self._evaluation = list(map(Example, evaluation.sentences, targets))

    def _labelled_only(self, rows: Labelled, head: SequenceHead | None) -> Labelled:
        if self.settings.ignore_labels is not None:
            return rows.without(self.settings.ignore_labels)
        if head and head.classes:
            classes = Classes(head.classes)
            return rows.without([mark for mark in NO_LABEL_MARKS if classes.find(mark) is None])
        if self._is_of_first_release:
            return rows
        return rows.without(
            NO_LABEL_MARKS if rows.file.class_names else rows.column.marks_for_no_label()
        )

    @property
    def _is_of_first_release(self) -> bool:
        """A run that it began goes on reading its labels as it did."""
        head = self.base.head
        return self.base.is_checkpoint and head is not None and "columns" not in head.notes

    def _new_head(self, rows: Labelled) -> SequenceHead:
        """Tell the problem and the classes, and keep what fits them of the model's own head."""
        problem: str = self.settings.problem
        trained = self.base.head_for(Classifier.architecture, self.settings)
        saved = SequenceHead.of(trained) if trained else None
        if problem == "auto":
            problem = rows.column.problem()
            if saved and saved.problem == "multilabel" and problem == "classification":
                known = Classes(saved.classes or [])
                if all(known.find_all(label) is not None for label in set(rows.labels)):
                    problem = "multilabel"
        classes = rows.classes(problem)
        head = SequenceHead(problem, classes)
        if not (trained and saved):
            return head
        if classes and saved.problem == problem and not saved.has_one_logit:
            self._fit = trained.fit(classes)
            return replace(head, classes=self._fit.labels) if self._fit else head
        if problem == "regression" and not trained.labels[1:]:
            values = rows.targets(None)
            has_one_logit = saved.has_one_logit and min(values) >= 0 and max(values) <= 1
        elif problem == "classification" and _are_no_and_yes(classes, saved):
            has_one_logit = True
        else:
            trained.warn_of_misfit(f"the problem here is {problem}")
            return head
        logger.info("Keeping the model's head, with its one output.")
        self._fit = Fit(trained.labels, [0])
        return replace(head, has_one_logit=has_one_logit)

    def _targets_of(self, rows: Labelled) -> list[Any]:
        if not self._head.classes:
            return rows.targets(None)
        classes = Classes(self._head.classes, by_value=self._is_of_first_release)
        return rows.label_sets(classes) if self.name == "multilabel" else rows.targets(classes)

    def default_length(self) -> int:
        return fitting_length(self._texts, self.base.vocabulary, self.base.config.max_length)

    def tokenize(self, length: int) -> None:
        base, self._length = self.base, length
        self._sequences = TokenizedSequences.of_texts(
            self._texts, base.vocabulary, length, has_segments=base.config.has_segments
        )
        self.training = ShuffledExamples(self._sequences.lengths, self.settings.seed)
        self.evaluation_size = len(self._evaluation)
        cut = f"{self._sequences.cut:,} of {len(self._texts):,} training examples"
        logger.info("%s are truncated to %d tokens.", cut, length)

    def describe(self) -> str:
        count, outputs = len(self._head.classes or ()), "a regression"
        if count:
            outputs = f"{count} {'labels' if self.name == 'multilabel' else 'classes'}"
        return f"{self.training.count(0):,} examples, {outputs}"

    def model(self, encoder: PretrainingModel, generator: torch.Generator) -> Classifier:
        head, trained = self._head, self.base.head
        model = self._pipeline().new_model(encoder, generator)
        if not self._is_of_first_release:
            model.notes["columns"] = head.columns
        if head.group_mark:
            model.notes["group_mark"] = head.group_mark
        if head.has_one_logit and head.classes:
            model.notes["classes"] = head.classes
        if trained and (fit := trained.whole() if self.base.is_checkpoint else self._fit):
            trained.load_into(model, fit)
            model.output_scale = trained.notes.get("output_scale", 1.0)
        else:
            self._start_at_the_mean(model)
        return model

    @torch.no_grad()
    def _start_at_the_mean(self, model: Classifier) -> None:
        """A bias moves by one learning rate a step, so a short run would spend itself on finding
        how rare the labels are, or how large the scores."""
        if self.name == "multilabel":
            chosen = np.fromiter(chain.from_iterable(self._targets), np.int64)
            counts = np.bincount(chosen, minlength=len(model.output.bias))
            shares = (counts + 0.5) / (len(self._targets) + 1)
            model.output.bias.copy_(torch.from_numpy(shares).logit())
        elif self.name == "regression":
            model.output.bias.fill_(float(np.mean(self._targets)))
            deviation = float(np.std(self._targets))
            if deviation and not _USUAL_DEVIATIONS[0] <= deviation <= _USUAL_DEVIATIONS[1]:
                model.output_scale = deviation
                model.output.weight.mul_(deviation)

    def collate(
        self, share: Share, collator: Collator
    ) -> tuple[EncoderInputs, ClassificationTargets | SigmoidTargets]:
        batch, head = self._sequences.pack(share.numbers), self._head
        inputs = collator(batch, batch.offsets[:-1])
        targets = [self._targets[number] for number in share.numbers]
        if not head.has_sigmoid:
            labels = np.array(targets, np.int64 if head.classes else np.float32)
            padding = NO_LABEL if head.classes else math.nan
            return inputs, ClassificationTargets(collator.per_sequence(labels, padding))
        weights = collator.per_sequence(np.ones(len(batch), np.float32), 0.0)
        outputs = 1 if head.has_one_logit else len(head.classes or ())
        chances = np.zeros((len(weights), outputs), np.float32)
        for row, target in enumerate(targets):
            if head.has_one_logit:
                chances[row] = target
            else:
                chances[row, target] = 1
        return inputs, SigmoidTargets(collator.tensor(chances.ravel()), weights)

    def evaluate(self, inference: Inference) -> Evaluation:
        return self._pipeline().evaluate(self._evaluation, inference)

    def _pipeline(self) -> SequencePipeline:
        return SequencePipeline(self.base, self._length, self._head)


def _are_no_and_yes(classes: list[str] | None, saved: SequenceHead) -> bool:
    """Tell whether a reranker's one output can serve these classes."""
    folded = [name.casefold() for name in classes or ()]
    return saved.has_one_logit and (classes == saved.classes or folded in _NO_AND_YES)
