"""`--resume_from`: a new run that goes on from another's checkpoint with other settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.commands.resuming import FREE_KEYS, as_recorded, small_file_digest
from forerun.files.errors import UserError
from forerun.settings.base import declarations
from forerun.settings.batching import ExampleSettings
from forerun.settings.blocks import apply_overrides, leaves
from forerun.settings.cluster import ClusterSettings
from forerun.settings.commands import TrainSettings
from forerun.settings.deepspeed import BLOCKS
from forerun.settings.efficiency import FUNCTIONS
from forerun.settings.training import TpuSettings, WatchSettings
from forerun.training.manifest import LIMITS, cannot_change, find_parent, without_overridden
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

_BATCH_SIZES = {"global_batch_size", "train_batch_size"}
_TRAINING_DATA = {"input_files", "input_file", "data_dir", "train_tfrecord_dir"}
_EVALUATION_DATA = {"eval_files", "eval_tfrecord_dir"}

_WHERE_IT_RUNS = {
    *("device", "device_ids", "nrings"),
    *declarations(ClusterSettings),
    *declarations(TpuSettings),
    *declarations(WatchSettings),
}
_ORDER = {"seed", "max_seq_length", *declarations(ExampleSettings)}
_FIXED_BY_THE_WEIGHTS = {
    *(
        "init_checkpoint",
        "model_name",
        "model_size",
        "architecture",
        "bert_config_file",
        "vocab_file",
        "vocab_size",
    ),
    *("do_lower_case", "neighbour_start", "context_start", "unigram_bias"),
}


@dataclass(frozen=True)
class Parent:
    """The run that `--resume_from` names."""

    checkpoint: Path
    run: RunFolder
    record: dict[str, Any]

    @classmethod
    def find(cls, path: Path, child: RunFolder) -> "Parent":
        return cls(*find_parent(path, child, "train"))

    def bequeath(self, settings: TrainSettings) -> TrainSettings:
        """The parent's settings, under those that are given now."""
        old, given = self.record["settings"], settings.given
        for name in _FIXED_BY_THE_WEIGHTS & given.keys():
            if as_recorded(settings)[name] != old[name] and not self._same_file(name, settings):
                raise cannot_change(name, self.record)
        names = {*self.record["given"], "recipe"}
        names |= set() if LIMITS & given.keys() else {"learning_rate"}  # it suits one length
        names |= set() if old["train_batch_size"] else {"global_batch_size"}
        names -= {"output_dir", "resume_from", "stop_after_step", "do_train", "do_eval"}
        names -= {*_WHERE_IT_RUNS, *_replaced_by(settings), "gradient_accumulation_steps"}
        names -= set(FUNCTIONS)  # a run's folder must not be able to name code to run
        inherited = {name: old[name] for name in names - _TRAINING_DATA - _EVALUATION_DATA}
        inherited |= {name: path for name, path in self.record["data"]["paths"].items() if path}
        if "data_dir" in inherited:
            inherited["data_dir"] = self.run.path / inherited["data_dir"]
        groups = LIMITS, _BATCH_SIZES, _TRAINING_DATA, _EVALUATION_DATA
        inherited = without_overridden(inherited, given, *groups)
        if settings.asked_for.get("optimizer", old["optimizer"]) != old["optimizer"]:
            inherited.pop("learning_rate", None)
        return TrainSettings.from_mapping(apply_overrides(inherited, given))

    def branch(
        self, state: TrainingState, settings: TrainSettings, data: Mapping[str, Any]
    ) -> TrainingState:
        """The cursor means nothing among other examples, so with those a new epoch begins."""
        old, then, now = self.record["settings"], self.record["data"], as_recorded(settings)
        cursor = replace(state.cursor, step=state.step)
        if then["store"] != data["store"]:
            folder = then["paths"]["data_dir"]
            if folder and settings.data_dir == self.run.path / folder and not settings.text_files:
                cause = "no longer holds the text of the run to go on from; give --input_files"
                raise UserError(cause, settings.data_dir)
            cursor = cursor.at_epoch(0)
        elif then["holds_out"] != data["holds_out"] or _order(old) != _order(now):
            cursor = cursor.at_epoch(cursor.epoch + 1)
        return replace(
            state, cursor=cursor, skipped_steps=[], best_step=0, best_metrics={}, setbacks=0
        )

    def has_same_optimizer(self, settings: TrainSettings) -> bool:
        return bool(self.record["settings"]["optimizer"] == settings.optimizer)

    def warmup_from(self, step: int) -> int:
        """Where the parent's rate had fallen to nothing, the new run's has to rise again."""
        choices = self.record["choices"]
        fits = self.run.read_fits()
        total = fits[-1].total if fits else choices["expected_steps"]
        return step if step >= total else int(choices["warmup_from"])

    def _same_file(self, name: str, settings: TrainSettings) -> bool:
        then = self.record["data"]["files"].get(name, {})
        return bool(then) and list(then.values()) == list(
            small_file_digest(name, settings).values()
        )


def _replaced_by(settings: TrainSettings) -> set[str]:
    """What a new DeepSpeed config, or a new way to give the batch size, takes the place of."""
    names = {*settings.from_deepspeed, *(BLOCKS if settings.deepspeed_config else ())}
    if settings.gradient_accumulation_steps:
        names.add("micro_batch_size")
    if "global_batch_size" in names or settings.batch_size_is_a_product:
        names |= _BATCH_SIZES
    return names


def _order(recorded: Mapping[str, Any]) -> list[object]:
    """All that the examples and their order depend on."""
    block = recorded.get("data_efficiency") or {}
    keys = leaves(block.get("data_sampling") or {})
    sampling = {path: value for path, value in keys if not path.endswith(FREE_KEYS)} or None
    return [*(recorded[name] for name in _ORDER), sampling, sampling and block["seed"]]
