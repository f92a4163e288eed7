"""What a fine-tuning run decides by itself: its batch, its learning rate and its steps."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from forerun.data.batching.sampling import FixedSizeSampler
from forerun.models.config import EncoderConfig
from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.problem import Problem
from forerun.training import hardware
from forerun.training.job import RunRequest
from forerun.training.manifest import Choices
from forerun.training.optim.step_budget import choose_budget
from forerun.training.state import TrainingState

_EPOCHS, _MAX_EPOCHS = 3.0, 20
# This is the highest of the three learning rates that BERT's paper suggests, for its base model.
_BASE_LEARNING_RATE, _BASE_SIZE = 5e-5, 768 * math.sqrt(12)
_EXAMPLES_MEASURED = 1 << 16


def given_or_recorded(request: RunRequest[FinetuneSettings], flag: str) -> Any:
    """A run under way, and a branch of it, keep what it chose, though the rules may change."""
    if value := getattr(request.settings, flag):
        return value
    manifest = request.manifest or (request.parent.manifest if request.parent else None)
    return (manifest.choices.get(flag) or manifest.settings.get(flag)) if manifest else None


def choose_epochs(request: RunRequest[FinetuneSettings], problem: Problem) -> float:
    """A small set needs more epochs, or the run ends before the head has learned. Whoever sets
    the learning rate or the batch has likely tuned it for the usual three."""
    settings, defaults = request.settings, problem.defaults()
    if epochs := given_or_recorded(request, "max_epochs") or defaults.max_epochs:
        return float(epochs)
    if settings.learning_rate or settings.global_batch_size:
        return _EPOCHS
    steps = max(problem.training.count(0) // defaults.global_batch_size, 1)
    return float(np.clip(math.ceil(defaults.enough_steps / steps), _EPOCHS, _MAX_EPOCHS))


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
        learning_rate=learning_rate or usual_learning_rate(config),
        **asdict(budget),
    )


def usual_learning_rate(config: EncoderConfig) -> float:
    """Adam moves every parameter by about the learning rate. A layer's output then changes in
    proportion to its width, and the changes of the layers add up like a random walk."""
    size = config.hidden_size * math.sqrt(config.num_hidden_layers)
    return float(f"{_BASE_LEARNING_RATE * _BASE_SIZE / size:.2g}")
