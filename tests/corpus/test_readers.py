import csv
import gzip
import io
import json
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import contents, make_documents, prepare, write_documents

from forerun import UserError
from forerun.data import tabular
from forerun.data.corpus import blocks, plain_text, records
from forerun.data.corpus.sources import find_sources
from forerun.settings.corpus import ReadingSettings

DOCUMENTS = make_documents(12)
TEXTS = [" ".join(document) for document in DOCUMENTS]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


ROWS = [["id", "Text"], *enumerate(TEXTS)]
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
SAVED_AS = {
    "sentences.txt": "\n\n \n".join("\n".join(document) for document in DOCUMENTS),
    "documents.txt": "\n".join(TEXTS),
    "spaced.txt": "\n\n".join(TEXTS),
    "wrapped.txt": "\n\n\n\n".join(textwrap.fill(text, 60) for text in TEXTS),
    "a.jsonl": JSONL.replace("\n", "\n\n") + '{"text": null}',
    "wiki_00": JSONL,
    "a.csv": table(ROWS),
    "titled.CSV": "Export of 3 May\n\n" + table([*ROWS, [], ["", ""]], delimiter=";"),
    "a.tsv": table(ROWS, delimiter="\t"),
    "broken-lines.csv": table([["text"], *(["\n".join(document)] for document in DOCUMENTS)]),
}


def read(path, **settings):
    (source,) = find_sources([str(path)])
    reading = ReadingSettings(**settings)
    found = (block.documents(reading.text_column) for block in blocks.read_blocks(source, reading))
    return [
        [sentence.strip() for sentence in document.sentences]
        for documents in found
        for document in documents
        if document.text
    ]


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_format_gives_the_same_documents_and_sentences(tmp_path, name):
    (tmp_path / name).write_text(SAVED_AS[name])
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(SAVED_AS[name].encode("utf-16")))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == DOCUMENTS


