"""All that a run must remember besides tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    # Since the last line of metrics.jsonl.
    loss_sum: float = 0.0
    loss_count: int = 0
    # For early stopping.
    best_step: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    setbacks: int = 0
    judged_seconds: float = 0.0

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(**{**content, "cursor": Cursor(**content["cursor"])})
