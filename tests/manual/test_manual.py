"""Every block of commands in the README and docs/ is run as it stands, on small stand-ins and cut
short. Those whose output the manual shows are in cli/test_simulate.py and parallel/test_context.py.
"""

import re
import shlex
from itertools import pairwise

import pytest
from manual.props import ROOT, provide

import forerun
from forerun.cli.main import main

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
WRITTEN = {"--output", "--output_dir", "--output_file"}
CUT_SHORT = {
    "train": ["--num_train_steps", "2"],
    "dlrm": ["--num_train_steps", "2"],
    "profile": ["--seconds", "0.05"],
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGES[page].read_text())


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    # A command for two hosts is run by system/test_two_hosts.py, on hosts of its own.
    return [words[1:] for words in lines if words[:1] == ["forerun"] and "--ips" not in words]


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, "sh"), 1)
        if commands(block)
    ],
)
def test_the_commands_run(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for words in commands(block):
        parts = [part for word in words for part in word.split("=", 1)]
        written = WRITTEN | ({"--data_dir"} if words[0] == "prepare" else set())
        for flag, value in pairwise(parts):
            for name in value.split(",") * (flag not in written):
                provide(name)
        measures = "--nccl_tests" not in words
        shortening = CUT_SHORT.get(words[words[0] == "launch"], []) * measures
        if words[0] == "finetune" and not {"--max_epochs", "--resume_from"} & {*words}:
            shortening = ["--max_epochs", "1"]
        if words[0] in ("train", "dlrm") and "--resume_from" in words:
            shortening = ["--num_train_steps", "4"]  # Steps count from the start of the parent.
        assert main(words + shortening) == 0, shlex.join(words)


@pytest.mark.parametrize(
    "page", ["python.md", "dlrm-serving.md", "cluster.md", "finetuning.md", "remote.md"]
)
def test_the_python_runs(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    train = forerun.train
    monkeypatch.setattr(forerun, "train", lambda asked: train(asked.replace(num_train_steps=2)))
    (code,) = blocks(page, "python")
    for name in re.findall(r'(?<!output_dir=)"([\w./]+)"', code):
        provide(name)
    exec(code, {})
    assert re.search(r"\d", capfd.readouterr().out)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
            assert heading in anchors, f"{target}#{heading}"


def test_every_flag_that_the_manual_names_exists():
    reference = PAGES["flags.md"].read_text()
    known = set(re.findall(r"--\w+", reference))
    foreign = {"--rounds", "--memory_every", "--astra_sim", "--simai", "--compiled", "--no"}
    foreign |= {"--epochs", "--bind", "--long", "--data", "--scratch", "--only", "--transformers"}
    foreign |= {"--fit", "--minutes", "--models", "--quick", "--against"}
    foreign |= {"--tasks", "--seeds", "--peer", "--cases", "--kills", "--moments", "--help"}
    foreign |= {"--wait", "--array", "--cpus", "--wrap"}  # These are sbatch's.
    for page, path in PAGES.items():
        assert set(re.findall(r"(?<![\w-])--[a-z]\w*", path.read_text())) <= known | foreign, page
