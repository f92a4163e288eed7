"""What happens to the tokens of a batch: cutting, and dropping in forerun's BERT and in others."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from ds_configs import config, dropping
from hypothesis import given
from hypothesis import strategies as st

from forerun import TokenDropper, UserError
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.token_dropping import choose_kept, cut_batch, dropping_keys
from forerun.data.curriculum.step_plan import StepPlan
from forerun.models.attention import GroupedLayout
from forerun.models.bert.config import BertConfig
from forerun.models.bert.model import Bert
from forerun.models.inputs import PackedCollator

CLS, SEP, CPU = 0, 1, torch.device("cpu")
SHAPE = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def make_batch(examples):
    """From each example's segments' lengths. No id repeats, and every third is to be predicted."""
    ids, segments, fresh = [], [], iter(range(2, 10_000))
    for example in examples:
        ids, segments = [*ids, CLS], [*segments, 0]
        for segment, length in enumerate(example):
            ids += [*(next(fresh) for _ in range(length)), SEP]
            segments += [segment] * (length + 1)
    ids, lengths = np.array(ids), np.array([sum(each) + len(each) + 1 for each in examples])
    masked = np.flatnonzero(ids % 3 == 2)
    pairs = np.arange(len(examples)) % 2 if len(examples[0]) == 2 else None
    return MaskedBatch(ids, np.array(segments), offsets_of(lengths), masked, ids[masked] + 1, pairs)


def half(layers, length=16):
    return StepPlan(
        step=1, truncated=length, length=length, kept=length // 2, dropping_layers=layers, depth=3
    )


def kept_of(batch, plan, numbers, step=1):
    keys = dropping_keys(0, step, np.array(numbers), np.ones(len(numbers), int))
    return choose_kept(plan, batch.offsets, keys)


@given(st.data(), st.integers(1, 2), st.integers(5, 30), st.integers(5, 30))
def test_pieces_are_whole_examples_with_each_token_once(data, segments, truncated, length):
    examples = data.draw(
        st.lists(st.tuples(*[st.integers(1, 13)] * segments), min_size=1, max_size=5)
    )
    plan = StepPlan(
        step=1, truncated=truncated, length=min(length, truncated), kept=3, dropping_layers=(0,)
    )
    batch, specials = make_batch(examples), segments + 1
    cut = cut_batch(batch, plan, specials)
    for start, end in pairwise(cut.offsets):
        ids = cut.input_ids[start:end]
        assert (ids[0], ids[-1], (ids == SEP).sum()) == (CLS, SEP, segments) and len(ids) <= length
        assert (
            cut.segment_ids[start:end].tolist() == ((ids == SEP).cumsum() - (ids == SEP)).tolist()
        )
    text = cut.input_ids[cut.input_ids > SEP].tolist()
    assert (
        len(set(text))
        == len(text)
        == sum(min(sum(each), truncated - specials) for each in examples)
    )
    assert cut.masked_positions.tolist() == np.flatnonzero(cut.input_ids % 3 == 2).tolist()
    assert (cut.masked_labels == cut.input_ids[cut.masked_positions] + 1).all()
    work, kept = plan.work(np.diff(batch.offsets), specials), kept_of(cut, plan, range(len(cut)))
    assert (work.tokens, work.layer_tokens) == (len(cut.input_ids), len(kept.by_layer[0]))


def test_a_truncated_pair_keeps_the_start_of_both_segments():
    cut = cut_batch(make_batch([(8, 4)]), StepPlan(step=1, truncated=6, length=6), 3)
    assert (cut.input_ids.tolist(), cut.pair_labels.tolist()) == ([CLS, 2, 3, SEP, 10, SEP], [0])


def test_kept_tokens_are_uniform_and_keyed_by_step_example_and_layer():
    batch, plan = make_batch([(14,), (7,)]), half((0, 1))
    kept = kept_of(batch, plan, [5, 9])
    assert kept.offsets.tolist() == [0, 8, 13] and (np.diff(kept.by_layer[0]) > 0).all()
    assert (kept_of(batch.slice(1, 2), plan, [9]).by_layer[1] == kept.by_layer[1][8:] - 16).all()
    assert (kept.by_layer[0] != kept.by_layer[1]).any()
    draws = np.concatenate([kept_of(batch, plan, [5, 9], step).by_layer[0] for step in range(2000)])
    assert np.bincount(draws) / 2000 == pytest.approx([1 / 2] * 16 + [5 / 9] * 9, abs=0.04)


@pytest.mark.parametrize("layers", [(1,), (0, 1, 2)])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_packed_batch_gives_what_each_example_would_alone(layers, recompute):
    torch.manual_seed(0)
    model = Bert(BertConfig(**SHAPE, intermediate_size=24).with_dropout(0)).double()
    model.recompute_activations = recompute
    batch, collate, seen = make_batch([(14,), (3,), (9,)]), PackedCollator(CPU), []
    kept = kept_of(batch, half(layers), range(3))
    hook = model.layers[1].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    found = model.encode(collate(batch, batch.masked_positions, kept))[
        : len(batch.masked_positions)
    ]
    hook.remove()
    assert seen == [collate.padded(8 + 3 + 6)]

    states = list(model.embeddings(collate(batch, batch.masked_positions)))
    for index, layer in enumerate(model.layers):
        for start, end in pairwise(batch.offsets):
            own = [i for i in kept.by_layer.get(index, range(end)) if start <= i < end]
            layout = GroupedLayout(*[np.array([0, len(own)])] * 2, len(own), CPU)
            for i, result in zip(
                own, layer(torch.stack([states[i] for i in own]), layout), strict=True
            ):
                states[i] = result
    expected = torch.stack(states)[batch.masked_positions]
    torch.testing.assert_close(found, expected)
    weights = [model.embeddings.words.weight, model.layers[1].qkv.weight]
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), weights) for x in (found, expected))
    )


def other_model(kind, attention):
    torch.manual_seed(0)
    shape = SHAPE | {"intermediate_size": 24, "attn_implementation": attention}
    if kind == "bert":
        shape |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = transformers.BertModel(transformers.BertConfig(**shape))
        return model.train(), model.encoder.layer
    model = transformers.LlamaModel(transformers.LlamaConfig(**shape, use_cache=False))
    return model.train(), model.layers


@pytest.mark.parametrize("lengths", [(12, 12), (12, 5, 9)])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_someone_elses_layer_sees_the_kept_tokens_at_their_own_positions(kind, attention, lengths):
    model, layers = other_model(kind, attention)
    names, ids = list(model.state_dict()), torch.randint(400, (len(lengths), 12))
    mask = torch.arange(12) < torch.tensor(lengths)[:, None]
    untouched = model(ids, mask).last_hidden_state
    ltd = dropping(6, 6, depth=3, layers=[1], model_mask_name="attention_mask")
    dropper, seen = TokenDropper(config(ltd=ltd), layers), []
    layers[0].register_forward_hook(lambda _, args, output: seen.append(output))
    layers[1].register_forward_hook(lambda _, args, output: seen.append(output))
    dropper.prepare(1, mask)
    model(ids, mask)
    before, after = seen

    model.eval()
    for row, length in enumerate(lengths):
        kept = (before != after)[row, :length].any(1).nonzero()[:, 0]
        assert len(kept) == math.ceil(length / 2)
        states, extra = before[row, kept][None], {}
        if kind == "llama":
            extra["position_embeddings"] = model.rotary_emb(states, kept[None])
            extra["attention_mask"] = torch.full((1, 1, len(kept), len(kept)), -math.inf).triu(1)
        torch.testing.assert_close(after[row, kept], layers[1](states, **extra)[0])
    assert torch.equal(model(ids, mask).last_hidden_state, untouched)
    assert list(model.state_dict()) == names


def test_layers_that_take_the_sequence_first_stay_causal():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
    keys = {
        "hidden_state_order": "seq_batch_dim",
        "model_type": "decoder",
        "model_mask_name": "src_mask",
    }
    dropper = TokenDropper(config(ltd=dropping(5, 5, depth=1, **keys)), [layer])
    states, causal = torch.randn(10, 3, 8), torch.full((10, 10), -math.inf).triu(1)
    with pytest.raises(UserError, match=r"call TokenDropper\.prepare"):
        layer(states, causal)
    dropper.prepare(1, torch.ones(3, 10))
    result, other_end = layer(states, causal), torch.cat([states[:6], torch.randn(4, 3, 8)])
    assert (result != states).any(2).sum(0).tolist() == [5, 5, 5]
    torch.testing.assert_close(layer(other_end, causal)[:6], result[:6])
    with pytest.raises(UserError, match="hidden_state_order"):
        layer(states.transpose(0, 1))


def test_a_model_that_the_config_does_not_describe_is_refused():
    layers = [torch.nn.TransformerEncoderLayer(8, 2, 8)] * 2
    with pytest.raises(UserError, match="total_layer_num: is 3, but the model has 2 layers"):
        TokenDropper(config(ltd=dropping(4, 8, depth=3)), layers)
    with pytest.raises(UserError, match=r"model_mask_name: .* has no argument attention_mask"):
        TokenDropper(config(ltd=dropping(4, 8, model_mask_name="attention_mask")), layers)
