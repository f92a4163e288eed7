import csv
import gzip
import io
import math
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.data.clicks import build, readers
from forerun.data.clicks.cells import UNLABELLED
from forerun.data.clicks.columns import choose_columns, infer_columns
from forerun.data.clicks.rows import read_logs, read_rows
from forerun.data.clicks.schema import Columns
from forerun.data.clicks.store import ClickStore
from forerun.data.corpus.sources import find_sources
from forerun.settings.dlrm import ColumnSettings

CLEAN = """\
clicked,price,age,user_id,city,tags
1,1.5,31,17,Köln,a|b
0,-2,,18,"Paris, TX",
0,,40,,Oslo,c
1,1200.25,7,17,,b|c|a
"""
COLUMNS = Columns("clicked", ["price", "age"], ["user_id", "city", "tags"], "|", user="user_id")
CRITEO_ROW = ["1", *map(str, range(13)), *(f"{n:08x}" for n in range(26))]


def scaled(number):
    return pytest.approx(math.copysign(math.log1p(abs(number)), number), rel=1e-6)


def hashed(*values):
    return [xxhash.xxh32_intdigest(value.encode()) for value in values]


EXPECTED = [
    (1, [scaled(1.5), scaled(31)], [hashed("17"), hashed("Köln"), hashed("a", "b")]),
    (0, [scaled(-2), 0], [hashed("18"), hashed("Paris, TX"), hashed("")]),
    (0, [0, scaled(40)], [hashed(""), hashed("Oslo"), hashed("c")]),
    (1, [scaled(1200.25), scaled(7)], [hashed("17"), hashed(""), hashed("b", "c", "a")]),
]


def as_lists(rows):
    ids = iter(rows.ids.tolist())
    bags = [[[next(ids) for _ in range(count)] for count in row] for row in rows.counts.tolist()]
    return list(zip(rows.labels.tolist(), rows.dense.tolist(), bags, strict=True))


def read(path, columns=None, **settings):
    columns = columns or choose_columns(path, ColumnSettings(**settings))[0]
    return [row for rows, _ in read_rows(path, columns) for row in as_lists(rows)]


