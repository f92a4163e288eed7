"""From inputs to predictions and metrics. Evaluation and `predict` share this, and so agree."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch

from forerun.models.heads import PretrainingModel
from forerun.models.tuned import TunedModel
from forerun.settings.finetune import PredictSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.problem import Evaluation
from forerun.tasks.finetune.trained_head import TrainedHead

Item = TypeVar("Item")
Record = dict[str, Any]

_ITEMS_AT_ONCE = 2048
SHOWN_EXAMPLES, SHOWN_CHARACTERS = 20, 500


class Pipeline(ABC, Generic[Item]):
    """It adds up the scores of the labelled items that pass, so an evaluation needs a new one."""

    name: str
    """The value of `--problem` that trains such a model."""

    def __init__(self, base: BaseModel, length: int) -> None:
        self.base, self.length = base, length
        self.labelled = 0
        """The number of items that have been scored."""
        self.cut = 0
        """The number of items that have lost tokens to the length."""
        self._mistakes: list[Record] = []

    @classmethod
    def of_head(
        cls, head: TrainedHead, base: BaseModel, length: int, settings: PredictSettings
    ) -> Self:
        """Each pipeline that `PIPELINES` lists implements this."""
        raise NotImplementedError

    @abstractmethod
    def new_model(self, encoder: PretrainingModel, generator: torch.Generator) -> TunedModel:
        """Put a head of the right shape on the encoder, with random weights."""

    @abstractmethod
    def read(self, path: Path, settings: PredictSettings) -> Iterator[Item]:
        """Stream a file, which may have no labels, and say which columns are taken."""

    @abstractmethod
    def item_of(self, value: object) -> Item:
        """Convert one of the inputs that `predict` takes from Python."""

    @abstractmethod
    def predict(self, items: Sequence[Item], inference: Inference) -> list[Record]: ...

    @abstractmethod
    def evaluation(self) -> Evaluation:
        """Return the scores so far. At least one item must have had a label."""

    def stream(self, items: Iterable[Item], inference: Inference) -> Iterator[Record]:
        remaining = iter(items)
        while part := list(islice(remaining, _ITEMS_AT_ONCE)):
            yield from self.predict(part, inference)

    def evaluate(self, items: Iterable[Item], inference: Inference) -> Evaluation:
        for _ in self.stream(items, inference):
            pass
        return self.evaluation()

    def _keep_worst(self, mistakes: list[Record], key: str = "score") -> None:
        found = self._mistakes + mistakes
        self._mistakes = heapq.nlargest(SHOWN_EXAMPLES, found, key=lambda each: each[key])


def origin(line: int | None, name: str | None) -> Record:
    """Return the keys that tie a record to its input."""
    return {key: value for key, value in (("line", line), ("id", name)) if value}
