"""Runs of the first release keep the tokens that it gave their text, which today's rules would not.

`stored/1/own-tokens` has two stopped runs with their own stores: one with a trained vocabulary
that stripped marks, and one with a byte-level tokenizer whose line breaks were dropped.
"""

import json
import shutil
from pathlib import Path

import pytest
from samples import contents, prepare, read_lines, train

from forerun import TokenStore

FOLDER = Path(__file__).with_name("stored") / "1/own-tokens"
RUNS = json.loads((FOLDER / "runs.json").read_text())


@pytest.fixture(params=RUNS)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    return RUNS[request.param]


def test_the_same_command_resumes_with_the_same_losses(run):
    train(run["settings"])
    lines = read_lines(Path(run["settings"]["output_dir"]) / "metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(run["losses"], abs=1e-4)


def test_preparing_again_keeps_the_store_and_says_so(run, caplog):
    settings = run["settings"]
    folder = Path(settings["output_dir"]) / "stores/train"
    before = contents(TokenStore(folder))
    flags = (
        {"vocab_file": settings["vocab_file"]} if "vocab_file" in settings else {"vocab_size": 300}
    )
    assert contents(prepare("text.jsonl", folder, **flags)) == before
    assert "stays as an earlier release prepared it" in caplog.text
    assert contents(prepare("text.jsonl", Path("new"), **flags)) != before
