"""What a release has written opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest
from promises.examples import findings

STORED = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", findings())
def test_it_gives_what_it_gave_when_it_was_written(name, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert findings()[name]() == pytest.approx(expected, abs=1e-4)
