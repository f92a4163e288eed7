import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pyarrow import feather

from forerun import UserError
from forerun.data.labelled import read_labelled
from forerun.data.labelled.entities import split_words
from forerun.data.labelled.held_out import hold_out
from forerun.data.labelled.labels import Classes
from forerun.data.labelled.questions import has_questions, read_questions
from forerun.data.labelled.tagged import is_tagged, read_tagged
from forerun.settings.finetune import ColumnFlags, LabelSettings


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


def column(folder, labels, name="label", delimiter="\t", **settings):
    rows = [("text", name), *((f"row {n}", label) for n, label in enumerate(labels))]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return read(folder, text.getvalue(), **settings)


@pytest.mark.parametrize(
    ("labels", "problem", "classes"),
    [
        (["0042", "42", "007"], "auto", ["007", "0042", "42"]),
        (["038.9", "38.9", "250.1"], "auto", ["038.9", "38.9", "250.1"]),
        (["4.1", "4.10", "4.0", "4"], "classification", ["4", "4.0", "4.1", "4.10"]),
        (["1e3", "1000"], "classification", ["1000", "1e3"]),
        ([str(2**53), str(2**53 + 1)], "auto", [str(2**53), str(2**53 + 1)]),
        (["Arts, Music", "Arts", "Yes, sure"], "auto", ["Arts", "Arts, Music", "Yes, sure"]),
        (["['a']", "['b']"], "auto", ["a", "b"]),
    ],
)
def test_codes_and_names_stay_as_they_are_written(tmp_path, labels, problem, classes):
    found = column(tmp_path, labels)
    assert found.classes(problem) == classes
    assert len(set(found.targets(classes))) == len(labels)


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["1,200", "87.5"], [1200, 87.5]),
        (["1,200", "3,400,000"], [1200, 3_400_000]),
        (["1.200", "87,5"], [1200, 87.5]),
        (["1\xa0200", "87"], [1200, 87]),
        (["1,200", "0,875"], [1.2, 0.875]),
        (["1.200", "3.000", "4.5"], None),
        (["1,200", "950"], None),
        (["1.200", "950"], None),
        (["1.234", "950", "85"], None),
        (["1,2", "3"], None),
        (["4.9", "4.10"], None),
    ],
)
def test_a_number_is_read_as_the_column_shows_or_refused(tmp_path, labels, values):
    found = column(tmp_path, labels)
    if values:
        assert (found.classes("auto"), found.targets(None)) == (None, values)
    else:
        with pytest.raises(UserError, match=r"data:\d: the label .* may .*--problem"):
            found.classes("auto")


@pytest.mark.parametrize(
    "cells",
    [
        ["['a', 'b']", "['b', 'a']", "['a']", "[]"],
        ['["a","b"]', '["b","a"]', '["a"]', "[]"],
        ["['a' 'b']", "['b' 'a']", "['a']", "[]"],
        ["a|b", "b|a", "a", ""],
        ["a; b", "b;a", "a", ""],
        ["a, b", "b,a", "a", ""],
        ["3,7", "7,3", "3", ""],
        ["3 7", "7 3", "3", ""],
        ["[1, 1]", "[1, 1]", "[1, 0]", "[0, 0]"],
    ],
)
def test_lists_are_several_labels(tmp_path, cells):
    found = column(tmp_path, cells, "labels")
    assert found.column.problem() == "multilabel"
    assert found.label_sets(Classes(found.classes("auto"))) == [[0, 1], [0, 1], [0], []]


def test_multi_hot_columns_and_rival_columns(tmp_path, caplog):
    found = read(tmp_path, "id,text,rude,spam\n0,a,1,1\n1,b,0,0\n")
    assert (found.labels, found.classes("auto")) == ([("rude", "spam"), ()], ["rude", "spam"])
    assert read(tmp_path, "text,score,target\na,1,7\n").labels == ["7"]
    assert "taking the labels from 'target', though it also has 'score'" in caplog.text


