import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import xxhash
from formats import plain
from hypothesis import given
from hypothesis import strategies as st

from forerun.files.errors import UserError
from forerun.formats.tfrecord import PretrainingRecords, dataset


def google_example(number, **changes):
    features = {
        "input_ids": [101, 1000 + number, 103, 102, 103, 102, 0, 0],
        "input_mask": [1, 1, 1, 1, 1, 1, 0, 0],
        "segment_ids": [0, 0, 0, 0, 1, 1, 0, 0],
        "masked_lm_positions": [2, 4, 0],
        "masked_lm_ids": [30_000, 7, 0],
        "masked_lm_weights": [1.0, 1.0, 0.0],
        "next_sentence_labels": [number % 2],
    }
    return {name: values for name, values in (features | changes).items() if values is not None}


def pytorch_example(labels, **more):
    return {
        "input_ids": [101, 103, 103, 102, 0],
        "attention_mask": [1, 1, 1, 1, 0],
        "token_type_ids": [0, 0, 1, 1, 0],
        "labels": labels,
        **more,
    }


def write_files(folder, sizes):
    numbers = iter(range(sum(sizes)))
    return [
        plain.write_examples(folder / f"{file}", [google_example(next(numbers)) for _ in range(n)])
        for file, n in enumerate(sizes)
    ]


def assert_holds(batch, examples):
    def column(name):
        return [example[name] for example in examples]

    assert batch.input_ids.tolist() == column("input_ids")
    assert batch.lengths.tolist() == list(map(sum, column("input_mask")))
    assert batch.segment_ids.tolist() == column("segment_ids")
    assert batch.masked_positions.tolist() == column("masked_lm_positions")
    assert batch.masked_ids.tolist() == column("masked_lm_ids")
    assert batch.masked_weights.tolist() == column("masked_lm_weights")
    if "next_sentence_labels" in examples[0]:
        assert batch.pair_labels[:, None].tolist() == column("next_sentence_labels")
    else:
        assert batch.pair_labels is None


@pytest.mark.parametrize(
    "stems", [["bert-nsp", "albert-sop-ngram"], ["qunbb-zh-wwm"], ["qunbb-mlm-only"]]
)
def test_upstream_files_give_their_examples_and_token_counts(test_data, tmp_path, stems):
    paths = [test_data / "tfrecord" / f"{stem}.tfrecord" for stem in stems]
    examples = [e for path in paths for e in json.loads(path.with_suffix(".json").read_text())]
    records = PretrainingRecords(paths, tmp_path)
    order = np.random.default_rng(0).permutation(len(records))
    assert len(records) == len(examples)
    assert_holds(records.read(order), [examples[number] for number in order])

    counts = Counter()
    for example in examples:
        tokens = example["input_ids"][: sum(example["input_mask"])]
        for slot in range(int(sum(example["masked_lm_weights"]))):
            tokens[example["masked_lm_positions"][slot]] = example["masked_lm_ids"][slot]
        counts.update(tokens)
    assert {id_: n for id_, n in enumerate(records.summary.token_counts) if n} == counts


def test_records_are_numbered_through_the_files(tmp_path, monkeypatch, few_descriptors):
    monkeypatch.setattr(dataset, "_BLOCK_BYTES", 500)
    records = PretrainingRecords(write_files(tmp_path, [0, 7, 0, 0, *[1] * 60, 0]), tmp_path / "i")
    numbers = [3, 3, *reversed(range(67))]
    assert len(records) == 67
    assert_holds(records.read(numbers), [google_example(number) for number in numbers])
    assert records.read([]).masked_ids.shape == (0, 3)
    for outside in (-1, 67):
        with pytest.raises(IndexError, match="0 to 66"):
            records.read([outside])


def test_order_of_features_and_packing_do_not_matter(tmp_path):
    examples = [dict(reversed(google_example(number).items())) for number in range(4)]
    paths = [
        plain.write_examples(tmp_path / "a", examples[:2], packed=False),
        plain.write_examples(tmp_path / "b", examples[2:], name_first=False),
    ]
    assert_holds(PretrainingRecords(paths, tmp_path).read(range(4)), examples)


@pytest.mark.parametrize("pairs", [{}, {"next_sentence_label": [1]}])
def test_labels_per_position_become_slots_of_one_width(tmp_path, pairs):
    labels = [[-100, -100, 0, -100, -100], [-100, 500, 600, -100, -100], [-100] * 5]
    path = plain.write_examples(tmp_path / "a", [pytorch_example(row, **pairs) for row in labels])
    records = PretrainingRecords([path], tmp_path)
    batch = records.read([0, 1, 2])
    assert batch.masked_positions.tolist() == [[2, 0], [1, 2], [0, 0]]
    assert batch.masked_ids.tolist() == [[0, 0], [500, 600], [0, 0]]
    assert batch.masked_weights.tolist() == [[1, 0], [1, 1], [0, 0]]
    assert batch.lengths.tolist() == [4, 4, 4]
    assert batch.segment_ids.tolist() == [[0, 0, 1, 1, 0]] * 3
    np.testing.assert_equal(batch.pair_labels, [1, 1, 1] if pairs else None)
    assert records.read([2]).masked_ids.shape == (1, 2)


