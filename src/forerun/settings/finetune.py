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


@dataclass(frozen=True, kw_only=True)
class LabelSettings(Settings):
    """Labelled text."""

    train_file: Path = setting(
        REQUIRED,
        "sentences or pairs in TSV, CSV or JSONL",
        common=True,
        aliases=("train_files",),
        resume="content",
        inherit="path",
        per_node=True,
    )
    eval_file: Path = setting(
        REQUIRED,
        "the same, to evaluate on",
        common=True,
        aliases=("eval_files",),
        resume="content",
        inherit="path",
        per_node=True,
    )
    text_columns: tuple[str, ...] = setting(
        (), "one, or two for pairs; by default as in GLUE", aliases=("text_column",)
    )
    label_column: str | None = setting(None, "by default label, or as in GLUE")
    problem: Literal["auto", "classification", "regression"] = setting(
        "auto", "regression if the labels are numbers and not all whole", inherit="locked"
    )

    def validate(self) -> None:
        super().validate()
        if len(self.text_columns) > 2:
            raise UserError("--text_columns: give one column, or two for pairs")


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
        "longer examples are cut, the longer text first; by default 128",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
    )
    max_epochs: float | None = setting(
        None, "a limit in epochs; by default 3", above=0, at_most=1e6
    )
    max_minutes: float | None = setting(
        None, "a time limit too; the learning rate decays by then", above=0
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
        None, "AdamW's peak; by default from the model's width, 3e-5 at 768", above=0
    )
    weight_decay: float = setting(0.01, "decoupled decay of the matrices", at_least=0)
    dropout: float = setting(0.1, "in the encoder and before the output", at_least=0, below=1)
    random_weights: bool = setting(
        False,
        "keep only the model's shape and vocabulary, to see what pre-training is worth",
        inherit="locked",
    )
    precision: Precision = runtime_setting("auto", "chosen as for `train`")
    compile: bool = setting(False, "use torch.compile", resume="warn")

    def recipe_defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """With `--resume_from`, the parent run supplies what is otherwise required."""
        supplied = ("model", "train_file", "eval_file") if given.get("resume_from") else ()
        return dict.fromkeys(supplied)
