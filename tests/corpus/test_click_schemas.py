"""What the columns of a click log are taken for, and how a user says otherwise."""

import csv
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.data.clicks.cells import hash_of
from forerun.data.clicks.columns import choose_columns
from forerun.data.clicks.encoder import ClickEncoder
from forerun.data.clicks.features import Features, TableIndex
from forerun.data.clicks.rows import read_rows
from forerun.data.clicks.schema import Columns, read_schema, write_schema
from forerun.settings.dlrm import ColumnSettings

ROWS = 1200
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 2, ROWS)
SECONDS = 1_600_000_000 + 3600 * np.arange(ROWS)


@pytest.fixture
def write(tmp_path):
    def write(**columns):
        table = {"click": LABELS, "site": [f"s{n % 7}" for n in range(ROWS)], **columns}
        table = {name: values for name, values in table.items() if values is not None}
        with (tmp_path / "log.csv").open("w") as file:
            csv.writer(file).writerows([table, *zip(*table.values(), strict=False)])
        return tmp_path / "log.csv"

    return write


def chosen(path, **flags):
    return choose_columns(path, ColumnSettings(**flags))[0]


def first_rows(path, columns=None, **flags):
    return next(read_rows(path, columns or chosen(path, **flags)))[0]


def written(pattern):
    return [datetime.fromtimestamp(each, UTC).strftime(pattern) for each in SECONDS.tolist()]


def joined(separator, lengths=(1, 4), values=(0, 500)):
    cells = (RANDOM.integers(*values, RANDOM.integers(*lengths)) for _ in range(ROWS))
    return [separator.join(map(str, cell)) for cell in cells]


