"""The settings of `finetune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, setting
from forerun.settings.batching import MAX_SEQ_LENGTH
from forerun.settings.cluster import ClusterSettings
from forerun.settings.training import DeviceSettings, RunSettings


@dataclass(frozen=True, kw_only=True)
class LabelSettings(Settings):
    """Labelled text."""

    train_file: Path = setting(
        REQUIRED, "sentences or pairs in TSV, CSV or JSONL", common=True, aliases=("train_files",)
    )
    eval_file: Path = setting(
        REQUIRED, "the same, to evaluate on", common=True, aliases=("eval_files",)
    )
    text_columns: tuple[str, ...] = setting(
        (), "one, or two for pairs; by default as in GLUE", aliases=("text_column",)
    )
    label_column: str | None = setting(None, "by default label, or as in GLUE")
    problem: Literal["auto", "classification", "regression"] = setting(
        "auto", "regression if the labels are numbers and not all whole"
    )

    def validate(self) -> None:
        super().validate()
        if len(self.text_columns) > 2:
            raise UserError("--text_columns: give one column, or two for pairs")


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(LabelSettings, RunSettings, DeviceSettings, ClusterSettings):
    """Fine-tuning."""

    can_branch = False

    model: str = setting(
        REQUIRED, "a run, a checkpoint, a model's folder or a name on the hub", positional=True
    )
    vocab_file: str | None = setting(
        None, "a vocabulary, for a model that has none beside it", aliases=("tokenizer",)
    )
    bert_config_file: Path | None = setting(None, "a config, for a model that has none beside it")
    do_lower_case: bool | None = setting(None, "by default as the vocabulary needs")
    max_seq_length: int = setting(
        128, "longer examples are cut, the longer text first", at_least=5, at_most=MAX_SEQ_LENGTH
    )
    max_epochs: float = setting(3.0, "passes over the examples", above=0, at_most=1e6)
    global_batch_size: int = setting(
        32, "examples in a step, on all ranks together", at_least=1, aliases=("train_batch_size",)
    )
    learning_rate: float | None = setting(
        None, "AdamW's peak rate; by default from the model's width, 3e-5 at 768", above=0
    )
    dropout: float = setting(0.1, "in the encoder and before the output", at_least=0, below=1)
    random_weights: bool = setting(
        False, "keep only the model's shape and vocabulary, to see what pre-training is worth"
    )

    def validate(self) -> None:
        super().validate()
        if self.resume_from:
            raise UserError("--resume_from is not for `finetune`; give that run as the model")
