"""Folders as people have them: documents, code and records among files that are no corpus."""

import base64
import gzip
import json
import random
import re
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather
from readers import pdf_of
from samples import make_documents, write_documents

import forerun
from forerun import TokenStore, UserError
from forerun.data.corpus import blocks, extraction, json_values, plain_text, private_keys
from forerun.data.corpus.prepare import describe
from forerun.data.corpus.sources import find_sources
from forerun.settings.corpus import ReadingSettings

DOCUMENTS = make_documents(12)
TEXTS = [" ".join(document) for document in DOCUMENTS]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
# Random bytes in a key's armour, which is split so that no scanner takes this file for a leak.
KEY_LINES = base64.encodebytes(random.Random(0).randbytes(600)).decode()
KEY = "-----BEGIN RSA " + f"PRIVATE KEY-----\n{KEY_LINES}-----END RSA PRIVATE KEY-----"
CODE = "import os\n\n\n\n\ndef cat(dog):\n\tif dog:\n\t\treturn 1  \n\n\n\n\nprint(cat(0))\n"
MANUAL = "The cat\n=======\n\nThe dog sat\nnear it.\n\n\n\n\n  * a red bird\n  * a mat\n"
PAGE = f"""<!DOCTYPE html><html><head><title>Tab</title><style>p {{color: red}}</style></head><body>
<nav><a href="/">Home</a> <a href="/shop">Shop</a></nav><script>track("visit")</script>
<div class="header"><p>Next: <a href="b.html">Birds</a>, Up: <a href="/">Pets</a></p></div>
<main><h1>Cats &amp; dogs</h1><p>{TEXTS[0]}</p><p>{TEXTS[1]}</p></main>
<footer><a href="/legal">Imprint</a></footer></body></html>"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def texts_in(path, **settings):
    reading = ReadingSettings(**settings)
    found = (
        block for each in find_sources([str(path)]) for block in blocks.read_blocks(each, reading)
    )
    documents = (document for block in found for document in block.documents(reading.text_column))
    return [document.text for document in documents if document.text]


def arrow_stream(records, rows_per_batch=5):
    table, sink = pa.Table.from_pylist(records), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, rows_per_batch)
    return sink.getvalue().to_pybytes()


def saved_dataset(name, records):
    """These are the files that `datasets` writes in `save_to_disk`, with a cache of `map`."""
    shard = "data-00000-of-00001.arrow"
    return {
        f"{name}/{shard}": arrow_stream(records),
        f"{name}/cache-5f1c.arrow": arrow_stream([{"text": "A cached copy."}]),
        f"{name}/state.json": json.dumps({"_data_files": [{"filename": shard}]}, indent=2),
        f"{name}/dataset_info.json": json.dumps({"features": {"text": {"dtype": "string"}}}),
    }


def wiki(articles):
    return "".join(
        f'<doc id="{number}" url="?curid={number}" title="{title}">\n{title}\n\n{text}\n\n</doc>\n'
        for number, (title, text) in enumerate(articles)
    )


@pytest.fixture
def prepare(tmp_path, vocab_file):
    def prepare(files, **settings):
        settings = {"data_dir": tmp_path / "store", "vocab_file": vocab_file} | settings
        return forerun.prepare(forerun.PrepareSettings(input_files=files, **settings))

    return prepare


@pytest.fixture
def corpus(tmp_path):
    return write(tmp_path / "corpus", {"a.jsonl": "\n".join(map(json.dumps, RECORDS))})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, MANUAL) for name in ("a.md", "a.rst", "README", "changelog.Debian", "notes.txt")),
        *((name, CODE) for name in ("a.py", "a.CPP", "Makefile")),
        ("cat_changelog.txt", "2001: Fed the cat\n2002: Fed the dog\n" * 9),
        ("base.html", "<!doctype html>\n<ul>{% for cat in cats %}<li>{{ cat }}{% endfor %}</ul>"),
        ("part.html", "{{ cat }}\n<p>The dog.</p>"),
        ("run", f"#!/bin/sh\n{CODE}"),
        ("a.pl", "use strict;\n\n\nmy $a = 1;\n"),
        ("letter.txt", "Dear cat,\n\nthe dog sat on\nthe mat.\n\nYours,\nthe bird\n"),
    ],
)
def test_a_document_or_a_source_file_is_one_document_with_its_whitespace(tmp_path, name, content):
    assert texts_in(write(tmp_path, {name: content})) == [content]


def test_a_corpus_keeps_its_layout_in_a_folder_and_a_layout_can_be_named(tmp_path):
    write_documents(tmp_path / "train.pl", DOCUMENTS)
    assert len(texts_in(tmp_path)) == 12
    assert len(texts_in(tmp_path, input_format="file")) == 1
    log = write(tmp_path / "logs", {"a.log": "Started\nStopped\n"})
    assert texts_in(log, input_format="documents") == ["Started", "Stopped"]
    manual = write(tmp_path / "manual", {"a.md": MANUAL})
    assert len(texts_in(manual, input_format="documents")) == 6


@given(st.text("ab .\n", max_size=200), st.integers(4, 40))
def test_a_long_document_is_cut_without_losing_a_character(text, size):
    chunks = [text[start : start + 7] for start in range(0, len(text), 7)]
    pieces = list(plain_text.cut_document(chunks, size))
    assert "".join(piece for piece, _ in pieces) == text
    assert all(0 < len(piece) <= size for piece, _ in pieces)
    assert [goes_on for _, goes_on in pieces] == [n < len(pieces) - 1 for n in range(len(pieces))]


@pytest.mark.parametrize("name", ["a.html", "saved-page"])
def test_a_web_page_gives_its_main_text(tmp_path, name):
    (text,) = texts_in(write(tmp_path, {name: PAGE}))
    assert text.split("\n\n") == ["Cats & dogs", *TEXTS[:2]]


def test_a_page_that_quotes_a_template_is_none(tmp_path):
    page = "<html><body><p>The cat.</p><pre>{% for cat in cats %}</pre></body></html>"
    assert texts_in(write(tmp_path, {"a.html": page})) == ["The cat.\n\n{% for cat in cats %}"]


def test_a_pdf_gives_its_text_or_names_the_extra(corpus, prepare, monkeypatch, caplog):
    pdf = write(corpus, {"a.pdf": pdf_of(["The cat sat.", "The dog ran."])}) / "a.pdf"
    assert texts_in(pdf) == ["The cat sat.\nThe dog ran.\n"]
    with monkeypatch.context() as patch, pytest.raises(UserError, match="limit of 10 characters"):
        patch.setattr(extraction, "MAX_PDF_CHARACTERS", 10)
        texts_in(pdf)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(UserError, match=r"a\.pdf: is a PDF; `pip install 'forerun\[pdf\]'"):
        texts_in(pdf)
    assert prepare(corpus)["skipped"] == {"pdf": 1}
    assert "forerun[pdf]" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": json.dumps(RECORDS)},
        {"a.json": json.dumps(TEXTS, indent=1)},
        {"a.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}, indent=1)},
        {"a.json": "\n".join(map(json.dumps, RECORDS))},
        {"export": json.dumps(RECORDS, indent=1)},
        {f"{record['id']:02}.json": json.dumps(record, indent=1) for record in RECORDS},
        {"a.arrow": arrow_stream(RECORDS)},
        {"a.arrow.gz": gzip.compress(arrow_stream(RECORDS))},
        {"AA/wiki_00": wiki((f"Title {n}", text) for n, text in enumerate(TEXTS))},
        saved_dataset("mine", RECORDS),
        saved_dataset("train", RECORDS)
        | saved_dataset("test", [{"text": "Kept for later."}])
        | {"dataset_dict.json": '{"splits": ["train", "test"]}'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_records_in_any_container(tmp_path, files):
    assert texts_in(write(tmp_path, files)) == TEXTS


def test_feather_and_a_split_that_is_named(tmp_path):
    feather.write_feather(pa.Table.from_pylist(RECORDS), tmp_path / "a.feather")
    assert texts_in(tmp_path / "a.feather") == TEXTS
    splits = saved_dataset("train", RECORDS[:3]) | saved_dataset("test", RECORDS[3:])
    assert texts_in(write(tmp_path, splits | {"dataset_dict.json": "{}"}) / "test") == TEXTS[3:]


def test_wikiextractor_loses_its_markup_and_counts_redirects(tmp_path, prepare):
    articles = [("Cats &amp; dogs", "The cat &lt;3.\n\nThe dog."), ("Feline", ""), ("B", "A mat.")]
    path = write(tmp_path, {"wiki_07": wiki(articles)}) / "wiki_07"
    assert texts_in(path) == ["The cat <3.\n\nThe dog.", "A mat."]
    assert prepare(path)["dropped"] == {"no_text": 1}


JSON_VALUES = st.recursive(
    st.sampled_from([None, -12345678, "", 'a "],\n猫' * 9]),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"a": inner}),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, max_size=6), st.integers(1, 50), st.sampled_from([None, 1]))
def test_a_json_array_is_read_back_wherever_its_chunks_end(values, size, indent):
    text = json.dumps(values, indent=indent)
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_LOOKAHEAD", 48)
        assert [value for value, _ in json_values.json_values(chunks, Path("a"))] == values


NO_CORPUS = {
    "logo.svg": ("drawing", '<svg viewBox="0 0 9 9"><path d="M0 0h9"/></svg>'),
    "icon": ("drawing", '<?xml version="1.0"?>\n<svg></svg>'),
    "dot.gif": ("image", b"GIF89a\x01\x00\x01\x00\x80\xff\xff\xff!\xf9\x04,;"),
    "server.pem": ("key", KEY),
    "deploy": ("key", KEY),
    "secret.txt": ("key", KEY),
    "yarn.lock": ("lock", 'left-pad@1:\n  version "1.3.0"\n'),
    "package-lock.json": ("lock", '{"name": "a"}'),
    "package.json": ("json", '{\n "name": "a",\n "description": "The cat."\n}'),
    "names.json": ("json", '["cat", "dog"]'),
    "tsconfig.json": ("unreadable", '{\n // strict\n "a": 1\n}'),
    "prices.csv": ("table", "day,price\n1,2\n"),
    "log.jsonl": ("table", '{"step": 1}\n'),
    "LICENSE": ("licence", "Anyone may use this.\n"),
    "app.min.js": ("generated", "var a=1;"),
    "bundle.js": ("generated", "var a=1;" * 500),
    "node_modules/pad/index.js": ("vendored", CODE),
    "build.log": ("listing", "Entering the folder\n"),
    "symbols.amd64": ("listing", "FUNC:_ZNKSt11logic_error4whatEv@@GLIBCXX_3.4\n" * 50),
    "weights.txt": ("listing", "0.25 -1.5e-3 17\n" * 50),
    "glyphs.txt": ("listing", "U+0020 space          original\n" * 60),
    "test-summary": ("listing", "PASS: the cat has long whiskers\n" * 60),
    "part-7": ("binary", bytes(2000)),
    "shard-3.jsonl": ("unreadable", ""),
    "old.md": ("unreadable", "é è à ü\n".encode() + b"\xff\n"),
    "__init__.py": ("empty", ""),
}


def test_files_that_are_no_corpus_are_skipped_and_counted_by_kind(corpus, prepare, caplog):
    write(corpus, {name: content for name, (_, content) in NO_CORPUS.items()})
    summary = prepare(corpus)
    assert summary["tokens_by_source"] == {str(corpus / "a.jsonl"): summary["tokens"]}
    assert summary["skipped"] == Counter(kind for kind, _ in NO_CORPUS.values())
    assert "keys and certificates 3" in describe(summary)
    for _ in range(2):  # A store that is reused says it all again.
        for name in (
            "part-7, which is a binary",
            "shard-3.jsonl, which is empty",
            "old.md, at line 2",
        ):
            assert name in caplog.text
        caplog.clear()
        assert prepare(corpus) == summary | {"reused": True}


def test_a_named_file_is_read_with_a_warning_unless_it_is_a_key(tmp_path, caplog):
    write(tmp_path, {"LICENSE": MANUAL, "id_rsa": KEY, "a.txt": KEY})
    assert texts_in(tmp_path / "LICENSE")
    assert "it is read since it was named" in caplog.text
    for name in ("id_rsa", "a.txt"):
        with pytest.raises(UserError, match="is a key"):
            texts_in(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", f"The cat.\n\n```\n{KEY}\n```\nThe dog.\n"),
        ("a.py", f'cat = "The cat."\nkey = {KEY!r}\ndog = "The dog."\n'),
        (
            "a.java",
            "// The cat.\n" + " +\n".join(f'"{n}\\n"' for n in KEY.split("\n")) + "// The dog.",
        ),
        ("a.txt", f"The cat.\n{KEY}\nThe dog.\n"),
        ("cut.txt", f"The cat.\n{KEY.rpartition(chr(10))[0].rpartition(chr(10))[0]}\nThe dog.\n"),
        ("a.jsonl", json.dumps({"text": f"The cat. {KEY} The dog."})),
        ("a.csv", f'id,text\n1,"The cat. {KEY} The dog."\n'),
        ("a.html", f"<p>The cat.</p><pre>{KEY}</pre><p>The dog.</p>"),
    ],
)
def test_a_private_key_is_cut_out_of_any_text(tmp_path, prepare, name, content):
    path = write(tmp_path, {name: content}) / name
    text = "".join(texts_in(path))
    assert "The cat." in text and "The dog." in text
    assert not any(line[:20] in text for line in KEY_LINES.split())
    assert prepare(path)["dropped"] == {"private_keys": 1}


@given(st.integers(100, 1500), st.integers(0, 3000))
def test_a_key_is_found_across_chunks_and_a_mention_of_one_stays(size, before):
    start, end = "a " * before + KEY.partition("\n")[0] + " opens a key. " + "b " * 200, " c" * 2000
    text = start + KEY + end
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private_keys, "_LONGEST_KEY", 1200)
        assert "".join(private_keys.stream_without_private_keys(chunks, Counter())) == start + end


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"b.jsonl.gz": gzip.compress(json.dumps(RECORDS[0]).encode())[:-12]},
            "damaged or cut off",
        ),
        ({"b.md.gz": gzip.compress(MANUAL.encode())[:-12]}, "damaged or cut off"),
        ({"b.jsonl": bytes(3000)}, "b.jsonl: is a binary file"),
        ({"b.jsonl": '{"text": "The c'}, "b.jsonl:1: broken JSON"),
        ({"b.json": json.dumps(RECORDS, indent=1)[:-30]}, "b.json:48: broken JSON"),
        ({"b.json": json.dumps(RECORDS)[:-1]}, "b.json:1: the JSON array is not closed"),
        ({"b.arrow": arrow_stream(RECORDS)[:-100]}, "b.arrow: is not a readable Arrow file"),
        ({"b.arrow": arrow_stream(RECORDS)[:-8]}, "b.arrow: is cut off"),
        ({"wiki_00": wiki([("A", "The cat.")] * 2)[:-8]}, "wiki_00:7: this <doc> is not closed"),
        (dict(list(saved_dataset("d", RECORDS).items())[1:]), "00001.arrow: is missing"),
        ({"b.jsonl": json.dumps({"review": TEXTS * 9})}, "b.jsonl: has no column 'text'"),
    ],
)
def test_a_damaged_shard_stops_the_build(corpus, prepare, files, message):
    with pytest.raises(UserError, match=message):
        prepare(write(corpus, files))


def test_a_dangling_link_and_a_missing_shard_are_named(corpus, prepare, caplog):
    (corpus / "b.jsonl").symlink_to("gone.jsonl")
    (corpus / "a.jsonl").rename(corpus / "train-00000-of-00002.jsonl")
    assert prepare(corpus)["documents"] == 12
    assert "b.jsonl, which is a dangling link to gone.jsonl" in caplog.text
    assert "only 1 of the 2 shards" in caplog.text
    with pytest.raises(UserError, match=r"b\.jsonl: is a dangling link"):
        prepare(f"{corpus}/*.jsonl")


def test_a_folder_without_text_says_what_it_holds(tmp_path, prepare):
    with pytest.raises(UserError, match=r"a\.png: is a binary file .an image.; no other file"):
        prepare(write(tmp_path / "photos", {"a.png": "x"}), vocab_file=None)


@pytest.mark.parametrize(
    ("globs", "left"),
    [
        (["*.py"], {"a.md", "docs/api/c.md", "tests/d.md"}),
        (["tests"], {"a.md", "b.py", "docs/api/c.md"}),
        (["docs/*", "b.py"], {"a.md", "tests/d.md"}),
        (["**/api/**", "./a.md"], {"b.py", "tests/d.md"}),
        (["{}/tests/"], {"a.md", "b.py", "docs/api/c.md"}),
    ],
)
def test_exclude(tmp_path, prepare, caplog, globs, left):
    names = ["a.md", "b.py", "docs/api/c.md", "tests/d.md"]
    root = write(tmp_path / "tests" / "repo", dict(zip(names, TEXTS, strict=False)))
    summary = prepare(root, exclude=[*(each.format(root) for each in globs), "*.tex"])
    assert set(summary["tokens_by_source"]) == {str(root / name) for name in left}
    assert caplog.text.count("leaves out no file") == 1
    with pytest.raises(UserError, match="--exclude leaves out all the files"):
        prepare(root, exclude="*")


def test_the_report_and_inspect_say_where_the_tokens_came_from(corpus, prepare, tmp_path, caplog):
    unfilled = [{"text": None, "content": "The cat."}, {"text": " "}, {"Body": "The red mat."}]
    files = {"0.png": "x", "b.jsonl": "\n".join(map(json.dumps, unfilled)), "c.md": TEXTS[0]}
    summary = prepare(write(corpus, files | {"d.csv": "id,text\n1,\n2,The dog.\n"}))
    records = list(forerun.inspect(forerun.InspectSettings(path=tmp_path / "store", text=True)))
    assert [Path(each["source"]).name for each in records] == ["a.jsonl"] * 12 + [
        "b.jsonl",
        "d.csv",
    ]
    assert records[-1]["text"].replace(" .", ".") == "the dog."
    tokens = Counter()
    for record in records:
        tokens[record["source"]] += len(record["input_ids"])
    assert summary["tokens_by_source"] == {**tokens, str(corpus / "c.md"): 0}
    assert summary["text_columns"] == {"text": 3, "Body": 1}
    assert (summary["dropped"], summary["duplicates"]) == ({"no_text": 3}, 1)
    assert "Dropped: records without text 3" in describe(summary)
    assert "b.jsonl: 2 records have no text" in caplog.text
    assert "a.jsonl alone gives 9" in caplog.text


def test_change_logs_that_together_dominate_are_a_warning(tmp_path, prepare, caplog):
    names = ["a/changelog.Debian", "b/ChangeLog", "c/CHANGELOG.md", "d/changelog", "README"]
    root = write(tmp_path / "doc", dict(zip(names, TEXTS, strict=False)))
    prepare(root)
    advice = re.search(r"4 change logs give \d\d% .*--exclude (.*) leaves", caplog.text)[1]
    summary = prepare(root, exclude=shlex.split(advice))
    assert list(summary["tokens_by_source"]) == [str(root / "README")]


def test_a_store_of_the_first_release_is_reused_as_it_is(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "promises" / "stored" / "1"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored / "store", "store")
    settings = {"input_files": stored / "text.txt", "vocab_file": stored / "vocab.txt"}
    assert forerun.prepare(forerun.PrepareSettings(data_dir="store", **settings))["reused"]
    assert TokenStore("store").manifest["format_version"] == 1
    assert TokenStore("store").source_of(3) == "text.txt"


@pytest.mark.parametrize("case", [str, str.lower])
def test_headlines_are_documents_and_not_wrapped_prose(tmp_path, case):
    lines = [
        f"Storm number {n} closes the harbour and the coast road again" for n in range(100, 160)
    ]
    lines[7] = "Talks with Mr. Brown about the harbour and the coast road end"
    path = write(tmp_path, {"a.txt": case("\n".join(lines))})
    assert texts_in(path) == texts_in(path / "a.txt") == list(map(case, lines))


@pytest.mark.parametrize("row", ["2\tThe cat.\rThe dog.\tvet", "2\tThe cat.\nThe dog.\tvet"])
def test_a_row_that_a_line_break_cut_in_two_is_refused(tmp_path, row):
    write(tmp_path, {"a.tsv": f"id\ttext\tjob\n1\tA mat.\tcook\n{row}\n3\tA bird.\tcook\n"})
    with pytest.raises(UserError, match=r"a\.tsv:3: the row has 2 fields, but the table has 3"):
        texts_in(tmp_path)


def test_rows_that_lack_their_last_cell_are_read_and_counted(tmp_path, caplog):
    write(tmp_path, {"a.csv": "id,text,note\n1,A mat.\n2,A cat.,x\n3,A dog.\n4,A bird.,y\n"})
    assert len(texts_in(tmp_path)) == 4
    assert "a.csv:2: rows lack their last cells (2 in all)" in caplog.text


def test_quotes_that_enclose_no_field_stay(tmp_path):
    write(tmp_path, {"a.csv": 'id,text,n\n1,"Go, cat" he said.,"a"\n2,"Say ""no""" ,b\n'})
    assert [text.strip() for text in texts_in(tmp_path)] == ['"Go, cat" he said.', 'Say "no"']


