import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.data.labelled import read_labelled
from forerun.settings.finetune import LabelSettings


def read(folder, text, encoding="utf-8", **settings):
    (path := folder / "data").write_bytes(text.encode(encoding))
    return read_labelled(path, LabelSettings(train_file=path, eval_file=path, **settings))


TEXT = st.text('ab é,;"', min_size=1).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(TEXT, TEXT, st.sampled_from(["0", "yes"])), min_size=1, max_size=5),
    delimiter=st.sampled_from([",", ";", "\t", None]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from(["", "Labelled in May\r\n\r\n"]),
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, rows, delimiter, encoding, title):
    names = ["Sentence1", "SENTENCE2", "Label"]
    if delimiter:
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([names, *rows, [""] * 3])
        saved = title + text.getvalue()
    else:
        saved = "\n\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    found = read(tmp_path, saved, encoding)
    assert [(*texts, label) for texts, label in zip(found.texts, found.labels, strict=True)] == rows


@pytest.mark.parametrize(
    ("text", "texts", "labels"),
    [
        ('sentence\tlabel\n"Hi\t1\nthere"\t0\n', [('"Hi',), ('there"',)], ["1", "0"]),
        ("gj04\t1\t\tIt is.\ngj04\t0\t*\tIs it it.\n", [("It is.",), ("Is it it.",)], ["1", "0"]),
        ("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\ta\tb\n", [("a", "b")], ["1"]),
        ("index\tquestion\tsentence\tlabel\n0\ta\tb\tentailment\n", [("a", "b")], ["entailment"]),
    ],
)
def test_glues_layouts(tmp_path, text, texts, labels):
    found = read(tmp_path, text)
    assert (found.texts, found.labels) == (texts, labels)


def test_labels_decide_the_problem(tmp_path):
    found = read(tmp_path, "text;score\na;10\nb;2\nc;2,0\n")
    assert (classes := found.classes("auto"), found.targets(classes)) == (["2", "10"], [1, 0, 0])
    assert found.classes("regression") is None
    found = read(tmp_path, "text;score\na;1,5\nb;2\n")
    assert (found.classes("auto"), found.targets(None)) == (None, [1.5, 2])
    assert read(tmp_path, "x,y\na,Yes\nb,no\nc,YES\n", text_columns="x", label_column="y").classes(
        "auto"
    ) == ["no", "Yes"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "holds no examples"),
        ("x,y\na,1\n", ":1: has no text and label among its columns .'x', 'y'"),
        ("text,label\na,1\nb, c,0\n", ":3: the row has 3 fields"),
        ("text,label\na,1\n\nb,\n", ":4: this row has no label"),
        ("text,label\na,1\nb,7\n", ":3: the label '7' is not among"),
        ('{"text": "a", "label": 1}\n{"text": "b"}\n', ":2: 'label' is missing"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text).targets(["0", "1"])
