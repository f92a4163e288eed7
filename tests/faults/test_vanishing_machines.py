"""`--upload_to`, with a folder and with the stand-in for S3."""

import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import is_running, wait_until
from ranks import free_port, results
from samples import call, files_in, read_lines, same_weights, train

from forerun import UserError
from forerun.files.checksums import write_checksums
from forerun.files.destination import open_destination
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.signals import Interrupted
from forerun.training.upload import sender
from forerun.training.upload.index import TRANSFER_PATIENCE, parse_index

URL = "s3://bucket/my run"


def index_in(place):
    return json.loads((place / "upload.json").read_text())


def index_on(server):
    return json.loads(server.files.get("my run/upload.json", "{}"))


def first_steps(run):
    return [each["step"] for each in json.loads((run / "attempts.json").read_text())["attempts"]]


def senders():
    children = psutil.Process().children()
    return [each for each in children if is_running(each) and sender.__name__ in each.cmdline()]


def before_step(monkeypatch, step, action):
    loss, calls = MaskedLM.loss, []

    def watched(*arguments):
        calls.append(None)
        if len(calls) == step:
            action()
        return loss(*arguments)

    monkeypatch.setattr(MaskedLM, "loss", watched)


@pytest.fixture
def uploaded(job, tmp_path):
    """The settings of a run that has uploaded steps 3 and 6 to a folder, and lost its disk."""
    settings = job | {"upload_to": tmp_path / "place", "save_checkpoints_steps": 3}
    train(settings, stop_after_step=6)
    shutil.rmtree(job["output_dir"])
    return settings


def test_every_job_goes_on_from_an_empty_disk_to_the_same_weights(any_job, tmp_path):
    name, settings = any_job
    run, place, whole = settings["output_dir"], tmp_path / "place", tmp_path / "whole"
    call(name, settings, output_dir=whole)
    settings |= {"upload_to": place, "keep_checkpoint_max": 2}
    assert call(name, settings, stop_after_step=7)["uploaded"]
    shutil.rmtree(run)
    summary = call(name, settings)
    assert same_weights(run, whole)
    assert first_steps(run) == [0, 7]
    for folder in ("checkpoints", "model"):
        assert files_in(place / folder) == files_in(run / folder)
    assert [*index_in(place)["folders"]] != ["model"]
    assert index_in(place)["uploading"] == index_in(place)["removing"] == []
    for log in ("metrics.jsonl", "report.html", "summary.json"):
        assert (place / log).read_bytes() == (run / log).read_bytes()

    shutil.rmtree(run)
    assert call(name, settings) == summary
    assert same_weights(run, whole)
    assert first_steps(run) == [0, 7]
    assert not senders()


def test_a_machine_vanishes_within_an_upload_to_a_server_that_fails_one_request_in_five(
    services, job, tmp_path, monkeypatch
):
    # The vocabulary is trained, so the fresh machine has to take it from the checkpoint.
    settings = job | {"save_checkpoints_steps": 3, "keep_checkpoint_max": 2}
    del settings["vocab_file"]
    (config := tmp_path / "config.json").write_text(
        json.dumps(json.loads(job["bert_config_file"].read_text()) | {"vocab_size": 400})
    )
    settings |= {"bert_config_file": config, "vocab_size": 400}
    run, whole = job["output_dir"], tmp_path / "whole"
    train(settings, output_dir=whole)
    dice, is_stuck, has_vanished = random.Random(0), threading.Event(), threading.Event()

    def intercept(method, path):
        if path.endswith("step-6/optimizer.safetensors") and not has_vanished.is_set():
            is_stuck.set()
            has_vanished.wait(60)
        return dice.choice([500, 503]) if dice.random() < 0.2 else None

    def vanish():
        assert is_stuck.wait(60)
        raise SystemExit

    services.intercept = intercept
    with monkeypatch.context() as patch:
        before_step(patch, 5, lambda: wait_until(lambda: index_on(services).get("folders"), 60))
        before_step(patch, 8, vanish)
        with pytest.raises(SystemExit):
            train(settings, upload_to=URL)
    has_vanished.set()
    assert index_on(services)["uploading"] == ["checkpoints/step-6"]
    shutil.rmtree(run)

    assert train(settings, upload_to=URL)["uploaded"]
    assert same_weights(run, whole)
    assert first_steps(run) == [0, 3]
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == [3, 6, 9, 12]
    stored = {name.removeprefix("my run/"): each for name, each in services.files.items() if each}
    own = {name: each for name, each in files_in(run).items() if each and name[:6] != "stores"}
    assert stored.pop("upload.json")
    assert stored == own
    assert not any(b"made-up" in content for content in stored.values())


