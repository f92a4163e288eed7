"""The settings of `report`."""

from dataclasses import dataclass
from pathlib import Path

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, setting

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
