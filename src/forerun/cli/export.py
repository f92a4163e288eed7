from forerun.cli.output import print_result
from forerun.settings.commands import ExportSettings

SETTINGS = ExportSettings


def run(settings: ExportSettings, as_json: bool) -> None:
    from forerun.commands.export import export

    folder = export(settings)
    print_result({"model": folder}, as_json, f"The model is in {folder}")
