"""Saying which of the flags that were given do nothing in this command."""

import logging
from collections.abc import Iterable

from forerun.settings.base import Settings, names_in
from forerun.settings.batching import ExampleSettings, MaskSettings
from forerun.settings.commands import BertSettings, PrepareSettings, TrainSettings
from forerun.settings.corpus import ReadingSettings
from forerun.settings.recipes import TFRECORD_OUTPUTS
from forerun.settings.schedule import ScheduleSettings
from forerun.settings.training import (
    TPU_ADDRESS,
    ExchangeSettings,
    LengthSettings,
    OptimizerSettings,
    RunSettings,
    TpuSettings,
)

logger = logging.getLogger(__name__)

_ALBERT_BUT_NOT_GOOGLE = {
    "ngram",
    "favor_shorter_ngram",
    "random_next_sentence",
    "optimizer",
    "poly_power",
    "start_warmup_step",
}
_MAX_KEYS_LISTED = 100


def warn_of_unused(keys: Iterable[str]) -> None:
    if listed := [f"{key:.200}" for key in keys]:
        more = len(listed) - _MAX_KEYS_LISTED
        listed[_MAX_KEYS_LISTED:] = [f"and {more} more"] if more > 0 else []
        logger.warning("these DeepSpeed keys have no effect: %s", ", ".join(listed))


def warn_of_unused_in_prepare(settings: PrepareSettings) -> None:
    _warn_if_meant_for_albert(settings)
    _warn(settings, settings.ignored(), "`forerun train` uses them")
    if settings.record_paths:
        _warn_of_example_flags(settings)
    else:
        cause = "a token store holds no examples; training makes them"
        _warn(settings, settings.for_examples(), cause)
    if settings.output_file:
        _warn(settings, ["num_output_tfrecord"], "--output_file names the files")


def warn_of_unused_in_train(
    settings: TrainSettings, typed: TrainSettings, *, from_records: bool, device: str, ranks: int
) -> None:
    """`typed` holds what the user gave, before anything was inherited."""
    _warn_if_meant_for_albert(settings)
    warn_of_unused(_unused_deepspeed_keys(typed, device, ranks))
    has_shape = settings.init_checkpoint or settings.bert_config_file or settings.model_size
    if settings.do_train and settings.recipe != "fast" and not has_shape:
        logger.warning(
            "no --bert_config_file, --model_size, --init_checkpoint or --model_name is given, so "
            "this trains a small model from random weights"
        )
    if not settings.do_train:
        training = names_in(LengthSettings, OptimizerSettings) | {"early_stop", "train_batch_size"}
        _warn(typed, training, "nothing is trained without --do_train")
    if not settings.evaluates:
        _warn(
            typed,
            ["eval_files", "eval_tfrecord_dir", "eval_batch_size", "max_eval_steps"],
            "they are for --do_eval",
        )
    _warn(typed, TFRECORD_OUTPUTS, "`forerun prepare` writes TFRecords")
    if from_records:
        cause = "the TFRecords hold finished examples, whose shapes are used"
        _warn(typed, names_in(ExampleSettings, MaskSettings) | {"max_seq_length"}, cause)
        if settings.train_tfrecord_dir:
            _warn(typed, ["input_files"], "training is on --train_tfrecord_dir")
    elif settings.do_train:
        _warn_of_example_flags(settings)
    if not settings.use_tpu:
        _warn(typed, names_in(TpuSettings) - {"use_tpu"}, "they are for --use_tpu")
    else:
        cause = "PyTorch/XLA uses the machine that it runs on, so they are not needed"
        _warn(typed, [*TPU_ADDRESS, "device"], cause)
    warn_of_unused_exchange_flags(settings, typed, ranks)
    warn_of_unused_run_flags(settings, typed, device)
    if settings.do_train and not (settings.text_files or settings.eval_files):
        _warn(typed, names_in(ReadingSettings), "no text is read")
    if settings.lr_schedule != "trapezoid":
        _warn(typed, ["decay_share"], "it is for the trapezoid schedule")
    if settings.lr_schedule != "polynomial":
        _warn(typed, ["poly_power", "start_warmup_step"], "they are for the polynomial schedule")
    block = settings.scheduler_block
    if settings.lr_schedule != "deepspeed":
        _warn(typed, ["deepspeed_scheduler"], "--lr_schedule names another")
    elif block and block.type == "OneCycle":
        _warn(typed, ["num_warmup_steps"], "OneCycle rises for cycle_first_step_size")
    if settings.num_workers:
        _warn(typed, ["num_workers"], "one thread makes batches faster than they are used")


