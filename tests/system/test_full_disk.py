"""A real disk that fills up at every stage of a command, and is then made a little larger."""

import os
import subprocess

import pytest
from samples import call, contents, files_in, prepare, same_weights

import forerun
from forerun.cli.main import main


@pytest.fixture
def disk(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root, to mount a small disk")
    (path := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", path], check=True)
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def grow_until_it_fits(disk, work):
    """Gives the number of times that it was full."""
    kilobytes = 4
    for failures in range(60):
        try:
            work()
        except forerun.UserError as error:
            assert "disk is full" in error.cause and str(error).startswith(str(disk)), error
            assert not list(disk.rglob("*.partial"))
            assert not [
                each for each in disk.rglob(".building") if not any(each.glob("store.json"))
            ]
        else:
            return failures
        kilobytes += max(4, kilobytes // 2)
        subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
    raise AssertionError("it never fits")


def test_a_run_ends_with_the_weights_of_one_that_had_room(any_job, disk):
    name, job = any_job
    job["keep_checkpoint_max"] = 2
    call(name, job)
    assert grow_until_it_fits(disk, lambda: call(name, job, output_dir=disk / "run")) > 5
    assert same_weights(job["output_dir"], disk / "run")


def test_prepare_ends_with_the_same_store(material, vocab_file, store, disk):
    def work():
        prepare(material / "train.txt", disk / "store", vocab_file=vocab_file)

    assert grow_until_it_fits(disk, work) > 3
    assert contents(forerun.TokenStore(disk / "store")) == contents(store)


def test_an_export_that_does_not_fit_leaves_the_earlier_one(encoder, disk, capsys):
    grow_until_it_fits(
        disk, lambda: forerun.export(forerun.ExportSettings(checkpoint=encoder, dir=disk / "m"))
    )
    before = files_in(disk)
    assert main(["export", encoder, str(disk / "m"), "--overwrite"]) == 1
    assert "the disk is full" in capsys.readouterr().err
    assert files_in(disk) == before
