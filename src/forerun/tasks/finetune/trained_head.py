"""The head that a model came with, and whether it fits the labels at hand."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from forerun.data.labelled.entities import OUTSIDE
from forerun.data.labelled.labels import Classes, number
from forerun.data.tabular import quote_names
from forerun.files.errors import UserError
from forerun.models.pretrained import Pretrained
from forerun.models.tuned import LinearHeadModel

logger = logging.getLogger(__name__)

PURPOSES = {
    "ForSequenceClassification": "classifying or scoring texts",
    "ForTokenClassification": "tagging",
    "ForQuestionAnswering": "answering questions",
}
_OUTPUT_MODULES = "classifier.out_proj", "classifier", "qa_outputs"
# sentence-transformers reads these to know what a reranker's output goes through.
_RERANKER_KEYS = "sbert_ce_default_activation_function", "sentence_transformers"


class Fit(NamedTuple):
    labels: list[str]
    rows: list[int | None]
    """For each label, the trained head's output that it keeps."""


@dataclass(frozen=True)
class TrainedHead:
    source: Pretrained
    architecture: str
    labels: list[str]
    description: Mapping[str, Any]
    """The content of `config.json`."""
    tensors: Mapping[str, Tensor]
    module: str
    """The name of the output layer among `tensors`."""

    @classmethod
    def find(cls, source: Pretrained, description: Mapping[str, Any]) -> Self | None:
        named = str(description.get("architectures"))
        if not (architecture := next((each for each in PURPOSES if each in named), None)):
            return None
        tensors = source.head_tensors()
        if not (module := next((m for m in _OUTPUT_MODULES if f"{m}.weight" in tensors), None)):
            return None
        names = description.get("id2label")
        names = names if isinstance(names, dict) else {}
        count = len(tensors[f"{module}.weight"])
        labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]
        return cls(source, architecture, labels, description, tensors, module)

    @property
    def notes(self) -> dict[str, Any]:
        """What forerun recorded about the head, if it trained it."""
        notes = self.description.get("forerun")
        return notes if isinstance(notes, dict) else {}

    def whole(self) -> Fit:
        return Fit(self.labels, list(range(len(self.labels))))

    def fit(self, labels: Sequence[str], *, may_respell: bool = True) -> Fit | None:
        """Match labels by name, or as the numbers of the outputs, and say what comes of it.
        With `may_respell`, the head's own spelling of a label is kept."""
        known = Classes(self.labels)
        rows = [known.find(label) for label in labels]
        is_as_many = len(labels) == len(self.labels)
        if is_as_many and set(rows) == set(range(len(labels))):
            logger.info("Keeping the model's head, which has these labels.")
            is_same = may_respell or set(labels) == set(self.labels)
            return self.whole() if is_same else Fit(list(labels), rows)
        if is_as_many and list(labels) == [str(index) for index in range(len(labels))]:
            logger.info(
                f"Keeping the model's head, whose {quote_names(self.labels)} are taken for the "
                f"labels 0 to {len(labels) - 1}; --keep_head false starts a new one."
            )
            return Fit(list(labels), list(range(len(labels))))
        # That two sets of classes both have a 1, or two sets of tags an O, means nothing.
        shared = [label for label, row in zip(labels, rows, strict=True) if row is not None]
        if shared[1:] and any(label != OUTSIDE and number(label) is None for label in shared):
            logger.info(
                f"Keeping the model's head for the {len(shared)} of its {len(self.labels)} labels "
                f"that the file has; {len(labels) - len(shared)} labels are new."
            )
            return Fit(list(labels), rows)
        self.warn_of_misfit(f"the file has {quote_names(labels)}")
        return None

    def warn_of_misfit(self, wanted: str) -> None:
        purpose = PURPOSES[self.architecture]
        if self.architecture != "ForQuestionAnswering":
            purpose += f" ({quote_names(self.labels)})"
        message = "the model's head is for %s, but %s; a new head starts at random"
        logger.warning(message, purpose, wanted)

    @torch.no_grad()
    def load_into(self, model: LinearHeadModel, fit: Fit) -> None:
        """RoBERTa's files hold the pooler as a part of the classifier, so that is taken too."""
        kept = [index for index, row in enumerate(fit.rows) if row is not None]
        rows = [row for row in fit.rows if row is not None]
        for kind, parameter in model.output.named_parameters():
            shape = len(self.labels), *parameter.shape[1:]
            parameter[kept] = self._tensor(f"{self.module}.{kind}", shape)[rows]
        pooler = model.encoder.pooler
        for name, parameter in pooler.named_parameters("pooler") if pooler else ():
            if (stored := model.names.of(name)[0]) in self.tensors:
                parameter.copy_(self._tensor(stored, tuple(parameter.shape)))
        model.starts_trained = True
        model.kept_keys = {k: v for k, v in self.description.items() if k in _RERANKER_KEYS}

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.shape != shape or not tensor.isfinite().all():
            cause = f"{name} is missing, is not finite, or has not the shape {list(shape)}"
            raise UserError(cause, self.source.files.weights())
        return tensor.float()
