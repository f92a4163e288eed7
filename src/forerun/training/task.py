"""What the loop needs to know of the thing it trains."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from forerun.data.batching.sampling import Cursor
from forerun.distributed.shards import RowShard

MicroBatch = TypeVar("MicroBatch")


@dataclass(frozen=True)
class StepBatch(Generic[MicroBatch]):
    micro_batches: Sequence[MicroBatch]
    """This rank's. Every rank has as many."""
    tokens: int
    """Real ones, without padding, on all ranks."""
    cursor: Cursor
    """Where the next step starts."""
    rate_factor: float = 1.0
    figures: Mapping[str, Any] = field(default_factory=dict)
    """More for the step's line of `metrics.jsonl`."""


class Task(Protocol[MicroBatch]):
    @property
    def goal(self) -> str:
        """The metric that early stopping wants to see rise."""

    def batches(self, cursor: Cursor) -> Generator[StepBatch[MicroBatch], None, None]:
        """Endless, and a function of the cursor."""

    def loss(self, micro_batch: MicroBatch, seed: int) -> Tensor:
        """Its share of the step's loss: the shares of all ranks add up, however the step was
        split. `seed` is for dropout."""

    def evaluate(self) -> dict[str, float]:
        """The same on every rank; nothing, if there is nothing to evaluate on."""

    def weights(self) -> Mapping[str, Tensor | RowShard]:
        """Those that this rank holds. A plain tensor is the same on every rank."""

    def describe(self, folder: Path) -> None:
        """Write whatever makes the weights in a checkpoint usable alone."""
