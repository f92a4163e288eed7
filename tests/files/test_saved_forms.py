"""Every reader against every way in which people save its files."""

import csv
import gzip
import io
import json
import os
import re

import pytest
from readers import READERS, table

from forerun import UserError

TABLES = [name for name in READERS if name.endswith((".csv", ".tsv"))]
WITH_HEADER = [name for name in TABLES if name != "criteo.tsv"]
JSON = [name for name in READERS if name.endswith(".json")]
JSONL = [name for name in READERS if name.endswith(".jsonl")]
SIMULATOR_TEXT = ["dlrm.txt", "moe.txt", "system.txt", "busbw.yaml"]
NOT_BY_LINE = [
    name
    for name in READERS
    if name not in ("vocab.txt", "sentences.txt", "documents.txt", "words.conll")
]


def rows_of(text):
    return list(csv.reader(io.StringIO(text), delimiter="\t" if "\t" in text else ","))


def with_decimal_commas(text):
    rows = [[re.sub(r"^(-?\d+)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in rows_of(text)]
    return table(rows, ";")


def all_quoted(text):
    csv.writer(saved := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows_of(text))
    return saved.getvalue()


def with_empty_rows(text):
    *rows, last = rows_of(text)
    return table([*rows, empty := [""] * len(last), last, empty, empty])


def first_line(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


FORMS = {
    "byte-order mark": (READERS, lambda text: text.encode("utf-8-sig")),
    "CRLF": (READERS, lambda text: text.replace("\n", "\r\n")),
    "CR": (READERS, lambda text: text.replace("\n", "\r")),
    "mixed line ends": (READERS, lambda text: text.replace("\n", "\r\n", 2)),
    "CR CR LF": ([*NOT_BY_LINE, "vocab.txt"], lambda text: text.replace("\n", "\r\r\n")),
    "UTF-16": (READERS, lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "UTF-16 without a mark": (READERS, lambda text: text.encode("utf-16-le")),
    "UTF-32": (READERS, lambda text: text.encode("utf-32")),
    "Windows-1252": (READERS, lambda text: text.encode("cp1252")),
    "gzip": (READERS, lambda text: gzip.compress(text.encode())),
    "no last line end": (READERS, str.rstrip),
    "blank lines at the end": (READERS, lambda text: text + "\n \n\n"),
    "blank lines throughout": (NOT_BY_LINE, lambda text: "\n" + text.replace("\n", "\n\n")),
    "spaces at line ends": (READERS, lambda text: text.replace("\n", " \n")),
    "a title": ([*TABLES, *SIMULATOR_TEXT, "nccl.txt"], lambda text: f"Saved in May\n\n{text}"),
    "Excel's sep line": (TABLES, lambda text: "sep=;\n" + table(rows_of(text), ";")),
    "decimal commas": (TABLES, with_decimal_commas),
    "tabs": (TABLES, lambda text: table(rows_of(text), "\t")),
    "every cell quoted": (TABLES, all_quoted),
    "empty rows": (TABLES, with_empty_rows),
    "an empty last column": (TABLES, lambda text: table([[*row, ""] for row in rows_of(text)])),
    "columns reversed": (
        [name for name in WITH_HEADER if name != "clicks.csv"],  # there it orders the features
        lambda text: table([row[::-1] for row in rows_of(text)]),
    ),
    "a header in capitals": ([*WITH_HEADER, *SIMULATOR_TEXT], first_line(str.upper)),
    "lower case": (["system.txt", "busbw.yaml", "stop_words.txt"], str.lower),
    "capitals": (["system.txt", "busbw.yaml", "stop_words.txt"], str.upper),
    "a comment": (JSON, lambda text: f"// as of May\n{text}"),
    "a last comma": (JSON, lambda text: text.rstrip()[:-1] + "," + text.rstrip()[-1]),
    "one line": (JSON, lambda text: json.dumps(json.loads(text))),
    "joined files": (JSONL, lambda text: text.replace("\n{", "\n\ufeff{")),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "Mes données [2]"
    folder.mkdir()

    def read(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return READERS[name].read(folder / name)

    return read


@pytest.mark.parametrize(
    ("name", "form"), [(name, form) for form, (names, _) in FORMS.items() for name in names]
)
def test_it_gives_the_clean_files_result(read, name, form):
    clean = READERS[name].clean
    assert read(name, FORMS[form][1](clean)) == read(name, clean)


CHINESE = "我们今天去北京，参观了故宫和长城"


@pytest.mark.parametrize(
    "name", [name for name, reader in READERS.items() if re.search("café|Zürich", reader.clean)]
)
def test_gb18030(read, name):
    text = re.sub("café|Zürich", CHINESE, READERS[name].clean)
    assert read(name, text.encode("gb18030")) == read(name, text)


@pytest.mark.parametrize("name", [name for name in READERS if name != "checkpoint"])
def test_a_workbook_under_a_text_files_name_is_called_so(read, name):
    with pytest.raises(UserError, match=f"{name}: is a zip archive or an Office document"):
        read(name, b"PK\x03\x04" + bytes(100))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("vocab.txt", "[PAD]", "My word pieces\n[PAD]", ":1: ids are line numbers"),
        ("vocab.txt", "[PAD]", "\n[PAD]", ":1: ids are line numbers"),
        ("vocab.txt", "\n", "\n\n", ":2: ids are line numbers"),
        ("vocab.txt", "\n,\n", '\n""""\n', ":7: was saved by a spreadsheet"),
        ("stop_words.txt", "\n", ", ", ":1: is a list or a table"),
        ("stop_words.txt", "\n", "\t12\n", ":1: is a list or a table"),
        ("pairs.csv", "3.25", "n/a", ":3: the label 'n/a' is not a number, as most are"),
        ("pairs.csv", "4.0\n", "4.0\nTotal,,7.75\n", ":5: this row is the total"),
        ("pairs.csv", "4.0\n", "4.0\n```\n", ":5: the row has 1 field ('```')"),
        ("reviews.jsonl", '"label": 0', '"label": NaN', ":2: the label 'nan' is not a number"),
        ("reviews.jsonl", '{"sentence": "The c', '[\n{"sentence": "The c', "this is an array"),
        ("corpus.csv", "3,They", '3,"They\n4,say "no"\n5,', ":4: a quoted field is not closed"),
        ("clicks.csv", "Zürich,a|b\n0", '"Zürich,a|b\n0,"x', ":2: a quoted field is not closed"),
        ("config.json", '"learning_rate"', '"output_dir"', "output_dir is set twice"),
        ("config.yaml", "learning_rate", "output_dir", "output_dir is set twice"),
        ("config.yaml", "output_dir: ", "output_dir:\xa0", "there is a no-break space here"),
        ("config.toml", "output_dir", "```toml\noutput_dir", "there is a Markdown code fence"),
        ("network.json", '"Hierarchical"', "“Hierarchical”", "there is a curly quote here"),
        ("nccl.csv", "6000000", '"6,000,000"', ":3: this row is cut short, or its cells are not"),
        ("nccl.csv", "float,20.5", "float;x y,20.5", ":2: this row is cut short, or its cells"),
        ("nccl.csv", "1200", "1.200", ":2: this row is cut short, or its cells are not"),
    ],
)
def test_what_is_ambiguous_is_named(read, name, old, new, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(name, READERS[name].clean.replace(old, new))


@pytest.mark.parametrize("odd", ["", " ", "a b", "a\rb", "\u2028", "a\x85b", "\x0c", "the"])
def test_an_odd_line_shifts_no_id(read, odd):
    clean = READERS["vocab.txt"].clean
    tokens, _ = read("vocab.txt", clean.replace("\n.\n", f"\n{odd}\n"))
    assert tokens[6:] == clean.split()[6:]


def test_labels_in_other_digits_and_rows_without_text(read, caplog):
    clean = READERS["pairs.csv"].clean
    saved = clean.replace("3.25", "３．２５").replace("score\n", "score\n,,stars\n")
    assert read("pairs.csv", saved) == read("pairs.csv", clean)
    assert "pairs.csv:2: this row has no text" in caplog.text


@pytest.mark.parametrize("name", ["corpus.tsv", "reviews.tsv", "criteo.tsv"])
@pytest.mark.parametrize("rows_before", [0, 1100], ids=["at the start", "past the head"])
def test_two_stray_quotes_join_no_rows(read, name, rows_before):
    header, row = {
        "corpus.tsv": ("id\ttext\n", "1\t{}\n"),
        "reviews.tsv": ("label\tsentence\n0\tno\n", "1\t{}\n"),
        "criteo.tsv": ("", "1\t" * 39 + "{}\n"),
    }[name]
    texts = [*['"quoted"', *["a" * 1000] * rows_before] * bool(rows_before), '"Hi', "b", 'there"']
    found = read(name, header + "".join(map(row.format, texts)))
    if name == "corpus.tsv":
        assert found[-3:] == [['"Hi'], ["b"], ['there"']]
    elif name == "reviews.tsv":
        assert found[0][-3:] == [('"Hi',), ("b",), ('there"',)]
    else:
        assert len(found[0]) == len(texts)


def test_a_pipe_is_refused_and_not_half_read():
    reading, writing = os.pipe()
    os.write(writing, READERS["system.txt"].clean.encode())
    with pytest.raises(UserError, match="is a pipe"):
        READERS["system.txt"].read(f"/dev/fd/{reading}")
    os.close(reading)
    os.close(writing)