def warn_of_unused_exchange_flags(settings: ExchangeSettings, typed: Settings, ranks: int) -> None:
    if ranks == 1:
        _warn(typed, names_in(ExchangeSettings), "there is only one rank")
    elif settings.sharding == "fsdp":
        _warn(typed, ["bucket_megabytes"], "FSDP sends each layer's gradients as one")


def warn_of_unused_run_flags(settings: RunSettings, typed: Settings, device: str) -> None:
    if settings.save_checkpoints_per_epoch:
        _warn(typed, ["save_checkpoints_steps"], "checkpoints are saved after each epoch")
    if not settings.early_stop:
        _warn(typed, ["max_steps_without_increase", "throttle_secs"], "they are for --early_stop")
    if device != "cuda":
        _warn(typed, ["device_ids", "deterministic"], f"they are for GPUs, and this is {device}")


def warn_of_unused_in_schedule(settings: ScheduleSettings) -> None:
    warn_of_unused(settings.unused_deepspeed_keys)
    _warn(settings, settings.ignored(), "`forerun train` uses them")


def _unused_deepspeed_keys(settings: TrainSettings, device: str, ranks: int) -> list[str]:
    keys, from_file = settings.unused_deepspeed_keys, settings.from_deepspeed
    idle = {"num_workers"} if settings.num_workers else set()
    if ranks == 1:
        idle |= {name for name in names_in(ExchangeSettings) if from_file.get(name) != "none"}
    elif settings.sharding == "fsdp":
        idle.add("bucket_megabytes")
    if device == "cuda" and settings.efficiency.data_efficiency.data_sampling.pin_memory:
        keys = [key for key in keys if not key.endswith(".pin_memory")]
    if device == "cpu" and from_file.get("precision") == "fp16":
        logger.warning("the config asks for fp16, which is slow on most CPUs; see --precision")
    return keys + [settings.deepspeed.settings[name].key for name in from_file if name in idle]


def _warn_if_meant_for_albert(settings: BertSettings) -> None:
    flags = sorted(_ALBERT_BUT_NOT_GOOGLE & settings.given.keys())
    if settings.recipe == "google" and "recipe" not in settings.given and flags:
        logger.warning(
            "--input_file selects Google's defaults, but Google's scripts have no --%s; "
            "for ALBERT's defaults add --recipe albert",
            flags[0],
        )


def _warn_of_example_flags(settings: BertSettings) -> None:
    if not settings.has_pairs:
        _warn(settings, ["short_seq_prob"], "only pairs have a target length")
    if settings.ngram == 1:
        _warn(settings, ["favor_shorter_ngram"], "--ngram is 1")
    needed = round(settings.max_seq_length * settings.masked_lm_prob)
    cap = settings.max_predictions_per_seq
    if cap is not None and cap < needed:
        logger.warning(
            "--max_predictions_per_seq %d masks only %.1f%% of a full example, not the %g%% of "
            "--masked_lm_prob; that needs a cap of %d",
            cap,
            100 * cap / settings.max_seq_length,
            100 * settings.masked_lm_prob,
            needed,
        )


def _warn(settings: Settings, names: Iterable[str], cause: str) -> None:
    if flags := [f"--{name}" for name in sorted(names) if name in settings.given]:
        logger.warning("no effect here: %s (%s).", ", ".join(flags), cause)