def test_a_multi_hot_column_with_a_gap_is_not_left_out(tmp_path):
    with pytest.raises(UserError, match=":3: the label 'c' is ''"):
        read(tmp_path, "text,a,b,c\nx,1,0,1\ny,0,1,\n")


def test_a_pair_wins_over_a_comment_on_it(tmp_path):
    assert read(tmp_path, "query,passage,label,comment\na,b,1,c\n").texts == [("a", "b")]


@pytest.mark.parametrize(
    ("labels", "marks"),
    [
        ("0 1 2 -1", ["-1"]),
        ("yes no -", ["-"]),
        ("0.5 4.5 -1", ["-1"]),
        ("0 1 " * 10 + "-1", ["-1"]),
        ("-1 0 1", []),
        ("-1 1", []),
        ("-2 -1 0 1 2", []),
        ("+ - 0", []),
    ],
)
def test_minus_one_is_no_label_unless_it_is_a_class(tmp_path, labels, marks):
    assert column(tmp_path, labels.split()).column.marks_for_no_label() == marks


def test_a_file_without_a_header(tmp_path):
    rows = "".join(f"it was day {n}\t{n % 3},{n % 2 + 3},9\tx{n}\n" for n in range(12))
    assert read(tmp_path, rows).labels[:2] == ["0,3,9", "1,4,9"]
    found = read(tmp_path, "A man walks.,A man runs.,2.5\nA cat sits.,A dog sits.,1.0\n")
    assert (found.texts[0], found.labels) == (("A man walks.", "A man runs."), ["2.5", "1.0"])
    found = read(tmp_path, "1,5,good\n0,4,bad\n", text_columns="3", label_column="2")
    assert (found.texts, found.labels) == ([("good",), ("bad",)], ["5", "4"])


def test_a_header_may_be_a_question(tmp_path, caplog):
    header = "What did you think of it?,Your rating\n"
    found = read(tmp_path, header + "".join(f"it was day {n},{n % 2}\n" for n in range(12)))
    assert (found.classes("auto"), len(found.texts)) == (["0", "1"], 12)
    assert "data:1: this line is taken for a header" in caplog.text
    for missing in ("", "-", "N/A"):
        rows = "".join(f"it was a fine day {n},{n % 2 if n else missing}\n" for n in range(12))
        assert len(read(tmp_path, rows).texts) == 12
    read(tmp_path, header + "".join(f"it was day {n},{'ab'[n % 2]}\n" for n in range(12)))
    assert "data:1: this line is taken for an example" in caplog.text