@pytest.fixture
def write(tmp_path):
    def write(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def rewritten(change=lambda cell: cell, **dialect):
    text = io.StringIO()
    rows = csv.reader(CLEAN.splitlines())
    csv.writer(text, **dialect).writerows([change(cell) for cell in row] for row in rows)
    return text.getvalue()


AS_SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": rewritten(delimiter="\t").encode("utf-16"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308").rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": rewritten(lambda cell: cell.replace(".", ","), delimiter=";"),
    "quoted decimal commas": rewritten(lambda cell: cell.replace(".", ",")),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "bars": rewritten(delimiter="|"),
    "spaces": CLEAN.replace(",", ", ").replace(",  TX", ", TX"),
    "title": "Clicks, March 2024\n\n" + CLEAN,
    "padded title": "Export,,,,,\nRows:,4,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("c\n", "c\n\n,,,,,\n  \n") + ",,\n",
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "header case": CLEAN.replace("clicked,price", " Clicked,PRICE "),
    "pandas": "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines()))
    .replace(",17,", ",17.0,")
    .replace("a|b", "\"['a', 'b']\"")
    .replace("b|c|a", "['b' 'c' 'a']"),
    "words": CLEAN.replace("-2,,", "−2,NA,").replace("\n1,", "\nTRUE,").replace("\n0,,", "\n0,-,"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_log_reads_the_same_however_it_was_saved(write, form):
    path = write(AS_SAVED[form])
    assert read(path) == read(path, COLUMNS) == EXPECTED


def test_parquet_gives_what_the_csv_gives(tmp_path):
    table = {
        "tags": [["a", "b"], [], ["c", None], ["b", "c", "a"]],
        "clicked": [True, False, False, True],
        "price": [1.5, -2, math.nan, 1200.25],
        "age": pa.array([31, None, 40, 7], pa.int16()),
        "user_id": [17.0, 18.0, math.nan, 17.0],
        "city": pa.array(["Köln", "Paris, TX", "Oslo", None]).dictionary_encode(),
    }
    pq.write_table(pa.table(table), path := tmp_path / "log.parquet", row_group_size=3)
    assert read(path, COLUMNS) == EXPECTED
    columns, _ = choose_columns(path, ColumnSettings())
    assert (columns.dense, columns.categorical) == (["price", "age"], ["tags", "user_id", "city"])

    pq.write_table(pa.table({**table, "clicked": [0, 1, 2, 0]}), path)
    with pytest.raises(UserError, match="row 3: column 'clicked' holds '2', but a label must be"):
        read(path)
    pq.write_table(pa.table({**table, "city": [{"x": 1}] * 4}), path)
    with pytest.raises(UserError, match=r"column 'city' .* cannot be a category"):
        read(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="not a readable Parquet file"):
        read(path)


cell_text = st.text('ab ,;"\n|\té', max_size=6)
logs = st.lists(
    st.tuples(st.integers(0, 1), st.none() | st.floats(-1e9, 1e9, width=32), cell_text), min_size=1
)


@given(logs, st.sampled_from(",;"), st.integers(1, 80), st.data())
def test_any_log_is_read_and_any_fault_placed(write, monkeypatch, rows, delimiter, block, data):
    monkeypatch.setattr(readers, "_BLOCK_CHARACTERS", block)
    columns = Columns("label", ["x"], ["c"], "|")

    def text(rows):
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([columns.names, *rows])
        return out.getvalue()

    def bag(cell):
        return hashed(*(list(filter(None, map(str.strip, cell.split("|")))) or [""]))

    expected = [(label, [scaled(x or 0)], [bag(cell)]) for label, x, cell in rows]
    assert read(write(text(rows)), columns) == expected

    at = data.draw(st.integers(0, len(rows)))
    bad = data.draw(st.sampled_from([(2, 0, "a"), (1, "x", "a"), (1, 0), (1, 0, "a", "b")]))
    with pytest.raises(UserError) as caught:
        read(write(text([*rows[:at], bad, *rows[at:]])), columns)
    assert caught.value.line == text(rows[:at]).count("\n") + 1


def criteo(*rows):
    return "".join("\t".join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (CLEAN + "1,2,3,4\n", 6, "4 fields, but the header has 6: it ends before column 'city'"),
        (CLEAN + "1,2,3,4,5,6,7\n", 6, "has 7 fields, .* after column 'tags'"),
        (CLEAN + "2,2,3,4,a,b\n", 6, "column 'clicked' holds '2', but a label must be 0 or 1"),
        (CLEAN + ",2,3,4,a,b\n", 6, "column 'clicked' is empty"),
        (CLEAN + "\n1,2,old,4,a,b\n", 7, "column 'age' holds 'old', which is not a finite number"),
        (CLEAN + "1,inf,3,4,a,b\n", 6, "column 'price' holds 'inf'"),
        (CLEAN + '1,"1,234",3,4,a,b\n', 6, "'1,234', which may have a thousands separator"),
        (CLEAN + '1,2,3,4,"a,b\n1,2,3,4,a,b\n', 6, "quote in this row is not closed"),
        (CLEAN + "1,2,3,4,a," + "b|" * 70_000, 6, "more than the limit of 65,535 values"),
        (CLEAN.replace("age", "price"), 1, "2 columns named 'price'"),
        (CLEAN.partition("\n")[2], 1, "has no header, and its rows have 6 fields"),
        (CLEAN.partition("\n")[0], None, "has no rows"),
        ("\n", None, "is empty"),
        ("Some prose.\nMore of it.\n", 1, "is not a table"),
        ("a,b,c\n3,4,x\n", 1, "no column 'label' .* --label_column"),
        ("label,b,c\n1,4,5\n", 1, "no column that looks categorical"),
        (",".join(["label", *map("c{}".format, range(5000))]), 1, "the limit is 4,096"),
        (criteo(CRITEO_ROW[:-2], CRITEO_ROW, CRITEO_ROW), 1, "38 fields, but Criteo.* 40"),
        (criteo(CRITEO_ROW, CRITEO_ROW[:-1]), 2, "39 fields"),
        (criteo(["yes", *CRITEO_ROW[1:]], CRITEO_ROW), 1, "column 'label' holds 'yes'"),
        (criteo(["y", *CRITEO_ROW[1:]], CRITEO_ROW), 1, "column 'label' holds 'y'"),
        (criteo([*CRITEO_ROW[:3], "x", *CRITEO_ROW[4:]]), 1, "column 'I3' holds 'x'"),
        (criteo(CRITEO_ROW[1:]), None, "no column 'label'"),
    ],
    ids=lambda value: str(value)[-30:],
)  # fmt: skip
def test_a_fault_is_named_with_its_place(write, content, line, cause):
    with pytest.raises(UserError, match=cause) as caught:
        read(path := write(content))
    assert (caught.value.path, caught.value.line) == (path, line)


