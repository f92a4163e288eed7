"""The readers' limits in docs/limits.md, at their real sizes, under a cap on memory and time."""

import json
import multiprocessing
import struct
from concurrent.futures import ProcessPoolExecutor

import capped
import pyarrow as pa
import pytest
from formats import plain
from readers import READERS

M = 1 << 20
MEGABYTES = 400


def endless(start, piece, megabytes=4096):
    """Some kilobytes of zstd."""
    first, more = (
        pa.compress(text.encode(), "zstd", asbytes=True)
        for text in (start, piece * (M // len(piece)))
    )
    return first + more * megabytes


def changed(name, old, new):
    assert old in READERS[name].clean
    return READERS[name].clean.replace(old, new, 1)


def aliases(levels):
    lines = (f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(levels))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


def with_id(number):
    content = json.loads(READERS["tokenizer.json"].clean)
    content["model"]["vocab"]["far"] = number
    return json.dumps(content)


def record_header(length):
    return struct.pack("<Q", length) + plain.checksum(struct.pack("<Q", length))


def record_of(ids):
    features = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}
    return plain.record(plain.example(features | {"token_type_ids": [0] * len(ids)}))


SIZES = {
    "vocab.txt": 128 * M,
    "tokenizer.json": 128 * M,
    "added_words.txt": 16 * M,
    "stop_words.txt": 4 * M,
    "reviews.tsv": 1024 * M,
    "config.json": 64 * M,
    "config.toml": M,
    "config.yaml": M,
    "schema.yaml": M,
    "ds_config.json": M,
    "bert_config.json": 16 * M,
    "dlrm.txt": 128 * M,
    "network.json": M,
    "system.txt": M,
    "busbw.yaml": M,
    "profile.json": 4 * M,
    "hardware.toml": 4 * M,
    "decoder.json": M,
    "nccl.txt": 16 * M,
}
LONG_LINE = "the line is longer than the limit of {:,} characters".format
OPEN_QUOTE = "a quote in this row is not closed within {:,} characters".format
TOO_DEEP = "nested too deeply"
CLICKS = READERS["clicks.csv"].clean + "1,2,3,4,5,6\n" * 60
PAST_A_LIMIT = [
    *(
        (name, lambda: endless("", "a"), f"larger than the limit of {size:,} characters")
        for name, size in SIZES.items()
    ),
    ("corpus.jsonl", lambda: endless('{"text": "', "a"), ":1: " + LONG_LINE(256 * M)),
    ("corpus.jsonl", lambda: '{"a":' * M, TOO_DEEP),
    ("corpus.json", lambda: endless('[{"text": "', "a"), f"limit of {64 * M:,} characters"),
    ("corpus.json", lambda: "[" + '{"a":' * M, TOO_DEEP),
    ("wiki_00", lambda: endless('<doc id="1">\n', "a" * 999 + "\n"), ":1: the article is longer"),
    ("page.html", lambda: endless("<html>", "<p>a"), f"limit of {32 * M:,} characters"),
    ("corpus.csv", lambda: endless("id,text\n1,a\n2,", "a"), ":3: " + LONG_LINE(64 * M)),
    ("reviews.tsv", lambda: endless("text,label\n", "a", 65), ":2: " + LONG_LINE(64 * M)),
    ("reviews.tsv", lambda: "text,label\n" + "".join(f"a,{n}\n" for n in range(10_001)), "10,000"),
    ("clicks.csv", lambda: endless(CLICKS, "a"), ":66: " + LONG_LINE(4 * M)),
    ("clicks.csv", lambda: endless(CLICKS + '"', "a" * 999 + "\n"), ":66: " + OPEN_QUOTE(4 * M)),
    ("clicks.libsvm", lambda: endless("1 2:1\n" * 30, "3:1 "), ":31: " + LONG_LINE(4 * M)),
    ("clicks.csv", lambda: "label,v\n1," + "0.5 " * 8193, "the limit is 8,192"),
    ("clicks.csv", lambda: "label" + ",a" * 4096 + "\n1" + ",b" * 4096, "the limit is 4,096"),
    ("clicks.csv", lambda: changed("clicks.csv", "a|b", "a|" * 65_536), "limit of 65,535 values"),
    ("vocab.txt", lambda: endless("", "ab\n", 100), "limit of 4,194,304 entries"),
    ("tokenizer.json", lambda: with_id(2**32 - 1), "ids past the limit of 4,194,304"),
    ("stop_words.txt", lambda: "the\n" + "a " * 65, ":2: has over 64 tokens"),
    ("config.json", lambda: '{"a":' * 101 + "1" + "}" * 101, TOO_DEEP),
    ("config.json", lambda: "[" * M, TOO_DEEP),
    ("config.toml", lambda: "a = " + "[" * (M // 2), TOO_DEEP),
    ("config.toml", lambda: "a." * (M // 4) + "a = 1", TOO_DEEP),
    ("config.yaml", lambda: "- " * (M // 4), TOO_DEEP),
    ("config.yaml", lambda: "a: &a [*a]", TOO_DEEP),
    ("config.yaml", lambda: aliases(40), "aliases expand past the limit of 1,000,000 values"),
    ("bert_config.json", lambda: '{"vocab_size": 9, "num_hidden_layers": 1001}', "limit is 1000"),
    ("dlrm.txt", lambda: "DATA\n1000001\n", "layers must be at most 1,000,000"),
    ("dlrm.txt", lambda: endless("DATA\n1\n", "a\n", 100), "more lines than the limit"),
    ("dlrm.txt", lambda: endless("DATA\n1\n", "ab ", 50), ":3: " + LONG_LINE(4 * M)),
    ("network.json", lambda: changed("network.json", ": 2,", ": 33,"), "at most 32"),
    ("network.json", lambda: changed("network.json", "[8, 8]", "[8, 1e10]"), "2,147,483,648"),
    ("system.txt", lambda: changed("system.txt", ": 2", ": 1048577"), "at most 1,048,576"),
    ("nodes", lambda: "a[1-999999999][1-999999999]", "more than 65,536 entries"),
    ("nodes", lambda: "a" * M + "[1-65536]", "longer than 255 characters"),
    ("tasks", lambda: "2(x999999999)", "more than 65,536 entries"),
    ("a.tfrecord", lambda: record_header(2**60), "over the limit of 268,435,456"),
    ("a.tfrecord", lambda: record_of([2**40]), "4,194,30"),
    ("a.tfrecord", lambda: record_of([1] * (M + 1)), "longer than the limit of 1,048,576 tokens"),
    ("many.tfrecord", lambda: "", "can read 1 to 1,000,000 TFRecord files"),
    ("tokenizer_config.json", lambda: endless("", "a"), f"limit of {32 * M:,} characters"),
    ("model.index", lambda: bytes(64 * M + 1), "larger than the limit of 67,108,864 bytes"),
    ("model.index", lambda: plain.table([bytes(65 * M)], snappy=True), "expands past the limit"),
]


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *call: process.submit(*call).result()


@pytest.mark.parametrize(
    ("name", "content", "message"), PAST_A_LIMIT, ids=[case[0] for case in PAST_A_LIMIT]
)
def test_past_a_limit_a_file_is_refused(apart, tmp_path, name, content, message):
    data = content()
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    assert message in apart(capped.refusal, tmp_path / name, MEGABYTES)


def test_an_endless_file_named_checkpoint_is_taken_for_another_programs(apart, tmp_path):
    (path := tmp_path / "checkpoint").write_bytes(endless("", "a"))
    assert apart(capped.refusal, path, MEGABYTES) == "it was read"


def test_a_quote_that_never_closes_in_a_corpus_is_refused(apart, tmp_path):
    (path := tmp_path / "corpus.csv").write_bytes(endless('id,text\n1,a\n2,"', "a" * 999 + "\n"))
    megabytes = 2 * MEGABYTES  # the csv module keeps four bytes a character
    assert ":3: " + OPEN_QUOTE(64 * M) in apart(capped.refusal, path, megabytes)


@pytest.mark.parametrize("piece", ["The cats sat on.", "a"])
def test_text_with_no_line_break_is_read_in_less_memory_than_its_size(apart, tmp_path, piece):
    (path := tmp_path / "line.txt").write_bytes(endless("", piece, 128))
    assert apart(capped.characters_in_corpus, path, 64) == 128 * M
