"""What is particular to resuming or branching a pre-training run: its corpus, its vocabulary and
its DeepSpeed blocks. The plain flags are handled by `Manifest`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.data.batching.sampling import Cursor
from forerun.files.errors import UserError
from forerun.files.texts import is_temporary
from forerun.settings.base import names_in
from forerun.settings.batching import ExampleSettings
from forerun.settings.blocks import leaves
from forerun.settings.commands import TrainSettings
from forerun.settings.deepspeed import BLOCKS
from forerun.tasks.mlm.dataset import TrainingData
from forerun.tasks.mlm.inputs import Input, Inputs
from forerun.training.job import RunRequest
from forerun.training.manifest import (
    Digests,
    Manifest,
    Parent,
    describe_change,
    file_or_name_digest,
)
from forerun.training.run_folder import RunFolder

# These keys of a DeepSpeed block name files or change nothing, so they may differ on a resume.
_FREE_KEYS = (
    "index_to_sample_path",
    "index_to_metric_path",
    "verbose",
    "model_mask_name",
    "model_type",
    "hidden_state_order",
)
_MAX_KEYS_LISTED = 3


def inherit(settings: TrainSettings, parent: Parent) -> TrainSettings:
    recorded, paths = parent.manifest.settings, parent.manifest.data["paths"]
    also = {"recipe": recorded["recipe"]} | {flag: path for flag, path in paths.items() if path}
    if "data_dir" in also:
        also["data_dir"] = parent.run.path / also["data_dir"]
    if weights := parent.manifest.data.get("weights"):
        also["input_weights"] = weights  # They may have come from a prepared mixture.
    if not recorded["train_batch_size"]:
        also["global_batch_size"] = recorded["global_batch_size"]
    if not settings.gives("limit"):  # An automatic learning rate suits one length of run.
        also["learning_rate"] = recorded["learning_rate"]

    # A new DeepSpeed config, or a new way to give the batch size, replaces what the parent had.
    without = {*settings.from_deepspeed, *(BLOCKS if settings.deepspeed_config else ())}
    if {"decay_share", "poly_power", "start_warmup_step"} & settings.given.keys():
        if recorded["lr_schedule"] in ("constant", "deepspeed"):
            without |= {"lr_schedule", "deepspeed_scheduler"}
    elif "deepspeed_scheduler" in settings.given:
        without.add("deepspeed_scheduler")  # The keys of two types must not be merged.
    if settings.gives("training_data"):
        without.add("input_weights")
    if settings.gradient_accumulation_steps:
        without.add("micro_batch_size")
    if "global_batch_size" in without or settings.batch_size_is_a_product:
        without |= {"global_batch_size", "train_batch_size"}
    if settings.asked_for.get("optimizer", recorded["optimizer"]) != recorded["optimizer"]:
        without.add("learning_rate")
    return parent.manifest.inherit(settings, also, without)


def with_schedule_as_begun(settings: TrainSettings, run: RunFolder) -> TrainSettings:
    """The first release followed neither a DeepSpeed config's scheduler nor its optimizer's
    defaults, and a run that it began goes on without them."""
    recorded, config = (run.read_manifest() or {}).get("settings"), settings.deepspeed
    has_saved = run.newest_checkpoint() or run.model.exists()
    if not (recorded and has_saved) or "deepspeed_scheduler" in recorded:
        return settings
    names = {*config.optimizer_defaults, *config.schedule} & settings.from_deepspeed.keys()
    values = {name: recorded.get(name) for name in names}
    values |= {name: config.settings[name].value for name in names & config.settings.keys()}
    return settings.replace(**values) if values else settings


def recorded_data(request: RunRequest[TrainSettings]) -> Mapping[str, Any]:
    """Return what the run that this command goes on from has recorded of its data."""
    manifest = request.parent.manifest if request.parent else request.manifest
    return manifest.data if manifest else {}


def recorded_inputs(data: TrainingData) -> dict[str, Any]:
    """Describe a mixture's inputs, for the manifest and the summary."""
    return {"inputs": [each._asdict() for each in data.inputs]} if data.inputs else {}


def fingerprint(settings: TrainSettings, inputs: Inputs) -> dict[str, Digests]:
    return {
        "input_files": inputs.training.digests(),
        "eval_files": inputs.evaluation.digests() if inputs.evaluation.paths else {},
        "vocab_file": file_or_name_digest(settings.vocab_file),
        "add_tokens": file_or_name_digest(settings.add_tokens),
        "bert_config_file": file_or_name_digest(settings.bert_config_file),
        "stop_words_file": file_or_name_digest(settings.stop_words_file),
    }