def test_parquet(tmp_path):
    pq.write_table(pa.table({"n": range(13), "story": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", text_column="story") == DOCUMENTS
    with pytest.raises(UserError, match="row 1: 'n' holds 0, not text"):
        read(tmp_path / "a.parquet", text_column="n")


def test_parquet_rows_are_judged_by_their_size_before_they_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "MAX_RECORD_CHARACTERS", 1000)
    pq.write_table(pa.table({"text": ["a" * 2000]}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(UserError, match="rows are larger than the limit of 1,000 bytes"):
        read(tmp_path / "a.parquet")


def test_quotes_in_a_tab_separated_file_may_be_text(tmp_path):
    (tmp_path / "a.tsv").write_text('sentence\tlabel\n"Go," he said\t1\nIt was 3" long\t0\n')
    assert read(tmp_path / "a.tsv") == [['"Go," he said'], ['It was 3" long']]


def test_unpunctuated_lines_are_not_wrapped_prose_and_long_wrapped_blocks_are_articles(tmp_path):
    bare = [[sentence.lower().rstrip(".") for sentence in document] for document in DOCUMENTS]
    assert read(write_documents(tmp_path / "a.txt", bare)) == bare
    articles = [document * 20 for document in DOCUMENTS]
    (tmp_path / "b.txt").write_text("\n\n".join(textwrap.fill(" ".join(a), 72) for a in articles))
    assert read(tmp_path / "b.txt") == articles


def test_the_layout_can_be_named(tmp_path):
    (tmp_path / "a.txt").write_text("One cat.\nTwo cats.\n")
    assert len(read(tmp_path / "a.txt")) == 2
    assert read(tmp_path / "a.txt", input_format="sentences") == [["One cat.", "Two cats."]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt: is empty"),
        ("a.txt", b" \n\n", "a.txt: is empty"),
        ("a.txt", bytes(range(256)) * 8, "a.txt: is a binary file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl:3: broken JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"title": "b"}\n', "a.jsonl:2: has no column 'text'"),
        ("a.jsonl", b'{"text": 5}\n', "a.jsonl:1: 'text' holds 5"),
        ("a.json", b'[{"text": "a"}, 5]', "a.json:1: 'an item' holds 5"),
        ("a.jsonl", b'[{"text": "a"}]', "a.jsonl:1: each line must hold one JSON object"),
        ("a.jsonl", b'{"a":' * 100_000, "a.jsonl:1: the JSON is nested too deeply"),
        ("a.csv", b"id,title\n1,a\n", "a.csv:1: has no column 'text' .found 'id', 'title'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,a,b\n', "a.csv:4: the row has 3 fields"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "a.csv:3: a quoted field is not closed"),
        ("a.csv", b"id,kind,review\n1,note,a\n2,article,b\n", "a.csv:1: has no column 'text'"),
        ("a.csv", b"kind,review\nnote,a\narticle,b\n", "a.csv:1: has no column 'text'"),
        ("a.csv", b"id,kind,x,y\n1,article,a\n2,video,b\n", "a.csv:1: has no column 'text'"),
        ("a.csv", b'id,say,kind\n1,"a\nb",text\n2,c,text\n', "a.csv:1: .*found 'id', 'say'"),
        ("part-0", b'{"review": "a"}\n', "part-0:1: has no column 'text'"),
        ("a.csv", b"id,text\n", "a.csv: is empty"),
        ("a.parquet", b"not parquet", "a.parquet: is not a readable Parquet"),
    ],
)
def test_bad_files_are_refused_with_their_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_folders_and_globs(tmp_path, vocab_file, caplog):
    corpus = tmp_path / "my corpus"
    (corpus / "deep").mkdir(parents=True)
    write_documents(corpus / "a.txt", DOCUMENTS[:5])
    write_documents(corpus / "deep" / "b.txt", DOCUMENTS[5:])
    (corpus / "photo.png").write_bytes(bytes(range(256)))
    (corpus / "nothing.txt").touch()
    (corpus / ".hidden").write_text("the cat")
    (corpus / "deep" / "loop").symlink_to(corpus)
    whole = prepare(
        write_documents(tmp_path / "all.txt", DOCUMENTS), tmp_path / "1", vocab_file=vocab_file
    )
    for _ in range(2):  # the second time, the store lies among the files
        assert contents(prepare(corpus, corpus / "store", vocab_file=vocab_file)) == contents(whole)
    assert "photo.png, which is a binary file" in caplog.text
    assert len(prepare(f"{corpus}/d*/?.txt", tmp_path / "2", vocab_file=vocab_file)) == 7
    for missing, cause in (("none.txt", "no such file"), ("*.md", "matches no files")):
        with pytest.raises(UserError, match=cause):
            prepare(corpus / missing, tmp_path / "3", vocab_file=vocab_file)


@given(
    st.text("ab .\n", max_size=200), st.sampled_from(list(plain_text.LAYOUTS)), st.integers(12, 40)
)
def test_cutting_into_blocks_loses_no_text_and_moves_no_document(text, layout, size):
    def squeezed(document):
        return "".join(document.text.split())

    text = "\n".join(line.strip() for line in text.split("\n"))
    documents, goes_on = [], False
    chunks = textwrap.wrap(text, size, replace_whitespace=False, drop_whitespace=False)
    for block, continues in plain_text.cut_blocks(chunks, layout, size):
        parts = [squeezed(document) for document in plain_text.split_documents(block, layout)]
        assert len(block) <= size and (len(parts) == 1 or not continues)
        documents += [(documents.pop() if goes_on else "") + parts[0], *parts[1:]]
        goes_on = continues
    whole = map(squeezed, plain_text.split_documents(text, layout))
    assert list(filter(None, documents)) == list(filter(None, whole))


FIELDS = st.text('ab,;"\n\t é', min_size=1).map(lambda text: f"x{text}")


@given(st.lists(FIELDS, min_size=1), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_writes_is_read_back(texts, delimiter):
    text = table([["id", "text"], *enumerate(texts)], delimiter=delimiter, lineterminator="\n")
    assert list(records.csv_texts([text], text, None, "a.csv")) == texts


@given(st.lists(st.text(min_size=1)))
def test_whatever_json_writes_is_read_back(texts):
    lines = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    assert list(records.jsonl_texts(lines, 1, None, "a.jsonl")) == texts


def test_the_layouts_of_real_files(test_data):
    def layout(name):
        text = (test_data / "corpus" / name).read_text(encoding="utf-8-sig")
        return plain_text.detect_layout([text[: blocks.BLOCK_CHARACTERS]])

    assert layout("en-train.txt") == layout("zh.txt") == "sentences"
    assert layout("raw/alice-gutenberg-11.txt") == "wrapped"
    assert len(read(test_data / "corpus/raw/wikipedia.jsonl")) == 35
