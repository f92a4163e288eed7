import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranks import outcomes, results
from samples import call, files_in, read_lines, same_weights, train

import forerun
from forerun import UserError
from forerun.files.checksums import CHECKSUMS, Damaged, verify, write_checksums
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.checkpoint.manager import scan_checkpoints


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-5])


def empty(path):
    path.write_bytes(b"")


def test_any_damage_to_any_file_is_found(any_job):
    name, job = any_job
    newest = Path(call(name, job, stop_after_step=6)["checkpoint"])
    for file, content in files_in(newest).items():
        for damage in (flip_a_bit, cut_short, empty, Path.unlink):
            damage(newest / file)
            found = scan_checkpoints(job["output_dir"])
            assert (found.newest_intact.name, list(found.damaged)) == ("step-3", [newest])
            (newest / file).write_bytes(content)
    assert scan_checkpoints(job["output_dir"]) == (newest, {})


@given(st.binary(max_size=99))
def test_any_other_list_of_checksums_is_damage(tmp_path, content):
    (tmp_path / "a").write_text("a")
    write_checksums(tmp_path, {})
    whole = (tmp_path / CHECKSUMS).read_bytes()
    (tmp_path / CHECKSUMS).write_bytes(whole[:20] + content)
    with pytest.raises(Damaged):
        verify(tmp_path)


def test_a_run_falls_back_to_the_same_bits_and_deletes_nothing(any_job, tmp_path, caplog):
    name, job = any_job
    call(name, job, output_dir=tmp_path / "straight")
    kept = {}
    for place in ("step-6.damaged", "step-6.damaged-2"):
        newest = Path(call(name, job, stop_after_step=6)["checkpoint"])
        flip_a_bit(max(newest.glob("optimizer*.safetensors")))
        kept[newest.with_name(place)] = files_in(newest)
    call(name, job, keep_checkpoint_max=1)
    assert re.search(r"step-6/optimizer.*: is damaged", caplog.text)
    assert same_weights(job["output_dir"], tmp_path / "straight")
    assert {place: files_in(place) for place in kept} == kept
    ours, theirs = (
        [(line["step"], line["loss"]) for line in read_lines(folder / "metrics.jsonl")]
        for folder in (job["output_dir"], tmp_path / "straight")
    )
    assert ours == theirs


def test_ranks_fall_back_together_when_one_part_is_missing(any_job, tmp_path):
    name, job = any_job
    results(2, lambda rank: call(name, job, stop_after_step=6))
    straight = shutil.copytree(job["output_dir"], tmp_path / "straight")
    (job["output_dir"] / "checkpoints/step-6/model.rank-1.safetensors").unlink()
    for folder in (job["output_dir"], straight):
        results(2, lambda rank, folder: call(name, job, output_dir=folder), folder)
    assert same_weights(job["output_dir"], straight)
    assert (job["output_dir"] / "checkpoints/step-6.damaged").is_dir()


@pytest.mark.parametrize("any_job", ["train", "dlrm"], indirect=True)
def test_another_nodes_copy_stands_in_for_a_damaged_one(any_job, tmp_path):
    name, job = any_job

    def run(rank, step):
        return call(name, job, output_dir=tmp_path / f"node-{rank}", stop_after_step=step)

    results(2, run, 3)
    first, second = (tmp_path / f"node-{rank}/checkpoints/step-3" for rank in (0, 1))
    whole = files_in(second)
    cut_short(first / "state.json")
    results(2, run, 4)
    assert files_in(first) == whole
    for path in tmp_path.glob("node-*/checkpoints/step-?/state.json"):
        path.unlink()
    assert all("no other checkpoint is whole" in str(each) for each in outcomes(2, run, 5))


def test_without_a_whole_checkpoint_the_user_decides(any_job):
    name, job = any_job
    only = Path(call(name, job, stop_after_step=3)["checkpoint"])
    (only / "state.json").unlink()
    before = files_in(job["output_dir"])
    with pytest.raises(UserError, match=r"state\.json: is missing.*move .*checkpoints away"):
        call(name, job)
    assert files_in(job["output_dir"]) == before
    only.parent.rename(only.parent.with_name("old"))
    assert call(name, job)["finished"]


def test_a_finished_run_may_lose_its_optimizers_state_but_is_never_exported_damaged(job, material):
    summary = train(job)
    Path(summary["checkpoint"], "optimizer.safetensors").unlink()
    assert train(job) == summary
    forerun.export(
        forerun.ExportSettings(checkpoint=summary["checkpoint"], dir=job["output_dir"] / "a")
    )
    flip_a_bit(Path(summary["checkpoint"], "model.safetensors"))
    before = files_in(job["output_dir"])
    with pytest.raises(UserError, match=r"model\.safetensors: is damaged"):
        train(job, max_eval_steps=1)
    with pytest.raises(UserError, match=r"model\.safetensors: is damaged"):
        forerun.export(
            forerun.ExportSettings(checkpoint=summary["checkpoint"], dir=job["output_dir"] / "b")
        )
    assert files_in(job["output_dir"]) == before


@pytest.mark.parametrize("any_job", ["train", "dlrm"], indirect=True)
def test_a_branch_falls_back_unless_it_names_the_checkpoint(any_job, tmp_path, caplog):
    name, job = any_job
    newest = Path(call(name, job, stop_after_step=6)["checkpoint"])
    (newest / "state.json").unlink()
    before, branch = files_in(job["output_dir"]), {"output_dir": tmp_path / "branch"}
    with pytest.raises(UserError, match=r"state\.json: is missing; restore it"):
        call(name, branch, resume_from=newest)
    with pytest.raises(UserError, match="step-7: no such checkpoint"):
        call(name, branch, resume_from=newest.with_name("step-7"))
    assert call(name, branch, resume_from=job["output_dir"], stop_after_step=4)["step"] == 4
    assert "going on from step-3 instead" in caplog.text
    assert files_in(job["output_dir"]) == before


def test_a_damaged_best_checkpoint_is_not_exported(job, monkeypatch):
    scores = iter([0.9, 0.5, 0.4, 0.3, 0.2])
    monkeypatch.setattr(MaskedLM, "evaluate", lambda task: {task.target_metric: next(scores)})
    job |= {"early_stop": True, "save_checkpoints_steps": 3, "throttle_secs": 0}
    train(job, stop_after_step=7)
    flip_a_bit(job["output_dir"] / "checkpoints/step-3/model.safetensors")
    with pytest.raises(UserError, match=r"step-3/model\.safetensors: is damaged.*name another"):
        train(job)
    assert not (job["output_dir"] / "model").exists()


@pytest.mark.parametrize("content", ["", "{", json.dumps({"format_version": 1})])
def test_a_damaged_record_is_named(job, content):
    train(job, stop_after_step=1)
    (job["output_dir"] / "run.json").write_text(content)
    with pytest.raises(UserError, match=r"run\.json"):
        train(job)
