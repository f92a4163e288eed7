from forerun.cli.output import print_result
from forerun.settings.report import ReportSettings

SETTINGS = ReportSettings


def run(settings: ReportSettings, as_json: bool) -> None:
    from forerun.commands.report import report

    result = report(settings)
    print_result(result, as_json, f"The report is in {result['report']}")
