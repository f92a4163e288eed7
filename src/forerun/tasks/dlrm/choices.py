"""What a DLRM run decides once, from its settings and its data, and then records."""

import math
from dataclasses import dataclass

from forerun.files.errors import UserError
from forerun.settings.dlrm import DlrmSettings
from forerun.training.state import TrainingState

_MOST_HELD_OUT = 1_000_000
_RATES = {"adagrad": 0.02, "sgd": 0.5}
_BATCH_SIZES = [1 << power for power in range(5, 14)]
_FEWEST_STEPS_IN_AN_EPOCH = 1000
_GUESS_OF_ROWS_PER_SECOND = 50_000


@dataclass(frozen=True, kw_only=True)
class Choices:
    global_batch_size: int
    learning_rate: float
    held_out_rows: int
    first_step: int
    """Not 0 in a run that branches from another. Its epochs and minutes count from there."""
    max_steps: int | None
    deadline_seconds: float | None
    expected_steps: int
    """Under a deadline only a first guess."""


def choose(settings: DlrmSettings, rows: int, start: TrainingState) -> Choices:
    held_out = (
        0 if settings.eval_files else min(int(settings.held_out_share * rows), _MOST_HELD_OUT)
    )
    rows -= held_out
    small_enough = [size for size in _BATCH_SIZES if size * _FEWEST_STEPS_IN_AN_EPOCH <= rows]
    size = settings.global_batch_size or max(small_enough, default=_BATCH_SIZES[0])

    limits = [settings.num_train_steps] if settings.num_train_steps else []
    if epochs := settings.max_epochs or int(not (limits or settings.max_minutes)):
        limits.append(start.step + math.ceil(epochs * rows / size))
    max_steps = min(limits, default=None)
    if max_steps is not None and max_steps <= start.step:
        raise UserError(f"--num_train_steps must be above the {start.step} that are done")
    if seconds := settings.max_minutes and 60 * settings.max_minutes:
        limits.append(start.step + max(10, round(seconds * _GUESS_OF_ROWS_PER_SECOND / size)))
    return Choices(
        global_batch_size=size,
        learning_rate=settings.learning_rate or _RATES[settings.optimizer],
        held_out_rows=held_out,
        first_step=start.step,
        max_steps=max_steps,
        deadline_seconds=seconds and start.seconds + seconds,
        expected_steps=min(limits),
    )
