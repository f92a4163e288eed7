"""ModernBERT, RoBERTa and XLM-R."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from judging import CPU, assert_close, judge_results, own_results, random_batch, shaken_pair
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from forerun import UserError
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models import rotary
from forerun.models.initialization import start_on_neighbours
from forerun.models.inputs import PackedCollator
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert
from forerun.models.pretrained import Pretrained, export_model
from forerun.models.registry import read_model_config

SHAPE = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
MODERN = SHAPE | {"num_hidden_layers": 3, "local_attention": 16, "pad_token_id": 0}
MODERN |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)
ROBERTA = SHAPE | {"num_hidden_layers": 2, "type_vocab_size": 1, "max_position_embeddings": 302}
BIASED = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
LENGTHS = [300, 5, 129, 64, 3, 9, 10]


def pair(folder, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return shaken_pair(folder, transformers.AutoModelForMaskedLM.from_config(config))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("modernbert", MODERN),
        ("modernbert", MODERN | BIASED | {"local_attention": 128, "hidden_activation": "silu"}),
        ("modernbert", MODERN | {"global_attn_every_n_layers": 2, "local_rope_theta": 50.0}),
        ("roberta", ROBERTA | {"hidden_act": "relu"}),
        ("xlm-roberta", ROBERTA),
    ],
)
def test_logits_and_gradients_are_those_of_transformers_also_after_export(tmp_path, kind, settings):
    model, judge = pair(tmp_path / "theirs", kind, settings)
    batch = random_batch(50, LENGTHS, segments=1)
    expected = judge_results(judge, batch)
    assert_close(own_results(model, batch), expected)

    export_model(tmp_path / "ours", model, None, None)
    again, report = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert type(again) is type(judge)
    assert not any(report.values())
    assert_close(judge_results(again.eval(), batch), expected)
    assert Pretrained(tmp_path / "ours").config == model.config


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_copies_of_a_token_share_the_first_projection_only_if_they_are_equal(tmp_path, dropout):
    model, _ = pair(tmp_path, "modernbert", MODERN | {"embedding_dropout": dropout})
    inputs = PackedCollator(CPU, rotary_window=8)(random_batch(50, [300], 1), np.arange(300))

    def states_and_flops():
        torch.manual_seed(0)
        with FlopCounterMode(display=False) as counter:
            return model.train().encode(inputs), counter.get_total_flops()

    shared, fewer = states_and_flops()
    inputs.layout.distinct = None
    plain, flops = states_and_flops()
    assert_close(shared, plain)
    assert (fewer < flops) == (not dropout)


def test_dropped_tokens_leave_the_others_where_they_stood(tmp_path):
    pytest.importorskip("transformers", "5.27")  # this calls one of its layers directly
    model, judge = pair(tmp_path, "modernbert", MODERN)
    batch, seen = random_batch(50, [200], segments=1), {}
    kept = np.flatnonzero(np.random.default_rng(0).random(200) < 0.5)
    collate = PackedCollator(CPU, rotary_window=8)
    inputs = collate(batch, batch.masked_positions, KeptTokens(np.array([0, len(kept)]), {1: kept}))
    model.layers[1].register_forward_hook(lambda _, given, got: seen.update(x=given[0], y=got))
    model.encode(inputs)

    states, places = seen["x"][None, : len(kept)], torch.from_numpy(kept)[None]
    is_near = (places[:, :, None] - places[:, None, :]).abs() <= 8
    turns = judge.model.rotary_emb(states, places, "sliding_attention")
    assert_close(seen["y"][: len(kept)], judge.model.layers[1](states, is_near[:, None], turns)[0])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor):
                self.elements = max(self.elements, each.numel())
        return result


def test_no_tensor_grows_faster_than_the_length(tmp_path):
    model, _ = pair(tmp_path, "modernbert", MODERN)
    largest = []
    for length in (2048, 8192):
        with LargestTensor() as watcher:
            own_results(model.train(), random_batch(50, [length, 9], segments=1))
        largest.append(watcher.elements)
    assert largest[1] < 4.2 * largest[0]


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_under_rotary_positions_heads_start_on_the_neighbours(size):
    config = dataclasses.replace(ModernBertConfig.of_size(size, 100), attention_bias=True)
    model, generator = ModernBert(config), torch.Generator().manual_seed(0)
    model.initialize(generator)
    start_on_neighbours(model, generator)
    inputs = PackedCollator(CPU, rotary_window=config.rotary_window)(
        random_batch(100, [128]), np.arange(1)
    )
    assert isinstance(inputs.layout, rotary.RotaryLayout)
    for layer, offsets in zip(model.layers, [(-1, 1, -2, 2), (-1, 1)], strict=False):
        qkv = (rotary.interleave(each, layer.heads) for each in layer.qkv.parameters())
        projected = torch.nn.functional.linear(model.embeddings(inputs), *qkv).unflatten(
            1, (3, -1, config.head_size)
        )
        queries, others = inputs.layout.rotate(projected[:, 0], projected[:, 1:], layer.theta)
        weights = torch.einsum("qhd,khd->hqk", queries, others[:, 0])
        weights = (weights / config.head_size**0.5).softmax(2)
        for head, offset in zip(weights, offsets, strict=False):
            assert head.diagonal(offset).mean() > 0.6
        assert (weights[len(offsets) :] < 0.1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention"]}, "layer_types must give"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_parameters is not"),
        ({"rope_parameters": 3}, "rope_parameters is not"),
        ({"decoder_bias": False}, "decoder_bias is False"),
        ({"mlp_dropout": 1}, "mlp_dropout is wrong"),
        ({"num_attention_heads": 32}, "heads of an even size"),
        ({"model_type": "own-code"}, "'own-code', which is unknown to transformers"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    (tmp_path / "c.json").write_text(json.dumps({"model_type": "modernbert"} | MODERN | changes))
    with pytest.raises(UserError, match=message):
        read_model_config(tmp_path / "c.json")
