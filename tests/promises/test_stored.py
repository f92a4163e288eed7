"""What a release has written opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest
from promises.examples import findings

STORED = [
    pytest.param(name, folder, id=f"{name}-{folder.name}")
    for folder in sorted(Path(__file__).with_name("stored").iterdir())
    for name in json.loads((folder / "expected.json").read_text())
]


@pytest.mark.parametrize(("name", "folder"), STORED)
def test_it_gives_what_it_gave_when_it_was_written(name, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert findings()[name]() == pytest.approx(expected, abs=1e-4)
