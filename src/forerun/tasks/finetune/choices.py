"""What a fine-tuning run decides by itself: its batch, its learning rate and its steps."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from forerun.data.batching.sampling import FixedSizeSampler
from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.problem import Problem
from forerun.training import hardware
from forerun.training.job import RunRequest
from forerun.training.manifest import Choices
from forerun.training.optim.step_budget import choose_budget
from forerun.training.state import TrainingState

_EPOCHS = 3.0
_EXAMPLES_MEASURED = 1 << 16


def given_or_recorded(request: RunRequest[FinetuneSettings], flag: str) -> Any:
    """A run under way, and a branch of it, keep what it chose, though the rules may change."""
    if value := getattr(request.settings, flag):
        return value
    manifest = request.manifest or (request.parent.manifest if request.parent else None)
    return (manifest.choices.get(flag) or manifest.settings.get(flag)) if manifest else None


def choose_epochs(request: RunRequest[FinetuneSettings], problem: Problem) -> float:
    return given_or_recorded(request, "max_epochs") or problem.defaults().max_epochs or _EPOCHS


def choose(
    request: RunRequest[FinetuneSettings], problem: Problem, epochs: float, has_new_data: bool
) -> Choices:
    settings, context, config = request.settings, request.context, problem.base.config
    examples, defaults = problem.training, problem.defaults()
    start = request.state if request.parent else TrainingState()
    batch_size = given_or_recorded(request, "global_batch_size") or defaults.global_batch_size
    batch_size = min(batch_size, examples.count(0))
    steps = FixedSizeSampler(batch_size).steps_until(examples, start.cursor, epochs)
    measured = np.arange(min(examples.count(0), _EXAMPLES_MEASURED))
    length = round(examples.lengths(0, measured).mean())
    step_flops = batch_size * length * config.training_flops_per_token(length, 0)
    flops_per_second = context.nranks * hardware.rough_flops_per_second(context.device)
    max_minutes = settings.max_minutes
    if max_minutes and has_new_data:  # On new data, minutes count anew as epochs do.
        max_minutes += start.seconds / 60
    warmup_from = request.parent.warmup_from(start.step) if request.parent else 0
    max_steps, step_seconds = start.step + steps, step_flops / flops_per_second
    budget = choose_budget(start.step, start.seconds, max_steps, max_minutes, step_seconds)
    if has_new_data or warmup_from:
        # The schedule starts over, or the branch would get only the tail of the decay.
        first = start.step if has_new_data else warmup_from
        budget = replace(budget, first_step=first, first_progress=0.0, warmup_from=first)
    learning_rate = given_or_recorded(request, "learning_rate") or defaults.learning_rate
    return Choices(
        global_batch_size=batch_size,
        learning_rate=learning_rate or _learning_rate(problem),
        **asdict(budget),
    )


def _learning_rate(problem: Problem) -> float:
    """BERT-base is usually fine-tuned at 3e-5, and narrower models need much more."""
    return float(f"{3e-5 * (768 / problem.base.config.hidden_size) ** 1.25:.1g}")
