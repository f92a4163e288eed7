"""A run's record, and whether a command is the same run going on."""

import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from forerun.distributed.context import ParallelContext
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.base import declarations
from forerun.settings.blocks import leaves
from forerun.settings.cluster import ClusterSettings
from forerun.settings.commands import TrainSettings
from forerun.settings.corpus import ReadingSettings
from forerun.settings.efficiency import FUNCTIONS, EfficiencySettings
from forerun.settings.training import ExchangeSettings, TpuSettings
from forerun.tasks.mlm.choices import Choices, chooses_to_compile
from forerun.tasks.mlm.inputs import Inputs
from forerun.training import hardware
from forerun.training import manifest as records
from forerun.training.manifest import shown
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

# These leave the weights as they would have been.
_FREE = {
    *("prefetch", "do_train", "do_eval", "cache_dir"),
    *("prepare_workers", "num_workers", "gradient_checkpointing", "device", "device_ids"),
    *("output_tfrecord_dir", "num_output_tfrecord", "output_file", *declarations(TpuSettings)),
    *("gradient_accumulation_steps", *declarations(ClusterSettings)),
}
# These change only the rounding and dropout's draws, and may have to on another cluster.
_HOW_IT_IS_SPLIT = {"micro_batch_size", "compile", *declarations(ExchangeSettings)}
_FREE_WITHOUT_EARLY_STOPPING = {"eval_batch_size", "max_eval_steps"}
# These may move; it is what they hold that is compared.
_SMALL_FILES = ("vocab_file", "bert_config_file", "stop_words_file")
_BY_CONTENT = {
    *("input_files", "input_file", "train_tfrecord_dir", "data_dir"),
    *("eval_files", "eval_tfrecord_dir", *_SMALL_FILES),
    *declarations(EfficiencySettings),
}
FREE_KEYS = (
    "index_to_sample_path",
    "index_to_metric_path",
    "verbose",
    "model_mask_name",
    "model_type",
    "hidden_state_order",
)


def record_to_keep(
    run: RunFolder, settings: TrainSettings, inputs: Inputs
) -> dict[str, Any] | None:
    """The record of the run to go on with. One that saved nothing may be started differently."""
    record = records.read_record(run, "train")
    goes_on = record and records.goes_on(run, _differences(record, settings, inputs))
    return record if goes_on else None


def _not_compared(settings: TrainSettings) -> set[str]:
    free = _FREE | _HOW_IT_IS_SPLIT | _BY_CONTENT | records.free_run_settings(settings)
    return free if settings.early_stop else free | _FREE_WITHOUT_EARLY_STOPPING


def make_record(
    settings: TrainSettings,
    choices: Choices,
    config: EncoderConfig,
    inputs: Inputs,
    identity: Mapping[str, Any],
    context: ParallelContext,
) -> dict[str, Any]:
    values, chosen = as_recorded(settings), asdict(choices)
    if not (settings.init_checkpoint or settings.bert_config_file):
        values |= {"model_size": config.size, "architecture": config.model_type}
    record_paths, asked = inputs.training.record_paths, _asked_for(settings)
    return {
        "command": "train",
        "settings": values | {name: chosen[name] for name in chosen.keys() & values.keys() - asked},
        "given": sorted(asked),
        "choices": chosen,
        "model": asdict(config),
        "data": {
            **identity,
            "files": _digests(settings, inputs),
            # Where a run that branches from this one finds them, whatever its working folder.
            "paths": {
                "data_dir": None
                if record_paths
                else _within(inputs.training.folder, settings.output_dir),
                "input_files": [path.resolve() for path in record_paths],
                "eval_files": [path.resolve() for path in inputs.evaluation.paths],
                "stop_words_file": settings.stop_words_file and settings.stop_words_file.resolve(),
            },
        },
        **records.circumstances(settings, context),
    }


def _differences(record: Mapping[str, Any], settings: TrainSettings, inputs: Inputs) -> list[str]:
    """Whatever would make this command's result differ from that of the recorded run."""
    asked, free = _asked_for(settings), _not_compared(settings)
    found = records.changed_flags(record, as_recorded(settings), asked, free)
    found += _changed_techniques(record["settings"], settings)
    for name, now in _digests(settings, inputs).items():
        then = record["data"]["files"].get(name, {})
        excused = {
            "input_files": False,
            "eval_files": bool(inputs.training.record_paths) and not settings.early_stop,
            "stop_words_file": False,
        }.get(name, not now)  # the checkpoints have their own config and vocabulary
        if not excused:
            found += records.changed_files(name, then, now)
    return found


def _changed_techniques(recorded: Mapping[str, Any], settings: TrainSettings) -> list[str]:
    blocks = settings.efficiency.blocks()
    then, now = (
        dict(leaves({name: each[name] for name in blocks if each.get(name)}))
        for each in (recorded, blocks)
    )
    changes = [
        f"{path} was {shown(then.get(path))} and is now {shown(now.get(path))}"
        for path in then | now
        if then.get(path) != now.get(path) and not path.endswith(FREE_KEYS)
    ]
    return changes[:3] + ([f"and {len(changes) - 3} more such keys"] if changes[3:] else [])


