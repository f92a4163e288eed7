"""The settings of `forerun schedule`."""

from dataclasses import dataclass
from pathlib import Path

from forerun.files.errors import UserError
from forerun.settings.base import Settings, names_in, setting
from forerun.settings.batching import BatchSettings
from forerun.settings.blocks import LARGEST
from forerun.settings.commands import BertSettings
from forerun.settings.efficiency import EfficiencySettings


@dataclass(frozen=True, kw_only=True)
class PreviewSettings(Settings):
    """The preview."""

    deepspeed_config: Path | None = setting(
        None, "the ds_config.json to preview", aliases=("deepspeed",), common=True
    )
    steps: tuple[int, ...] = setting(
        (),
        "the steps to show, counted from 1; by default each tenth of the run",
        at_least=1,
        at_most=LARGEST,
        common=True,
    )
    plot: Path | None = setting(None, "draw the whole run here, as .png, .svg or .pdf", common=True)
    overwrite: bool = setting(False, "replace the plot if it exists")
    example_length: int | None = setting(
        None, "the length to assume of every example; by default the longest that fits", at_least=3
    )
    ranks: int = setting(1, "how many train, where the batch size depends on it", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(PreviewSettings, BertSettings):
    """Ignored by `schedule`."""

    output_dir: Path = setting(Path(), "the folder of a training run")

    @classmethod
    def ignored(cls) -> set[str]:
        used = {"learning_rate", "lr_schedule", "num_warmup_steps", "decay_share", "poly_power"}
        used |= {"start_warmup_step", "num_train_steps", "recipe"}
        used |= {"sentence_order_prediction", "random_next_sentence"}
        return names_in(cls) - used - names_in(PreviewSettings, EfficiencySettings, BatchSettings)

    def validate(self) -> None:
        super().validate()
        if not (self.deepspeed_config or self.data_efficiency or self.curriculum_learning):
            raise UserError("give --deepspeed_config, or a --config with a data_efficiency block")
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError("--plot must end in .png, .svg or .pdf")
