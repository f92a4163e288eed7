import json
import struct
from pathlib import Path

import numpy as np
import pytest
from formats import plain
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from forerun.files.errors import UserError
from forerun.formats.tf_checkpoint import TFCheckpoint, find_checkpoint, read_bert_weights, table

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
EMBEDDINGS = {"bert/embeddings/word_embeddings": MATRIX}
ARRAYS = arrays(st.sampled_from(list(plain.DTYPE_CODES)), array_shapes(min_dims=0, min_side=0))


def read_all(prefix):
    checkpoint = TFCheckpoint(prefix)
    return {name: checkpoint.read(name) for name in checkpoint.variables}


def test_the_real_checkpoint_holds_what_tensorflow_found(test_data):
    folder = test_data / "tf1-checkpoint"
    expected = json.loads((folder / "forward.json").read_text())["variables"]
    found = read_all(find_checkpoint(folder))
    assert found.keys() == expected.keys()
    for name, values in found.items():
        assert values.dtype.name == expected[name]["dtype"]
        assert list(values.shape) == expected[name]["shape"]
        assert values.sum(dtype=np.float64) == pytest.approx(expected[name]["sum"], abs=1e-6)


def test_transformers_gives_googles_outputs_from_the_real_weights(test_data):
    import torch
    from transformers import BertConfig, BertForPreTraining

    folder = test_data / "tf1-checkpoint"
    weights = read_bert_weights(folder / "model.ckpt-20")
    assert (len(weights.skipped), weights.unknown) == (93, [])
    config = json.loads((folder / "bert_config.json").read_text()) | {"hidden_act": "gelu_new"}
    model = BertForPreTraining(BertConfig(**config)).eval()
    assert weights.tensors.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict({n: torch.from_numpy(v) for n, v in weights.tensors.items()}, False)

    forward = json.loads((folder / "forward.json").read_text())
    inputs = {name: torch.tensor(values) for name, values in forward["inputs"].items()}
    with torch.no_grad():
        output = model(inputs["input_ids"], inputs["input_mask"], inputs["segment_ids"])
    logits = output.prediction_logits.take_along_dim(inputs["masked_lm_positions"][..., None], 1)
    np.testing.assert_allclose(logits, forward["outputs"]["masked_lm_logits"], atol=1e-5)
    np.testing.assert_allclose(
        output.seq_relationship_logits, forward["outputs"]["next_sentence_logits"], atol=1e-5
    )


@given(st.dictionaries(st.text("ab/é", min_size=1), ARRAYS), st.integers(1, 3), st.booleans())
def test_variables_read_back(tmp_path, variables, shards, snappy):
    found = read_all(plain.write_checkpoint(tmp_path / "m", variables, shards, snappy))
    assert found.keys() == variables.keys()
    for name, values in found.items():
        np.testing.assert_array_equal(values, variables[name], strict=True)
        assert values.flags.writeable


def test_bfloat16_is_widened(tmp_path):
    bits = {"x": np.array([0x3F80, 0xC020], np.uint16).view(np.float16)}
    prefix = plain.write_checkpoint(tmp_path / "m", bits, overrides={"x": plain.field(1, 14)})
    np.testing.assert_array_equal(read_all(prefix)["x"], np.float32([1, -2.5]), strict=True)


def test_only_the_shard_that_is_asked_for_is_needed(tmp_path):
    checkpoint = TFCheckpoint(plain.write_checkpoint(tmp_path / "m", {"a": 1, "bias": 2}, shards=2))
    (tmp_path / "m.data-00001-of-00002").unlink()
    assert checkpoint.read("a") == 1
    with pytest.raises(UserError, match="data-00001-of-00002: no such file"):
        checkpoint.read("bias")
    with pytest.raises(UserError, match="has no variable bais; did you mean bias"):
        checkpoint.read("bais")


