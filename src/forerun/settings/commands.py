"""The settings of the commands that go from text to a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from forerun.files.errors import UserError
from forerun.settings import recipes
from forerun.settings.base import REQUIRED, Settings, names_in, setting
from forerun.settings.batching import MAX_SEQ_LENGTH, BatchSettings, ExampleSettings, MaskSettings
from forerun.settings.cluster import ClusterSettings
from forerun.settings.corpus import CorpusSettings, ReadingSettings
from forerun.settings.efficiency import EfficiencySettings
from forerun.settings.legacy import OtherScriptSettings, RecordSettings
from forerun.settings.recipes import TFRECORD_OUTPUTS, Recipe
from forerun.settings.training import (
    DeviceSettings,
    EvaluationSettings,
    ExchangeSettings,
    LengthSettings,
    ModelSettings,
    OptimizerSettings,
    RunSettings,
    SpeedSettings,
    TpuSettings,
)


@dataclass(frozen=True, kw_only=True)
class BertSettings(
    CorpusSettings,
    ReadingSettings,
    ExampleSettings,
    MaskSettings,
    BatchSettings,
    ModelSettings,
    LengthSettings,
    OptimizerSettings,
    RunSettings,
    EvaluationSettings,
    DeviceSettings,
    SpeedSettings,
    EfficiencySettings,
    ExchangeSettings,
    ClusterSettings,
    RecordSettings,
    TpuSettings,
    OtherScriptSettings,
):
    """The recipe.

    `prepare` and `train` take the same flags, as the classic scripts do.
    """

    recipe: Recipe = setting(
        "fast", "the set of defaults; a flag that only the old scripts need selects theirs"
    )

    @property
    def text_files(self) -> tuple[str, ...]:
        return self.input_file or self.input_files

    def recipe_defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        from_file = self.read_deepspeed(given)
        return recipes.recipe_defaults({**from_file, **given}) | from_file

    def validate(self) -> None:
        super().validate()
        if self.input_file and self.input_files:
            raise UserError("--input_file and --input_files both name the input; give one")
        if self.lr_schedule == "deepspeed" and not self.scheduler_block:
            raise UserError("--lr_schedule deepspeed needs a --deepspeed_config with a scheduler")
        if self.efficiency.layer_token_schedule and self.lr_schedule in ("constant", "deepspeed"):
            raise UserError("layer_token_lr_schedule needs --lr_schedule trapezoid or polynomial")
        weights, inputs = len(self.input_weights or ()), len(self.text_files)
        if weights and inputs and weights != inputs:
            raise UserError(
                f"--input_weights needs a weight for each of the inputs, but has {weights} for "
                f"{inputs}; a folder or a glob in quotes is one input"
            )


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(BertSettings):
    """Ignored by `prepare`."""

    output_dir: Path = setting(Path(), "the folder of a training run")

    @classmethod
    def for_examples(cls) -> set[str]:
        return (
            names_in(ExampleSettings, MaskSettings) | TFRECORD_OUTPUTS | {"max_seq_length", "seed"}
        )

    @classmethod
    def ignored(cls) -> set[str]:
        reading = {"recipe", "input_file", "model_name", "cache_dir", "spm_model_file"}
        reading.add("input_file_mode")
        reading |= names_in(CorpusSettings, ReadingSettings)
        return names_in(cls) - reading - cls.for_examples()

    @property
    def record_paths(self) -> list[Path]:
        if folder := self.output_tfrecord_dir:
            return [
                folder / f"example_{index}.tfrecord" for index in range(self.num_output_tfrecord)
            ]
        return list(self.output_file)

    def recipe_defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        is_classic = recipes.recipe_of(given) == "classic"
        paths = recipes.classic_paths_for_prepare(given) if is_classic else {}
        return {**super().recipe_defaults(given), **paths}

    def validate(self) -> None:
        super().validate()
        if not self.text_files:
            raise UserError("--input_files is required: the text to prepare")
        if self.input_weights and self.record_paths:
            raise UserError("--input_weights is not for TFRecords, which hold all the text alike")
        if not (self.data_dir or self.record_paths):
            raise UserError("give --data_dir for a token store, or --output_tfrecord_dir")
        is_given = self.vocab_file or self.init_checkpoint or self.takes_teachers_vocabulary
        if not (self.data_dir or is_given):
            raise UserError("give --vocab_file, or a --data_dir to keep a trained vocabulary in")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """What to print."""

    path: Path = setting(REQUIRED, "a token store or a TFRecord file", positional=True)
    limit: int | None = setting(None, "print only this many", at_least=0)
    text: bool = setting(False, "add each document's sentences, decoded from the ids")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(BertSettings):
    """Settings of `train`."""

    @property
    def evaluates(self) -> bool:
        periodically = (
            self.early_stop or self.save_checkpoints_per_epoch or self.given.get("eval_steps")
        )
        return self.do_eval or bool(periodically)

    @property
    def names_data(self) -> bool:
        return any((self.text_files, self.data_dir, self.train_tfrecord_dir, self.resume_from))

    @property
    def needs_data(self) -> bool:
        return self.do_train

    def recorded_values(self) -> dict[str, Any]:
        """A model in `--cache_dir` is recorded by its name on the hub, so the cache may move."""
        values = super().recorded_values()
        for flag in filter(values.get, ("init_checkpoint", "teacher")):
            name = str(Path(values[flag]))  # Path drops a trailing slash.
            cached = self.cache_dir and re.search(r"models--([^/]+)/snapshots/\w+$", name)
            values[flag] = cached[1].replace("--", "/") if cached else name
        return values

    def recipe_defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        is_classic = recipes.recipe_of(given) == "classic"
        paths = recipes.classic_paths_for_train(given) if is_classic else {}
        return {**super().recipe_defaults(given), **paths}

    def validate(self) -> None:
        super().validate()
        if not (self.do_train or self.do_eval):
            raise UserError("at least one of --do_train and --do_eval must be true")
        if self.needs_data and not self.names_data:
            raise UserError("give --input_files, the text to train on, or a prepared --data_dir")
        if self.input_file and self.train_tfrecord_dir:
            raise UserError("--input_file and --train_tfrecord_dir both say what to train on")
        if self.input_weights and self.train_tfrecord_dir:
            raise UserError(
                "--input_weights is for text and token stores, not --train_tfrecord_dir"
            )
        if self.eval_files and self.eval_tfrecord_dir:
            raise UserError("--eval_files and --eval_tfrecord_dir both say what to evaluate on")
        if self.model_size and self.bert_config_file:
            raise UserError("--model_size and --bert_config_file both give the shape; choose one")
        if self.architecture and self.family_of_size not in (None, self.architecture):
            cause = f"--model_size {self.model_size} is not a size of a {self.architecture}"
            raise UserError(f"{cause}; leave out --architecture")
        if self.use_tpu and self.sampled_words:
            raise UserError("--sampled_words is not for a TPU, which predicts the whole vocabulary")
        starts = "neighbour_start", "matching_start", "context_start", "unigram_bias"
        for name in ("model_size", "teacher", *starts):
            if self.init_checkpoint and self.given.get(name):
                raise UserError(f"--{name} is for a new model, but --init_checkpoint gives one")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(DeviceSettings, ReadingSettings):
    """The model."""

    model: str = setting(
        REQUIRED, "a run, a checkpoint, a model's folder or a name on the hub", positional=True
    )
    eval_files: tuple[str, ...] = setting(
        REQUIRED, "the text or TFRecords to score it on", common=True, takes_texts=True
    )
    bert_config_file: Path | None = setting(None, "a config, for a model that has none beside it")
    vocab_file: str | None = setting(
        None, "a vocabulary, for a model that has none beside it", aliases=("tokenizer",)
    )
    do_lower_case: bool | None = setting(None, "by default as the vocabulary needs")
    max_seq_length: int | None = setting(
        None,
        "the longest example; by default the one that forerun trained the model with, or 128",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
    )


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Export."""

    checkpoint: str = setting(
        REQUIRED, "a checkpoint, a run folder or a TF1 checkpoint's prefix", positional=True
    )
    dir: Path = setting(REQUIRED, "the folder to write", positional=True)
    bert_config_file: Path | None = setting(None, "a TF1 checkpoint's config, if not beside it")
    vocab_file: str | None = setting(
        None, "its vocabulary, if not beside it", aliases=("tokenizer",)
    )
    do_lower_case: bool | None = setting(None, "by default as the vocabulary needs")
    format: Literal["hf", "onnx"] = setting(
        "hf", "for transformers, or for onnxruntime and checked there", common=True
    )
    int8: bool = setting(False, "quantize an ONNX model's matrices, to a quarter of their size")
    overwrite: bool = setting(False, "replace the model's files if the folder already has them")

    def validate(self) -> None:
        super().validate()
        if self.int8 and self.format != "onnx":
            raise UserError("--int8 needs --format onnx")


MAX_RUNS = 100


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """The report."""

    runs: tuple[Path, ...] = setting(REQUIRED, "the folders of one or more runs", positional=True)
    output: Path | None = setting(
        None, "the page; by default report.html, in the run's folder or, for several, in this one"
    )
    overwrite: bool = setting(False, "replace that file even if it is not a page of forerun's")

    def validate(self) -> None:
        super().validate()
        if not 1 <= len(self.runs) <= MAX_RUNS:
            raise UserError(f"a report is of 1 to {MAX_RUNS} runs, not {len(self.runs)}")