def test_named_columns_win_and_the_rest_are_inferred(write):
    def chosen(text=CLEAN, **settings):
        columns, unused = choose_columns(write(text), ColumnSettings(**settings))
        return columns.label, columns.dense, columns.categorical, unused

    assert chosen(categorical_columns="AGE,city") == (
        ("clicked", ["price"], ["age", "city"], ["user_id", "tags"])
    )
    assert chosen(dense_columns="user_id", ignored_columns="tags") == (
        ("clicked", ["user_id"], ["age", "city"], ["price", "tags"])
    )
    assert chosen("zip,n,bought\n01067,3,1\n80331,4,0\n") == ("bought", ["n"], ["zip"], [])
    with pytest.raises(UserError, match="no column 'prize'; did you mean price"):
        chosen(dense_columns="prize")
    with pytest.raises(UserError, match="'age' is named twice"):
        chosen(dense_columns="age", categorical_columns="age")


def test_rows_to_score_need_no_labels(write):
    for text in ("price,age,user_id,city,tags\n1,2,3,a,b\n", CLEAN.split()[0] + "\n,1,2,3,a,b\n"):
        ((rows, _),) = read_rows(write(text), COLUMNS, needs_labels=False)
        assert (rows.labels, rows.ids.tolist()) == (None, hashed("3", "a", "b"))


def test_a_row_of_empty_cells_is_scored_unless_the_file_has_labels(write, caplog):
    text = "price,age,user_id,city,tags\n1,2,3,a,b\n,,,,\n\n4,5,6,c,d\n"
    ((rows, _),) = read_rows(write(text), COLUMNS, needs_labels=False)
    assert rows.ids.tolist() == hashed("3", "a", "b", "", "", "", "6", "c", "d")
    with pytest.raises(UserError, match=":5: column 'age' holds 'old'"):
        list(read_rows(write(text.replace("5", "old")), COLUMNS, needs_labels=False))
    ((rows, _),) = read_rows(write(CLEAN + ",,,,,\n"), COLUMNS, needs_labels=False)
    assert len(rows) == 4 and "1 rows of empty cells get no probability" in caplog.text


def test_criteos_layout_under_a_title_or_with_a_last_tab(write):
    expected = [(1, list(map(scaled, range(13))), [hashed(cell) for cell in CRITEO_ROW[14:]])]
    assert read(write("Day 0\n" + criteo(CRITEO_ROW))) == expected
    assert read(write(criteo([*CRITEO_ROW, ""]))) == expected


def test_a_folder_from_spark(write, tmp_path):
    part, _ = write(CLEAN, "part-0.csv"), write("", "_SUCCESS")
    assert [source.path for source in find_sources([str(tmp_path)])] == [part]


def test_the_real_criteo_sample(test_data):
    path = test_data / "corpus" / "criteo-sample.tsv"
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    rows = read(path)
    assert (len(rows), sum(row[0] for row in rows)) == (8000, 1728)
    assert [row[2] for row in rows] == [[hashed(cell) for cell in line[14:]] for line in lines]
    numbers = np.array([[float(cell or 0) for cell in line[1:14]] for line in lines])
    assert np.allclose([row[1] for row in rows], np.sign(numbers) * np.log1p(abs(numbers)))


def convert(folder, *paths, **given):
    settings = ColumnSettings(**given)
    columns, _ = choose_columns(paths[0], settings)
    return build.training_store(folder, find_sources(list(map(str, paths))), columns, settings)


