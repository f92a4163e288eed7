import os
import socket
import subprocess

import pytest
import samples


@pytest.fixture
def prepare_offline(material, tmp_path):
    """The hub is a loopback port that is held, but not listened on."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        kept = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("HF_") or name.lower().endswith("_proxy"))
        }
        environment = kept | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "home")}
        settings = {"input_files": material / "eval.txt", "data_dir": tmp_path / "store"}
        words = samples.command("prepare", settings, init_checkpoint="someone/model")
        yield lambda: subprocess.run(words, env=environment, capture_output=True, text=True)


def test_a_name_that_cannot_be_fetched_gets_one_message(prepare_offline, tmp_path):
    result = prepare_offline()
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: someone/model: no such folder") and "network" in message
    assert not (tmp_path / "store").exists()


def test_one_that_was_fetched_before_needs_no_network(prepare_offline, tmp_path):
    cache, revision = tmp_path / "home/hub/models--someone--model", "0" * 40
    for folder in ("refs", f"snapshots/{revision}"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs/main").write_text(revision)
    samples.write_vocabulary(cache / "snapshots" / revision / "vocab.txt")
    result = prepare_offline()
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "store/tokenizer/vocab.txt").read_text().split() == samples.TOKENS
