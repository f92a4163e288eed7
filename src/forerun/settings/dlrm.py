"""The settings of the commands that go from click logs to a DLRM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, runtime_setting, setting
from forerun.settings.cluster import ClusterSettings
from forerun.settings.training import DeviceSettings, Precision, RunSettings

MAX_TABLE_ROWS = 1 << 32  # as many as there are hashes


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """Click logs."""

    train_files: tuple[str, ...] = setting(
        (),
        "Criteo's TSV, or CSV or Parquet with named columns: files, folders or globs",
        common=True,
        resume="content",
        inherit="path",
    )
    eval_files: tuple[str, ...] = setting(
        (),
        "logs to evaluate on; by default some rows are held out",
        common=True,
        resume="content",
        inherit="path",
        one_of="evaluation_data",
    )
    held_out_share: float = setting(
        0.1,
        "that share of the rows, drawn at random, up to a million",
        at_least=0,
        below=1,
        one_of="evaluation_data",
    )
    data_dir: Path | None = runtime_setting(
        None,
        "where to keep the converted logs, for runs to share; by default in the run's folder",
        per_node=True,
    )


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(Settings):
    """Columns and tables."""

    label_column: str | None = setting(
        None,
        "by default label, click, target or y, or else the one column of 0s and 1s",
        inherit="locked",
    )
    dense_columns: tuple[str, ...] | None = setting(
        None,
        "the numeric features, or None; by default the columns that hold numbers and are no ids",
        inherit="locked",
    )
    categorical_columns: tuple[str, ...] | None = setting(
        None, "the features that get a table each; by default all the others", inherit="locked"
    )
    ignored_columns: tuple[str, ...] = setting((), "columns to leave out", inherit="locked")
    value_separator: str | None = setting(
        "|", "what stands between several values in a cell, or None", inherit="locked"
    )
    max_table_rows: int = setting(
        1_000_000,
        "a table has a row for each value, or past this many is hashed into them",
        at_least=1,
        at_most=MAX_TABLE_ROWS,
        inherit="locked",
    )
    table_rows: tuple[int, ...] = setting(
        (),
        "or hash into so many rows: one number, or one for each categorical column",
        at_least=1,
        at_most=MAX_TABLE_ROWS,
        inherit="locked",
    )

    def validate(self) -> None:
        super().validate()
        if self.table_rows and "max_table_rows" in self.given:
            raise UserError("--table_rows and --max_table_rows both size the tables; give one")
        if self.categorical_columns == ():
            raise UserError("--categorical_columns: a DLRM needs at least one")
        named = [
            *([self.label_column] if self.label_column else []),
            *(self.dense_columns or ()),
            *(self.categorical_columns or ()),
            *self.ignored_columns,
        ]
        if twice := next((name for name in named if named.count(name) > 1), None):
            raise UserError(f"column {twice!r} is named twice; it can play only one part")


@dataclass(frozen=True, kw_only=True)
class ShapeSettings(Settings):
    """The model's shape."""

    embedding_dim: int = setting(
        16, "the width of every table", at_least=1, common=True, inherit="locked"
    )
    bottom_mlp: tuple[int, ...] = setting(
        (64,),
        "hidden widths between the dense features and their vector",
        at_least=1,
        inherit="locked",
    )
    top_mlp: tuple[int, ...] = setting(
        (256, 128),
        "hidden widths between the dot products and the logit",
        at_least=1,
        inherit="locked",
    )


@dataclass(frozen=True, kw_only=True)
class LearningSettings(Settings):
    """Learning: the first limit to be reached ends the run."""

    max_epochs: float | None = setting(
        None, "a limit in epochs; with no limit at all, 1", above=0, one_of="limit"
    )
    num_train_steps: int | None = setting(None, "a limit in steps", at_least=1, one_of="limit")
    max_minutes: float | None = setting(None, "a limit in time", above=0, one_of="limit")
    global_batch_size: int | None = setting(
        None,
        "rows in a step, on all ranks together; by default from the number of rows",
        at_least=1,
        at_most=1 << 20,
    )
    optimizer: Literal["adagrad", "sgd"] = setting(
        "adagrad", "in the tables, Adagrad is row-wise", inherit="locked"
    )
    learning_rate: float | None = setting(
        None, "the dense layers' peak; by default 0.02 for Adagrad and 0.5 for SGD", above=0
    )
    table_rate_factor: float = setting(
        2.0, "the tables' learning rate, as a multiple of that", above=0
    )


@dataclass(frozen=True, kw_only=True)
class HybridSettings(Settings):
    """Spreading the model over ranks."""

    overlap: bool = runtime_setting(
        True, "compute while communicating; false awaits each exchange at once"
    )
    nrings: int = runtime_setting(
        4, "one for the all-to-alls, and the rest for the layers' gradients", at_least=1, at_most=64
    )
    table_memory_gb: float | None = runtime_setting(
        None,
        "what a rank's tables may take, in 10⁹ bytes; by default from its memory",
        above=0,
        at_most=1e9,
    )
    max_replicated_rows: int | None = runtime_setting(
        None, "every rank gets a table this small; by default a rank's share of a batch", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class DlrmSettings(
    LogSettings,
    ColumnSettings,
    ShapeSettings,
    LearningSettings,
    HybridSettings,
    RunSettings,
    DeviceSettings,
    ClusterSettings,
):
    """Precision."""

    precision: Precision = runtime_setting(
        "auto", "a DLRM trains in fp32 only; auto lets a GPU's MLPs multiply in TF32"
    )

    def validate(self) -> None:
        super().validate()
        if not (self.train_files or self.resume_from):
            raise UserError("--train_files is required: the click logs to train on")
        if self.eval_files and self.given.get("held_out_share"):
            raise UserError("--eval_files and --held_out_share both say what to evaluate on")
        if self.precision not in ("auto", "fp32"):
            raise UserError(f"--precision {self.precision}: a DLRM trains in fp32 only")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Settings):
    """Scoring."""

    model: Path = setting(REQUIRED, "a run of `dlrm`, a checkpoint or its model", positional=True)
    input_files: tuple[str, ...] = setting(
        REQUIRED, "logs with the model's columns; with labels, the metrics are reported too"
    )
    output: Path | None = setting(
        None,
        "a CSV file for the rows' probabilities; by default they are printed",
        aliases=("output_file",),
    )
    overwrite: bool = setting(False, "replace that file if it exists")
