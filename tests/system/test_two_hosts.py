"""The README's command for two hosts, with a DeepSpeed config."""

import json
import subprocess

import psutil
from manual.props import ROOT, provide
from processes import wait_until


def test_a_host_that_dies_is_started_again_and_the_run_ends(link, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (line,) = (each for each in (ROOT / "README.md").open() if "forerun train --ips" in each)
    words = line.replace("10.0.0.", "10.77.0.").split()
    words += ["--num_train_steps=30", "--save_checkpoints_steps=5", "--json"]
    for word in words:
        if not word.startswith("runs/"):
            provide(word)

    def start(index):
        own = [f"--output_dir=run-{index}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return psutil.Popen([*link.hosts[index].prefix, *words, *own], **pipes)

    first, second = start(0), start(1)
    wait_until((tmp_path / "run-0/checkpoints/step-5").exists)
    second.kill()
    second.wait()
    for node in (start(1), first):
        output, errors = node.communicate(timeout=300)
        assert node.returncode == 0, errors
        assert json.loads(output)["step"] == 30
    assert "Resuming from run-0/checkpoints/step-" in errors