def test_a_cell_that_swallows_rows_is_a_warning_and_one_with_line_breaks_is_none(tmp_path, caplog):
    write(tmp_path, {"a.csv": 'id,text\n1,"The cat,\nsadly, sat"\n2,"A dog\nran, fast"\n'})
    assert len(texts_in(tmp_path)) == 2 and not caplog.text
    write(tmp_path, {"a.csv": 'id,text\n1,A mat\n2,"Open\n3,A cat\n4,A nail of 2"\n5,A dog\n'})
    texts_in(tmp_path)
    assert "a.csv:3: a quoted cell has swallowed the next 2 lines" in caplog.text


def test_guessed_encodings_are_named_up_to_a_few_and_then_counted(prepare, tmp_path, caplog):
    text = "Le garçon a mangé une crème brûlée près de la fenêtre, à côté de l'école. " * 9
    files = {f"{size}.txt": (text * size).encode("cp1252") for size in range(1, 6)}
    prepare(write(tmp_path / "corpus", files | {"plain.txt": text}))
    assert re.findall(r"(\d)\.txt is not UTF-8", caplog.text) == ["5", "4", "3"]
    assert "the encoding was guessed for 2 more (2 as cp1252)" in caplog.text
    sources = TokenStore(tmp_path / "store").manifest["sources"]
    assert sum("guessed_encoding" in source for source in sources) == 5
