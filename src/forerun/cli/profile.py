from forerun.cli.output import print_result
from forerun.settings.planning import ProfileSettings

SETTINGS = ProfileSettings


def run(settings: ProfileSettings, as_json: bool) -> None:
    from forerun.commands.profile import profile
    from forerun.planning.profile import from_json
    from forerun.reporting.plan_text import describe_profile

    content = profile(settings)
    lines = describe_profile(from_json(content))
    print_result(content, as_json, *lines, f"The profile is in {settings.output}")
