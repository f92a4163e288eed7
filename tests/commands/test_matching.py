"""The matching start and the matching loss, which teach a new model to compare texts."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from judging import CPU, random_batch
from ranks import results
from samples import read_lines, same_weights, train

import forerun
from forerun.data.batching.matching import as_pairs
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sequences import MaskedBatch
from forerun.models.bert.config import BertConfig
from forerun.models.bert.model import Bert
from forerun.models.initialization import start_embeddings, start_on_neighbours
from forerun.models.inputs import PackedCollator
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert
from forerun.models.pretrained import Pretrained
from forerun.training.run_folder import RunFolder


@pytest.fixture
def job(job):
    return job | {"bert_config_file": None, "num_train_steps": 4, "print_steps": 1}


def recorded_weight(run):
    return json.loads((run / "run.json").read_text())["choices"]["matching_loss_weight"]


@given(st.lists(st.integers(2, 200), min_size=1, max_size=6), st.integers(2, 400))
def test_a_sequence_is_cut_in_two_and_its_copies_are_found(lengths, vocab_size):
    offsets, separator = offsets_of(np.array(lengths)), vocab_size
    ids = np.random.default_rng(0).integers(vocab_size, size=offsets[-1])
    ids[offsets[1:] - 1], masked = separator, np.arange(2, len(ids), 5)
    batch = MaskedBatch(ids, np.zeros_like(ids), offsets, masked, ids[masked])
    pairs = as_pairs(batch, with_gaps=True)
    assert np.array_equal(as_pairs(batch, with_gaps=False).positions, batch.positions)

    for number, (start, end) in enumerate(pairwise(offsets)):
        own = pairs.input_ids[start:end].tolist()
        assert sum(own != ids[start:end]) == own.count(separator) - 1 <= 1
        cut = own.index(separator) + 1
        assert pairs.is_second[start:end].tolist() == [n >= cut for n in range(len(own))]
        shared = set(own[:cut]) & set(own[cut:])
        assert pairs.has_copy[start:end].tolist() == [token in shared for token in own]
        skipped = {start, start + cut - 1, end - 1, *masked}
        assert pairs.is_asked[start:end].tolist() == [n not in skipped for n in range(start, end)]
        positions = pairs.positions[start:end]
        assert positions[:cut].tolist() == list(range(cut)) and all(np.diff(positions) > 0)
        alone = as_pairs(batch.slice(number, number + 1), with_gaps=True)
        assert alone.input_ids.tolist() == own and np.array_equal(alone.positions, positions)


@pytest.mark.parametrize("size", ["modernbert-tiny", "mini", "small"])
def test_two_heads_start_on_a_tokens_copy_and_not_on_itself(size):
    config = ModernBertConfig.of_size(size, 200).for_neighbour_start().for_matching_start()
    model, generator = ModernBert.empty(config), torch.Generator().manual_seed(0)
    model.initialize(generator)
    start_on_neighbours(model, generator)
    model.aim_at_copies(generator)
    start_embeddings(model.embeddings.words.weight.detach(), generator, None)
    description = config.to_transformers() | {"pad_token_id": 0, "attn_implementation": "eager"}
    judge = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**description))
    judge.load_state_dict(model.names.to_transformers(model.state_dict()), strict=False)
    words, order = torch.randperm(200, generator=generator)[:20], np.arange(20) * 7 % 20
    first, second, *_ = judge(
        torch.cat([words, words[order]])[None], output_attentions=True
    ).attentions
    for head in second[0, -2:]:  # The first layer has mixed in the neighbours, which differ.
        assert head[range(20, 40), order].mean() > 5 / 40 > head.diagonal().mean()
    assert first[0, 0].diagonal(-1).mean() > 0.2 and first[0, 1].diagonal(1).mean() > 0.2


def test_the_default_shape_has_room_for_them_in_the_parameters_of_bert_tiny():
    def parameters(model):
        return sum(each.numel() for each in model.parameters())

    config = ModernBertConfig.of_size("modernbert-tiny", 30_522).for_neighbour_start()
    assert config.can_start_matching
    assert parameters(ModernBert.empty(config)) <= parameters(
        Bert.empty(BertConfig.of_size("tiny", 30_522))
    )


@pytest.mark.parametrize(
    ("flags", "layers", "weight"),
    [
        ({}, 3, 1),
        ({"matching_start": False}, 2, 0),
        ({"neighbour_start": False}, 2, 0),
        ({"model_size": "tiny", "architecture": "modernbert"}, 2, 0),
        ({"model_size": "mini", "architecture": "modernbert"}, 4, 1),
        ({"model_size": "mini"}, 4, 0),
    ],
    ids=str,
)
def test_which_models_have_them_by_default(job, flags, layers, weight):
    config = transformers.AutoConfig.from_pretrained(
        train(job, num_train_steps=1, **flags)["model"]
    )
    assert (config.num_hidden_layers, recorded_weight(job["output_dir"])) == (layers, weight)


def test_the_loss_trains_the_model_but_is_not_logged(job, tmp_path):
    runs = job["output_dir"], tmp_path / "without"
    train(job)
    train(job, output_dir=runs[1], matching_loss_weight=1e-9)
    assert list(map(recorded_weight, runs)) == [1, 1e-9] and not same_weights(*runs)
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
        del part["matching_start"], part["matching_loss_weight"]
    path.write_text(json.dumps(record))
    train(job)
    assert same_weights(job["output_dir"], tmp_path / "whole")
    train({"resume_from": job["output_dir"]}, output_dir=tmp_path / "branch", num_train_steps=5)
    assert recorded_weight(tmp_path / "branch") == 0


@pytest.mark.parametrize("flag", ["matching_start", "matching_loss_weight"])
def test_a_model_that_cannot_have_them_is_refused(job, material, flag):
    asked = {flag: True if flag == "matching_start" else 1}
    for shape in ({"bert_config_file": material / "config.json"}, {"model_size": "tiny"}):
        with pytest.raises(forerun.UserError, match=f"--{flag} needs a ModernBERT"):
            train(job, **shape, **asked)


@pytest.mark.parametrize("has_biases", [False, True])
def test_rescaling_shrinks_the_matrices_and_changes_no_output(has_biases):
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], has_biases)
    model = ModernBert(replace(ModernBertConfig.of_size("modernbert-tiny", 50), **biases))
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        each.detach().normal_(name.endswith("norm.weight"), 0.1)
    batch = random_batch(50, [40, 9], segments=1)
    inputs = PackedCollator(CPU, rotary_window=model.config.rotary_window)(batch, np.arange(49))
    before = model.encode(inputs)

    for _ in range(2):  # A second time must change nothing.
        model.rescale_for_finetuning()
        assert torch.equal(model.encode(inputs), before)
        layer = model.layers[1]
        for matrix in layer.qkv.weight[:256], layer.mixer.expand.weight[:224]:
            assert matrix.std().item() == pytest.approx(0.025, rel=0.05)
        for linear in layer.mixer.attention_output, layer.mixer.contract:
            assert linear.weight.std().item() == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("matching_start", [True, False])
def test_only_the_export_of_a_model_with_the_start_is_rescaled(job, matching_start):
    train(job, matching_start=matching_start)
    run = RunFolder(job["output_dir"])
    trained, exported = (Pretrained(each).load() for each in (run.checkpoint(4), run.model))
    gains = [each.layers[1].norm.weight for each in (trained, exported)]
    assert torch.equal(*gains) != matching_start
    batch = random_batch(trained.config.vocab_size, [20], segments=1)
    inputs = PackedCollator(CPU, rotary_window=trained.config.rotary_window)(batch, np.arange(20))
    assert torch.equal(*(each.logits(each.encode(inputs)) for each in (trained, exported)))