def test_each_value_gets_a_row_until_the_table_is_full(write, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_IDS_AT_ONCE", 7)
    values = [(f"few{n % 9}", f"many{n}") for n in range(50)]
    log = write("label,a,b\n" + "".join(f"1,{few},{many}\n" for few, many in values))
    store = convert(tmp_path / "stores", log, log, max_table_rows=10)
    few, many = store.ids.reshape(100, 2).T.tolist()
    assert store.features.table_rows == (10, 10)
    assert sorted(few[:9]) == list(range(9)) and few[:50] == few[50:] == (few[:9] * 6)[:50]
    assert many == [hashed(value)[0] % 10 for _, value in values] * 2
    assert store.starts.tolist() == list(range(0, 201, 2))

    other = find_sources([str(write("b,label,a\nmany3,0,few2|new\n", "other.csv"))])
    scored = build.store_with_features(tmp_path / "stores", other, store.features)
    assert as_lists(scored) == [(0, [], [[few[2], 9], [many[3]]])]
    assert convert(tmp_path / "stores", log, table_rows="3,4").features.table_rows == (3, 4)
    with pytest.raises(UserError, match="3 numbers for 2 categorical columns"):
        convert(tmp_path / "stores", log, table_rows="3,4,5")


def test_logs_are_converted_once_and_never_by_half(write, tmp_path, monkeypatch):
    stores = tmp_path / "stores"
    with pytest.raises(UserError):
        convert(stores, write(CLEAN), write(CLEAN + "1,2\n", "bad.csv"))
    assert [path.name for path in stores.iterdir() if path.is_dir()] == []
    store = convert(stores, write(CLEAN))
    assert convert(stores, write(CLEAN + "1,2,3,4,a,b\n")).digest != store.digest
    monkeypatch.setattr(build, "read_logs", None)
    assert convert(stores, write(CLEAN, "moved.csv")).folder == store.folder
    (store.folder / "ids.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"ids\.bin: is missing or not"):
        ClickStore(store.folder)


def test_another_process_converts_to_the_same_bytes(write, tmp_path):
    script = (
        "import sys; from pathlib import Path; from forerun.data.clicks import columns, rows;"
        "path = Path(sys.argv[1]);"
        "found, _ = columns.choose_columns(path, columns.ColumnSettings());"
        "print(next(rows.read_rows(path, found))[0].ids.tolist(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, write(CLEAN)], text=True)
    assert printed == f"{[n for row in EXPECTED for bag in row[2] for n in bag]} False\n"


@pytest.mark.parametrize(
    "text", ["user_id,mobile,member,label\n17,Y,Y,1\n", ",userid,mobile,member,label\n0,17,Y,Y,1\n"]
)
def test_a_row_that_spells_a_labels_name_is_no_header(write, text):
    assert read(write(text)) == [(1, [], [hashed("17"), hashed("Y"), hashed("Y")])]


def test_a_thousands_point_is_refused_before_the_decimal_comma_too(write):
    with pytest.raises(UserError, match="thousands separator"):
        read(write("label;views;price;site\n1;1.234;0,5;a\n"))


def test_truth_has_one_spelling_and_a_separator_can_be_turned_off(write):
    path = write("label,seen,url\n1,TRUE,a|b\n0,true,c\n")
    first, second = read(path, categorical_columns="seen,url", value_separator="None")
    assert (first[2], second[2][0]) == ([hashed("True"), hashed("a|b")], hashed("True"))


def test_files_without_rows_are_passed_over_and_labels_may_be_placeholders(write):
    header = CLEAN.split()[0] + "\n"
    paths = [write("", "a.csv"), write(header, "b.csv"), write(CLEAN, "c.csv")]
    assert infer_columns(paths, ColumnSettings())[0] == COLUMNS
    assert [len(rows) for rows, _ in read_logs(paths, COLUMNS)] == [4]
    with pytest.raises(UserError, match="is empty"):
        list(read_logs(paths[:2], COLUMNS))
    ((rows, _),) = read_rows(
        write(header + "NA,1,2,3,a,b\n1,1,2,3,a,b\n"), COLUMNS, needs_labels=False
    )
    assert rows.labels.tolist() == [UNLABELLED, 1]
