"""What a checkpoint holds besides tensors: `state.json`, whose keys are these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from forerun.data.batching.sampling import Cursor


@dataclass
class TrainingState:
    step: int = 0
    """How many steps are done."""
    cursor: Cursor = field(default_factory=Cursor)
    tokens: int = 0
    seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    skipped_steps: list[int] = field(default_factory=list)
    # These cover the steps since the last line of metrics.jsonl.
    loss_sum: float = 0.0
    loss_count: int = 0
    # The rest is for early stopping.
    best_step: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    setbacks: int = 0
    """How many evaluations in a row were no better than the best."""
    judged_seconds: float = 0.0
    """The value of `seconds` at the last of those evaluations."""

    def branched(self) -> Self:
        """Return the state from which `--resume_from` starts, without the parent's history."""
        return replace(self, skipped_steps=[], best_step=0, best_metrics={}, setbacks=0)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(**{**content, "cursor": Cursor(**content["cursor"])})
