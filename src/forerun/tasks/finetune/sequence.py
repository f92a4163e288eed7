"""Classification and regression: a class or a number for each sentence or pair."""

import math

import numpy as np
import torch
from torch import Tensor

from forerun.data.batching.labelled import ShuffledExamples, TokenizedSequences
from forerun.data.labelled import read_labelled
from forerun.files.errors import UserError
from forerun.models.classifier import Classifier
from forerun.models.heads import ClassificationHead, ClassificationTargets, PretrainingModel
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.losses import NO_LABEL
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.problem import Evaluation, Problem, Share


class SequenceProblem(Problem):
    def read(self) -> None:
        settings, saved = self.settings, self.base.description
        training = read_labelled(settings.train_file, settings)
        evaluation = read_labelled(settings.eval_file, settings)
        if len(training.texts[0]) != len(evaluation.texts[0]):
            cause = "one of it and the training file has pairs, and one not"
            raise UserError(cause, evaluation.path)
        if not self.base.is_checkpoint:
            self._classes = training.classes(settings.problem)
        elif saved["problem_type"] == "regression":
            self._classes = None
        else:
            self._classes = list(saved["id2label"].values())
        self.name = "classification" if self._classes else "regression"
        self.target_metric = "accuracy" if self._classes else "pearson"
        self._files = training, evaluation
        dtype = np.int64 if self._classes else np.float32
        self._targets = [np.array(file.targets(self._classes), dtype) for file in self._files]

    def default_length(self) -> int:
        return min(128, self.base.config.max_length)

    def tokenize(self, length: int) -> None:
        vocabulary, has_segments = self.base.vocabulary, self.base.config.has_segments
        self._sequences = [
            TokenizedSequences.of_texts(file.texts, vocabulary, length, has_segments=has_segments)
            for file in self._files
        ]
        self.training = ShuffledExamples(self._sequences[0].lengths, self.settings.seed)
        self.evaluation_size = len(self._sequences[1])

    def describe(self) -> str:
        outputs = f"{len(self._classes)} classes" if self._classes else "a regression"
        return f"{self.training.count(0):,} examples, {outputs}"

    def model(self, encoder: PretrainingModel, generator: torch.Generator) -> Classifier:
        return Classifier(encoder, self._classes, generator)

    def collate(
        self, share: Share, collator: Collator
    ) -> tuple[EncoderInputs, ClassificationTargets]:
        batch, labels = self._sequences[0].pack(share.numbers), self._targets[0][share.numbers]
        labels_on_device = collator.per_sequence(labels, NO_LABEL if self._classes else math.nan)
        return collator(batch, batch.offsets[:-1]), ClassificationTargets(labels_on_device)

    def evaluate(self, inference: Inference) -> Evaluation:
        outputs = torch.from_numpy(inference.per_sequence(self._sequences[1]))
        return Evaluation(scores(outputs, torch.from_numpy(self._targets[1])), {})


def scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Return GLUE's metrics for [examples, classes] `outputs` and [examples] `targets`, and the
    accuracy of always predicting the commonest class."""
    loss = {"loss": ClassificationHead.loss(outputs, targets).item() / len(targets)}
    if targets.is_floating_point():
        pearson = _correlation(outputs[:, 0], targets)
        spearman = _correlation(_ranks(outputs[:, 0]), _ranks(targets))
        return {"pearson": pearson, "spearman": spearman, **loss}
    guesses = outputs.argmax(1)
    metrics = {"accuracy": (guesses == targets).double().mean().item()}
    if outputs.shape[1] == 2:
        metrics["f1"] = 2 * int((guesses * targets).sum()) / max(int((guesses + targets).sum()), 1)
        metrics["matthews"] = _correlation(guesses, targets)
    return metrics | loss | {"majority_accuracy": int(targets.bincount().max()) / len(targets)}


def _correlation(first: Tensor, second: Tensor) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    a, b = (each.double() - each.double().mean() for each in (first, second))
    return float(a @ b / (a.norm() * b.norm()).clamp(min=np.finfo(float).tiny))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - counts / 2)[places]
    return ranks
