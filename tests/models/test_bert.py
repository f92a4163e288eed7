import dataclasses

import pytest
import torch
import transformers
from flash_reference import reference_kernel
from judging import (
    CPU,
    assert_close,
    judge_results,
    own_results,
    random_batch,
    shaken_pair,
)
from samples import SMALL_BERT

from forerun.models import losses
from forerun.models.attention import VariableLengthLayout
from forerun.models.bert.config import BertConfig
from forerun.models.bert.model import Bert
from forerun.models.dropout import dropout
from forerun.models.initialization import start_embeddings, start_on_neighbours
from forerun.models.inputs import PackedCollator, VariableLengthCollator
from forerun.models.pretrained import Pretrained


def random_pair(folder, **changes):
    torch.manual_seed(0)
    judge = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL_BERT | changes))
    return shaken_pair(folder, judge)


@pytest.mark.parametrize(
    "changes",
    [{}, {"num_hidden_layers": 1}, {"hidden_act": "gelu_new"}, {"hidden_act": "relu"}],
    ids=str,
)
def test_packed_logits_and_gradients_match_transformers_unpacked(tmp_path, monkeypatch, changes):
    monkeypatch.setattr(losses, "rows_per_chunk", lambda *_: 16)
    monkeypatch.setattr(losses, "_CPU_TILE_LOGITS", 1)
    model, judge = random_pair(tmp_path, vocab_size=600, **changes)
    batch = random_batch(model.config.vocab_size)
    assert_close(own_results(model, batch), judge_results(judge, batch))


def test_a_public_model_matches_transformers(public_model):
    judge = transformers.BertForMaskedLM.from_pretrained(public_model).eval()
    batch = random_batch(30522, [128, 128, 31, 77])
    assert_close(
        own_results(Pretrained(public_model).load().eval(), batch), judge_results(judge, batch)
    )


def test_the_path_with_dropout_computes_the_same_when_nothing_is_dropped(tmp_path):
    tiny = {"hidden_dropout_prob": 1e-9, "attention_probs_dropout_prob": 1e-9}
    model, judge = random_pair(tmp_path, **tiny)
    batch = random_batch(model.config.vocab_size)
    assert_close(own_results(model.train(), batch), judge_results(judge, batch))


def test_the_variable_length_layout_asks_its_kernel_the_right_thing(tmp_path):
    model, judge = random_pair(tmp_path)
    batch = random_batch(model.config.vocab_size)
    with reference_kernel() as calls:  # It checks the offsets' type and that they cover every row.
        results = own_results(model, batch, VariableLengthCollator(CPU))
    assert_close(results, judge_results(judge, batch))
    assert calls and all(call.bounds == call.longest for call in calls)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda(tmp_path):
    device = torch.device("cuda")
    model, judge = random_pair(tmp_path)
    batch = random_batch(model.config.vocab_size)
    expected = judge_results(judge, batch)
    assert_close(own_results(model.to(device), batch, PackedCollator(device)), expected)
    is_fused = VariableLengthLayout.works(device, torch.float16, 16)
    collate = (VariableLengthCollator if is_fused else PackedCollator)(device)
    with torch.autocast("cuda", torch.float16):
        assert_close(own_results(model, batch, collate)[1:], expected[1:], 2e-2)


def test_recomputing_activations_changes_no_bit_even_with_dropout(tmp_path):
    model, _ = random_pair(tmp_path)
    results = []
    for model.recompute_activations in (False, True):
        torch.manual_seed(1)
        results.append(own_results(model.train(), random_batch(model.config.vocab_size)))
    assert_close(*results, tolerance=0)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = dropout(torch.ones(100_000, 4), rate)
    assert (values == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert values.mean().item() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_the_neighbour_start_points_heads_next_door(size):
    config = BertConfig.of_size(size, 200).with_dropout(0)
    model, generator = Bert.empty(config), torch.Generator().manual_seed(0)
    model.initialize(generator)
    reserved = start_on_neighbours(model, generator)
    start_embeddings(model.embeddings.words.weight.detach()[:, reserved:], generator, None)
    settings = transformers.BertConfig(**dataclasses.asdict(config), attn_implementation="eager")
    judge = transformers.BertForMaskedLM(settings)
    judge.load_state_dict(model.names.to_transformers(model.state_dict()), strict=False)
    ids = torch.randint(200, (1, 512), generator=generator)
    for index, layer in enumerate(judge(ids, output_attentions=True).attentions):
        for head, offset in zip(layer[0], (-1, 1) if index else (-1, 1, -2, 2), strict=False):
            assert head.diagonal(offset).mean() > 0.2
