import logging
import sys

from forerun.cli.dlrm import scores
from forerun.cli.output import print_result
from forerun.settings.dlrm import ScoreSettings

SETTINGS = ScoreSettings

logger = logging.getLogger(__name__)


def run(settings: ScoreSettings, as_json: bool) -> None:
    from forerun.commands.score import as_csv, score

    result = score(settings)
    probabilities = result.pop("probabilities", None)
    if settings.output:
        written = f"{result['rows']:,} probabilities are in {settings.output}"
        print_result(result, as_json, *scores(result), written)
    elif as_json:
        print_result({**result, "probabilities": probabilities.tolist()}, as_json)
    else:
        sys.stdout.writelines(as_csv(probabilities))
        for line in scores(result):
            logger.info("%s", line)
