"""The settings of the commands that go from click logs to a DLRM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, runtime_setting, setting
from forerun.settings.cluster import ClusterSettings
from forerun.settings.training import DeviceSettings, Precision, RunSettings

MAX_TABLE_ROWS = 1 << 32  # as many as there are hashes
AUTO = "auto"
SCHEMA_FLAGS = (
    *("label_column", "label_threshold", "time_column", "time_format", "weight_column"),
    *("user_column", "dense_columns", "categorical_columns", "ignored_columns"),
    *("value_separator", "pooling"),
)
"""These say what a schema file does."""


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """Click logs."""

    train_files: tuple[str, ...] = setting(
        (),
        "CSV or Parquet with named columns, Criteo's TSV, or libsvm: files, folders or globs",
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
        "that share of the rows, up to a million: the latest, or without a time a random draw",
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

    schema: Path | None = runtime_setting(
        None, "a file that says what each column is, such as an edited schema.yaml of a run"
    )
    label_column: str | None = setting(
        None,
        "by default label, click, clk, target or y, or else the one column of 0s and 1s",
        inherit="locked",
    )
    label_threshold: float | None = setting(
        None, "for ratings: a label of at least this counts as 1", inherit="locked"
    )
    time_column: str | None = setting(
        AUTO, "when each row happened, or None; it orders the split, and gives hour and weekday"
    )
    time_format: str | None = setting(
        None,
        "iso, seconds, milliseconds, microseconds, nanoseconds, number, or a pattern for "
        "strptime; by default from the values",
    )
    weight_column: str | None = setting(
        AUTO, "each row's weight in the loss and the metrics, or None; by default sample_weight"
    )
    user_column: str | None = setting(
        AUTO, "what groups the rows for the per-user AUC, or None; by default such as user_id"
    )
    dense_columns: tuple[str, ...] | None = setting(
        None,
        "the numeric features and vectors, or None; by default the columns that hold quantities",
        inherit="locked",
    )
    categorical_columns: tuple[str, ...] | None = setting(
        None, "the features that get a table each; by default all the others", inherit="locked"
    )
    ignored_columns: tuple[str, ...] = setting((), "columns to leave out", inherit="locked")
    value_separator: str | None = setting(
        "|",
        "what stands between several values in a cell, or None; unless this is given, ^ and "
        "others are found too",
        inherit="locked",
    )
    pooling: Literal["sum", "mean"] = setting(
        "sum", "how the vectors of a cell's several values become one", inherit="locked"
    )
    min_id_count: int = setting(
        2, "a value that occurs less often shares one row with those never seen", at_least=1
    )
    max_table_rows: int = setting(
        1_000_000,
        "a table has a row for each value, or past this many is hashed into them; "
        "with --resume_from, it grows up to this",
        at_least=1,
        at_most=MAX_TABLE_ROWS,
    )
    table_rows: tuple[int, ...] = setting(
        (),
        "or hash into so many rows: one number, or one for each categorical column",
        at_least=1,
        at_most=MAX_TABLE_ROWS,
        inherit="locked",
    )

    @property
    def named_columns(self) -> list[str]:
        """The columns to which a flag gives a part, other than grouping the rows by user."""
        alone = self.label_column, self.time_column, self.weight_column
        listed = *(self.dense_columns or ()), *(self.categorical_columns or ())
        return [name for name in (*alone, *listed, *self.ignored_columns) if name and name != AUTO]

    def validate(self) -> None:
        super().validate()
        if self.schema and (flags := [flag for flag in SCHEMA_FLAGS if flag in self.given]):
            raise UserError(f"--schema and --{flags[0]} both say what the columns are; give one")
        if self.time_format and not self.time_column:
            raise UserError("--time_format has no use with --time_column None")
        if self.table_rows and "max_table_rows" in self.given:
            raise UserError("--table_rows and --max_table_rows both size the tables; give one")
        if self.categorical_columns == ():
            raise UserError("--categorical_columns: a DLRM needs at least one")
        named = self.named_columns
        if self.time_column in (*(self.dense_columns or ()), *(self.categorical_columns or ())):
            named.remove(self.time_column)  # A time may be a feature as well.
        if self.user_column in self.ignored_columns:
            named.append(self.user_column)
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
        "hidden widths between the interaction and the logit",
        at_least=1,
        inherit="locked",
    )
    interaction: Literal["dot", "dcn"] = setting(
        "dot",
        "the vectors' dot products, or the low-rank cross network of DLRM-DCNv2",
        inherit="locked",
    )
    cross_layers: int = setting(3, "with dcn, its depth", at_least=1, at_most=64, inherit="locked")
    cross_rank: int | None = setting(
        None,
        "with dcn, the rank of a layer; by default a quarter of its width, up to 512",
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
    max_minutes: float | None = setting(
        None, "a limit on the command's wall time", above=0, one_of="limit"
    )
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
    id_dropout: float | None = setting(
        None,
        "the least share of a table's ids that train its row for unseen ones; by default 0.01",
        at_least=0,
        below=1,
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
        is_dot = self.interaction == "dot" and not self.resume_from
        if is_dot and (flag := next(filter(self.given.get, ("cross_layers", "cross_rank")), None)):
            raise UserError(f"--{flag} shapes the cross network; add --interaction dcn")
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
