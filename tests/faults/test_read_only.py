import ctypes
import os
import shutil
from pathlib import Path

import pytest
from samples import call, files_in, train

import forerun
from forerun.cli.main import main

_CAPABILITIES_V3, _OVERRIDE_PERMISSIONS = 0x20080522, 1 << 1
_SET_SECUREBITS, _ALSO_FOR_ACCESS = 28, 1 << 2  # or os.access would still answer for the old root


@pytest.fixture
def lock():
    """Makes a folder read-only. Root gives up its power to write there, until the test ends."""
    locked, is_root = [], os.geteuid() == 0
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    libc = ctypes.CDLL(None)

    def make_read_only(folder):
        for path in (folder, *folder.rglob("*")):
            path.chmod(path.stat().st_mode & ~0o222)
            locked.append(path)
        return folder

    if is_root:
        assert libc.capget(header, sets) == 0
        effective = sets[0]
        sets[0] &= ~_OVERRIDE_PERMISSIONS
        assert libc.capset(header, sets) == libc.prctl(_SET_SECUREBITS, _ALSO_FOR_ACCESS) == 0
    yield make_read_only
    if is_root:
        sets[0] = effective
        assert libc.capset(header, sets) == libc.prctl(_SET_SECUREBITS, 0) == 0
    for path in locked:
        path.chmod(path.stat().st_mode | 0o200)


def test_a_run_that_cannot_write_says_so_and_changes_nothing(any_job, lock):
    name, job = any_job
    call(name, job, stop_after_step=3)
    before = files_in(lock(job["output_dir"]))
    for folder in (job["output_dir"], job["output_dir"] / "new"):
        with pytest.raises(
            forerun.UserError, match=f"^{folder}.*permission denied.*choose another"
        ):
            call(name, job, output_dir=folder)
    assert files_in(job["output_dir"]) == before


@pytest.mark.parametrize(
    "line",
    [
        "prepare --input_files {material}/train.txt --data_dir {out}",
        "prepare --input_files {material}/eval.txt --vocab_file {material}/vocab.txt "
        "--output_file {out}/a.tfrecord --dupe_factor 1",
        "export {encoder} {out}",
        "simulate {examples}/simulator/dlrm.txt --ranks 4 --bandwidth 1GB/s --csv {out}/a.csv",
        "launch --log_dir {out} true",
    ],
    ids=lambda line: line.split()[0],
)
def test_so_does_any_other_command(line, material, encoder, tmp_path, lock, capsys):
    places = {"material": material, "encoder": encoder, "out": lock(tmp_path)}
    examples = Path(__file__).parents[2] / "examples"
    assert main([word.format(**places, examples=examples) for word in line.split()]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith(f"error: {tmp_path}") and "choose another" in message
    assert not list(tmp_path.iterdir())


def test_what_is_only_read_may_be_read_only(job, store, tmp_path, lock):
    text = job.pop("input_files")
    job["data_dir"] = lock(shutil.copytree(store.folder, tmp_path / "store"))
    train(job, stop_after_step=3)
    parent = lock(job["output_dir"])
    assert train({"resume_from": parent, "output_dir": tmp_path / "branch"})["finished"]
    assert forerun.evaluate(forerun.EvalSettings(model=parent, eval_files=text))["masked_lm_loss"]
    forerun.export(forerun.ExportSettings(checkpoint=parent, dir=tmp_path / "model"))