def test_damaged_data_names_the_variable(tmp_path):
    prefix = plain.write_checkpoint(tmp_path / "m", {"a": MATRIX, "b": MATRIX})
    shard = tmp_path / "m.data-00000-of-00001"
    plain.flip(shard, 30)
    with pytest.raises(UserError, match="00001: the checksum of b does not match"):
        read_all(prefix)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match="00001: is cut off: it ends before b"):
        read_all(prefix)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"": plain.field(2, 1)}, "is big-endian"),
        ({"": plain.field(1, 0)}, "has no header"),
        ({"x": plain.field(7, b"")}, "x is partitioned"),
        ({"x": plain.field(1, 7)}, "x does not hold plain numbers"),
        ({"x": plain.field(3, 1)}, "of x is impossible"),
        ({"x": plain.field(4, -8)}, "of x is impossible"),
        ({"x": plain.field(5, 2**50)}, "of x is impossible"),
        ({"x": plain.field(2, plain.field(2, plain.field(1, 1)) * 70)}, "no array has the shape"),
        ({"x": b"\xff"}, "does not describe a variable"),
    ],
)
def test_unusable_entries_are_explained(tmp_path, overrides, cause):
    with pytest.raises(UserError, match=cause):
        read_all(plain.write_checkpoint(tmp_path / "m", {"x": MATRIX}, overrides=overrides))


@pytest.mark.parametrize("snappy", [False, True])
def test_no_flipped_byte_of_the_index_changes_what_is_read(tmp_path, snappy):
    prefix = plain.write_checkpoint(tmp_path / "m", {"x": MATRIX}, snappy=snappy)
    index = tmp_path / "m.index"
    for position in range(index.stat().st_size):
        plain.flip(index, position, 0x81)
        try:
            np.testing.assert_equal(read_all(prefix), {"x": MATRIX})
        except UserError as error:
            assert error.path == index
        plain.flip(index, position, 0x81)


@given(st.binary(), st.sampled_from(["file", "block", "entries", "snappy"]))
def test_arbitrary_bytes_at_any_depth_of_the_index_are_refused(tmp_path, noise, depth):
    stored = noise + b"\x01"
    footer = (bytes([0, 0, 0]) + plain.varint(len(noise))).ljust(40, b"\0") + plain.table([])[-8:]
    content = {
        "file": noise,
        "block": plain.table([noise]),
        "entries": plain.table([noise + struct.pack("<II", 0, 1)]),
        "snappy": stored + plain.checksum(stored) + footer,
    }
    (tmp_path / "m.index").write_bytes(content[depth])
    with pytest.raises(UserError, match=r"m\.index: "):
        TFCheckpoint(tmp_path / "m").read("x")


@pytest.mark.parametrize(
    ("entries", "snappy", "cause"),
    [
        ([(b"k", bytes(2000))], False, "is larger than the limit"),
        ([(b"k", bytes(2000))], True, "expands past the limit"),
        ([(b"k" * 100 + bytes([n]), b"") for n in range(20)], False, "expands past the limit"),
    ],
)
def test_the_limit_holds_also_after_expansion(tmp_path, monkeypatch, entries, snappy, cause):
    monkeypatch.setattr(table, "LIMIT_BYTES", 1000)
    (tmp_path / "m.index").write_bytes(plain.table([plain.block(entries)], snappy))
    with pytest.raises(UserError, match=cause):
        TFCheckpoint(tmp_path / "m")