def test_a_silent_store_never_decides_that_a_run_is_new_nor_stops_one(services, job, caplog):
    services.intercept = lambda method, path: 503
    with pytest.raises(UserError, match=r"my run: failed 3 times.*nothing was started"):
        train(job, upload_to=URL)
    assert not job["output_dir"].exists()

    train(job, stop_after_step=3)
    services.intercept = lambda method, path: 403
    summary = train(job, upload_to=URL)
    assert (summary["finished"], summary["uploaded"]) == (True, False)
    for warning in ("goes on from what is on this disk", "an upload failed", "lacks the latest"):
        assert warning in caplog.text

    services.intercept = lambda method, path: None
    assert train(job, upload_to=URL)["uploaded"]
    assert "model" in index_on(services)["folders"]


def test_a_signal_uploads_the_last_checkpoint_but_waits_only_so_long(
    services, job, monkeypatch, caplog
):
    def signal_all():
        wait_until(lambda: index_on(services), 60)
        for process in (*senders(), psutil.Process()):
            process.send_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        before_step(patch, 2, signal_all)
        train(job, upload_to=URL)
    assert [*index_on(services)["folders"]] == ["checkpoints/step-2"]

    is_over = threading.Event()
    services.intercept = lambda method, path: method == "POST" and is_over.wait() and 503
    before_step(monkeypatch, 2, signal_all)
    with pytest.raises(Interrupted):
        train(job, upload_to=URL, upload_wait_seconds=0.2)
    is_over.set()
    assert "since --upload_wait_seconds is over" in caplog.text
    assert not senders()


def test_another_run_is_refused_and_both_places_stay_as_they_were(uploaded, job, tmp_path):
    place, run = uploaded["upload_to"], job["output_dir"]
    before = files_in(place)
    with pytest.raises(UserError, match=r"place: holds a run that this command would change: --se"):
        train(uploaded, seed=1)
    assert files_in(run).keys() <= {".lock"}
    with pytest.raises(UserError, match="place: holds a run of `forerun train`"):
        call("dlrm", {"train_files": "log.csv", "output_dir": run, "upload_to": place})
    train(job, stop_after_step=1)
    with pytest.raises(UserError, match="place: holds another run than --output_dir does"):
        train(uploaded)
    assert files_in(place) == before


def test_a_damaged_upload_is_passed_over_and_never_silently_replaced(uploaded, caplog):
    place, run = uploaded["upload_to"], uploaded["output_dir"]
    (place / "checkpoints/step-6/model.safetensors").write_bytes(b"cut short")
    train(uploaded, stop_after_step=6)
    assert "step-6/model.safetensors: is damaged" in caplog.text
    assert first_steps(run) == [0, 3]
    assert files_in(place / "checkpoints") == files_in(run / "checkpoints")

    shutil.rmtree(run)
    for state in place.glob("checkpoints/*/state.json"):
        state.unlink()
    for _ in range(2):
        with pytest.raises(UserError, match="place: has no checkpoint that is whole"):
            train(uploaded)


def test_a_branch_outlives_its_parent_and_keeps_its_best_checkpoint(job, tmp_path):
    parent, run, whole = tmp_path / "parent", job["output_dir"], tmp_path / "whole"
    train(job, output_dir=parent, stop_after_step=2)
    settings = job | {"resume_from": parent, "early_stop": True, "save_checkpoints_steps": 2}
    settings |= {"learning_rate": 1e-12, "max_steps_without_increase": 3, "keep_checkpoint_max": 1}
    assert train(settings, output_dir=whole)["checkpoint"].endswith("step-4")
    train(settings, upload_to=tmp_path / "place", stop_after_step=8)
    for folder in (parent, run):
        shutil.rmtree(folder)
    assert train(settings, upload_to=tmp_path / "place")["checkpoint"].endswith("step-4")
    assert first_steps(run) == [2, 8]


