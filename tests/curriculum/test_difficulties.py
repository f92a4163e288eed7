import json
import math
from collections import Counter

import numpy as np
import pytest
from ds_configs import config, metric, write, write_index, write_table
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.data.batching.ragged import offsets_of
from forerun.data.curriculum.difficulty import Difficulties, DifficultyAnalyzer
from forerun.formats.indexed_rows import read_indexed_rows
from forerun.settings.deepspeed import read_deepspeed_config

ROWS = [[1, 1, 1], [2, 3], [1, 1], [4], [1, 2, 1]]


def analyzer(rows, **options):
    def read(numbers):
        chosen = [rows[number] for number in numbers]
        ids = np.array([token for row in chosen for token in row], np.int64)
        return ids, offsets_of(np.array([len(row) for row in chosen]))

    return DifficultyAnalyzer(len(rows), read, **options)


def ranking(name, functions=None, rows=ROWS, **keys):
    read = read_deepspeed_config(config(metrics={name: metric(1, 9, **keys)}))
    return Difficulties(analyzer(rows), functions or {}).ranking(
        name, read.efficiency.metrics[name]
    )


def rows_of(table):
    return [row.tolist() for row in np.split(table.values, table.lengths.cumsum()[:-1])]


def test_the_analyzers_files_and_rarities_are_reproduced(test_data):
    folder = test_data / "data-efficiency" / "analyzer"
    content = json.loads((folder / "content.json").read_text())
    for name, expected in content["files"].items():
        assert rows_of(read_indexed_rows(str(folder / name))) == expected["rows"]
    expected = content["files"]["vocab_rarity/vocab_rarity_sample_to_metric"]["rows"]
    samples = [[token for token in row if token] for row in content["samples"]]
    assert analyzer(samples, vocab_size=32).rarities.tolist() == [row[0] for row in expected]


@given(st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1, max_size=9))
def test_rarity_is_the_summed_surprise(rows):
    rows *= 700  # several chunks, for several threads
    counts = Counter(token for row in rows for token in row)
    total = sum(max(counts[token], 1) for token in range(10))
    expected = [int(sum(-math.log(counts[token] / total) for token in row)) for row in rows[:9]]
    assert analyzer(rows, vocab_size=10, threads=3).rarities[:9].tolist() == expected


def test_built_in_metrics_break_ties_by_number():
    assert ranking("seqlen").order.tolist() == [3, 1, 2, 0, 4]
    assert ranking("seqlen_vocab_rarity").order.tolist() == [3, 2, 1, 0, 4]
    assert ranking("voc", index_to_sample_path="absent").order.tolist() == [0, 2, 3, 4, 1]


def test_a_users_function_may_give_fractions():
    ranked = ranking("mean", {"mean": np.mean})
    assert (ranked.order.tolist(), ranked.values.tolist()) == ([0, 2, 4, 1, 3], [1, 1, 2, 3, 4])
    with pytest.raises(UserError, match="metric mean gives no number for example 3: IndexError"):
        ranking("mean", {"mean": lambda ids: ids[1]})
    with pytest.raises(UserError, match="--metric_functions mean="):
        ranking("mean")


def test_index_files_win_over_a_built_in_metric_and_are_found_beside_the_config(tmp_path):
    write_index(tmp_path, [5, 3, 9, 3, 1])
    keys = {f"{name}_path": name for name in ("index_to_sample", "index_to_metric")}
    path = write(tmp_path / "ds.json", config(metrics={"seqlen": metric(1, 9, **keys)}))
    read = read_deepspeed_config(path).efficiency.metrics["seqlen"]
    ranked = Difficulties(analyzer(ROWS), {}).ranking("seqlen", read)
    assert (ranked.order.tolist(), ranked.admitted(read, 4)) == ([4, 1, 3, 0, 2], 3)


@pytest.mark.parametrize(
    ("samples", "values", "message"),
    [
        ([[0, 1], [2, 3]], [[1], [2]], "numbers 4 examples, but the training data has 5"),
        ([[0, 1], [2, 3, 7]], [[1], [2]], "does not list each of the 5 examples once"),
        ([[0, 1], [2, 3, 4]], [[1], [2], [3]], "percentile_merged file serves only"),
        ([[0, 1], [2, 3, 4]], [[2], [1]], "is no index_to_metric"),
        ([[0, 1], [2, 3, 4]], None, "no such file"),
    ],
)
def test_an_index_of_other_examples_is_refused(tmp_path, samples, values, message):
    keys = {
        "index_to_sample_path": write_table(tmp_path / "samples", samples),
        "index_to_metric_path": write_table(tmp_path / "values", values) if values else "absent",
    }
    with pytest.raises(UserError, match=message):
        ranking("seqlen", **keys)


@given(place=st.integers(0, 77), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_index_is_refused_or_still_gives_its_values(tmp_path, place, byte, cut):
    name = write_table(tmp_path / "table", [[7, 300], [], [9]], code=6, dtype="<u2")
    content = bytearray((tmp_path / "table.idx").read_bytes())
    content[place:] = b"" if cut else bytes([byte]) + content[place + 1 :]
    (tmp_path / "table.idx").write_bytes(content)
    try:
        table = read_indexed_rows(name)
    except UserError as error:
        assert error.path.stem == "table"
    else:
        assert table.values.tolist() == [7, 300, 9]
