import importlib

import pytest
from promises.surface import documented, pinned, surface


def test_no_promised_name_argument_or_flag_is_gone():
    assert not pinned() - surface()


def test_all_that_is_documented_is_pinned():
    assert not documented() - pinned(), "run `make docs`"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("settings.simulation", "SimulateSettings"),
        ("workflows.simulate", "simulate"),
        ("workflows.simulate", "sweep"),
        ("files.errors", "UserError"),
        ("reporting.trace", "write_trace"),
    ],
)
def test_the_module_paths_that_the_first_manual_taught_still_import(module, name):
    assert callable(getattr(importlib.import_module(f"forerun.{module}"), name))
