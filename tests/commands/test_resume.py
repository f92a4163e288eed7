import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
import samples
from samples import command, prepare, read_lines, run, same_weights, train

from forerun import Interrupted, UserError
from forerun.files.hub import checkpoint_folders
from forerun.files.lock import exclusive
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.checkpoint import writer as checkpoint_writer


def metrics(folder):
    return [line | {"seconds": None} for line in read_lines(folder / "metrics.jsonl")]


def steps_saved(folder):
    return [int(path.name[5:]) for path in checkpoint_folders(folder)]


def at_steps(monkeypatch, steps, action):
    """Call `action(loss)` on the loss of these steps, counted from 1 in this process."""
    loss, calls = MaskedLM.loss, []

    def spied(*arguments):
        calls.append(None)
        value = loss(*arguments)
        return action(value) if len(calls) in steps else value

    monkeypatch.setattr(MaskedLM, "loss", spied)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer": "adamw", "micro_batch_size": 3, "do_whole_word_mask": True, "ngram": 2},
        {"precision": "fp16"},
        {"vocab_file": None, "bert_config_file": None, "global_batch_size": 64},
    ],
    ids=str,
)
def test_a_stopped_run_goes_on_to_the_same_bits(job, tmp_path, changes, caplog):
    job |= changes
    train(job, output_dir=tmp_path / "straight")
    assert not train(job, stop_after_step=4)["finished"]
    assert not (job["output_dir"] / "model").exists()
    train(job, stop_after_step=7, keep_checkpoint_max=2)
    train(job, keep_checkpoint_max=2)
    assert same_weights(job["output_dir"], tmp_path / "straight")
    assert metrics(job["output_dir"]) == metrics(tmp_path / "straight")
    assert steps_saved(job["output_dir"]) == [7, 12]
    assert "have changed" not in caplog.text


def test_sigkill_at_random_moments_and_while_saving_loses_nothing(job, tmp_path):
    job |= {"num_train_steps": 150, "keep_checkpoint_max": 2}
    assert run("train", job, output_dir=tmp_path / "straight").returncode == 0
    folder, rng, half_written = job["output_dir"], random.Random(0), 0

    def is_saving():
        return any((folder / "checkpoints").glob(".step-*"))

    for attempt in range(6):
        before = steps_saved(folder)
        process = subprocess.Popen(command("train", job, save_checkpoints_steps=3, quiet=True))
        while steps_saved(folder) == before and process.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05))
        while attempt % 2 and not is_saving() and process.poll() is None:
            pass
        process.kill()
        assert process.wait() == -signal.SIGKILL
        half_written += is_saving()
    assert half_written
    assert run("train", job).returncode == 0
    assert same_weights(folder, tmp_path / "straight")
    assert metrics(folder) == metrics(tmp_path / "straight")
    assert not is_saving()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(job, tmp_path, monkeypatch, number):
    handler = signal.getsignal(number)
    at_steps(monkeypatch, {5}, lambda loss: os.kill(os.getpid(), number) or loss)
    with pytest.raises(Interrupted) as stopped:
        train(job)
    assert (stopped.value.signal_number, steps_saved(job["output_dir"])) == (number, [5])
    assert signal.getsignal(number) == handler
    train(job)
    train(job, output_dir=tmp_path / "straight")
    assert same_weights(job["output_dir"], tmp_path / "straight")


@pytest.mark.usefixtures("instant_start")
def test_a_timed_run_is_replayed_from_its_recorded_clock(job, tmp_path):
    job |= {"num_train_steps": None, "max_minutes": 0.04, "print_steps": 1}
    train(job, stop_after_step=2)
    again = shutil.copytree(job["output_dir"], tmp_path / "again")
    train(job)
    rates = [line["learning_rate"] for line in metrics(job["output_dir"])]
    assert rates[-1] < max(rates) / 2
    shutil.copy(job["output_dir"] / "clock.json", again)
    train(job, output_dir=again)
    assert same_weights(job["output_dir"], again)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 0.5}, "--learning_rate was 0.0046 and is now 0.5"),
        (
            {"seed": 1, "num_train_steps": 20},
            "--num_train_steps was 12 and is now 20; --seed was 123",
        ),
        ({"global_batch_size": None}, "--global_batch_size was 8 and is now not set"),
        ({"do_whole_word_mask": True}, "--do_whole_word_mask was false and is now true"),
    ],
)
def test_a_resume_with_other_settings_is_refused_by_name(job, changes, message):
    train(job, stop_after_step=3)
    with pytest.raises(UserError, match=f"{message}.*--resume_from"):
        train(job, **changes)
    assert train(job, learning_rate=0.0046, print_steps=1)["finished"]


