import json
import logging
import os
from pathlib import Path

import clicks
import pytest
import samples
from hypothesis import HealthCheck, settings
from services import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # there is a worker for each core
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def test_data():
    """The folder of real corpora and reference results, which is not part of the project."""
    folder = os.environ.get("FORERUN_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set FORERUN_TEST_DATA")
    return Path(folder)


@pytest.fixture(scope="session")
def material(tmp_path_factory):
    """A folder with a small corpus, its vocabulary and a small BERT's config. Read only."""
    folder = tmp_path_factory.mktemp("material")
    samples.write_documents(folder / "train.txt", samples.make_documents(120))
    samples.write_documents(folder / "eval.txt", samples.make_documents(20, seed=1))
    samples.write_vocabulary(folder / "vocab.txt")
    (folder / "config.json").write_text(json.dumps(samples.SMALL_BERT, indent=1))
    return folder


@pytest.fixture(scope="session")
def vocab_file(material):
    return material / "vocab.txt"


@pytest.fixture(scope="session")
def store(material, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    return samples.prepare(material / "train.txt", folder, vocab_file=material / "vocab.txt")


@pytest.fixture
def job(material, tmp_path):
    """The settings of a run that takes a fraction of a second, with dropout on."""
    return {
        "input_files": material / "train.txt",
        "vocab_file": material / "vocab.txt",
        "bert_config_file": material / "config.json",
        "output_dir": tmp_path / "run",
        "device": "cpu",
        "precision": "fp32",
        "max_seq_length": 32,
        "global_batch_size": 8,
        "num_train_steps": 12,
        "print_steps": 3,
    }


@pytest.fixture(scope="session")
def encoder(material, tmp_path_factory):
    files = {"input_files": "train.txt", "vocab_file": "vocab.txt"}
    settings = {flag: material / name for flag, name in files.items()}
    settings |= {"bert_config_file": material / "config.json", "max_seq_length": 32}
    folder = tmp_path_factory.mktemp("encoder")
    return samples.train(settings, output_dir=folder, num_train_steps=1, device="cpu")["model"]


@pytest.fixture(params=["train", "finetune", "dlrm"])
def any_job(request, job, tmp_path):
    """A command and its settings, for a run of twelve steps that saves after every third."""
    common = {name: job[name] for name in ("output_dir", "device", "global_batch_size")}
    if request.param == "finetune":
        sentences = [each[0] for each in samples.make_documents(48)]
        rows = tmp_path / "rows.csv"
        rows.write_text("text,label\n" + "".join(f"{s},{int('red' in s)}\n" for s in sentences))
        job = common | {"train_file": rows, "eval_file": rows, "max_seq_length": 16}
        job |= {"model": request.getfixturevalue("encoder"), "max_epochs": 2, "precision": "fp32"}
    elif request.param == "dlrm":
        log = clicks.write_small_log(tmp_path / "log.csv", 200)
        job = common | {"train_files": log, "num_train_steps": 12}
    return request.param, job | {"save_checkpoints_steps": 3}


@pytest.fixture
def services(monkeypatch, tmp_path):
    """The stand-in for every remote service, with all clients pointed at it."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("forerun.files.remote._RETRY_SECONDS", (0, 0))
    with Server() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def instant_start(monkeypatch):
    """A run's start-up takes no time, so that a limit of a second or two is all for its steps."""
    monkeypatch.setattr("forerun.cluster.clock.elapsed", lambda: 0.0)


@pytest.fixture(scope="session")
def download():
    def from_the_hub(name, file):
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:
            if os.environ.get("CI") and name.startswith("google/"):
                raise
            pytest.skip(f"needs {name} from the Hugging Face hub: {type(error).__name__}")

    return from_the_hub


@pytest.fixture(scope="session")
def public_model(download):
    download(name := "google/bert_uncased_L-2_H-128_A-2", "model.safetensors")
    return name


@pytest.fixture(autouse=True)
def _messages_reach_caplog(caplog):
    caplog.set_level(logging.INFO, "forerun")
