import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.cli.commands import COMMANDS
from forerun.cli.completion import complete
from forerun.cli.main import main


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", "train"),
        ("--v", "--version"),
        ("help si", "simulate"),
        ("train --max-mi", "--max_minutes"),
        ("train --precision b", "bf16"),
        ("train --precision=b", "--precision=bf16"),
        ("train --precision = b", "bf16"),
        ("train --json --qu", "--quiet"),
        ("train --input_files ", ""),
        ("train --input_files=co", ""),
        ("eval ", ""),
        ("plan ", "train dlrm gpt"),
        ("plan dlrm --train_f", "--train_files"),
        ("completion ", "bash zsh fish"),
        ("launch --nproc_per_node 2 dl", "dlrm"),
        ("launch --nproc_per_node 2 dlrm --train_f", "--train_files"),
        ("launch script.py --", ""),
    ],
)
def test_candidates(line, expected):
    assert list(complete(line.split(" "), COMMANDS)) == expected.split()


@given(
    st.lists(st.sampled_from([*COMMANDS, "=", "--", "--json", "--device"]) | st.text(), max_size=4)
)
def test_any_line_gives_candidates_of_one_line_each(words):
    assert not any("\n" in word + line for word, line in complete(words, COMMANDS).items())


ASKING = {
    "bash": "source script; COMP_WORDS=(forerun train --precision = b); COMP_CWORD=4; _forerun; "
    'echo "${COMPREPLY[@]}"',
    "fish": "source script; complete -C 'forerun train --precision b'",
    "zsh": "compdef() {}; _describe() { print ${${(P)2}%:*} }; source script; "
    "words=(forerun train --precision b); CURRENT=4; _forerun",
}


@pytest.mark.parametrize("shell", ASKING)
def test_the_shells_script_asks_forerun(shell, tmp_path, capsys):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    assert main(["completion", shell]) == 0
    (tmp_path / "script").write_text(capsys.readouterr().out)
    (tmp_path / "forerun").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m forerun "$@"')
    (tmp_path / "forerun").chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    answer = subprocess.check_output([shell, "-c", ASKING[shell]], cwd=tmp_path, env=variables)
    assert answer.split() == [b"bf16"]
