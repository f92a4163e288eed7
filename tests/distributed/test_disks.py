import errno

import pytest
from ranks import outcomes, results

from forerun import ParallelContext, ParallelStrategy
from forerun.distributed import file_sync as disks
from forerun.distributed.file_sync import FileSystemGroups, copy_entries


def with_team(nranks, function, run=results):
    def join(rank):
        with ParallelContext(ParallelStrategy.from_environment()) as context:
            return function(context.comm)

    return run(nranks, join)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_ranks_are_grouped_by_what_they_see_and_not_by_the_path(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "link").symlink_to("b")
    folders = [tmp_path / name for name in ("a", "b", "a", "link")]
    found = with_team(4, lambda comm: FileSystemGroups.find(comm, folders[comm.rank]).groups)
    assert found == [((0, 2), (1, 3))] * 4
    assert read(tmp_path) == {}


def test_entries_are_relayed_and_only_those_that_differ(tmp_path):
    a, b, c = folders = [tmp_path / name for name in "abc"]
    wanted = {"big": "0123456789" * 100, "empty": "", "sub/x": "x", "sub/y": "y", "mark": "new"}
    write(b, wanted | {"private": "stays here"})
    write(c, {"sub/old": "?", "gone": "?", "mark": "older", "notes": "the user's"})
    entries = "big", "empty", "sub", "gone", "mark"

    def copy(comm):
        disks._CHUNK_BYTES = 64
        copy_entries(comm, folders[comm.rank], entries, source=1, owner="mark")

    with_team(3, copy)
    assert read(a) == wanted
    assert read(c) == wanted | {"notes": "the user's"}
    (c / "big").write_text("cut short")
    first = (a / "big").stat().st_ino, (c / "sub").stat().st_ino
    with_team(3, copy)
    assert (c / "big").read_text() == wanted["big"]
    assert ((a / "big").stat().st_ino, (c / "sub").stat().st_ino) == first


@pytest.mark.parametrize("theirs", ["data", "data/file"])
def test_a_users_file_is_never_replaced(tmp_path, theirs):
    folders = tmp_path / "a", tmp_path / "b"
    write(folders[0], {"data": "ours", "mark": ""})
    write(folders[1], {theirs: "precious"})

    def copy(comm):
        copy_entries(comm, folders[comm.rank], ["data", "mark"], owner="mark")

    for outcome in with_team(2, copy, outcomes):
        assert "is in the way" in str(outcome)
    assert read(folders[1]) == {theirs: "precious"}


@pytest.mark.parametrize(("rank", "function"), [(1, "atomic_file"), (0, "_read")])
def test_a_failing_disk_ends_the_copy_on_every_rank_at_once(tmp_path, rank, function):
    folders = [tmp_path / name for name in "abc"]
    write(folders[0], {"one": "1" * 500, "two": "2" * 500})

    def fail(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    def copy(comm):
        disks._CHUNK_BYTES = 64
        if comm.rank == rank:
            setattr(disks, function, fail)
        copy_entries(comm, folders[comm.rank], ["one", "two"])

    found = with_team(3, copy, outcomes)
    assert [type(each).__name__ in ("UserError", "TransferAborted") for each in found] == [True] * 3
    assert "the disk is full" in str(found[rank])
    assert read(folders[1]) == {}


@pytest.mark.parametrize("name", ["data/../../escaped", "/escaped"])
def test_nothing_is_written_outside_the_folder(tmp_path, name):
    def copy(comm):
        if comm.rank == 0:
            disks._listing = lambda folder, entry: {name: [1, 1]}
        copy_entries(comm, tmp_path / str(comm.rank), ["data"])

    assert all("do not belong" in str(each) for each in with_team(2, copy, outcomes))
