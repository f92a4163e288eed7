"""forerun as users get it: in an environment of its own, with no extra, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import samples

ROOT = Path(__file__).parents[2]
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*words, cwd, status=0):
    done = subprocess.run(words, cwd=cwd, env=VARIABLES, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    install(folder / "bin", "torch==2.13.0")
    yield folder / "bin"
    shutil.rmtree(folder)


def install(programs, requirement):
    flags = "--no-compile", "--constraint", ROOT / "constraints.txt"
    run(programs / "pip", "install", *flags, requirement, cwd=programs)


def wheel(programs, folder):
    run(programs / "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("forerun-*.whl"))


def git_url(programs, folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_main_job_runs(source, programs, tmp_path):
    run(programs / "pip", "uninstall", "--yes", "forerun", cwd=tmp_path)
    install(programs, source(programs, tmp_path))
    samples.write_documents(tmp_path / "text.txt", samples.make_documents(200))
    job = programs / "forerun", "train", "--input_files=text.txt", "--num_train_steps=20", "--json"

    refused = run(*job, "--output_dir=tracked", "--report_to=wandb", cwd=tmp_path, status=1)
    assert "pip install" in refused.stderr and "[wandb]" in refused.stderr
    summary = json.loads(run(*job, "--output_dir=run", cwd=tmp_path).stdout)
    assert summary["masked_lm_loss"] < summary["unigram_loss"]
    assert "<svg" in (tmp_path / "run/report.html").read_text()
