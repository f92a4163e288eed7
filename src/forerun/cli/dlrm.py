from collections.abc import Mapping
from typing import Any

from forerun.cli.output import print_result, run_lines
from forerun.settings.dlrm import DlrmSettings

SETTINGS = DlrmSettings


def run(settings: DlrmSettings, as_json: bool) -> None:
    from forerun.commands.dlrm import dlrm

    summary = dlrm(settings)
    print_result(summary, as_json, *run_lines(summary, "rows", scores(summary)))


def scores(result: Mapping[str, Any]) -> list[str]:
    names = "auc", "log_loss", "base_log_loss"
    return [f"{name} = {result[name]:.4f}" for name in names if name in result]