@pytest.mark.parametrize("name", ["input_files", "vocab_file", "bert_config_file"])
def test_a_resume_notices_a_changed_file_but_not_a_moved_one(job, tmp_path, name):
    train(job, stop_after_step=3)
    job[name] = moved = tmp_path / job[name].name
    original = job["input_files" if name != "input_files" else "vocab_file"].with_name(moved.name)
    moved.write_text(original.read_text().replace("cat", "cow").replace("48", "40"))
    with pytest.raises(UserError, match=f"--{name}: .*{moved.name}"):
        train(job)
    shutil.copy(original, moved)
    assert train(job)["finished"]


def test_a_finished_run_is_not_trained_again(job):
    summary = train(job)
    written = (job["output_dir"] / "model").stat().st_mtime_ns
    assert train(job) == summary
    assert (job["output_dir"] / "model").stat().st_mtime_ns == written


def test_a_run_killed_before_its_export_exports_on_the_next_try(job, tmp_path):
    train(job)
    shutil.move(job["output_dir"] / "model", tmp_path / "model")
    (job["output_dir"] / "summary.json").unlink()
    assert train(job)["step"] == 12
    assert same_weights(job["output_dir"], tmp_path)
    assert len(read_lines(job["output_dir"] / "evaluations.jsonl")) == 1


def test_resume_from_inherits_everything_that_is_not_given(job, tmp_path):
    train(job, save_checkpoints_steps=5, learning_rate=3e-3)
    checkpoint = job["output_dir"] / "checkpoints" / "step-5"
    train({"resume_from": checkpoint, "output_dir": tmp_path / "same"})
    assert same_weights(job["output_dir"], tmp_path / "same")

    lower = {"resume_from": checkpoint, "output_dir": tmp_path / "lower", "learning_rate": 3e-4}
    train(lower, stop_after_step=8)
    train(lower)
    rates = [[line["learning_rate"] for line in metrics(tmp_path / n)] for n in ("same", "lower")]
    assert rates[1] == pytest.approx([rate / 10 for rate in rates[0]])


def test_resume_from_extends_a_finished_run_and_warms_up_again(job, tmp_path):
    train(job, learning_rate=3e-3, decay_share=0.6)
    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "longer", "print_steps": 1}
    with pytest.raises(UserError, match="at its end"):
        train(branch)
    with pytest.raises(UserError, match="--model_size cannot change"):
        train(branch, model_size="mini")
    assert train(branch, num_train_steps=92)["step"] == 92
    first = metrics(tmp_path / "longer")[:4]
    assert [line["step"] for line in first] == [13, 14, 15, 16]
    assert [line["learning_rate"] / 0.003 for line in first] == pytest.approx([0.25, 0.5, 0.75, 1])


def test_two_runs_cannot_share_a_folder(job):
    with exclusive(job["output_dir"], "run"), pytest.raises(UserError, match="another run"):
        train(job)


def test_a_few_bad_steps_are_skipped_and_reported(job, monkeypatch, caplog):
    at_steps(monkeypatch, {4, 5}, lambda loss: loss * float("nan"))
    assert train(job)["skipped_steps"] == 2
    assert "step 5 was skipped" in caplog.text
    assert "NaN" not in (job["output_dir"] / "metrics.jsonl").read_text()


def test_many_bad_steps_stop_the_run_with_the_last_good_checkpoint(job, monkeypatch):
    at_steps(monkeypatch, range(4, 99), lambda loss: loss * float("nan"))
    with pytest.raises(UserError, match=r"diverged at step 9.*step-3"):
        train(job, save_checkpoints_steps=1, keep_checkpoint_max=1)
    assert steps_saved(job["output_dir"]) == [3]


def test_a_rate_that_ruins_the_weights_does_not_ruin_the_checkpoints(job, tmp_path):
    train(job, stop_after_step=3)
    ruinous = {
        "resume_from": job["output_dir"],
        "output_dir": tmp_path / "b",
        "learning_rate": 1e30,
    }
    with pytest.raises(UserError, match="diverged"):
        train(ruinous, save_checkpoints_steps=1)
    assert not (tmp_path / "b" / "model").exists()
    assert steps_saved(tmp_path / "b") == []


def test_a_full_disk_stops_the_run_with_the_last_checkpoint_whole(job, tmp_path, monkeypatch):
    write = checkpoint_writer.write_tensors

    def until_full(path, tensors):
        if "step-6" in str(path) and path.name == "optimizer.safetensors":
            raise OSError(28, "No space left on device")
        write(path, tensors)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="step-6: the disk is full"):
        patch.setattr(checkpoint_writer, "write_tensors", until_full)
        train(job, save_checkpoints_steps=3, keep_checkpoint_max=1)
    assert [path.name for path in (job["output_dir"] / "checkpoints").iterdir()] == ["step-3"]
    train(job)
    train(job, output_dir=tmp_path / "straight")
    assert same_weights(job["output_dir"], tmp_path / "straight")


