"""`forerun report`."""

from pathlib import Path
from typing import Any

from forerun.files.atomic import check_outputs
from forerun.files.errors import reporting_os_errors
from forerun.reporting.pages.render import is_own_page, write_page
from forerun.reporting.runs.data import differing_settings, read_runs
from forerun.reporting.runs.page import runs_page
from forerun.settings.commands import ReportSettings
from forerun.training.run_folder import RunFolder


def report(settings: ReportSettings) -> dict[str, Any]:
    """Write one page for one run or several, finished or not. It needs neither torch nor a model.

    Returns the page's path as `report`, each run's figures as `runs`, and `differing_settings`.
    """
    with reporting_os_errors():
        runs = read_runs(settings.runs)
        folder = runs[0].folder if len(runs) == 1 else Path()
        path = settings.output or RunFolder(folder).report_file
        is_forerun_page = path.is_file() and is_own_page(path)
        check_outputs([path], overwrite=settings.overwrite or is_forerun_page)
    write_page(path, runs_page(runs))
    return {
        "report": str(path),
        "runs": [run.to_json() for run in runs],
        "differing_settings": differing_settings(runs),
    }
