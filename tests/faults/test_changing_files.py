"""Inputs that are edited while forerun is at work on them."""

import os
import shutil

import clicks
import pytest
import samples
from samples import call, contents, prepare, same_weights, train

import forerun
from forerun import UserError
from forerun.data.clicks import build as click_build
from forerun.data.corpus import build
from forerun.tasks.mlm.task import MaskedLM


def before_first(monkeypatch, owner, name, edit):
    original = getattr(owner, name)

    def edited(*arguments):
        monkeypatch.setattr(owner, name, original)
        edit()
        return original(*arguments)

    monkeypatch.setattr(owner, name, edited)


@pytest.fixture
def text(material, tmp_path):
    return shutil.copy(material / "train.txt", tmp_path / "text.txt")


def test_text_is_never_stored_under_another_texts_digest(
    text, vocab_file, store, tmp_path, monkeypatch
):
    original = text.read_text()
    before_first(
        monkeypatch, build, "read_blocks", lambda: text.write_text(original.replace("cat", "dog"))
    )
    with pytest.raises(UserError, match=r"text\.txt: changed while it was being read"):
        prepare(text, tmp_path / "store", vocab_file=vocab_file)
    text.write_text(original)
    before_first(monkeypatch, build, "read_blocks", text.touch)  # which is no change
    assert contents(prepare(text, tmp_path / "store", vocab_file=vocab_file)) == contents(store)


def test_nor_are_clicks(tmp_path, monkeypatch):
    log = clicks.write_small_log(tmp_path / "log.csv")
    before_first(monkeypatch, click_build, "read_logs", lambda: clicks.write_small_log(log, seed=1))
    with pytest.raises(UserError, match=r"log\.csv: changed while it was being read"):
        call("dlrm", {"train_files": log, "output_dir": tmp_path / "run", "device": "cpu"})
    assert not list(tmp_path.glob("run/stores/clicks-*"))


def test_a_run_keeps_its_text_even_if_the_store_is_prepared_anew(job, text, tmp_path, monkeypatch):
    def replace_the_text():
        samples.write_documents(text, samples.make_documents(9, seed=5))
        prepare(text, job["data_dir"], vocab_file=job["vocab_file"])

    job |= {"input_files": text, "data_dir": tmp_path / "store", "prefetch": 0}
    train(job, output_dir=tmp_path / "straight")
    before_first(monkeypatch, MaskedLM, "loss", replace_the_text)
    train(job)
    assert same_weights(job["output_dir"], tmp_path / "straight")
    with pytest.raises(UserError, match=r"text\.txt has changed\. Restore that"):
        train(job)


def test_records_that_are_cut_short_in_a_run_are_named(job, tmp_path, monkeypatch):
    records = tmp_path / "a.tfrecord"
    text = {name: job.pop(name) for name in ("input_files", "max_seq_length")}
    text |= {"vocab_file": job["vocab_file"], "dupe_factor": 1}
    forerun.prepare(forerun.PrepareSettings(**text, output_file=records))
    before_first(monkeypatch, MaskedLM, "loss", lambda: os.truncate(records, 1000))
    with pytest.raises(UserError, match=r"a\.tfrecord"):
        train(job, input_files=records, prefetch=0)
