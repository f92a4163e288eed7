"""Models by name, from a stand-in for the hub on loopback."""

import io
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_url
from safetensors.torch import load, save
from samples import call, files_in, same_weights, train
from services import MODEL

from forerun import UserError
from forerun.files.hub import ModelFiles
from forerun.models.pretrained import Pretrained

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(services, encoder, tmp_path, monkeypatch):
    """Both commits hold the same model, but for a shift of its weights. `main` is the old one."""
    # The library reads its address once, as it is imported.
    template = services.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", services.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert hf_hub_url(MODEL, "config.json").startswith(services.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name, content in files_in(Path(encoder)).items():
        services.files |= {f"{OLD}/{name}": content, f"{NEW}/{name}": content}
    weights = load(services.files[f"{OLD}/model.safetensors"])
    services.files[f"{NEW}/model.safetensors"] = save({k: v + 0.01 for k, v in weights.items()})
    services.commits["v2"] = NEW
    return services


def commits_of(run):
    return json.loads((run / "run.json").read_text())["hub_commits"]


def test_a_revision_is_pinned_and_its_commit_recorded(hub, job, tmp_path):
    settings = {flag: value for flag, value in job.items() if not flag.endswith("_file")}
    starts = {"main": MODEL, "tag": f"{MODEL}@v2", "commit": f"{MODEL}@{NEW}"}
    for name, start in starts.items():
        cache = {"cache_dir": tmp_path / "own"} if name == "commit" else {}
        run = tmp_path / name
        train(settings | cache, init_checkpoint=start, output_dir=run, num_train_steps=1)
        assert commits_of(run) == {"init_checkpoint": OLD if name == "main" else NEW}
    assert same_weights(tmp_path / "tag", tmp_path / "commit")
    assert not same_weights(tmp_path / "tag", tmp_path / "main")


@pytest.mark.parametrize("any_job", ["finetune"], indirect=True)
def test_fine_tuning_resumes_although_the_model_has_moved_on(hub, any_job):
    name, settings = any_job
    call(name, settings, model=MODEL, stop_after_step=2)
    hub.commits["main"] = NEW
    assert call(name, settings, model=MODEL)["finished"]
    assert commits_of(settings["output_dir"]) == {"model": OLD}
    with pytest.raises(UserError, match="would change: --model"):
        call(name, settings, model=f"{MODEL}@v2")


def test_a_pytorch_archive_in_shards_is_read(hub, encoder):
    weights, weight_map = load(hub.files.pop(f"{OLD}/model.safetensors")), {}
    for part in range(2):
        name, keys = f"pytorch_model-0000{part + 1}-of-00002.bin", [*weights][part::2]
        torch.save({key: weights[key] for key in keys}, content := io.BytesIO())
        hub.files[f"{OLD}/{name}"] = content.getvalue()
        weight_map |= dict.fromkeys(keys, name)
    index = json.dumps({"weight_map": weight_map}).encode()
    hub.files[f"{OLD}/pytorch_model.bin.index.json"] = index
    found, expected = (Pretrained(each).load().state_dict() for each in (MODEL, encoder))
    assert all(found[key].equal(expected[key]) for key in expected)

    folder = ModelFiles(MODEL).weights().parent
    (folder / name).unlink()
    with pytest.raises(UserError, match=f"has no {name}"):
        Pretrained(folder).load()


def test_a_gate_an_outage_a_wrong_revision_and_a_wrong_name_each_have_their_message(hub):
    for name, cause in {
        f"{MODEL}@v3": "has no revision v3",
        "some/other": "check the name",
    }.items():
        with pytest.raises(UserError, match=cause):
            Pretrained(name)
    hub.is_gated = True
    with pytest.raises(UserError, match=r"is gated; ask for access.*HF_TOKEN"):
        Pretrained(MODEL)
    hub.intercept = lambda method, path: 503
    with pytest.raises(UserError, match=r"cannot be reached \(status 503\); try later"):
        Pretrained(MODEL)


def test_an_outage_uses_the_cache_and_never_passes_for_a_missing_file(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The library waits between its tries.
    files = ModelFiles(MODEL)
    config = files.require("config.json")
    hub.intercept = lambda method, path: 503
    assert ModelFiles(MODEL).require("config.json") == config
    with pytest.raises(
        UserError, match=r"for its tokenizer_config\.json, the Hugging Face hub can"
    ):
        files.find("tokenizer_config.json")