COUNTS, CODES = RANDOM.geometric(0.1, ROWS), RANDOM.choice([3, 17, 18, 240, 961], ROWS)
KINDS = [
    ("f1", COUNTS, "dense", True),
    ("f2", RANDOM.normal(40, 9, ROWS).round(), "dense", True),
    ("f3", 50 * RANDOM.poisson(4, ROWS), "dense", True),
    ("f4", RANDOM.lognormal(8, 2, ROWS).astype(int), "dense", True),
    ("f5", CODES, "categorical", True),
    ("f6", RANDOM.integers(0, 30, ROWS), "categorical", True),
    ("f7", RANDOM.permutation(10**5)[RANDOM.zipf(1.3, ROWS) % 10**5], "categorical", True),
    ("f8", RANDOM.integers(0, 2**62, 600).repeat(2), "categorical", True),
    ("C7", COUNTS, "categorical", False),
    ("deviceType", COUNTS, "categorical", False),
    ("age_level", COUNTS, "categorical", False),
    ("segid", COUNTS, "categorical", False),
    ("user_age", CODES, "dense", False),
    ("num_items", CODES, "dense", False),
    ("bid", CODES, "dense", False),
    ("user_id", np.arange(ROWS), "categorical", False),
    ("id", RANDOM.permutation(ROWS), "unused", True),
    ("k0", np.arange(ROWS), "unused", True),
    ("trace", [f"x{n:x}" for n in range(ROWS)], "unused", True),
    ("purchased", RANDOM.integers(0, 2, ROWS), "unused", True),
    ("purchased_before", RANDOM.integers(0, 2, ROWS), "dense", False),
    ("z1", LABELS * RANDOM.integers(0, 2, ROWS), "unused", True),
    ("z2", np.where(LABELS, RANDOM.random(ROWS), ""), "unused", True),
    ("z3", 1 - LABELS, "unused", True),
    ("z4", LABELS + RANDOM.random(ROWS), "dense", True),
    ("watch_time", RANDOM.random(ROWS), "unused", True),
    ("signup_date", written("%Y-%m-%d"), "unused", True),
    ("when", written("01/%m/%Y"), "unused", True),
    ("prices", [cell.replace("1", ".1") for cell in joined("|", values=(10, 11))], "unused", True),
    ("time_on_site", CODES, "dense", False),
    ("price_per_item", CODES, "dense", False),
    ("time_of_day", COUNTS, "categorical", False),
    ("sign_in_type", COUNTS, "categorical", False),
    ("item_no", COUNTS, "categorical", False),
    ("item_stock", COUNTS, "dense", True),
    ("maxbid", COUNTS / 8, "categorical", True),
    ("dwell_ms", COUNTS, "unused", True),
    ("converted", np.where(COUNTS > 5, "yes", "no"), "unused", True),
    ("date", written("%d-%b-%Y"), "categorical", True),
    ("date_", 1 + np.arange(ROWS) // 100, "categorical", True),
]


@pytest.mark.parametrize(("name", "values", "kind", "is_guess"), KINDS, ids=[k[0] for k in KINDS])
def test_a_column_is_told_by_its_values_and_its_name(write, name, values, kind, is_guess):
    columns, unused = choose_columns(write(**{name: values}), ColumnSettings())
    kinds = {"dense": columns.dense, "categorical": columns.categorical, "unused": unused}
    assert [each for each, names in kinds.items() if name in names] == [kind]
    assert list(columns.guesses) == [name] * is_guess


@pytest.mark.parametrize(
    "values",
    [
        np.where(LABELS, "click", "view"),
        np.where(LABELS, 2, 1 + 2 * (COUNTS % 2)),
        np.where(COUNTS > 30, "", LABELS + np.arange(1, ROWS + 1) / (2 * ROWS)),
    ],
    ids=["text", "codes", "gaps"],
)
def test_a_column_that_gives_the_label_away_is_warned_of(write, values):
    assert "gives the label away" in chosen(write(event_type=values)).guesses["event_type"]


def test_a_log_that_is_sorted_by_its_label_says_what_could_not_be_checked(write):
    assert "only by their names" in chosen(write(click=0 * LABELS)).guesses["click"]


def test_a_threshold_of_zero_is_the_one_that_outcomes_are_told_by(write):
    path = write(click=None, rating=LABELS - 1, z=LABELS * COUNTS)
    assert "follow from the label" in chosen(path, label_threshold=0).guesses["z"]


def test_naming_dense_columns_makes_the_other_whole_numbers_categories(write):
    path = write(n=COUNTS, hour=sorted(written("%y%m%d%H")[:24] * 50), C1=CODES, views=COUNTS)
    assert chosen(path, dense_columns="views").categorical == ["hour", "site", "n", "C1"]
    listed = chosen(path, categorical_columns="site")
    assert (listed.tables, listed.dense, listed.time) == (["site"], ["n", "views"], "hour")


@pytest.mark.parametrize(
    ("name", "values", "separator"),
    [
        ("a", joined("^"), "^"),
        ("a", joined(" ", (1, 30)), " "),
        ("a", joined(",", (1, 9), (1000, 9999)), ","),
        ("click_history", joined(";", (2, 3)), ";"),
        ("tags", ["new york,jazz", "rock"] * 600, ","),
        ("city", ["Paris, TX", "New York", "Oslo"] * 400, "|"),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_several_values_in_a_cell_are_found(write, name, values, separator):
    columns = chosen(path := write(**{name: values}))
    assert columns.separator_of(name) == separator
    assert first_rows(path).counts[:, 1].tolist() == [len(v.split(separator)) for v in values]
    assert chosen(path, value_separator="|").separator_of(name) == "|"


def test_a_vector_is_dense_however_it_is_written(write, tmp_path):
    vectors = RANDOM.normal(size=(ROWS, 3)).round(3)
    vectors[1] = 0
    lists = [None if number == 1 else each for number, each in enumerate(vectors.tolist())]
    pq.write_table(pa.table({"label": LABELS, "v": lists}), tmp_path / "log.parquet")
    expected = np.sign(vectors) * np.log1p(abs(vectors))
    assert first_rows(tmp_path / "log.parquet").dense == pytest.approx(expected)
    for spell in (str, lambda v: str(np.array(v)), lambda v: "|".join(map(str, v))):
        cells = [spell(each) if each else "" for each in lists]
        assert first_rows(write(v=cells)).dense == pytest.approx(expected)
    columns = chosen(write(v=cells))
    for cell, cause in [("1.5|2", "vectors of 3 numbers, not 2"), ("1|x|2", "not a finite number")]:
        with pytest.raises(UserError, match=f":4: column 'v' holds .*{cause}"):
            first_rows(write(v=[*cells[:2], cell]), columns)


def test_labels_are_found_and_ratings_need_a_threshold(write):
    assert chosen(write(click=None, clk=LABELS, member=LABELS[::-1])).label == "clk"
    assert chosen(write(click=None, converted=LABELS, sex=LABELS[::-1])).label == "converted"
    assert first_rows(write(click=2 * LABELS - 1)).labels.tolist() == LABELS.tolist()
    path = write(click=None, rating=[4.5, 3.5, 4], member=[0, 1, 0])
    assert first_rows(path, label_threshold=4).labels.tolist() == [1, 0, 1]
    with pytest.raises(UserError, match=r":2: column 'rating' holds '4.5', .* --label_threshold"):
        first_rows(path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("timestamp", SECONDS),
        ("time_ms", SECONDS * 1000),
        ("ts", SECONDS * 1.0),
        ("hour", written("%y%m%d%H")),
        ("dt", written("%Y%m%d%H")),
        ("seen", written("%Y-%m-%dT%H:%M:%SZ")),
        ("event_time", written("%Y-%m-%d %H:%M:%S UTC")),
        ("click_time", written("%Y-%m-%d %-H:%M")),
        ("date", written("%d.%m.%Y %H:%M")),
        ("date", written("%m/%d/%Y %I:%M %p")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_time_gives_the_order_the_hour_and_the_weekday(write, name, values):
    path = write(birth_date=written("%Y-%m-%d")[::-1], **{name: values})
    assert (chosen(path).time, chosen(path).time_features) == (name, ["hour", "weekday"])
    rows, moments = first_rows(path), (datetime.fromtimestamp(s, UTC) for s in SECONDS.tolist())
    assert (rows.times // 3600 == SECONDS // 3600).all()
    expected = [[hash_of(str(each.hour)), hash_of(str(each.weekday()))] for each in moments]
    assert rows.ids.reshape(ROWS, 3)[:, 1:].tolist() == expected


def test_zones_gaps_counters_and_ambiguous_times(write):
    rows = first_rows(write(time=["2024-01-01T01:00+09:00", "", "2023-12-31T20:00-05:00"]))
    assert rows.times.tolist() == [1704038400, -np.inf, 1704070800]
    assert rows.ids.reshape(3, 3)[:, 1].tolist() == list(map(hash_of, ["1", "", "20"]))
    assert chosen(write(day=written("%Y-%m-%d"))).time_features == ["weekday"]
    counted = chosen(write(timestamp=COUNTS))
    assert (counted.time, counted.time_features, counted.dense) == ("timestamp", [], [])
    assert chosen(write(timestamp=SECONDS), time_column="None").time is None
    path = write(when=["01/02/2024", "03/04/2024"])
    with pytest.raises(UserError, match="give --time_format '%d/%m/%Y' or '%m/%d/%Y'"):
        chosen(path, time_column="when")
    assert first_rows(path, time_column="when", time_format="%d/%m/%Y").times[0] == 1706745600
    for bad in ("soon", SECONDS[0] * 1000):
        with pytest.raises(UserError, match=r":1001: column 'ts' holds .* not a time in the"):
            first_rows(write(ts=[*SECONDS[:999], bad]))


def test_weights_are_checked(write):
    assert first_rows(write(sample_weight=[2, 0.5])).weights.tolist() == [2, 0.5]
    assert "--weight_column" in chosen(write(weight=[2, 0.5])).guesses["weight"]
    for bad in (-1, ""):
        with pytest.raises(UserError, match=r":3: column 'w' .* a number of 0 or more"):
            first_rows(write(w=[2, bad]), weight_column="w")


entries = st.dictionaries(st.integers(0, 9), st.sampled_from([1, 1, 1, 2.5]), min_size=1)


@given(st.lists(st.tuples(st.sampled_from([-1, 1]), entries), min_size=1, max_size=8))
def test_any_libsvm_file_keeps_its_indexes_and_values(tmp_path, rows):
    rows = [(-1, {}), *rows]
    lines = (" ".join([f"{y:+}", *(f"{i}:{v}" for i, v in row.items())]) for y, row in rows)
    (path := tmp_path / "a.txt").write_text("\n".join(lines))
    valued = sorted({index for _, row in rows for index, value in row.items() if value != 1})
    found = first_rows(path)
    assert found.labels.tolist() == [label > 0 for label, _ in rows]
    assert np.allclose(np.expm1(found.dense), [[row.get(i, 0) for i in valued] for _, row in rows])
    assert found.ids.tolist() == [hash_of(str(i)) for _, row in rows for i in row or [""]]


def test_libfm_and_libffm_have_a_table_for_each_field(tmp_path, caplog):
    (path := tmp_path / "a.libfm").write_text("5 0:1 7:1 9:0.5 # first\n\n2 qid:3 1:1 8:1 9:2\n")
    columns = chosen(path, label_threshold=4)
    assert (columns.dense, columns.categorical) == (["value_9"], ["field_1", "field_2"])
    assert first_rows(path, columns).ids.tolist() == list(map(hash_of, "0718"))
    for text, cause in [
        ("1 0:1 7:1 9:1\n1 0:1 9:1\n", ":2: the row has 2 entries where 3 are expected"),
        ("1 0:1 7:1 9:1\n" * 2 + "1 0:1 x:1 9:1\n", ":3: 'x:1' is neither index:value nor"),
    ]:
        path.write_text(text)
        with pytest.raises(UserError, match=cause):
            first_rows(path, columns)
    path.write_text("0:3 7:1 8:1\n")
    ((rows, _),) = read_rows(path, columns, needs_labels=False)
    assert rows.labels is None and "1 values other than 1 are read as 1" in caplog.text
    path.write_text("1 0:3:1 4:8:1 4:9:1\n0 4:9:1\n")
    assert first_rows(path).counts.tolist() == [[1, 2], [1, 1]]


names = st.text("aé :#'\"{,1", min_size=1, max_size=4)


@given(st.lists(names, min_size=5, max_size=5, unique=True), st.sampled_from([None, "^", "\t"]))
def test_a_schema_file_says_what_was_inferred(tmp_path, names, separator):
    label, vector, sequence, time, unused = names
    columns = Columns(
        *(label, [vector], [sequence], "|"),
        separators={sequence: separator},
        poolings={sequence: "mean"},
        vectors={vector: 3},
        label_threshold=3.5,
        guesses={unused: "a: b"},
        time=time,
        time_format="%y%m%d%H",
        time_features=["hour"],
        user=sequence,
    )
    write_schema(tmp_path / "schema.yaml", columns, [unused])
    assert read_schema(tmp_path / "schema.yaml") == columns


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"n": dense', '"n": number', r":\d+: n: expected dense, categorical or ignored"),
        ('"n": dense', '"n": {kind: dense, width: 0}', "its width must be"),
        ('"n": dense', '"n": {kind: dense, pooling: sum}', "a dense column has no option"),
        ('"n": dense', "no: dense", "put this column's name in quotes"),
        ('"n": dense', "click: dense", "the label cannot be a feature too"),
        ("weight:", "wieght:", ":4: wieght: is no key of a schema; did you mean weight"),
        ("time_features: []", "time_features: [hour]", "these need a time column"),
    ],
)
def test_a_faulty_schema_is_named(write, tmp_path, old, new, cause):
    write_schema(schema := tmp_path / "schema.yaml", chosen(path := write(n=COUNTS)), [])
    schema.write_text(schema.read_text().replace(old, new))
    with pytest.raises(UserError, match=cause):
        chosen(path, schema=schema)


def test_values_in_memory_are_encoded_as_the_same_in_a_file(tmp_path):
    tags = [["[PAD]", "a", "[PAD]"], ["[x]"], ["a|b"], []]
    table = pa.table({"label": [0, 1, 0, 1], "tags": tags, "price": [1.5, 2, 3, 4]})
    pq.write_table(table, path := tmp_path / "log.parquet")
    features = Features(chosen(path), [TableIndex(1 << 30)])
    expected = features.with_table_rows(first_rows(path))
    rows = [row | {"price": np.array(row["price"])} for row in table.to_pylist()]
    arrays = ClickEncoder(features)(rows)
    assert arrays["ids_0"][arrays["ids_0"] >= 0].tolist() == expected.ids.tolist()
    assert arrays["dense"].tolist() == expected.dense.tolist()


def test_the_public_logs(test_data):
    def schema(name):
        columns, unused = choose_columns(test_data / "clicks" / name, ColumnSettings())
        return columns, (columns.label, columns.time, columns.dense, unused)

    assert schema("avazu-sample.csv")[1] == ("click", "hour", [], ["id"])
    assert schema("movielens.csv.gz")[1] == ("label", "timestamp", ["age"], [])
    taobao, roles = schema("fuxictr/taobao.csv")
    assert roles == ("clk", "time_stamp", ["price"], [])
    assert (taobao.separators, taobao.user) == ({"click_sequence": "^"}, "userid")
    numerical = [f"numerical_{n}" for n in range(1, 64)]
    assert schema("fuxictr/two-labels.csv")[1] == ("click", None, numerical, ["conversion"])
    vectors, roles = schema("fuxictr/dense-vectors.parquet")
    assert (roles[2], vectors.vectors) == (["feat1", "feat2", "feat3"], {"feat3": 96})
