"""The automatic choices of a pre-training run. They are made once, and a resume reads them.
docs/recipe.md says what each default rests on."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch

from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.examples import EVALUATION_MASKS
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.config import MODEL_SIZES, EncoderConfig
from forerun.models.registry import config_class
from forerun.settings.batching import complete_batch_sizes
from forerun.settings.commands import TrainSettings
from forerun.tasks.execution import Execution, XlaExecution, fitting_micro_batch_size
from forerun.tasks.mlm.data_efficiency import DataEfficiency
from forerun.tasks.mlm.dataset import TrainingData, prediction_slots
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.model_init import starts_matching
from forerun.training import hardware
from forerun.training.job import RunRequest
from forerun.training.manifest import Choices, Manifest, Parent
from forerun.training.optim.step_budget import choose_budget
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_EPOCHS_FROM_SCRATCH, _EPOCHS_CONTINUING = 10, 3
_TOKENS_PER_PARAMETER = 40
_MAX_USEFUL_EPOCHS = 40
_NEGATIVES_PER_DIMENSION, _MIN_SAVING = 8, 0.1
_MATCHING_LOSS_WEIGHT = 1.0
_STEP_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 32768, "xla": 32768}
_MAX_STEP_TOKENS = 1 << 19
_MAX_GPU_TOKENS, _MAX_CLUSTER_TOKENS = 1 << 16, 1 << 22
# Counted on fake tensors, a step launches this many kernels, and more for each layer.
_STEP_LAUNCHES, _LAYER_LAUNCHES = 200, 110
_PEAK_LEARNING_RATES = {"muon": 8e-3, "adamw": 2e-3, "lamb": 1e-2}
_SECONDS_TO_REPAY_COMPILING = {"cpu": 1200, "cuda": 300}
_TUNED_STEPS, _TUNED_STEP_TOKENS = 700, 4096
_MIN_TIMED_STEPS, _MIN_SHARE_OF_UPDATE = 40, 0.25
# Five Newton-Schulz iterations take this many FLOPs for each parameter and hidden unit.
_MUON_FLOPS = 25
_EVALUATION_SHARE, _MIN_EVALUATION_SECONDS, _MIN_EVALUATION_ROWS = 0.1, 5.0, 16


@dataclass(frozen=True)
class Scale:
    settings: TrainSettings
    device: torch.device
    flops_per_second: float
    """The estimated speed of all ranks together."""
    corpus_tokens: int
    ranks: int = 1

    @classmethod
    def of(
        cls, settings: TrainSettings, data: TrainingData, device: torch.device, ranks: int
    ) -> Self:
        flops_per_second = ranks * hardware.rough_flops_per_second(device)
        return cls(settings, device, flops_per_second, max(1, int(data.token_counts.sum())), ranks)

    def model_size(self) -> str:
        """Choose the size that comes nearest to 40 training tokens per parameter of its layers."""
        if self.settings.model_size:
            return self.settings.model_size
        if not self.settings.max_minutes or self.settings.recipe != "fast":
            return "tiny" if self.device.type == "cpu" else "small"

        def misfit(size: str) -> float:
            config = config_class("bert").of_size(size, vocab_size=1 << 15)
            step_tokens = self.step_tokens(config)
            speed = step_tokens / self.step_seconds(config, step_tokens)
            tokens = min(self._run_tokens(speed), _MAX_USEFUL_EPOCHS * self.corpus_tokens)
            parameters = config.num_hidden_layers * config.layer_parameters
            return abs(math.log(tokens / parameters / _TOKENS_PER_PARAMETER))

        return min(MODEL_SIZES, key=misfit)

    def sampled_words(self, config: EncoderConfig) -> int:
        """Return the number of negatives in the sampled softmax, or 0 for the full softmax."""
        if (requested := self.settings.sampled_words) is not None:
            return requested if requested < config.vocab_size else 0
        negatives = _NEGATIVES_PER_DIMENSION * config.hidden_size
        saves = self._flops(config, negatives) < (1 - _MIN_SAVING) * self._flops(config, 0)
        return negatives if saves and not self.settings.use_tpu else 0

    def step_seconds(self, config: EncoderConfig, step_tokens: int) -> float:
        """A GPU computes while the host launches its kernels, so the slower sets the pace."""
        return max(step_tokens / self._full_speed(config), self._launch_seconds(config))

    def step_tokens(self, config: EncoderConfig) -> int:
        """Return the tokens per step. For a new model this is a power of two that grows with the
        square root of the run's tokens, as the critical batch size does. On GPUs it is at least
        what keeps them all busy."""
        settings, tokens = self.settings, _STEP_TOKENS[self.device.type]
        run_tokens = self._run_tokens(self._full_speed(config))
        if not (settings.init_checkpoint or settings.num_train_steps):
            critical = 1 << round(math.log2(1 + 1.2 * math.sqrt(run_tokens)))
            tokens = min(max(critical, tokens // 2), _MAX_STEP_TOKENS)
        if self.device.type != "cuda":
            return tokens
        # A short run needs its steps more than it needs busy GPUs.
        most = _MAX_CLUSTER_TOKENS if settings.num_train_steps else run_tokens / _TUNED_STEPS
        busy = self.ranks * self._tokens_to_fill_a_gpu(config)
        if busy > (most := min(most, _MAX_CLUSTER_TOKENS)):
            busy = 1 << int(math.log2(max(most, 1)))
        return max(tokens, busy)

    def sequences_in_time(self, config: EncoderConfig, length: int) -> float:
        """Return the largest batch that leaves a short run a fair number of steps. Where the
        optimizer's update is nearly all of a step, a smaller one would not give it more."""
        if not self.settings.max_minutes:
            return math.inf
        update = update_flops(self.settings, config) / self.flops_per_second
        step = 60 * self.settings.max_minutes / _MIN_TIMED_STEPS
        seconds = max(step - update, _MIN_SHARE_OF_UPDATE * update)
        sequences = max(1, seconds * self._full_speed(config) / length / self.ranks)
        return self.ranks << round(math.log2(sequences))

    def evaluation_rows(self, config: EncoderConfig) -> int | None:
        """Return how many sequences an evaluation has time for, or None if there is no limit."""
        settings, length = self.settings, self.settings.max_seq_length
        if not settings.max_minutes or settings.max_eval_steps:
            return None
        seconds = max(_EVALUATION_SHARE * 60 * settings.max_minutes, _MIN_EVALUATION_SECONDS)
        forward = config.training_flops_per_token(length, EVALUATION_MASKS.masked_lm_prob) / 3
        return max(_MIN_EVALUATION_ROWS, int(seconds * self.flops_per_second / forward / length))

    def _tokens_to_fill_a_gpu(self, config: EncoderConfig) -> int:
        """Return the power of two that takes about as long to compute as to launch. A number of
        steps has no time to be fitted to, and each GPU gets the default of one."""
        if self.settings.num_train_steps:
            return _STEP_TOKENS["cuda"]
        tokens = self._launch_seconds(config) * self._full_speed(config) / self.ranks
        return 1 << round(math.log2(min(max(tokens, _STEP_TOKENS["cuda"] // 2), _MAX_GPU_TOKENS)))

    def _launch_seconds(self, config: EncoderConfig) -> float:
        launches = _STEP_LAUNCHES + _LAYER_LAUNCHES * config.num_hidden_layers
        return launches * hardware.LAUNCH_SECONDS if self.device.type == "cuda" else 0.0

    def _full_speed(self, config: EncoderConfig) -> float:
        """Return the tokens a second in steps so large that launching them costs nothing."""
        return self.flops_per_second / self._flops(config, self.sampled_words(config))

    def warn_of_repetition(self, tokens: float) -> None:
        if (epochs := tokens / self.corpus_tokens) > _MAX_USEFUL_EPOCHS:
            logger.warning(
                "the run has about %.0f epochs over so little text, and the model may "
                "memorize it; --early_stop keeps the best checkpoint",
                epochs,
            )

    def _run_tokens(self, tokens_per_second: float) -> float:
        settings = self.settings
        by_time = 60 * (settings.max_minutes or math.inf) * tokens_per_second
        epochs = (epoch_limit(settings) or math.inf) * (settings.dupe_factor or 1)
        sequences = settings.global_batch_size or settings.train_batch_size
        default = _STEP_TOKENS[self.device.type] * (self.ranks if self.device.type == "cuda" else 1)
        step = sequences * settings.max_seq_length if sequences else default
        by_steps = (settings.num_train_steps or math.inf) * step
        by_tokens = settings.train_tokens or math.inf
        return min(by_time, by_steps, by_tokens, epochs * self.corpus_tokens)

    def _flops(self, config: EncoderConfig, negatives: int) -> float:
        length, masked_share = self.settings.max_seq_length, self.settings.masked_lm_prob
        return config.training_flops_per_token(length, masked_share, negatives)


def update_flops(settings: TrainSettings, config: EncoderConfig) -> float:
    """On a CPU, Muon's update of a wide model can take longer than the batch does."""
    parameters = config.num_hidden_layers * config.layer_parameters
    return _MUON_FLOPS * config.hidden_size * parameters if settings.optimizer == "muon" else 0.0


def epoch_limit(settings: TrainSettings) -> float | None:
    if settings.num_train_steps or settings.train_tokens or settings.max_minutes:
        return settings.max_epochs
    default = _EPOCHS_CONTINUING if settings.init_checkpoint else _EPOCHS_FROM_SCRATCH
    return settings.max_epochs or default


def peak_learning_rate(
    settings: TrainSettings, config: EncoderConfig, step_tokens: int, steps: int
) -> float:
    """Scale the learning rate that was tuned on a tiny model. Wider, deeper and longer runs need a
    lower one, and larger batches tolerate a higher one."""
    if settings.init_checkpoint:
        lr = 5e-5 * (768 / config.hidden_size) ** 0.5
    else:
        lr = _PEAK_LEARNING_RATES[settings.optimizer]
        lr *= (min(1, 128 / config.hidden_size) * min(1, 2 / config.num_hidden_layers)) ** 0.5
        lr *= (step_tokens / _TUNED_STEP_TOKENS) ** 0.2
        lr *= (_TUNED_STEPS / max(steps, _TUNED_STEPS)) ** 0.3
    return float(f"{lr:.2g}")


@dataclass(frozen=True, kw_only=True)
class PretrainingChoices(Choices):
    micro_batch_size: int
    precision: str
    compile: bool
    sampled_words: int
    counts_examples: bool
    """Whether a step has `global_batch_size` examples, or else the tokens of so many sequences."""
    max_evaluation_rows: int | None = None
    """Under a time limit, the most sequences that an evaluation scores."""
    # A run from before these two existed goes on without them.
    matching_start: bool = False
    matching_loss_weight: float = 0.0


def choose(
    scale: Scale,
    config: EncoderConfig,
    data: TrainingData,
    efficiency: DataEfficiency,
    request: RunRequest[TrainSettings],
) -> PretrainingChoices:
    """Choose the batch, the length of the schedule, the learning rate and how to compute."""
    settings, context, start = scale.settings, request.context, request.state
    length, device = settings.max_seq_length, context.device
    batch_size, micro_batch_size, counts_examples = batch_sizes(scale, config, data, context.nranks)
    if not micro_batch_size:
        fitting = fitting_micro_batch_size(config, settings, context)
        micro_batch_size = min(batch_size, max(1, fitting * length // sequence_tokens(settings)))
    step_tokens = batch_size * sequence_tokens(settings)
    step_seconds = scale.step_seconds(config, step_tokens)
    if settings.max_minutes:
        step_seconds += update_flops(settings, config) / scale.flops_per_second

    scheduler = efficiency.batch_scheduler(batch_size, counts_examples=counts_examples)
    max_steps, last_step = step_limits(settings, scheduler, start)
    budget = choose_budget(
        start.step,
        start.seconds,
        max_steps,
        settings.max_minutes,
        step_seconds,
        last_step=last_step,
        warmup_from=request.parent.warmup_from(start.step) if request.parent else 0,
    )
    steps = budget.expected_steps
    if (settings.max_minutes or settings.train_tokens) and not settings.early_stop:
        scale.warn_of_repetition(steps * step_tokens)
    precision = hardware.choose_precision(settings.precision, device)
    seconds = (steps - start.step) * step_seconds
    pays_off = config.is_native and repays_compiling(device, precision, seconds)
    matching_start, matching_loss_weight = _matching(settings, config, request.parent)
    return PretrainingChoices(
        global_batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        learning_rate=settings.learning_rate
        or peak_learning_rate(settings, config, step_tokens, steps),
        sampled_words=scale.sampled_words(config),
        precision=precision,
        compile=hardware.should_compile(settings.compile, device, pays_off=pays_off),
        counts_examples=counts_examples,
        max_evaluation_rows=scale.evaluation_rows(config),
        matching_start=matching_start,
        matching_loss_weight=matching_loss_weight,
        **asdict(budget),
    )


def _matching(
    settings: TrainSettings, config: EncoderConfig, parent: Parent | None
) -> tuple[bool, float]:
    """Return whether the model began with the matching start, and the matching loss's weight."""
    if parent:
        recorded = parent.manifest.choices
        began, weight = (
            recorded.get("matching_start", False),
            recorded.get("matching_loss_weight", 0),
        )
    else:
        began = starts_matching(settings, config)
        weight = _MATCHING_LOSS_WEIGHT * began
    return began, weight if settings.matching_loss_weight is None else settings.matching_loss_weight


def resumed_choices(
    manifest: Manifest, settings: TrainSettings, context: ParallelContext
) -> PretrainingChoices:
    """Take the recorded choices, except those that the flags or another device must change."""
    choices, device = PretrainingChoices(**manifest.choices), context.device
    if settings.use_tpu and choices.sampled_words:
        cause = "this run samples the words that it predicts, which a TPU cannot"
        raise UserError(f"{cause}; go on with --resume_from", settings.output_dir)
    batch_size, micro_batch_size = choices.global_batch_size, settings.micro_batch_size
    if accumulation := settings.gradient_accumulation_steps:
        micro_batches = accumulation * context.nranks
        if micro_batch_size and micro_batch_size * micro_batches != batch_size:
            message = "the batch size stays %d, so the accumulation is not %d"
            logger.warning(message, batch_size, accumulation)
        micro_batch_size = micro_batch_size or math.ceil(batch_size / micro_batches)
    is_same_device = manifest.device == device.type
    if not is_same_device:
        choices = replace(choices, precision=hardware.choose_precision(settings.precision, device))
    pays_off = choices.compile and is_same_device
    return replace(
        choices,
        micro_batch_size=micro_batch_size or choices.micro_batch_size,
        compile=hardware.should_compile(settings.compile, device, pays_off=pays_off),
    )


def batch_sizes(
    scale: Scale, config: EncoderConfig, data: TrainingData, ranks: int
) -> tuple[int, int | None, bool]:
    """Return the global batch size, the micro-batch size if the settings fix it, and whether the
    two count examples."""
    settings, examples = scale.settings, data.examples.count(0)
    batch_size, micro_batch_size = complete_batch_sizes(
        None if settings.batch_size_is_a_product else _global_batch_size(scale, config),
        settings.micro_batch_size,
        settings.gradient_accumulation_steps,
        ranks,
        settings.deepspeed_config,
    )
    assert batch_size
    is_from_tfrecords = data.store is None
    counts_examples = bool(settings.train_batch_size) or is_from_tfrecords or settings.use_tpu
    if counts_examples and examples < batch_size and not settings.efficiency.selects_examples:
        flag = "global_batch_size" if settings.global_batch_size else "train_batch_size"
        cause = f"there are {examples} examples, too few for a batch of {batch_size}"
        raise UserError(f"{cause}; lower --{flag}")
    return batch_size, micro_batch_size, counts_examples


def _global_batch_size(scale: Scale, config: EncoderConfig) -> int:
    settings, device = scale.settings, scale.device
    if settings.global_batch_size:
        return settings.global_batch_size
    if settings.train_batch_size:
        is_total = settings.recipe in ("google", "albert")
        return settings.train_batch_size * (1 if is_total else _gpus_asked_for(settings, device))
    length, fewest = sequence_tokens(settings), 1 if settings.efficiency.dynamic_batching else 8
    usual = max(fewest, scale.step_tokens(config) // length)
    return int(min(usual, scale.sequences_in_time(config, length)))


def sequence_tokens(settings: TrainSettings) -> int:
    """Return the tokens in a unit of the batch size: a sequence, or a pack of a dynamic batch."""
    batching = settings.efficiency.dynamic_batching
    return batching.max_tokens if batching else settings.max_seq_length


def step_limits(
    settings: TrainSettings, batch_scheduler: BatchScheduler, start: TrainingState
) -> tuple[int | None, int | None]:
    """Return the length of the schedule in steps, and the last step if that comes sooner."""
    epochs, steps = epoch_limit(settings), settings.num_train_steps
    if settings.train_tokens:
        tokens_left = settings.train_tokens - start.tokens
        by_tokens = start.step + batch_scheduler.steps_for_tokens(start.cursor, tokens_left)
        steps = min(by_tokens, steps or by_tokens)
    if not epochs and settings.efficiency.metrics:
        epochs = settings.efficiency.data_efficiency.data_sampling.num_epochs
    if not epochs:
        return steps, None
    last = start.step + batch_scheduler.steps_until(
        start.cursor, epochs, steps and steps - start.step
    )
    if steps and settings.lr_schedule == "polynomial" and not settings.max_minutes:
        return steps, last  # The classic scripts decay towards num_train_steps regardless.
    return min(last, steps or last), None


def _gpus_asked_for(settings: TrainSettings, device: torch.device) -> int:
    if device.type != "cuda" or "device_ids" not in settings.given:
        return 1
    return len(settings.device_ids or range(torch.cuda.device_count()))


def repays_compiling(device: torch.device, precision: str, seconds: float) -> bool:
    if device.type == "cpu" and precision == "fp32":
        return False  # The step is nearly all matrix multiplies, so compiling gains nothing.
    return seconds >= _SECONDS_TO_REPAY_COMPILING.get(device.type, math.inf)


def make_execution(
    settings: TrainSettings,
    inputs: Inputs,
    device: torch.device,
    *,
    precision: str,
    micro_batch_size: int,
    compile: bool = False,
) -> Execution:
    if not settings.use_tpu:
        return Execution(
            device=device,
            precision=precision,
            micro_batch_size=micro_batch_size,
            compile=compile,
            prefetch=settings.prefetch,
        )
    evaluation = inputs.evaluation
    evaluated = evaluation.records.summary.layout.sequence_length if evaluation.record_paths else 0
    return XlaExecution(
        device=device,
        precision=precision,
        micro_batch_size=micro_batch_size,
        prefetch=0,  # The host already runs ahead of the device.
        cores=settings.num_tpu_cores,
        length=max(settings.max_seq_length, evaluated),
        prediction_slots=prediction_slots(inputs, settings),
    )
