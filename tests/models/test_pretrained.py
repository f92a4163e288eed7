import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from samples import SMALL_BERT

from forerun import UserError
from forerun.models.pretrained import Pretrained
from forerun.models.registry import read_model_config


@pytest.fixture
def folder(tmp_path):
    transformers.BertForPreTraining(transformers.BertConfig(**SMALL_BERT)).save_pretrained(tmp_path)
    return tmp_path


def test_an_old_pytorch_file_with_gamma_and_beta_loads(folder):
    expected = Pretrained(folder).load().state_dict()
    tensors = load_file(folder / "model.safetensors")
    old = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in tensors.items()}
    torch.save(old, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(Pretrained(folder).load().state_dict(), expected)
    assert {"pooler.weight", "pair_head.weight"} <= expected.keys()


def test_a_pickle_is_not_run(folder):
    class Payload:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    (folder / "model.safetensors").unlink()
    torch.save({"a": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="will not run"):
        Pretrained(folder).load()
    assert not (folder / "ran").exists()


def test_a_bare_encoder_can_be_trained_but_not_scored(tmp_path, caplog):
    transformers.BertModel(transformers.BertConfig(**SMALL_BERT)).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no head to predict masked tokens"):
        Pretrained(tmp_path).load()
    model = Pretrained(tmp_path).load(new_heads=torch.Generator())
    assert "start at random: cls.predictions.bias" in caplog.text
    assert (model.head.norm.weight == 1).all()


def test_weights_that_do_not_fit_the_config_are_refused(folder):
    def load(**changes):
        (folder / "config.json").write_text(json.dumps(SMALL_BERT | changes))
        Pretrained(folder).load(new_heads=torch.Generator())

    with pytest.raises(UserError, match=r"has shape \[48, 32\], but .* makes it \[64, 32\]"):
        load(intermediate_size=64)
    with pytest.raises(UserError, match="lacks weights that its config calls for"):
        load(num_hidden_layers=3)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"cls.predictions.bias": tensors["cls.predictions.bias"] / 0}, folder / "x")
    (folder / "x").replace(folder / "model.safetensors")
    with pytest.raises(UserError, match="holds NaN"):
        load()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, ":2: model_type is 'gpt2'"),
        ({"num_attention_heads": 5}, ":6: num_attention_heads does not divide"),
        ({"hidden_size": "wide"}, ":4: hidden_size is wrong"),
        ({"hidden_dropout_prob": 1}, ":9: hidden_dropout_prob is wrong"),
    ],
)
def test_a_configs_mistake_has_its_line(tmp_path, changes, message):
    (tmp_path / "a.json").write_text(json.dumps(SMALL_BERT | changes, indent=1))
    with pytest.raises(UserError, match=message):
        read_model_config(tmp_path / "a.json")


def test_gelu_in_googles_config_is_the_tanh_form(tmp_path):
    (tmp_path / "a.json").write_text(
        '{"vocab_size": 9, "hidden_act": "gelu", "directionality": "bidi"}'
    )
    assert read_model_config(tmp_path / "a.json").hidden_act == "gelu_new"


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.none())


@given(st.dictionaries(st.sampled_from([*SMALL_BERT, "hidden_act", "layer_norm_eps"]), VALUES))
def test_any_config_gives_a_sound_shape_or_a_message(tmp_path, changes):
    (tmp_path / "a.json").write_text(json.dumps(SMALL_BERT | changes))
    try:
        assert read_model_config(tmp_path / "a.json").head_size >= 1
    except UserError as error:
        assert error.line == 1


def test_the_shards_of_a_model_on_the_hub_are_fetched(encoder, tmp_path, monkeypatch):
    model = transformers.AutoModelForMaskedLM.from_pretrained(encoder)
    model.save_pretrained(hub := tmp_path / "hub", max_shard_size="20KB")
    (cache := tmp_path / "cache").mkdir()

    def download(self, name):
        return Path(shutil.copy(hub / name, cache)) if (hub / name).exists() else None

    monkeypatch.setattr("forerun.files.hub.ModelFiles._download", download)
    words = Pretrained("someone/sharded").load().embeddings.words.weight
    assert len(list(cache.glob("model-*"))) > 1
    assert words.equal(model.get_input_embeddings().weight)
