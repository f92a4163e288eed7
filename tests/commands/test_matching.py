"""The matching start and the repeat loss, which teach a new model to compare texts."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from ranks import results
from samples import SMALL_MODERNBERT, read_lines, same_weights, train

import forerun
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.repeats import REACH, repeat_labels
from forerun.data.batching.sequences import MaskedBatch
from forerun.models.initialization import start_embeddings, start_on_neighbours
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert


@pytest.fixture
def job(job, tmp_path):
    shape = SMALL_MODERNBERT | {"hidden_size": 64, "num_attention_heads": 4, "pad_token_id": 0}
    (path := tmp_path / "shape.json").write_text(json.dumps(shape))
    return job | {"bert_config_file": path, "num_train_steps": 4, "print_steps": 1}


def recorded_weight(run):
    return json.loads((run / "run.json").read_text())["choices"]["repeat_loss_weight"]


@given(st.lists(st.integers(1, 2 * REACH), min_size=1, max_size=3), st.integers(2, 400))
def test_a_token_is_repeated_by_a_copy_nearby_in_its_own_sequence(lengths, vocab_size):
    offsets = offsets_of(np.array(lengths))
    ids = np.random.default_rng(0).integers(vocab_size, size=offsets[-1])
    masked = np.arange(2, len(ids), 5)
    batch = MaskedBatch(ids, np.zeros_like(ids), offsets, masked, ids[masked])
    is_repeated, is_asked = repeat_labels(batch, len(ids) + 3)

    places, owners = np.arange(len(ids)), np.arange(len(lengths)).repeat(lengths)
    distances = np.abs(places[:, None] - places)
    are_copies = (ids[:, None] == ids) & (owners[:, None] == owners)
    expected = (are_copies & (distances > 0) & (distances <= REACH)).any(1)
    assert is_repeated.tolist() == [*expected, False, False, False]
    assert set(np.flatnonzero(is_asked)) == set(places) - set(masked) - set(offsets)


@pytest.mark.parametrize("size", ["tiny", "mini", "small"])
def test_two_heads_start_on_a_tokens_copy_and_not_on_itself(size):
    config = ModernBertConfig.of_size(size, 200).for_neighbour_start()
    model, generator = ModernBert.empty(config), torch.Generator().manual_seed(0)
    model.initialize(generator)
    start_on_neighbours(model, generator)
    model.aim_at_copies(generator)
    start_embeddings(model.embeddings.words.weight.detach(), generator, None)
    description = config.to_transformers() | {"pad_token_id": 0, "attn_implementation": "eager"}
    judge = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**description))
    judge.load_state_dict(model.names.to_transformers(model.state_dict()), strict=False)
    words, order = torch.randperm(200, generator=generator)[:20], np.arange(20) * 7 % 20
    heads = judge(torch.cat([words, words[order]])[None], output_attentions=True).attentions[0][0]
    for head in heads[-2:]:
        assert head[range(20, 40), order].mean() > 0.6 and head.diagonal().mean() < 0.1
    assert heads[0].diagonal(-1).mean() > 0.2 and heads[1].diagonal(1).mean() > 0.2


def test_the_loss_trains_the_model_but_is_not_logged(job, tmp_path):
    runs = job["output_dir"], tmp_path / "without"
    train(job)
    train(job, output_dir=runs[1], repeat_loss_weight=0)
    assert list(map(recorded_weight, runs)) == [0.5, 0] and not same_weights(*runs)
    first, second = (read_lines(run / "metrics.jsonl")[0]["loss"] for run in runs)
    assert first == pytest.approx(second)


def test_two_sharded_ranks_train_as_one_does(job, tmp_path):
    job |= {"dropout": 0}
    alone = train(job, output_dir=tmp_path / "alone")["masked_lm_loss"]
    for summary in results(2, lambda rank: train(job, sharding="fsdp", micro_batch_size=3)):
        assert summary["masked_lm_loss"] == pytest.approx(alone, abs=1e-4)


def test_a_run_from_before_them_goes_on_without_them_and_so_does_its_branch(job, tmp_path):
    train(job, output_dir=tmp_path / "whole", matching_start=False)
    train(job, matching_start=False, stop_after_step=2)
    record = json.loads((path := job["output_dir"] / "run.json").read_text())
    record["given"].remove("matching_start")
    for part in (record["settings"], record["choices"]):
        del part["matching_start"], part["repeat_loss_weight"]
    path.write_text(json.dumps(record))
    train(job)
    assert same_weights(job["output_dir"], tmp_path / "whole")
    train({"resume_from": job["output_dir"]}, output_dir=tmp_path / "branch", num_train_steps=5)
    assert recorded_weight(tmp_path / "branch") == 0


@pytest.mark.parametrize("flag", ["matching_start", "repeat_loss_weight"])
def test_a_model_that_cannot_have_them_is_refused(job, material, flag):
    asked = {flag: True if flag == "matching_start" else 1}
    with pytest.raises(forerun.UserError, match=f"--{flag} needs a ModernBERT"):
        train(job, bert_config_file=material / "config.json", **asked)
