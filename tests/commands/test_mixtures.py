"""Weighted inputs and prepared stores, from the command to the report."""

import json
import shutil
from pathlib import Path

import numpy as np
import profiles
import pytest
from ranks import results
from samples import (
    TOKENS,
    files_in,
    make_documents,
    prepare,
    read_lines,
    same_weights,
    train,
    write_documents,
    write_vocabulary,
)

import forerun
from forerun import UserError
from forerun.cli.main import main
from forerun.planning.profile import write_profile
from forerun.tasks.mlm import task

CAFE = TOKENS.index("cafe")


@pytest.fixture(scope="module")
def inputs(material, tmp_path_factory):
    """Only `cafes.txt` has the word cafe, and its documents are much shorter than the others'."""
    folder = tmp_path_factory.mktemp("inputs")
    cafes = [[f"A cafe near {each[0].split(' near ')[0]}."] for each in make_documents(60, 5)]
    write_documents(folder / "cafes.txt", cafes)
    for number in range(3):
        text = write_documents(folder / f"part-{number}.txt", make_documents(40, 10 + number))
        prepare(text, folder / "stores" / text.stem, vocab_file=material / "vocab.txt")
    return folder


@pytest.fixture
def mixed(job, inputs):
    files = [inputs / "stores", inputs / "cafes.txt"]
    return job | {"input_files": files, "input_weights": [3, 1], "print_steps": 1}


def losses(folder):
    return [each["loss"] for each in read_lines(folder / "metrics.jsonl")]


def record_sequences(monkeypatch):
    sequences, load = [], task.load_batch

    def recording(examples, indices):
        batch = load(examples, indices)
        ids = batch.input_ids.copy()
        ids[batch.masked_positions] = batch.masked_labels
        sequences.extend(map(tuple, np.split(ids, batch.offsets[1:-1])))
        return batch

    monkeypatch.setattr(task, "load_batch", recording)
    return sequences


def test_inputs_are_trained_on_in_proportion_and_each_is_scored(mixed, monkeypatch, caplog):
    sequences = record_sequences(monkeypatch)
    summary = train(mixed, global_batch_size=64, eval_steps=6)
    from_cafes = sum(len(each) for each in sequences if CAFE in each)
    assert from_cafes / sum(map(len, sequences)) == pytest.approx(0.25, abs=0.01)

    stores, cafes = summary["masked_lm_loss/stores"], summary["masked_lm_loss/cafes"]
    assert stores != cafes
    assert summary["masked_lm_loss"] == pytest.approx(0.75 * stores + 0.25 * cafes)
    assert [(each["name"], each["share"]) for each in summary["inputs"]] == [
        ("stores", 0.75),
        ("cafes", 0.25),
    ]
    said = next(each for each in caplog.messages if each.startswith("Input cafes supplies 25.0%"))
    distinct = {each for each in sequences if CAFE in each}
    assert len(distinct) < 60  # Some are held out.
    passes = summary["tokens"] / 4 / sum(map(len, distinct))
    assert float(said.split()[-2]) == pytest.approx(passes, rel=0.05)

    logged = read_lines(mixed["output_dir"] / "evaluations.jsonl")
    assert [each["masked_lm_loss/cafes"] > 0 for each in logged] == [True, True]
    page = (mixed["output_dir"] / "report.html").read_text()
    assert "Masked-LM loss on cafes" in page and "25.0%" in page and f"{cafes:.3f}" in page


def test_with_eval_files_each_input_still_has_its_loss(mixed, material, tmp_path):
    plain = train(mixed)
    given = train(mixed, output_dir=tmp_path / "b", eval_files=material / "eval.txt")
    assert given["masked_lm_loss/cafes"] == plain["masked_lm_loss/cafes"]
    assert given["masked_lm_loss"] != plain["masked_lm_loss"]


@pytest.mark.parametrize("flags", [{}, {"sentence_order_prediction": True, "dupe_factor": 2}])
def test_a_mixture_resumes_to_the_bit_and_keeps_its_weights(mixed, tmp_path, flags):
    train(mixed | flags, output_dir=tmp_path / "whole")
    train(mixed | flags, stop_after_step=5)
    with pytest.raises(UserError, match=r"--input_weights was \[3.0, 1.0\] and is now \[1.0, 1.0"):
        train(mixed | flags, input_weights=[1, 1])
    train(mixed | flags)
    assert same_weights(mixed["output_dir"], tmp_path / "whole")