def with_recorded_defaults(record: Mapping[str, Any], settings: TrainSettings) -> TrainSettings:
    free = _not_compared(settings)
    return records.with_recorded_defaults(record, settings, as_recorded(settings), free)


def with_recorded_reading(run: RunFolder, settings: TrainSettings, inputs: Inputs) -> TrainSettings:
    """For scoring a run on the text that it held out, which must leave its token store alone."""
    record = records.read_record(run, "train")
    if not record or inputs.evaluation.paths or not inputs.training.sources:
        return settings
    now, then = inputs.training.digests(), record["data"]["files"]["input_files"]
    if changes := records.changed_files("input_files", then, now):
        cause = f"was trained on other text ({changes[0]}); give the text to score as --eval_files"
        raise UserError(cause, run.path)
    reading = declarations(ReadingSettings).keys() - {"prepare_workers"}
    return settings.replace(**{name: record["settings"][name] for name in reading})


def recorded_choices(
    record: Mapping[str, Any], settings: TrainSettings, context: ParallelContext
) -> Choices:
    choices, device = Choices(**record["choices"]), context.device
    if settings.use_tpu and choices.sampled_words:
        cause = "this run samples the words that it predicts, which a TPU cannot"
        raise UserError(f"{cause}; go on with --resume_from", settings.output_dir)
    compiles = choices.compile and record["device"] == device.type
    now: dict[str, Any] = {
        "micro_batch_size": _micro_batch_size(choices, settings, context.nranks),
        "compile": chooses_to_compile(settings, device, is_worth_it=compiles),
    }
    choices, split = Choices(**asdict(choices) | now), as_recorded(settings) | now
    then_and_now = {
        "the device": (record["device"], device.type),
        "the number of ranks": (record["ranks"], context.nranks),
        "the number of threads": (record["threads"], torch.get_num_threads()),
        "torch": (record["versions"]["torch"], version("torch")),
        **{
            f"--{name}": (record["settings"][name], split[name])
            for name in sorted(_HOW_IT_IS_SPLIT)
        },
    }
    if changes := [f"{what} was {a} and is {b}" for what, (a, b) in then_and_now.items() if a != b]:
        logger.warning(
            "%s, so this takes the batches of an unbroken run but will not repeat it to the bit",
            "; ".join(changes),
        )
    if record["device"] == device.type:
        return choices
    precision = hardware.choose_precision(settings.precision, device)
    return replace(choices, precision=precision)


def _micro_batch_size(choices: Choices, settings: TrainSettings, ranks: int) -> int:
    """The batch stays as it was, even where these ranks would have made it another."""
    rows, micro_batch = choices.global_batch_size, settings.micro_batch_size
    if not (accumulation := settings.gradient_accumulation_steps):
        return micro_batch or choices.micro_batch_size
    if micro_batch and micro_batch * accumulation * ranks != rows:
        logger.warning("the batch size stays %d, so the accumulation is not %d", rows, accumulation)
    return micro_batch or -(-rows // (accumulation * ranks))


def _within(path: Path, run: Path) -> Path:
    """Relative to the run if it is inside, so that the run can be moved."""
    path, run = path.resolve(), run.resolve()
    return path.relative_to(run) if path.is_relative_to(run) else path


def _asked_for(settings: TrainSettings) -> set[str]:
    return {name for name, value in settings.asked_for.items() if value not in (None, "auto")}


def _digests(settings: TrainSettings, inputs: Inputs) -> dict[str, dict[str, str]]:
    evaluation = inputs.evaluation.digests() if inputs.evaluation.paths else {}
    data = {"input_files": inputs.training.digests(), "eval_files": evaluation}
    return data | {name: small_file_digest(name, settings) for name in _SMALL_FILES}


def small_file_digest(name: str, settings: TrainSettings) -> dict[str, str]:
    value = getattr(settings, name)
    if value is None:
        return {}
    path = Path(value).expanduser()
    if path.is_file():
        return {str(value): file_digest(path)}
    return {} if path.suffix in (".txt", ".json") else {str(value): str(value)}


def as_recorded(settings: TrainSettings) -> dict[str, Any]:
    values = records.plain_values(settings)
    values |= settings.efficiency.blocks()
    values |= {name: sorted(getattr(settings, name) or ()) or None for name in FUNCTIONS}
    if settings.init_checkpoint:
        name = str(Path(settings.init_checkpoint))  # without a last slash
        cached = settings.cache_dir and re.search(r"models--([^/]+)/snapshots/\w+$", name)
        values["init_checkpoint"] = cached[1].replace("--", "/") if cached else name
    return values