def test_bert_variables_are_renamed_skipped_or_reported(tmp_path):
    query = "bert/encoder/layer_11/attention/self/query/kernel"
    skipped = [f"{query}/AdamWeightDecayOptimizer_1", f"{query}/adam_m"]
    unknown = ["bert/encoder/layer_0/adapter/kernel", "output_weights"]
    variables = EMBEDDINGS | dict.fromkeys([*skipped, *unknown, query], MATRIX)
    variables["cls/seq_relationship/output_weights"] = MATRIX
    variables["bert/embeddings/LayerNorm/gamma"] = np.float16([1, 2])
    weights = read_bert_weights(plain.write_checkpoint(tmp_path / "m", variables))
    expected = {
        "bert.embeddings.word_embeddings.weight": MATRIX,
        "bert.embeddings.LayerNorm.weight": [1, 2],
        "bert.encoder.layer.11.attention.self.query.weight": MATRIX.T,
        "cls.seq_relationship.weight": MATRIX,
    }
    np.testing.assert_equal(weights.tensors, expected)
    assert all(v.dtype == np.float32 and v.flags.c_contiguous for v in weights.tensors.values())
    assert (weights.skipped, weights.unknown) == (skipped, unknown)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (EMBEDDINGS | {"bert/encoder/embedding_hidden_mapping_in/kernel": 1}, "ALBERT's own"),
        (EMBEDDINGS | {"bert/encoder/transformer/group_0/inner_group_0/x": 1}, "ALBERT's own"),
        ({"model/kernel/.ATTRIBUTES/VARIABLE_VALUE": 1}, "TensorFlow 2"),
        ({"model/wte": MATRIX}, "is not a BERT checkpoint.*model/wte"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, variables, cause):
    with pytest.raises(UserError, match=cause):
        read_bert_weights(plain.write_checkpoint(tmp_path / "m", variables))


@pytest.mark.parametrize("typed", ["", ".index", ".meta", ".data-00000-of-00001"])
def test_a_prefix_or_any_of_its_files_is_found(tmp_path, typed):
    prefix = plain.write_checkpoint(tmp_path / "bert_model.ckpt", {})
    assert find_checkpoint(Path(f"{prefix}{typed}")) == prefix


@pytest.mark.parametrize(
    "named", ["模型-9", "/moved/模型-9", r"C:\\run\\模型-9", r"\346\250\241\345\236\213-9"]
)
def test_a_folders_state_file_chooses_the_checkpoint(tmp_path, named):
    for step in (10, 9):
        prefix = plain.write_checkpoint(tmp_path / f"模型-{step}", {})
    state = f'model_checkpoint_path: "{named}"\nall_model_checkpoint_paths: "模型-10"\n'
    (tmp_path / "checkpoint").write_bytes(state.encode())
    assert find_checkpoint(tmp_path) == find_checkpoint(tmp_path / "checkpoint") == prefix


def test_a_folder_must_leave_no_doubt(tmp_path, caplog):
    (tmp_path / "model.safetensors.index.json").touch()
    (tmp_path / "example_0.index").write_text("0 829\n")
    (tmp_path / "._a.ckpt.data-00000-of-00001").touch()
    assert find_checkpoint(tmp_path) is None
    assert find_checkpoint(tmp_path / "owner/model") is None
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "gone"')
    with pytest.raises(UserError, match="names the checkpoint gone"):
        find_checkpoint(tmp_path)
    prefix = plain.write_checkpoint(tmp_path / "a.ckpt", {})
    assert find_checkpoint(tmp_path) == prefix
    assert "names gone, which is not there" in caplog.text
    plain.write_checkpoint(tmp_path / "b.ckpt", {})
    with pytest.raises(UserError, match="holds 2 checkpoints"):
        find_checkpoint(tmp_path)


@pytest.mark.filterwarnings("ignore:.*invalid.* escape")  # from protobuf's text parser
@given(st.binary() | st.text('model_checkpoint_path: "\\{}\n07x').map(str.encode), st.booleans())
def test_an_arbitrary_state_file_does_not_hide_the_only_checkpoint(tmp_path, noise, as_path):
    prefix = plain.write_checkpoint(tmp_path / "m", {})
    content = b'model_checkpoint_path: "' + noise + b'"' if as_path else noise
    (tmp_path / "checkpoint").write_bytes(content)
    assert find_checkpoint(tmp_path) == prefix


@pytest.mark.parametrize("typed", [".", "m", "m.data-00000-of-00001"])
def test_a_missing_index_is_named(tmp_path, typed):
    plain.write_checkpoint(tmp_path / "m", {})
    (tmp_path / "m.index").unlink()
    with pytest.raises(UserError, match=r"m\.index: is missing"):
        find_checkpoint(tmp_path / typed)
