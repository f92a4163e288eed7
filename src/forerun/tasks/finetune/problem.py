"""What a kind of fine-tuning must give `FinetuneJob`. `problems.py` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from forerun.data.batching.examples import ExampleOrder
from forerun.data.batching.ragged import Ints
from forerun.distributed.context import ParallelContext
from forerun.models.heads import PretrainingModel
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.tuned import TunedModel
from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.inference import Inference


class Share(NamedTuple):
    """Some examples of a step, which one rank runs as one micro-batch."""

    epoch: int
    numbers: Ints
    step_numbers: Ints
    """All examples of the step. The ranks take consecutive parts of them, in rank order."""


class MicroBatch(NamedTuple):
    inputs: EncoderInputs
    targets: Any
    weight: float
    """One over the step's count of targets, or 0 for a filler that only joins the collectives."""
    share: Share


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    details: Mapping[str, Any]
    """What the report shows besides, as the run's `evaluation.json`."""


@dataclass(frozen=True)
class Defaults:
    """A problem's values for the flags of these names. `choices.py` fills in what is None."""

    learning_rate: float | None = None
    global_batch_size: int = 32
    max_epochs: float | None = None
    enough_steps: int = 500
    """A small set gets more than the usual epochs, up to this many steps."""


@dataclass
class Problem(ABC):
    """The data, head, loss and metrics of one kind of fine-tuning. Every rank has its own, and
    all must come to the same. The job calls the methods in the order in which they stand here."""

    settings: FinetuneSettings
    base: BaseModel

    name: str = field(init=False)
    """The value of `--problem` that gives this."""
    target_metric: str = field(init=False)
    """The metric that early stopping maximizes."""
    training: ExampleOrder = field(init=False)
    """An example's length counts the tokens of all its sequences."""
    evaluation_size: int = field(init=False)
    """The number of examples that `evaluate` runs, so that a time limit can leave room for it."""

    splits_steps: ClassVar[bool] = True
    """If false, a rank's share of a step is one micro-batch, however large it is."""
    sequences_per_example: int = field(init=False, default=1)

    @classmethod
    def recognizes(cls, settings: FinetuneSettings, base: BaseModel) -> bool:
        """Tell, from the start of the training file, whether `--problem auto` means this."""
        return False

    @abstractmethod
    def read(self) -> None:
        """Read and check the files, and set `name` and `target_metric`."""

    @abstractmethod
    def default_length(self) -> int:
        """Return `--max_seq_length` for a run that does not set it."""

    @abstractmethod
    def tokenize(self, length: int) -> None:
        """Set `training` and `evaluation_size`."""

    def defaults(self) -> Defaults:
        return Defaults()

    def follow_the_models_dropout(self) -> None:
        """A model that has never had dropout may hold a feature in a single dimension."""
        if not self.base.source.config.hidden_dropout_prob:
            self.prefer_no_dropout()

    def prefer_no_dropout(self) -> None:
        """`read` may call this. A run under way, and a branch of it, keep what they had."""
        if "dropout" not in self.settings.given:
            rate = self.base.source.config.hidden_dropout_prob if self.base.is_checkpoint else 0.0
            self.base = replace(self.base, config=self.base.config.with_dropout(rate))

    @abstractmethod
    def describe(self) -> str:
        """Say what is learned from what, as in "5,452 examples, 6 classes"."""

    @abstractmethod
    def model(self, encoder: PretrainingModel, generator: torch.Generator) -> TunedModel:
        """Put the head on the encoder. The job then restores any checkpoint's weights."""

    @abstractmethod
    def collate(self, share: Share, collator: Collator) -> tuple[EncoderInputs, Any]:
        """Return the arguments of the model's `forward`. This runs ahead, on another thread."""

    def target_count(self, epoch: int, numbers: Ints) -> int:
        """Return what the summed loss of these examples is divided by."""
        return len(numbers)

    def loss(
        self, forward: Callable[..., Tensor], micro_batch: MicroBatch, context: ParallelContext
    ) -> Tensor:
        """Return a micro-batch's part of the step's mean loss. `forward` runs the parallelized
        model. Every rank calls this equally often, so an override may use collectives."""
        return forward(micro_batch.inputs, micro_batch.targets) * micro_batch.weight

    @abstractmethod
    def evaluate(self, inference: Inference) -> Evaluation:
        """Return the same on every rank. With nothing to evaluate on, there are no metrics."""