def resolved_paths(settings: TrainSettings, inputs: Inputs) -> dict[str, Any]:
    """Say where a branch finds the data, whatever its working folder. A token store inside the
    run is named relative to it, so that the run can be moved."""
    run, store = settings.output_dir.resolve(), inputs.training.folder.resolve()
    store = store.relative_to(run) if store.is_relative_to(run) else store
    return {
        "data_dir": None if inputs.training.record_paths else store,
        "input_files": [path.resolve() for path in inputs.training.record_paths],
        "eval_files": [path.resolve() for path in _lasting_paths(inputs.evaluation)],
        "stop_words_file": settings.stop_words_file and settings.stop_words_file.resolve(),
    }


def _lasting_paths(source: Input) -> Sequence[Path]:
    """Text that was given in memory outlasts the program only as its token store."""
    if not any(map(is_temporary, source.paths)):
        return source.paths
    return source.mixture.components[0].stores if source.mixture else [source.folder]


def changed_inputs(manifest: Manifest, settings: TrainSettings, inputs: Inputs) -> list[str]:
    digests = fingerprint(settings, inputs)
    for flag in ("vocab_file", "add_tokens", "bert_config_file"):
        if not digests[flag]:
            del digests[flag]  # The checkpoints have their own vocabulary and config.
    if inputs.training.record_paths and not settings.early_stop:
        del digests["eval_files"]  # Nothing is held out of TFRecords, so no weight depends on it.

    blocks = settings.efficiency.blocks()
    recorded = _keys_that_matter({name: manifest.settings.get(name) for name in blocks})
    current = _keys_that_matter(blocks)
    changes = [
        describe_change(key, recorded.get(key), current.get(key))
        for key in recorded | current
        if recorded.get(key) != current.get(key)
    ]
    if len(changes) > _MAX_KEYS_LISTED:
        changes[_MAX_KEYS_LISTED:] = [f"and {len(changes) - _MAX_KEYS_LISTED} more such keys"]
    return changes + manifest.changed_files(digests)


def changed_examples(manifest: Manifest, identity: Mapping[str, Any], store: Path) -> list[str]:
    """Describe the changes that show only once the corpus is prepared and ranked by difficulty."""
    recorded = manifest.data
    if any(recorded[key] != identity[key] for key in ("store", "holds_out")):
        return [f"the token store {store} holds other text"]
    if (old := recorded.get("weights")) != (new := identity.get("weights")):
        return [describe_change(f"--input_weights, as {store} records it,", old, new)]
    return [
        f"{what} has changed"
        for what, digest in identity["difficulties"].items()
        if digest != recorded["difficulties"].get(what)
    ]


def branch_cursor(
    cursor: Cursor, step: int, parent: Parent, settings: TrainSettings, identity: Mapping[str, Any]
) -> Cursor:
    """The parent's cursor means nothing among other examples, so with those an epoch begins."""
    recorded, cursor = parent.manifest.data, replace(cursor, step=step)
    if recorded["store"] != identity["store"]:
        folder = recorded["paths"]["data_dir"]
        if folder and settings.data_dir == parent.run.path / folder and not settings.text_files:
            cause = "no longer holds the text of the run to go on from; give --input_files"
            raise UserError(cause, settings.data_dir)
        return cursor.at_epoch(0)
    has_same_order = _order(parent.manifest.settings) == _order(settings.recorded_values())
    if (
        all(recorded.get(key) == identity.get(key) for key in ("holds_out", "weights"))
        and has_same_order
    ):
        return cursor
    return cursor.at_epoch(cursor.epoch + 1)


def _order(values: Mapping[str, Any]) -> list[object]:
    """List the values that the examples and their order depend on."""
    flags = ["seed", "max_seq_length", *sorted(names_in(ExampleSettings))]
    block = values.get("data_efficiency") or {}
    sampling = _keys_that_matter({"sampling": block.get("data_sampling")})
    return [*(values[name] for name in flags), sampling, sampling and block["seed"]]


def _keys_that_matter(blocks: Mapping[str, Any]) -> dict[str, Any]:
    keys = leaves({name: block for name, block in blocks.items() if block})
    return {key: value for key, value in keys if not key.endswith(_FREE_KEYS)}
