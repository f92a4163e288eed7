"""The metrics of fine-tuning, as scikit-learn, seqeval and SQuAD's script define them."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.data.labelled.entities import UNSPACED
from forerun.models.heads import ClassificationHead

_MAX_CONFUSED_CLASSES = 50
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation + "，。、；：？！（）《》「」『』")
_ANSWER_TOKEN = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


class Counts:
    """For each label, how often it was true, how often predicted, and how often both."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        """`labels` count towards the macro average even if they never occur."""
        self._true = Counter(dict.fromkeys(labels, 0))
        self._predicted, self._both = Counter[str](), Counter[str]()

    def add(
        self, true: Iterable[tuple[Hashable, str]], predicted: Iterable[tuple[Hashable, str]]
    ) -> None:
        """Each item is a place, such as an entity's span, and the label that it has there."""
        true, predicted = dict.fromkeys(true), dict.fromkeys(predicted)
        self._true.update(label for _, label in true)
        self._predicted.update(label for _, label in predicted)
        self._both.update(label for place, label in true if (place, label) in predicted)

    def micro(self) -> dict[str, float]:
        return _f1(self._both.total(), self._true.total(), self._predicted.total())

    def macro_f1(self) -> float:
        return fmean([row["f1"] for row in self.by_label()] or [0])

    def by_label(self) -> list[dict[str, Any]]:
        """The commonest label comes first."""
        true, predicted = self._true, self._predicted
        return [
            {"label": label, "support": true[label]}
            | _f1(self._both[label], true[label], predicted[label])
            for label in sorted({*true, *predicted}, key=lambda label: (-true[label], label))
        ]


def _f1(both: int, true: int, predicted: int) -> dict[str, float]:
    return {
        "f1": 2 * both / max(true + predicted, 1),
        "precision": both / max(predicted, 1),
        "recall": both / max(true, 1),
    }


def confusion(pairs: Counter[tuple[str, str]], labels: Sequence[str]) -> dict[str, Any]:
    """`pairs` counts each true label with each prediction. A row is a true label, and the
    matrix has only the first `labels` if there are many."""
    shown = list(labels[:_MAX_CONFUSED_CLASSES])
    return {"labels": shown, "counts": [[pairs[true, each] for each in shown] for true in shown]}


def class_scores(guesses: Tensor, targets: Tensor, classes: int) -> dict[str, float]:
    """Return GLUE's metrics, and the accuracy of always predicting the commonest class."""
    metrics = {"accuracy": (guesses == targets).double().mean().item()}
    if classes == 2:
        metrics["f1"] = 2 * int((guesses * targets).sum()) / max(int((guesses + targets).sum()), 1)
        metrics["matthews"] = _correlation(guesses, targets)
    return metrics | {"majority_accuracy": int(targets.bincount().max()) / len(targets)}


def correlations(values: Tensor, targets: Tensor) -> dict[str, float]:
    spearman = _correlation(_ranks(values), _ranks(targets))
    return {"pearson": _correlation(values, targets), "spearman": spearman}


def scores(outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Return the metrics of [examples, classes] `outputs` and [examples] `targets`."""
    loss = {"loss": ClassificationHead.loss(outputs, targets).item() / len(targets)}
    if targets.is_floating_point():
        return correlations(outputs[:, 0], targets) | loss
    return class_scores(outputs.argmax(1), targets, outputs.shape[1]) | loss


def _correlation(first: Tensor, second: Tensor) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    a, b = (each.double() - each.double().mean() for each in (first, second))
    return float(a @ b / (a.norm() * b.norm()).clamp(min=np.finfo(float).tiny))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - counts.to(torch.float64) / 2)[places]
    return ranks


def answer_scores(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """Return the exact match and the F1 against the best of the answers. No answers means that
    only an empty prediction is right."""
    predicted = _answer_tokens(prediction)
    accepted = list(filter(None, map(_answer_tokens, answers))) or [[]]

    def overlap(answer: list[str]) -> float:
        shared = (Counter(answer) & Counter(predicted)).total()
        return 2 * shared / (len(answer) + len(predicted)) if answer else float(not predicted)

    return float(predicted in accepted), max(map(overlap, accepted))


def _answer_tokens(text: str) -> list[str]:
    """Case, punctuation and English articles do not count. In a script without spaces each
    character is a token, as MLQA has it for Chinese."""
    bare = re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION))
    return _ANSWER_TOKEN.findall(bare)
