"""Flags that only command lines written for the classic scripts need."""

from dataclasses import dataclass
from pathlib import Path

from forerun.files.errors import UserError
from forerun.settings.base import Settings, setting


@dataclass(frozen=True, kw_only=True)
class RecordSettings(Settings):
    """TFRecords."""

    input_file: tuple[str, ...] = setting(
        (),
        "Google's spelling: text to prepare, or TFRecords to train and evaluate on",
        resume="content",
        inherit="path",
        one_of="training_data",
    )
    output_tfrecord_dir: Path | None = setting(
        None, "`prepare` writes example_0.tfrecord and so on here", resume="free"
    )
    num_output_tfrecord: int = setting(
        10, "how many files", at_least=1, at_most=100_000, resume="free"
    )
    output_file: tuple[Path, ...] = setting((), "or `prepare` writes these files", resume="free")
    train_tfrecord_dir: Path | None = setting(
        None,
        "train on every *.tfrecord in this folder",
        resume="content",
        inherit="path",
        one_of="training_data",
    )
    eval_tfrecord_dir: Path | None = setting(
        None,
        "evaluate on every *.tfrecord in this folder",
        resume="content",
        inherit="path",
        one_of="evaluation_data",
    )

    def validate(self) -> None:
        super().validate()
        if self.output_file and self.output_tfrecord_dir:
            raise UserError("--output_file and --output_tfrecord_dir both say where to write")


@dataclass(frozen=True, kw_only=True)
class OtherScriptSettings(Settings):
    """Flags of ALBERT's scripts, and of QunBB's for PyTorch."""

    model_name: str | None = setting(
        None, "a hub model to start from, if no --init_checkpoint", inherit="locked"
    )
    cache_dir: Path | None = setting(
        None, "where to keep a model that is downloaded", resume="free"
    )
    num_workers: int | None = setting(
        None,
        "0 makes batches between steps; one thread serves for any other number",
        at_least=0,
        resume="free",
    )
    albert_config_file: str | None = setting(
        None, "the shape of an ALBERT, if no --bert_config_file", inherit="locked"
    )
    init_from_group0: bool = setting(False, "refused: ALBERT's TF1 checkpoints are not read")
    spm_model_file: str | None = setting(
        None,
        "ALBERT's SentencePiece model, which is used in place of --vocab_file",
        inherit="locked",
    )
    input_file_mode: str = setting("r", "r, or rb with --spm_model_file; both read text alike")
    masked_lm_budget: float = setting(0.0, "refused unless 0: ALBERT never finished it")

    def validate(self) -> None:
        super().validate()
        modes = ("r", "rb") if self.spm_model_file else ("r",)
        config, pieces = self.albert_config_file, self.spm_model_file
        refusals = {
            "albert_config_file": config
            and not config.lower().endswith(".json")
            and f"expected a file such as albert_config.json, got {config}",
            "init_from_group0": self.init_from_group0
            and "ALBERT's TF1 checkpoints are not read; start from one in transformers' format",
            "spm_model_file": pieces
            and not pieces.lower().endswith(".model")
            and f"expected a file such as 30k-clean.model, got {pieces}",
            "input_file_mode": self.input_file_mode not in modes
            and "give r, or rb with --spm_model_file",
            "masked_lm_budget": self.masked_lm_budget and "ALBERT never finished it; leave it at 0",
        }
        for name, cause in refusals.items():
            if cause:
                raise UserError(f"--{name}: {cause}")
