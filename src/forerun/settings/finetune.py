"""The settings of `finetune`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, runtime_setting, setting
from forerun.settings.batching import MAX_SEQ_LENGTH
from forerun.settings.cluster import ClusterSettings
from forerun.settings.training import (
    DeviceSettings,
    ExchangeSettings,
    Precision,
    RunSettings,
    SpeedSettings,
)

ProblemName = Literal[
    "auto", "classification", "regression", "multilabel", "tagging", "qa", "embedding"
]


@dataclass(frozen=True, kw_only=True)
class ColumnFlags(Settings):
    """Columns."""

    text_columns: tuple[str, ...] = setting(
        (),
        "one, or two for pairs, by name or by number from 1; by default by the usual names",
        aliases=("text_column",),
    )
    label_column: str | None = setting(
        None, "the labels, tags or answers, or several columns of 0 and 1 with commas between"
    )
    ignore_labels: tuple[str, ...] | None = setting(
        None, "labels that stand for none, or `none`; by default -1 and -, unless they are classes"
    )

    def validate(self) -> None:
        super().validate()
        if len(self.text_columns) > 2 and getattr(self, "problem", None) != "embedding":
            cause = "give one column, or two for pairs; more are for --problem embedding"
            raise UserError(f"--text_columns: {cause}")


@dataclass(frozen=True, kw_only=True)
class LabelSettings(ColumnFlags):
    """Labelled text."""

    train_file: Path = setting(
        REQUIRED,
        "a table, JSONL, Parquet, Arrow, CoNLL or SQuAD's JSON; for embeddings, text or a folder",
        common=True,
        aliases=("train_files",),
        resume="content",
        inherit="path",
        per_node=True,
    )
    eval_file: Path | None = setting(
        None,
        "the same, to evaluate on; by default a tenth of the examples is held out",
        common=True,
        aliases=("eval_files",),
        resume="content",
        inherit="path",
        per_node=True,
    )
    problem: ProblemName = setting(
        "auto", "by default as the training file and its labels show", inherit="locked"
    )


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(
    LabelSettings, RunSettings, DeviceSettings, SpeedSettings, ExchangeSettings, ClusterSettings
):
    """Fine-tuning."""

    model: str = setting(
        REQUIRED,
        "a run, a checkpoint, a model's folder or a name on the hub",
        positional=True,
        resume="content",
        inherit="locked",
        per_node=True,
    )
    vocab_file: str | None = setting(
        None,
        "a vocabulary, for a model that has none beside it",
        aliases=("tokenizer",),
        resume="content",
        inherit="locked",
        per_node=True,
    )
    bert_config_file: Path | None = setting(
        None, "a config, for a model that has none beside it", inherit="locked", per_node=True
    )
    do_lower_case: bool | None = setting(
        None, "by default as the vocabulary needs", inherit="locked"
    )
    max_seq_length: int | None = setting(
        None,
        "longer examples are cut or windowed; by default 128 to 512, to hold 99% of them",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
    )
    max_epochs: float | None = setting(
        None,
        "a limit in epochs; by default 3, or up to 20 for a small set",
        above=0,
        at_most=1e6,
    )
    max_minutes: float | None = setting(
        None, "a limit on the command's wall time too; the learning rate decays by then", above=0
    )
    global_batch_size: int | None = setting(
        None,
        "examples in a step, on all ranks together; by default 32",
        at_least=1,
        aliases=("train_batch_size",),
    )
    micro_batch_size: int | None = setting(
        None, "examples in one forward pass; by default as many as fit", at_least=1, resume="warn"
    )
    learning_rate: float | None = setting(
        None, "AdamW's peak; by default from the model's width and depth", above=0
    )
    weight_decay: float = setting(0.01, "decoupled decay of the matrices", at_least=0)
    dropout: float = setting(
        0.1,
        "in the encoder and before the output; 0 by default for some problems and models",
        at_least=0,
        below=1,
    )
    random_weights: bool = setting(
        False,
        "keep only the model's shape and vocabulary, to see what pre-training is worth",
        inherit="locked",
    )
    keep_head: bool = setting(
        True, "go on from the model's own head if its labels fit", inherit="locked"
    )
    precision: Precision = runtime_setting("auto", "chosen as for `train`")
    compile: bool = setting(False, "use torch.compile", resume="warn")

    def recipe_defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """With `--resume_from`, the parent run supplies what is otherwise required."""
        supplied = ("model", "train_file") if given.get("resume_from") else ()
        return dict.fromkeys(supplied)


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ColumnFlags, DeviceSettings):
    """Predicting."""

    model: str = setting(
        REQUIRED, "a run of `finetune`, a model's folder or a name on the hub", positional=True
    )
    input_files: tuple[str, ...] = setting(
        (),
        "files as for `finetune`, or with a text on each line; labels give the metrics",
        common=True,
        aliases=("input_file",),
    )
    output: Path | None = setting(
        None,
        "a file for a record of each input, in JSONL, or in CSV or TSV if it is named so; "
        "by default they are printed",
        common=True,
        aliases=("output_file",),
    )
    overwrite: bool = setting(False, "replace that file if it exists")
    max_seq_length: int | None = setting(
        None,
        "by default as in forerun's training, or else the model's limit",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
    )
    batch_size: int | None = setting(
        None, "sequences in one forward pass; by default as many as fit", at_least=1
    )
    allow_no_answer: bool | None = setting(
        None, "let a question go unanswered; by default if forerun trained the model on such"
    )
    precision: Precision = setting("fp32", "bf16 is faster where the processor has it")