def test_the_summary_is_right_and_is_found_again_without_a_second_check(tmp_path, monkeypatch):
    paths = write_files(tmp_path, [2, 1])
    monkeypatch.setattr(dataset, "check", Mock(wraps=dataset.check))
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(PretrainingRecords, [paths] * 8, [tmp_path / "i"] * 8))
    assert dataset.check.call_count == 1
    for summary in (records.summary for records in opened):
        assert (summary.largest_token_id, summary.largest_segment_id) == (30_000, 1)
        assert (summary.layout.sequence_length, summary.layout.prediction_slots) == (8, 3)
        counts = {id_: n for id_, n in enumerate(summary.token_counts) if n}
        assert counts == {7: 3, 101: 3, 102: 6, 1000: 1, 1001: 1, 1002: 1, 30_000: 3}
        assert [(file.path, file.records, file.digest) for file in summary.files] == [
            (path, n, xxhash.xxh3_128_hexdigest(path.read_bytes()))
            for path, n in zip(paths, [2, 1], strict=True)
        ]


@pytest.mark.parametrize("suffix", ["json", "offsets"])
def test_a_stale_or_cut_off_index_is_built_again(tmp_path, suffix):
    PretrainingRecords(write_files(tmp_path, [2]), tmp_path / "i")
    paths = write_files(tmp_path, [3])
    assert len(PretrainingRecords(paths, tmp_path / "i")) == 3
    for path in (tmp_path / "i").glob(f"*.{suffix}"):
        path.write_bytes(path.read_bytes()[:16])
    assert_holds(PretrainingRecords(paths, tmp_path / "i").read([2]), [google_example(2)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"segment_ids": None}, "has no feature segment_ids"),
        ({"next_sentence_labels": None}, "has no feature next_sentence_labels"),
        ({"input_ids": [101, 102]}, "has 2 values in input_ids, where 8"),
        ({"masked_lm_ids": [5] * 20}, "has 20 values in masked_lm_ids, where 3"),
        ({"masked_lm_weights": [1, 1, 0]}, "has masked_lm_weights of type int64"),
        ({"masked_lm_weights": [1.0, float("nan"), 0.0]}, "has negative or non-finite"),
        ({"input_ids": [-1] * 8}, "has a value outside 0 to 4,194,303 in input_ids"),
        ({"masked_lm_ids": [2**40, 1, 0]}, "predicts an id outside"),
        ({"masked_lm_positions": [2, 6, 0]}, "predicts outside its tokens"),
        ({"input_mask": [0, 1] * 4}, "has padding before a token"),
        ({"input_mask": [0] * 8}, "has no tokens"),
        ({"next_sentence_labels": [2]}, "has a value outside 0 to 1 in next_sentence_labels"),
    ],
)
def test_a_faulty_record_is_named_before_training(tmp_path, monkeypatch, change, cause):
    monkeypatch.setattr(dataset, "_BLOCK_BYTES", 500)
    examples = [google_example(n, **(change if n == 4 else {})) for n in range(6)]
    paths = [*write_files(tmp_path, [2]), plain.write_examples(tmp_path / "bad", examples)]
    with pytest.raises(UserError, match=f"bad: record 5 {cause}"):
        PretrainingRecords(paths, tmp_path / "i")
    assert {path.suffix for path in (tmp_path / "i").iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ([], "holds no records"),
        ([{"image": [b"..."]}], "record 1 is not a BERT pre-training example.*it has image"),
        ([google_example(0, input_ids=[])], "record 1 has no values in input_ids"),
        ([google_example(0, next_sentence_labels=None), google_example(1)], "record 2 .* lacks"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, examples, cause):
    with pytest.raises(UserError, match=cause):
        PretrainingRecords([plain.write_examples(tmp_path / "a", examples)], tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("absent", "no such file"), (".", "is a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        PretrainingRecords([tmp_path / name], tmp_path)


def test_damage_after_the_check_is_still_found(tmp_path):
    first, second = write_files(tmp_path, [2, 3])
    records = PretrainingRecords([first, second], tmp_path)
    plain.flip(second, -20)
    with pytest.raises(UserError, match="/1: record 3 was damaged"):
        records.read([4, 0, 2])
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(UserError, match="/0: record 2 was damaged, cut off"):
        records.read([0, 1])


@given(st.integers(0, 220), st.binary(min_size=1, max_size=3), st.booleans())
def test_a_garbled_example_is_usable_or_refused(tmp_path_factory, position, noise, per_position):
    features = pytorch_example([-100, 5, 6, -100, -100]) if per_position else google_example(0)
    sound = plain.example(features)
    garbled = sound[:position] + noise + sound[position + len(noise) :]
    path = tmp_path_factory.mktemp("garbled") / "a"
    path.write_bytes(plain.record(garbled) + plain.record(sound))
    try:
        batch = PretrainingRecords([path], path.parent).read([0, 1])
    except UserError as error:
        assert error.cause.startswith(("record 1 ", "record 2 "))
    else:
        assert (batch.masked_positions < batch.lengths[:, None]).all()
        assert batch.input_ids[1].tolist() == features["input_ids"]
