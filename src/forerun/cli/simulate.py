"""`forerun simulate`."""

import gc
import json
import logging

from forerun.commands.simulate import simulate, sweep
from forerun.settings.simulation import SimulateSettings

logger = logging.getLogger(__name__)

SETTINGS = SimulateSettings


def run(settings: SimulateSettings, as_json: bool) -> None:
    gc.freeze()  # collecting among the imported modules would take longer than most simulations
    result = sweep(settings) if settings.sweep else simulate(settings)
    if as_json:
        print(json.dumps(result.to_json()))
        return

    from forerun.reporting.simulation_text import describe

    print(describe(result))
    for path in settings.outputs:
        logger.info("wrote %s", path)