def test_nodes_with_their_own_disks_all_vanish(job, tmp_path):
    def run(rank):
        def start(disk, **changes):
            os.environ["MASTER_PORT"] = str(ports.pop())
            return train(job, output_dir=tmp_path / f"{disk}-{rank}", **changes)

        start("whole", sharding="fsdp")
        start("lost", sharding="fsdp", upload_to=tmp_path / "place", stop_after_step=5)
        return start("fresh", sharding="fsdp", upload_to=tmp_path / "place")["uploaded"]

    ports = [free_port() for _ in range(3)]
    assert results(2, run) == [True, True]
    for rank in range(2):
        assert first_steps(tmp_path / f"fresh-{rank}") == [0, 5]
        assert same_weights(tmp_path / f"fresh-{rank}", tmp_path / "whole-0")


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("s3://key:secret@bucket/run", r"s3://\*\*\*@bucket/run: .*credentials go in the env"),
        ("s3://bucket/run-*", "must be a bucket and a plain path"),
        ("s3://", "must be a bucket and a plain path"),
        ("hf://me/run", "cannot be uploaded to"),
        ("run/copy", "must lie outside --output_dir"),
        ("theirs/model/notes", "is a file"),
        ("theirs", "its model was not uploaded by forerun"),
    ],
)
def test_a_place_that_will_not_do_is_refused_first(
    services, job, tmp_path, monkeypatch, place, cause
):
    monkeypatch.chdir(tmp_path)
    Path("theirs/model").mkdir(parents=True)
    Path("theirs/model/notes").touch()
    with pytest.raises(UserError, match=cause):
        train(job, upload_to=place)
    assert not job["output_dir"].exists()


def saved(run, step):
    (folder := run / f"checkpoints/step-{step}").mkdir(parents=True)
    (folder / "state.json").write_text(json.dumps({"step": step}))
    write_checksums(folder, {})


def new_sender(run, place, keep=1):
    task = sender.Task(str(place), str(run), "train", "id", keep, 0)
    return sender.Sender(
        task, destination := open_destination(task.url, TRANSFER_PATIENCE)
    ), destination


def test_the_machine_that_started_last_has_the_place_and_never_sets_it_back(tmp_path):
    old, new, place = tmp_path / "old", tmp_path / "new", tmp_path / "place"
    (first, _), (second, _) = new_sender(old, place), new_sender(new, place)
    saved(old, 6)
    saved(new, 3)
    assert first.send()
    assert second.send()
    saved(old, 9)
    with pytest.raises(sender.Refused, match="another machine is uploading"):
        first.send()
    assert [*index_in(place)["folders"]] == ["checkpoints/step-6"]


def test_whichever_write_is_the_last_the_index_lists_a_whole_checkpoint(tmp_path):
    run, place = tmp_path / "run", tmp_path / "place"
    uploads, destination = new_sender(run, place)
    saved(run, 1)
    uploads.send()
    write, seen = destination.write, set()

    def checked(path, chunks):
        shutil.rmtree(run / "checkpoints/step-2", ignore_errors=True) if "step-2" in path else None
        write(path, chunks)
        ((name, files),) = index_in(place)["folders"].items()
        assert files_in(place / name).keys() == files.keys()
        seen.add(name)

    destination.write = checked
    saved(run, 2)  # It is pruned from the disk as its upload begins.
    uploads.send()
    assert seen == {"checkpoints/step-1", "checkpoints/step-2"}
    assert [each.name for each in (place / "checkpoints").iterdir()] == ["step-2"]


def test_what_a_user_adds_to_the_model_leaves_the_index_readable(tmp_path):
    run, place = tmp_path / "run", tmp_path / "place"
    saved(run, 1)
    for name in ("summary.json", "model/config.json", "model/.git/HEAD", "model/notes (1).md"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("{}")
    for _ in range(2):
        assert new_sender(run, place)[0].send()
    assert [*index_in(place)["folders"]["model"]] == ["config.json"]


def test_a_slow_upload_is_noticed_once_a_newer_checkpoint_waits(tmp_path):
    saved(tmp_path, 1)
    process = sender._Process(sender.Task("", str(tmp_path), "train", "id", 1, 0))
    process._busy_with = sender.Progress(1), time.monotonic() - 60
    assert not process._is_slow()
    saved(tmp_path, 2)
    assert process._is_slow()


_NAMES = st.sampled_from(["model", "checkpoints/step-1", "..", "/a", "a/../../b", "a", ""])
_VALUES = st.recursive(
    st.none() | st.integers() | _NAMES, lambda each: st.lists(each) | st.dictionaries(_NAMES, each)
)


@given(st.sampled_from(["format_version", "folders", "files", "uploading", "removing"]), _VALUES)
def test_an_index_is_refused_unless_its_names_stay_inside_the_run(key, value):
    content = {"format_version": 1, "command": "train", "upload_id": "", "sender": ""}
    content |= {"folders": {}, "files": [], "uploading": [], "removing": [], key: value}
    try:
        index = parse_index(json.dumps(content).encode(), "upload.json")
    except UserError as error:
        assert error.path == "upload.json"
        return
    inner = [name for files in index.folders.values() for name in files]
    for name in (*index.folders, *index.files, *index.uploading, *index.removing, *inner):
        assert name in ("model", "checkpoints/step-1", "a")
    assert index.progress.step in (0, 1)
