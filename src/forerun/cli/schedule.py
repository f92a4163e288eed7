import logging

from forerun.cli.output import print_result
from forerun.commands.schedule import schedule
from forerun.reporting.schedule_preview import describe
from forerun.settings.schedule import ScheduleSettings

logger = logging.getLogger(__name__)

SETTINGS = ScheduleSettings


def run(settings: ScheduleSettings, as_json: bool) -> None:
    preview = schedule(settings)
    print_result(preview.to_json(), as_json, describe(preview))
    if settings.plot:
        logger.info("wrote %s", settings.plot)
