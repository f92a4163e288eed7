import bz2
import gzip
import json
import struct
import zlib

import numpy as np
import pytest
from formats import plain
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from forerun.files.errors import UserError
from forerun.formats.tfrecord import encode_records, is_tfrecord, read_examples
from forerun.formats.tfrecord.example import decode_column, parse_feature
from forerun.formats.tfrecord.framing import BadRecord

INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, 127, 128, 16383, 16384, 2**21])
FLOATS = st.floats(width=32, allow_nan=False)
VALUES = st.lists(INTEGERS) | st.lists(FLOATS) | st.lists(st.binary())
THREE = [{"ids": [number, 300]} for number in range(3)]


@pytest.mark.parametrize("stem", ["bert-nsp", "albert-sop-ngram", "qunbb-zh-wwm", "qunbb-mlm-only"])
def test_upstream_files_read_as_tensorflow_reads_them(test_data, stem):
    path = test_data / "tfrecord" / f"{stem}.tfrecord"
    assert is_tfrecord(path)
    assert list(read_examples(path)) == json.loads(path.with_suffix(".json").read_text())


@given(st.lists(st.dictionaries(st.text(), VALUES), max_size=3), st.booleans(), st.booleans())
def test_any_encoding_of_an_example_is_read(tmp_path, examples, packed, name_first):
    path = plain.write_examples(tmp_path / "a", examples, packed=packed, name_first=name_first)
    assert list(read_examples(path)) == examples


@given(st.data(), st.integers(0, 4), st.sampled_from([1, 2, 31, 32, 125, 126, 128]))
def test_arrays_encode_to_the_bytes_of_the_plain_writer(data, rows, width):
    features = {
        "any": data.draw(arrays(np.int64, (rows, width), elements=INTEGERS)),
        "narrow": data.draw(arrays(np.uint16, (width, rows))).T,
        "权重": data.draw(arrays(np.float32, (width, rows), elements=FLOATS)).T,
    }
    expected = [{name: v[row].tolist() for name, v in features.items()} for row in range(rows)]
    assert encode_records(features) == [plain.record(plain.example(e)) for e in expected]


def test_a_batch_of_many_blocks_reads_back(tmp_path):
    ids = np.random.default_rng(0).integers(0, 200_000, (70, 9000))
    features = {"ids": ids, "odd": ids[:, :2] % 2 == 1, "none": ids[:, :0]}
    (tmp_path / "a").write_bytes(b"".join(encode_records(features)))
    examples = list(read_examples(tmp_path / "a"))
    for name, values in features.items():
        assert [example[name] for example in examples] == values.tolist()


@pytest.mark.parametrize("shapes", [[], [(3,)], [(3, 2), (4, 2)]])
def test_only_matrices_of_equal_height_are_encoded(shapes):
    with pytest.raises(ValueError, match="2-D with the same number of rows"):
        encode_records({str(shape): np.zeros(shape) for shape in shapes})


@given(st.data(), st.sampled_from(["int64", "float32"]), st.sampled_from([1, 3, 32, 128]))
def test_batch_decoding_agrees_with_protobuf_also_on_damaged_features(data, kind, width):
    elements = INTEGERS if kind == "int64" else FLOATS
    rows = data.draw(arrays(kind, (3, width), elements=elements)).tolist()
    features = [bytearray(plain.feature(row)) for row in rows]
    for row, position, byte in data.draw(
        st.lists(st.tuples(st.integers(0, 2), st.integers(-4, 4), st.integers(0, 255)), max_size=1)
    ):
        features[row][position] = byte
    examples = [{"x": bytes(feature)} for feature in features]
    try:
        expected = [parse_feature(example["x"]) for example in examples]
    except BadRecord:
        expected = None
    if expected and all(found == kind and len(values) == width for found, values in expected):
        column = decode_column(examples, "x", kind, width)
        np.testing.assert_array_equal(column, [values for _, values in expected])
    else:
        with pytest.raises(BadRecord):
            decode_column(examples, "x", kind, width)


def test_a_long_and_a_short_row_do_not_make_up_for_each_other():
    examples = [{"x": plain.feature(row)} for row in ([300, 1], [300, 1, 2], [300])]
    with pytest.raises(BadRecord, match="has 3 values in x, where 2") as caught:
        decode_column(examples, "x", "int64", 2)
    assert caught.value.row == 1


def test_every_flipped_byte_names_its_record(tmp_path):
    path = plain.write_examples(tmp_path / "a", THREE)
    size = path.stat().st_size
    for position in range(size):
        plain.flip(path, position)
        with pytest.raises(UserError, match=f"record {1 + 3 * position // size} is damaged"):
            list(read_examples(path))
        plain.flip(path, position)


def test_every_cut_inside_a_record_names_it(tmp_path):
    path = plain.write_examples(tmp_path / "a", THREE)
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        whole, rest = divmod(size, len(data) // 3)
        if rest:
            with pytest.raises(UserError, match=f"record {whole + 1} is .*cut off") as caught:
                list(read_examples(path))
            assert caught.value.path == path
        else:
            assert list(read_examples(path)) == THREE[:whole]


def test_a_huge_length_is_refused_before_it_is_read(tmp_path):
    length = struct.pack("<Q", 2**60)
    (tmp_path / "a").write_bytes(length + plain.checksum(length))
    with pytest.raises(UserError, match=r"record 1 has .* over the limit"):
        list(read_examples(tmp_path / "a"))


@pytest.mark.parametrize(
    ("compress", "name"),
    [(gzip.compress, "gzip-"), (zlib.compress, "zlib-"), (bz2.compress, "")],
)
def test_compressed_records_are_recognised_and_explained(tmp_path, compress, name):
    path = plain.write_examples(tmp_path / "a", THREE)
    path.write_bytes(compress(path.read_bytes()))
    assert is_tfrecord(path)
    with pytest.raises(UserError, match=f"is a {name}compressed TFRecord file; decompress"):
        list(read_examples(path))


@pytest.mark.parametrize(
    "content", [b"", b"Plain text.\n", gzip.compress(b"text", mtime=0), b"\x1f\x8b!"]
)
def test_other_files_are_not_tfrecords(tmp_path, content):
    (tmp_path / "a.tfrecord").write_bytes(content)
    assert not any(map(is_tfrecord, [tmp_path / "a.tfrecord", tmp_path, tmp_path / "absent"]))


@given(st.binary(min_size=1))
def test_arbitrary_bytes_are_refused(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match="is not a TFRecord file"):
        list(read_examples(tmp_path / "a"))


@given(st.binary(), st.integers(0, 30))
def test_an_arbitrary_payload_is_an_example_or_is_refused(tmp_path, noise, position):
    payload = plain.example({"ids": [1, 300], "weights": [0.5]})
    payload = payload[:position] + noise + payload[position + len(noise) :]
    (tmp_path / "a").write_bytes(plain.record(payload))
    try:
        assert len(list(read_examples(tmp_path / "a"))) == 1
    except UserError as error:
        assert error.cause == "record 1 is not a tf.train.Example"