def test_a_resume_keeps_the_defaults_that_the_run_began_with(job, tmp_path):
    train(job, output_dir=tmp_path / "straight", weight_decay=0.3)
    train(job, stop_after_step=3, weight_decay=0.3)
    record = json.loads((job["output_dir"] / "run.json").read_text())
    record["given"].remove("weight_decay")  # as if it had been an earlier release's default
    (job["output_dir"] / "run.json").write_text(json.dumps(record))
    train(job)
    assert same_weights(job["output_dir"], tmp_path / "straight")


def test_other_text_is_refused_before_the_store_is_touched_and_after_the_end(
    job, material, tmp_path
):
    store = prepare(job["input_files"], tmp_path / "store", vocab_file=job["vocab_file"])
    other = prepare(material / "eval.txt", tmp_path / "other", vocab_file=job["vocab_file"])
    job |= {"data_dir": store.folder, "input_files": ()}
    train(job, stop_after_step=3)
    with pytest.raises(UserError, match=r"eval\.txt is new"):
        train(job, input_files=material / "eval.txt")
    assert train(job)["finished"]
    with pytest.raises(UserError, match=r"eval\.txt is new"):
        train(job, data_dir=other.folder)


def test_a_branch_follows_a_moved_parent_and_outlives_its_checkpoints(job, tmp_path):
    train(job, save_checkpoints_steps=5)
    parent = job["output_dir"].rename(tmp_path / "moved")
    branch = {"resume_from": parent / "checkpoints/step-5", "output_dir": tmp_path / "branch"}
    train(branch, stop_after_step=7)
    with pytest.raises(UserError, match="--resume_from was"):
        train(branch, resume_from=parent / "checkpoints/step-10")
    shutil.rmtree(parent / "checkpoints")
    train(branch)
    assert same_weights(parent, tmp_path / "branch")


def test_a_glob_over_the_run_and_its_evaluation_text_takes_neither(job, material, tmp_path):
    for name in ("train.txt", "eval.txt"):
        shutil.copy(material / name, tmp_path)
    job |= {"input_files": f"{tmp_path}/**/*.txt", "eval_files": tmp_path / "eval.txt"}
    train(job, stop_after_step=3)
    (job["output_dir"] / "model").mkdir()
    (job["output_dir"] / "model" / "README.md").write_text("mine")
    train(job)
    files = json.loads((job["output_dir"] / "run.json").read_text())["data"]["files"]
    assert list(files["input_files"]) == [str(tmp_path / "train.txt")]
    assert (job["output_dir"] / "model" / "README.md").read_text() == "mine"


def test_a_finished_run_without_checkpoints_is_never_trained_again(job):
    train(job)
    shutil.rmtree(job["output_dir"] / "checkpoints")
    before = samples.files_in(job["output_dir"])
    with pytest.raises(UserError, match="has no checkpoint to evaluate anew; use `forerun eval`"):
        train(job, max_eval_steps=1)
    assert samples.files_in(job["output_dir"]) == before


def test_scoring_a_run_leaves_its_token_store_alone(job, material):
    loss = train(job)["masked_lm_loss"]
    before = (store := job["output_dir"] / "stores/train/store.json").read_text()
    scoring = {"do_eval": True, "sentence_order_prediction": False, "num_train_steps": None}
    assert train(job, **scoring)["masked_lm_loss"] == pytest.approx(loss, abs=1e-5)
    with pytest.raises(UserError, match="was trained on other text"):
        train(job, **scoring, input_files=material / "eval.txt")
    assert store.read_text() == before


def test_a_compiled_run_goes_on_where_it_cannot_be_compiled(job, monkeypatch, caplog):
    train(job, stop_after_step=2)
    record = json.loads((path := job["output_dir"] / "run.json").read_text())
    record["choices"]["compile"] = record["settings"]["compile"] = True
    path.write_text(json.dumps(record))
    assert not train(job, compile=False, stop_after_step=4)["finished"]
    monkeypatch.setattr("forerun.training.hardware.why_not_compile", lambda device: "no compiler")
    assert train(job)["finished"]
    assert caplog.text.count("--compile was True and is False") == 2


@pytest.mark.parametrize(("name", "cause"), [("clock.json", "is damaged"), ("run.json", "is gone")])
def test_a_spoilt_record_is_named(job, name, cause):
    train(job, max_minutes=5, stop_after_step=2)
    (job["output_dir"] / "clock.json").write_text('{"format_version": 1}')
    if name == "run.json":
        (job["output_dir"] / name).unlink()
    with pytest.raises(UserError, match=f"{name}: {cause}"):
        train(job, max_minutes=5)