def test_a_mixture_goes_from_one_rank_to_two_without_a_shared_disk(mixed, inputs, tmp_path):
    mixed |= {"dropout": 0}
    alone = train(mixed, output_dir=tmp_path / "alone")
    train(mixed, stop_after_step=4)

    def run(rank):
        if rank:  # This node has neither the text nor the prepared stores.
            exists = Path.exists
            Path.exists = lambda path, **more: inputs not in path.parents and exists(path, **more)
            return train(mixed, input_files=["a", "b"], output_dir=tmp_path / "other")
        return train(mixed)

    first, second = results(2, run)
    assert losses(mixed["output_dir"]) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)
    for summary in (first, second):
        assert summary["masked_lm_loss/cafes"] == pytest.approx(alone["masked_lm_loss/cafes"], 1e-4)
    assert len(list((tmp_path / "other").rglob("tokens.bin"))) == 4
    branch = {"resume_from": tmp_path / "other", "output_dir": tmp_path / "branch"}
    assert "masked_lm_loss/stores" in train(branch, num_train_steps=13)


def test_a_branch_keeps_the_mixture_or_takes_other_weights(mixed, tmp_path, monkeypatch):
    train(mixed, save_checkpoints_steps=6)
    branch = {"resume_from": mixed["output_dir"] / "checkpoints/step-6"}
    train(branch, output_dir=tmp_path / "same")
    assert same_weights(mixed["output_dir"], tmp_path / "same")

    before, sequences = files_in(mixed["output_dir"]), record_sequences(monkeypatch)
    summary = train(branch, output_dir=tmp_path / "cafes", input_weights=[0, 1])
    assert sequences and all(CAFE in each for each in sequences)
    assert summary["masked_lm_loss"] == summary["masked_lm_loss/cafes"]
    assert files_in(mixed["output_dir"]) == before
    plain = train(branch, output_dir=tmp_path / "plain", input_files=mixed["input_files"][1])
    assert "inputs" not in plain


def test_a_prepared_mixture_has_one_vocabulary_and_trains_as_its_text(job, inputs, tmp_path):
    del job["vocab_file"], job["bert_config_file"], job["input_files"]
    job |= {"num_train_steps": 2, "context_start": False}
    text = {"input_files": [inputs / "part-0.txt", inputs / "cafes.txt"], "input_weights": "1,2"}
    asked = forerun.PrepareSettings(**text, data_dir=tmp_path / "data")
    first, again = forerun.prepare(asked), forerun.prepare(asked)
    assert (first["reused"], again["reused"]) == (False, True)
    assert [(each["name"], each["weight"]) for each in first["inputs"]] == [
        ("part-0", 1),
        ("cafes", 2),
    ]
    assert "cafe" in forerun.TokenStore(tmp_path / "data/inputs/part-0").vocabulary.tokens
    shutil.move(tmp_path / "data", tmp_path / "moved")
    train(job, data_dir=tmp_path / "moved", output_dir=tmp_path / "prepared")
    train(job | text)
    assert same_weights(job["output_dir"], tmp_path / "prepared")


def test_stores_are_read_in_place_and_an_epoch_has_all_their_text(
    job, inputs, tmp_path, monkeypatch
):
    sequences = record_sequences(monkeypatch)
    job |= {"num_train_steps": None, "max_epochs": 1, "eval_files": inputs / "cafes.txt"}
    train(job, input_files=inputs / "stores", global_batch_size=64)
    from_stores = set(sequences)
    assert not list((job["output_dir"] / "stores/train").rglob("*.bin"))
    sequences.clear()
    train(job, input_files=inputs / "part-*.txt", global_batch_size=64, output_dir=tmp_path / "b")
    assert from_stores == set(sequences)


def test_a_list_a_glob_and_a_folder_of_stores_are_the_same(job, inputs, tmp_path):
    ways = sorted((inputs / "stores").iterdir()), inputs / "stores/part-*", inputs / "stores/**"
    expected = train(job, input_files=inputs / "stores")["masked_lm_loss"]
    for number, way in enumerate(ways):
        found = train(job, input_files=way, output_dir=tmp_path / str(number))
        assert found["masked_lm_loss"] == expected


def test_one_store_is_as_its_data_dir_and_can_be_evaluated_on(job, inputs, tmp_path):
    del job["input_files"]
    one, other = inputs / "stores/part-0", inputs / "stores/part-1"
    expected = train(job, data_dir=one, eval_files=inputs / "part-1.txt")
    found = train(job, input_files=[one, other], eval_files=other, output_dir=tmp_path / "b")
    assert found["masked_lm_loss"] == expected["masked_lm_loss"]


def test_joined_stores_go_with_dynamic_batching_and_weights_say_why_not(mixed):
    batching = {"enabled": True, "max_tokens": 64}
    mixed["data_efficiency"] = {
        "enabled": True,
        "data_sampling": {"enabled": True, "dynamic_batching": batching},
    }
    with pytest.raises(UserError, match=r"--input_weights cannot go with .* dynamic batching"):
        train(mixed)
    assert train(mixed, input_weights=None)["finished"]


