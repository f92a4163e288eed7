import importlib
import sys

from forerun.cli.arguments import HelpWanted, parse_arguments
from forerun.cli.main import COMMANDS, wrong_usage
from forerun.cli.output import print_result
from forerun.commands.launch import launch, log_folder
from forerun.files.errors import UserError
from forerun.settings.base import declarations
from forerun.settings.cluster import ClusterSettings, LaunchSettings

SETTINGS = LaunchSettings


def run(settings: LaunchSettings, as_json: bool) -> None:
    words = settings.command[settings.command[0] == "forerun" :]
    if words and words[0] in COMMANDS:
        settings = _for_own_command(settings, *words)
    result = launch(settings, stdout=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_result(result, as_json)


def _for_own_command(settings: LaunchSettings, name: str, *flags: str) -> LaunchSettings:
    """Its flags are checked here, once, and those that are meant for a launcher are obeyed."""
    kind = importlib.import_module(f"forerun.cli.{name}").SETTINGS
    settings = settings.replace(command=("forerun", name, *flags))
    try:
        inner = parse_arguments(kind, flags).settings
    except HelpWanted:
        return settings
    except UserError as error:
        raise wrong_usage(error) from None
    if not isinstance(inner, ClusterSettings):
        return settings
    ids = settings.device_ids, inner.given.get("device_ids")
    if all(ids) and ids[0] != ids[1]:
        raise wrong_usage(UserError(f"--device_ids differs between `launch` and `{name}`"))
    meant = {key: inner.given[key] for key in declarations(ClusterSettings) if key in inner.given}
    if inner.given.get("device") == "cpu" or inner.given.get("device_ids"):
        meant["device_ids"] = inner.given.get("device_ids") or ()
    return LaunchSettings(**{"log_dir": log_folder(inner), **meant, **settings.given})
