"""A run's horizon, from its limits and from the clock that its folder has recorded."""

from forerun.training.optim.step_budget import Fit, StepBudget, TimeBudget
from forerun.training.run_folder import RunFolder

_EVALUATION_COST = 0.3  # of an example, against training on it


def make_step_budget(
    run: RunFolder,
    first: Fit,
    *,
    deadline_seconds: float | None,
    max_steps: int | None,
    evaluated_batches: float,
    last_step: int | None = None,
) -> StepBudget:
    """`evaluated_batches` is the size of the last evaluation, in steps' worth of data."""
    if deadline_seconds is None:
        return StepBudget([first], last_step)
    return TimeBudget(
        run.read_fits() or [first],
        run.write_fits,
        deadline_seconds=deadline_seconds,
        closing_steps=1 + _EVALUATION_COST * evaluated_batches,
        max_steps=max_steps,
    )