@given(
    rows=st.lists(st.tuples(st.lists(st.sampled_from(["a", "b-1", "é"]), min_size=1), TEXT)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_fasttexts_lines(tmp_path, rows, encoding):
    assume(rows)
    lines = (" ".join([*(f"__label__{each}" for each in labels), text]) for labels, text in rows)
    found = read(tmp_path, "\r\n\r\n".join(lines), encoding)
    assert found.texts == [(text,) for _, text in rows]
    assert found.labels == [tuple(labels) if labels[1:] else labels[0] for labels, _ in rows]


def test_a_table_of_pairs_may_have_fasttexts_labels(tmp_path):
    rows = "".join(f"__label__{n % 2}\tit was a fine day {n}\tor night {n}\n" for n in range(12))
    assert read(tmp_path, rows).texts[0] == ("it was a fine day 0", "or night 0")


def test_trecs_lines(tmp_path):
    text = "LOC:city Where , then ?\nNUM:date When ?\n"
    found = read(tmp_path, text)
    assert (found.texts[0], found.labels) == (("Where , then ?",), ["LOC:city", "NUM:date"])
    assert read(tmp_path, text, label_column="coarse_label").labels == ["LOC", "NUM"]
    with pytest.raises(UserError, match="data:3: this line is not like the others"):
        read(tmp_path, text + "Why ?\n")


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_parquet_and_arrow_with_the_names_of_their_classes(tmp_path, write):
    features = {"info": {"features": {"label": {"names": ["spam", "ham"]}}}}
    metadata = {"huggingface": json.dumps(features)}
    write(pa.table({"text": ["a", "b"], "label": [1, 0]}, metadata=metadata), tmp_path / "data")
    found = read_labelled(tmp_path / "data", LabelSettings(train_file="data"))
    assert (found.classes("auto"), found.labels) == (["spam", "ham"], ["ham", "spam"])


@given(st.lists(st.integers(0, 30).map(str), min_size=8))
def test_held_out_rows_share_no_text_with_the_rest(keys):
    assume(len(set(keys)) > 1)
    training, held = hold_out(keys, "data")
    assert held and sorted(training + held) == list(range(len(keys)))
    assert not {keys[row] for row in training} & {keys[row] for row in held}


SENTENCES = [
    [("#Ann", "B-PER"), ("Lee", "I-PER"), ("is", "O"), ("here", "O")],
    [("In", "O"), ("Köln", "B-LOC"), ("it", "O"), ("rains", "O")],
]


def conll(line, between="\n\n", top=""):
    blocks = ("\n".join(line(n, *each) for n, each in enumerate(s, 1)) for s in SENTENCES)
    return top + between.join(blocks) + "\n"


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tagged(folder, text):
    (path := folder / "data").write_text(text)
    assert is_tagged(path, ColumnFlags())
    return read_tagged(path, ColumnFlags())[1]


@pytest.mark.parametrize(
    "text",
    [
        conll(lambda n, word, tag: f"{word}\t{tag}", "\n\t\n"),
        conll(lambda n, word, tag: f"{tag.lower()[0]}{tag[1:]} {word}"),
        conll(lambda n, word, tag: f"{word} N{n % 2} B-NP {tag}", top="-DOCSTART- -X- -X- O\n\n"),
        conll(
            lambda n, word, tag: f"{n}\t{word}\t{tag}\t{'O' if n > 1 else 'B-LOC'}", top="#\ta\n"
        ),
        conll(lambda n, word, tag: f"{word}\t{tag}", top="Word\tTag\n"),
        conll(lambda n, word, tag: f"{word} _ _ {tag}", "\n\n# id b\tlang=de\n", "# sent_id = 1\n"),
        conll(lambda n, word, tag: f"{word} {tag} {'B-NP' if n % 2 else 'B-VP'}"),
        conll(
            lambda n, word, tag: f"{n}\t{word}\t_\t{tag}" + "\t_" * 6, top="# text = a\n1-2\tx\n"
        ),
        conll(lambda n, w, tag: f"{w if n == 1 else ''},{w},{tag}", "\n", "Sentence #,Word,Tag\n"),
        jsonl(*({"tokens": [w for w, _ in s], "ner_tags": [t for _, t in s]} for s in SENTENCES)),
    ],
)
def test_the_layouts_of_tagged_words(tmp_path, text):
    found = tagged(tmp_path, text)
    assert [list(zip(each.text.split(), each.tags, strict=True)) for each in found] == SENTENCES


@pytest.mark.parametrize(
    "spans",
    [[[3, 6, "LOC"], [8, 10, "LOC"]], [{"start": 2, "end": 6, "label": "LOC"}, [8, 10, "LOC"]]],
)
def test_spans_of_characters(tmp_path, spans):
    (found,) = tagged(tmp_path, jsonl({"text": "In Ulm, 北京。", "entities": spans}))
    assert found.tags == ["O", "B-LOC", "O", "B-LOC", "I-LOC", "O"]
    assert found.entities(found.tags) == found.spans == [(3, 6, "LOC"), (8, 10, "LOC")]


@pytest.mark.parametrize("cell", ["[(3, 6, 'LOC')]", "[{'start': 3, 'end': 6, 'label': 'LOC'}]"])
def test_spans_as_pandas_prints_them(tmp_path, cell):
    assert tagged(tmp_path, f'text,label\nIn Ulm,"{cell}"\n')[0].spans == [(3, 6, "LOC")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tX-B\nb\tX-I\nc\tO\n\n" * 3, ":1: this sentence has the tag 'X-B'"),
        ("a\tO\n" * 20 + "b\tB-X\n\nc\n", ":23: the line has 1 field"),
        ("a\tO\n" * 20 + "b\tB-X\nb\tI-X\n\nc\t0\n", ":24: this sentence has the tag '0'"),
        (jsonl({"tokens": ["a", "b"], "tags": ["O"]}), ":1: this row has 2 words, but 1 tags"),
        (jsonl({"text": "ab", "spans": [[1, 9, "X"]]}), ":1: the span from 1 to 9"),
    ],
)
def test_a_fault_among_tags_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        tagged(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "text,label\n" + "很好,a\n" * 9 + "不 好,b\n",
        "word,sentence,label\nbank,the bank of a river,a\n",
        "text\tlabel\ngood\tO\nbad\tB\n",
        jsonl({"text": "a b", "tokens": ["a", "b"], "label": 1}),
        "text\tlabel\n" + "很好\t1\n不好\t0\n还行\t1\n\n" * 3,
        "".join(f"这部电影我已经看了{n}遍\t{n % 2}\n" + "\n" * (n % 4 == 3) for n in range(12)),
    ],
)
def test_sentences_are_not_taken_for_tagged_words(tmp_path, text):
    read(tmp_path, text)
    assert not is_tagged(tmp_path / "data", ColumnFlags())


