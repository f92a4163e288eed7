import clicks
import pytest
import samples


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