def test_stores_that_do_not_belong_together_are_refused(job, inputs, tmp_path):
    stores = shutil.copytree(inputs / "stores", tmp_path / "stores")
    job["input_files"] = stores
    vocabulary = write_vocabulary(tmp_path / "vocab.txt", [*TOKENS[:5], *TOKENS[:4:-1]])
    prepare(inputs / "cafes.txt", stores / "z", vocab_file=vocabulary)
    with pytest.raises(UserError, match=r"stores/z: has another vocabulary than .*part-0"):
        train(job)
    with pytest.raises(UserError, match="stores/z: was prepared with another vocabulary"):
        train(job, input_files=stores / "z")
    shutil.rmtree(stores / "z")
    shutil.copytree(stores / "part-1", stores / "z")
    with pytest.raises(UserError, match=r"stores/z: holds the same text as .*part-1"):
        train(job)
    (stores / "z/store.json").unlink()
    (stores / "z/.building").mkdir()
    with pytest.raises(UserError, match="stores/z: is only partly prepared"):
        train(job)
    shutil.rmtree(stores / "z")
    shutil.copy(inputs / "cafes.txt", stores)
    with pytest.raises(UserError, match="matches both token stores"):
        train(job, input_files=stores / "*")


def test_a_store_can_be_excluded(inputs, tmp_path):
    asked = {"input_files": inputs / "stores", "exclude": "part-1", "data_dir": tmp_path}
    assert forerun.prepare(forerun.PrepareSettings(**asked))["stores"] == 2


def test_stores_among_text_are_skipped_with_a_warning(job, inputs, caplog):
    train(job, input_files=inputs, num_train_steps=1)
    assert any("the token stores in it" in each for each in caplog.messages)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_weights": [1]}, "has 1 for 2"),
        ({"input_weights": [0, 0]}, "at least one must be above 0"),
        ({"input_weights": [-1, 2]}, "must be at least 0"),
        ({"train_tfrecord_dir": "records"}, "not --train_tfrecord_dir"),
        ({"input_files": ["*.txt", "cafes.txt"]}, "cafes.txt: is in two inputs"),
        ({"eval_files": "cafes.txt"}, "the input cafes holds nothing but the --eval_files"),
        ({"data_dir": "stores/part-0"}, "need a --data_dir of their own"),
        ({"input_files": [], "data_dir": "stores/part-0"}, "prepared without --input_weights"),
    ],
)
def test_what_cannot_be_mixed_is_refused(mixed, inputs, monkeypatch, changes, message):
    monkeypatch.chdir(inputs)
    with pytest.raises(UserError, match=message):
        train(mixed | changes)


def test_a_plan_for_a_mixture_prints_a_command_with_its_weights(mixed, tmp_path, capsys):
    write_profile(tmp_path / "profile.json", profiles.cpu_profile())
    mixed["input_files"] = ",".join(map(str, mixed["input_files"]))
    flags = [f"--{name}={value}" for name, value in (mixed | {"input_weights": "3,1"}).items()]
    assert main(["plan", f"--profile={tmp_path / 'profile.json'}", *flags]) == 0
    assert "--input_weights 3.0,1.0" in capsys.readouterr().out


def test_an_older_run_and_its_branches_keep_their_split(job, tmp_path, monkeypatch, caplog):
    """The first release held out one of two books."""
    books = [[line for each in make_documents(60, seed) for line in each] for seed in range(2)]
    job["input_files"] = write_documents(tmp_path / "books.txt", [books[0][:300], books[1]])
    job["input_format"] = "sentences"

    def held_out(settings, **changes):
        caplog.clear()
        train(settings, **changes)
        said = next(each for each in caplog.messages if each.startswith("Held out"))
        return int(said.split()[5].replace(",", ""))

    new = held_out(job, stop_after_step=2)
    total = len(forerun.TokenStore(job["output_dir"] / "stores/train").tokens)
    assert new / total == pytest.approx(0.02, rel=0.1)
    manifest = json.loads((path := job["output_dir"] / "run.json").read_text())
    del manifest["data"]["held_out_version"]
    path.write_text(json.dumps(manifest))
    old = held_out(job)
    assert old / total > 0.3
    assert held_out(job, do_train=False) == old
    branch = {"resume_from": job["output_dir"], "num_train_steps": 14}
    assert held_out(branch, output_dir=tmp_path / "branch", stop_after_step=13) == old
    assert held_out(branch, output_dir=tmp_path / "branch") == old
