import bz2
import gzip
import lzma
import random

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.files.text import TextFile, read_text

PROSE = "The café’s naïve owner said “good morning” – twice.\nThen she closed the door.\n" * 5
CHINESE = "我们今天去北京，参观了故宫和长城。\n那里的风景非常美丽。\n" * 5
COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", limit=1 << 24)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [(PROSE, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")]
    + [(CHINESE, "gb18030"), (CHINESE, "utf-16")],
)
def test_however_it_was_saved_it_reads_the_same(read, text, encoding, newline):
    assert read(text.replace("\n", newline).encode(encoding)) == text


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compression_is_recognised_by_content_and_may_have_several_members(read, compress):
    assert read(compress(PROSE.encode()) * 2) == PROSE * 2


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_cut_off_archive_is_an_error_and_not_a_shorter_text(read, compress):
    with pytest.raises(UserError, match="damaged or cut off"):
        read(compress(PROSE.encode())[:-12])


def test_a_legacy_encoding_after_megabytes_of_ascii_must_be_named(read, tmp_path):
    text = "plain text\n" * 250_000 + PROSE
    with pytest.raises(UserError, match=r"file:250001: byte 0xe9 .* --encoding"):
        read(text.encode("cp1252"))
    assert "".join(TextFile(tmp_path / "file", "cp1252").chunks()) == text


@pytest.mark.parametrize(("ending", "encoding"), [(PROSE, "cp1252"), (CHINESE, "gb18030")])
def test_a_legacy_encoding_is_found_anywhere_in_the_first_megabyte(read, ending, encoding, caplog):
    text = "plain text\n" * 50_000 + ending
    assert read(text.encode(encoding)) == text
    assert f"reading it as {encoding}" in caplog.text


def test_a_small_gif_is_not_utf16(read):
    screen = b"GIF89a\1\0\1\0\x80\0\0" + b"\xff\xff\xff\0\0\0"
    image = b",\0\0\0\0\1\0\1\0\0" + b"\2\2D\1\0;"
    with pytest.raises(UserError, match="is a binary file"):
        read(screen + image)


@pytest.mark.parametrize(
    "text", ["BMI,label\n21,0\n", "ID3 tags name a song.\n", "\x1b[0mok\n", "ok\0\n"]
)
def test_text_that_starts_like_a_binary_format_is_text(read, text):
    assert read(text.encode()) == text


def test_a_bad_byte_in_utf8_names_its_line_unless_it_may_be_replaced(read, tmp_path):
    with pytest.raises(UserError, match=r"file:11: byte 0xff is not valid utf-8"):
        read(PROSE.encode() + b"a\xffb\n")
    chunks = TextFile(tmp_path / "file", replace_bad_bytes=True).chunks()
    assert "".join(chunks) == PROSE + "a\ufffdb\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [(random.Random(0).randbytes(5000), "binary"), (bytes(5000), "binary"), (b"%PDF-1.7\n", "PDF")],
)
def test_what_is_not_text_is_refused(read, data, cause):
    with pytest.raises(UserError, match=cause):
        read(data)


def test_the_limit_counts_what_is_decompressed(read):
    with pytest.raises(UserError, match="limit"):
        read(gzip.compress(b"a" * (1 << 25), 1))


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")))
def test_any_text_survives_utf8_and_utf16(read, text):
    assert read(f"a{text}".encode()) == read(f"a{text}".encode("utf-16")) == f"a{text}"


@given(st.binary())
def test_any_bytes_give_text_or_a_message(read, data):
    try:
        assert "\r" not in read(data)
    except UserError as error:
        assert error.path.name == "file"


def test_one_stray_byte_does_not_make_utf8_a_legacy_encoding(read):
    with pytest.raises(UserError, match="file:1: byte 0xff"):
        read(b"a\xffb\n" + b"plain\n" * 20_000 + PROSE.encode())


@pytest.mark.parametrize(
    ("data", "encoding", "cause"),
    [(bytes(999), "latin-1", "binary"), (b"ab", "utf-16", "not utf-16")],
)
def test_a_named_encoding_does_not_make_everything_text(tmp_path, data, encoding, cause):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UserError, match=cause):
        list(TextFile(tmp_path / "file", encoding).chunks())