def test_a_label_for_the_whole_text_wins_over_other_columns(tmp_path, caplog):
    row = {"text": "In Ulm", "label": "trip", "entities": [[3, 6, "LOC"]]}
    (path := tmp_path / "data").write_text(jsonl(row | PASSAGE | ASKED))
    assert not is_tagged(path, ColumnFlags()) and not has_questions(path, ColumnFlags())
    assert "'entities'; --problem tagging" in caplog.text and "--problem qa" in caplog.text
    assert is_tagged(path, ColumnFlags(label_column="entities"))
    assert read_tagged(path, ColumnFlags())[1][0].spans == [(3, 6, "LOC")]


@given(st.text("ab ,北कि\u200d"))
def test_words_cover_all_but_the_spaces(text):
    assert "".join(text[start:end] for start, end in split_words(text)) == text.replace(" ", "")


PASSAGE = {"context": "Ulm or Ulm"}
ASKED = {"question": "Where?", "answers": [{"text": "Ulm", "answer_start": 7}]}
UNANSWERED = {"question": "Who?", "answers": []}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(
            {"version": "2", "data": [{"paragraphs": [PASSAGE | {"qas": [ASKED, UNANSWERED]}]}]}
        ),
        jsonl({"header": {}}, PASSAGE | {"qas": [ASKED, UNANSWERED]}),
        jsonl(
            PASSAGE | ASKED | {"answers": {"text": ["Ulm"], "answer_start": [8]}},
            PASSAGE | UNANSWERED | {"answers": {"text": [], "answer_start": []}},
        ),
        "Question;Context;Answer;answer_start\nWhere?;Ulm or Ulm;Ulm;7\nWho?;Ulm or Ulm;;\n",
        "question;context;answers\nWhere?;Ulm or Ulm;{'text': array(['Ulm'], dtype=object), "
        "'answer_start': array([7])}\nWho?;Ulm or Ulm;{'text': [], 'answer_start': []}\n",
    ],
)
def test_the_layouts_of_questions(tmp_path, text):
    (path := tmp_path / "data").write_text(text)
    assert has_questions(path, ColumnFlags())
    found = [each[:4] for each in read_questions(path, ColumnFlags())[1]]
    assert found == [("Where?", "Ulm or Ulm", ["Ulm"], 7), ("Who?", "Ulm or Ulm", [], None)]
