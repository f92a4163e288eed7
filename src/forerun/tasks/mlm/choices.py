"""What forerun decides for a run. It decides once: a resumed run reads the choices back."""

import math
from dataclasses import dataclass

import torch

from forerun.commands.devices import gpus_asked_for
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.examples import Examples
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.batching import complete_batch_sizes
from forerun.settings.commands import TrainSettings
from forerun.tasks.memory import micro_batch_rows, shards_of
from forerun.tasks.mlm.data_efficiency import DataEfficiency
from forerun.tasks.mlm.scaling import Scale, epoch_limit, peak_learning_rate
from forerun.training import hardware
from forerun.training.state import TrainingState

_SECONDS_TO_REPAY_COMPILING = {"cpu": 1200, "cuda": 300}


@dataclass(frozen=True, kw_only=True)
class Choices:
    # These fill in the settings of the same name.
    global_batch_size: int
    micro_batch_size: int
    learning_rate: float
    precision: str
    compile: bool
    sampled_words: int

    counts_examples: bool
    """Whether a step has `global_batch_size` examples, and not that many rows' worth of tokens."""
    max_steps: int | None
    last_step: int | None
    """Where the epochs run out, if that is before the end of the schedule."""
    deadline_seconds: float | None
    expected_steps: int
    """Under a deadline only a first guess."""
    # Not 0 in a run that branches from another.
    first_step: int
    first_progress: float
    warmup_from: int


def choose(
    scale: Scale,
    config: EncoderConfig,
    examples: Examples,
    efficiency: DataEfficiency,
    context: ParallelContext,
    start: TrainingState,
    *,
    from_records: bool = False,
    warmup_from: int = 0,
) -> Choices:
    settings, length, device = scale.settings, scale.settings.max_seq_length, context.device
    rows, micro_batch, counts_examples = batch_sizes(
        scale, config, examples, context.nranks, from_records=from_records
    )
    recompute, shards = settings.gradient_checkpointing, shards_of(settings, context)
    fitting = micro_batch_rows(config, length, device, recompute=recompute, shards=shards)
    fitting = max(1, fitting * length // row_tokens(settings))
    step_tokens = rows * row_tokens(settings)
    step_seconds = step_tokens / scale.tokens_per_second(config)

    precision = hardware.choose_precision(settings.precision, device)
    batch_scheduler = efficiency.batch_scheduler(rows, counts_examples=counts_examples)
    max_steps, last_step = step_limits(settings, batch_scheduler, start)
    deadline = settings.max_minutes and 60 * settings.max_minutes
    limits = [max_steps] if max_steps is not None else []
    if deadline and deadline > start.seconds:
        limits.append(start.step + max(10, round((deadline - start.seconds) / step_seconds)))
    elif deadline:
        limits.append(start.step)
    if deadline and not settings.early_stop:
        scale.warn_of_repetition(min(limits) * step_tokens)
    repays = _repays_compiling(device, precision, (min(limits) - start.step) * step_seconds)
    return Choices(
        global_batch_size=rows,
        micro_batch_size=micro_batch or min(rows, fitting),
        learning_rate=settings.learning_rate
        or peak_learning_rate(settings, config, step_tokens, min(limits)),
        sampled_words=scale.sampled_words(config),
        precision=precision,
        compile=chooses_to_compile(settings, device, is_worth_it=repays),
        counts_examples=counts_examples,
        max_steps=max_steps,
        last_step=last_step,
        deadline_seconds=deadline,
        expected_steps=min(limits),
        first_step=start.step if deadline else 0,
        first_progress=start.seconds / deadline if deadline else 0.0,
        warmup_from=warmup_from,
    )


def batch_sizes(
    scale: Scale,
    config: EncoderConfig,
    examples: Examples,
    ranks: int,
    *,
    from_records: bool,
) -> tuple[int, int | None, bool]:
    """The global batch, the micro-batch if the settings fix it, and whether they count examples."""
    settings = scale.settings
    rows, micro_batch = complete_batch_sizes(
        None if settings.batch_size_is_a_product else _rows(scale, config),
        *(settings.micro_batch_size, settings.gradient_accumulation_steps),
        *(ranks, settings.deepspeed_config),
    )
    assert rows
    counts_examples = bool(settings.train_batch_size) or from_records or settings.use_tpu
    if counts_examples and examples.count(0) < rows and not settings.efficiency.selects_examples:
        flag = "global_batch_size" if settings.global_batch_size else "train_batch_size"
        cause = f"there are {examples.count(0)} examples, too few for a batch of {rows}"
        raise UserError(f"{cause}; lower --{flag}")
    return rows, micro_batch, counts_examples


def _rows(scale: Scale, config: EncoderConfig) -> int:
    settings, device = scale.settings, scale.device
    if settings.global_batch_size:
        return settings.global_batch_size
    if settings.train_batch_size:
        is_total = settings.recipe in ("google", "albert")
        return settings.train_batch_size * (1 if is_total else gpus_asked_for(settings, device))
    if batching := settings.efficiency.dynamic_batching:
        return max(1, scale.step_tokens(config) // batching.max_tokens)
    return max(8, scale.step_tokens(config) // settings.max_seq_length)


def row_tokens(settings: TrainSettings) -> int:
    """With dynamic batching, the batch sizes count packs in place of rows."""
    batching = settings.efficiency.dynamic_batching
    return batching.max_tokens if batching else settings.max_seq_length


def step_limits(
    settings: TrainSettings, batch_scheduler: BatchScheduler, start: TrainingState
) -> tuple[int | None, int | None]:
    """The end of the schedule in steps, and the last step if that comes sooner."""
    epochs, steps = epoch_limit(settings), settings.num_train_steps
    if not epochs and settings.efficiency.metrics:
        epochs = settings.efficiency.data_efficiency.data_sampling.num_epochs
    if not epochs:
        return steps, None
    last = start.step + batch_scheduler.steps_until(
        start.cursor, epochs, steps and steps - start.step
    )
    if steps and settings.lr_schedule == "polynomial" and not settings.max_minutes:
        return steps, last  # the classic scripts decay towards num_train_steps regardless
    return min(last, steps or last), None


def chooses_to_compile(settings: TrainSettings, device: torch.device, *, is_worth_it: bool) -> bool:
    obstacle = hardware.why_not_compile(device)
    if settings.compile and obstacle:
        raise UserError(f"--compile cannot be used: {obstacle}")
    return is_worth_it and not obstacle if settings.compile is None else settings.compile


def _repays_compiling(device: torch.device, precision: str, seconds: float) -> bool:
    if device.type == "cpu" and precision == "fp32":
        return False  # the step is nearly all matrix multiplies, and compiling gains nothing
    return seconds >= _SECONDS_TO_REPAY_COMPILING.get(device.type, math.inf)
