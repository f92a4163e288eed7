import pytest

from forerun.files.atomic import is_leftover
from forerun.files.errors import UserError
from forerun.formats.tfrecord import framing, record_writer

RECORDS = [b"<%d>" % number for number in range(50)]


@pytest.mark.parametrize("files", [1, 3, 64])
@pytest.mark.parametrize("buffer_bytes", [1, 18, 1000])
def test_records_are_dealt_in_turn(tmp_path, monkeypatch, few_descriptors, files, buffer_bytes):
    monkeypatch.setattr(framing, "BUFFER_BYTES", buffer_bytes)
    paths = [tmp_path / "new" / f"{number}.tfrecord" for number in range(files)]
    with record_writer(paths) as write:
        write(RECORDS[:7])
        write(iter(RECORDS[7:]))
    assert set((tmp_path / "new").iterdir()) == set(paths)
    for number, path in enumerate(paths):
        assert path.read_bytes() == b"".join(RECORDS[number::files])


def test_an_interrupted_write_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "BUFFER_BYTES", 1)
    old = tmp_path / "old"
    old.write_text("before")
    with pytest.raises(KeyboardInterrupt), record_writer([old, tmp_path / "new"]) as write:
        write(RECORDS)
        assert [is_leftover(path) for path in tmp_path.iterdir() if path != old] == [True, True]
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_text() == "before"


def test_a_staging_file_that_vanishes_is_not_published_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "BUFFER_BYTES", 1)
    with pytest.raises(UserError, match="no such file"), record_writer([tmp_path / "a"]) as write:
        write(RECORDS)
        next(tmp_path.iterdir()).unlink()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "can write 1 to"),
        (["a", "folder/../a"], "named twice"),
        (["a", "folder"], "is a folder"),
        (["a", "file/b"], "file/b: "),
    ],
)
def test_bad_targets_are_refused_before_any_work(tmp_path, names, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=cause), record_writer([tmp_path / n for n in names]):
        pytest.fail("the block was entered")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]
