"""The layout of CUDA against the dense one, through a reference of the kernel."""

import dataclasses

import numpy as np
import pytest
import torch
from flash_reference import reference_kernel
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import CPU, random_batch
from torch._dynamo.testing import CompileCounterWithBackend

from forerun.data.batching.matching import as_pairs
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models.attention import VariableLengthLayout
from forerun.models.bert.config import BertConfig
from forerun.models.bert.model import Bert
from forerun.models.classifier import Classifier
from forerun.models.heads import ClassificationTargets, collate_masked
from forerun.models.inputs import Buckets, PackedCollator, VariableLengthCollator
from forerun.models.losses import NO_LABEL, NegativeSamples
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert
from forerun.tasks import execution as execution_module
from forerun.tasks.agreement import compare_with_plain
from forerun.tasks.execution import Execution

SHAPE = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
RADIUS, LENGTH = 4, 40


def make_model(kind, local_layers=(False, True, True)):
    torch.manual_seed(0)
    if kind == "bert":
        config = BertConfig(**SHAPE, num_hidden_layers=2).with_dropout(0)
        return Bert(config, pooler=True, pair_head=True)
    local = {"local_attention": 2 * RADIUS, "local_layers": local_layers}
    return ModernBert(ModernBertConfig(**SHAPE, **local, num_hidden_layers=len(local_layers)))


def every_other_token_at_random(batch, layers):
    rng, lengths = np.random.default_rng(0), np.diff(batch.offsets)
    counts = (lengths + 1) // 2

    def choose():
        runs = zip(batch.offsets, lengths, counts, strict=False)
        return np.concatenate([np.sort(at + rng.permutation(n)[:k]) for at, n, k in runs])

    return KeptTokens(offsets_of(counts), {layer: choose() for layer in layers})


def results(model, collate, batch, kept):
    loss = model(*collate_masked(collate, batch, kept))[0]
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, LENGTH), min_size=1, max_size=7),
    kind=st.sampled_from(["bert", (False, True, True), (True, True, False)]),
    dropping=st.sampled_from([(), (1,), (0, 1)]),
    buckets=st.sampled_from([None, Buckets(64, LENGTH), Buckets(1000, LENGTH)]),
)
def test_offsets_and_windows_give_the_dense_result(lengths, kind, dropping, buckets):
    model, batch = make_model(kind, kind), random_batch(50, lengths)
    kept = every_other_token_at_random(batch, dropping) if dropping else None
    window = model.config.rotary_window
    expected = results(model, PackedCollator(CPU, rotary_window=window), batch, kept)
    with reference_kernel() as calls:
        fused = VariableLengthCollator(CPU, rotary_window=window, buckets=buckets)
        found = results(model, fused, batch, kept)
    assert len(calls) == len(model.layers)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_the_kernel_gets_the_window_and_the_dropout_rate():
    model = ModernBert(make_model("modernbert").config.with_dropout(0.25))
    collate = VariableLengthCollator(CPU, rotary_window=RADIUS)
    with reference_kernel() as calls:
        results(model, collate, random_batch(50), None)
    assert [call.window for call in calls] == [(None, None), (RADIUS, RADIUS), (RADIUS, RADIUS)]
    assert [call.dropout_rate for call in calls] == [0.25] * 3


@pytest.fixture
def fused(monkeypatch):
    monkeypatch.setattr(VariableLengthLayout, "works", lambda *_: True)
    yield Execution(device=CPU, precision="bf16", micro_batch_size=4, length=64)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("modernbert", "sampled"),
        ("modernbert", "matching"),
        ("modernbert", "dropping"),
        ("modernbert", "regression"),
        ("bert", "pairs"),
        ("bert", "classes"),
    ],
)
def test_one_compiled_graph_agrees_with_the_plain_path(fused, monkeypatch, kind, variant):
    compiler = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(execution_module, "_COMPILE_BACKEND", compiler)
    encoder = model = make_model(kind, (False,) * 3 if variant == "matching" else (False, True))
    batch, kept, negatives = random_batch(50), None, None
    if variant == "matching":
        batch = as_pairs(random_batch(50, [LENGTH, 30, 9]), with_gaps=True)
    elif variant == "sampled":
        negatives = NegativeSamples(torch.arange(0, 50, 3), torch.rand(17))
    elif variant == "dropping":
        kept, model.recompute_activations = every_other_token_at_random(batch, [1]), True
    elif variant == "pairs":
        batch = dataclasses.replace(batch, pair_labels=np.arange(len(batch)) % 2)
    else:
        model = Classifier(encoder, ["a", "b"] if variant == "classes" else None, None)

    def collate(execution):
        collator = execution.collator(encoder, training=True)
        if model is encoder:
            return collate_masked(collator, batch, kept, negatives)
        labels = np.arange(len(batch)) % 2
        labels, padding = (labels, NO_LABEL) if model.classes else (np.float32(labels), np.nan)
        targets = ClassificationTargets(collator.per_sequence(labels, padding))
        return collator(batch, batch.offsets[:-1]), targets

    compiled = dataclasses.replace(fused, precision="fp32", compile=True)
    with reference_kernel():
        agreement = compare_with_plain(model, compiled, collate)
    assert agreement.ok and 0 < agreement.gradient_error < 1e-4
    assert compiler.frame_count == 1
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_shape_past_the_limit_of_compiled_ones_runs_eagerly(fused, monkeypatch):
    compiler = CompileCounterWithBackend("eager")
    monkeypatch.setattr(execution_module, "_COMPILE_BACKEND", compiler)
    monkeypatch.setattr(execution_module, "_MAX_COMPILED_SIZES", 1)
    model = make_model("modernbert", (True,))
    compiled = dataclasses.replace(fused, precision="fp32", compile=True)
    with torch._dynamo.config.patch(recompile_limit=8), reference_kernel():
        compiled.place(model)
        collate = compiled.collator(model, training=True)
        for lengths in [20], [40] * 4:
            assert model(*collate_masked(collate, random_batch(50, lengths)))[0].isfinite()
    assert compiler.frame_count == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_window_that_is_off_by_one_is_told_from_rounding(fused, precision):
    model, batch = make_model("modernbert"), random_batch(50)
    execution = dataclasses.replace(fused, precision=precision)

    def collate(execution):
        return collate_masked(execution.collator(model, training=True), batch)

    with reference_kernel():
        assert compare_with_plain(model, execution, collate).ok
    with reference_kernel(lambda left, right: (left, right and right - 1)):
        assert not compare_with_plain(model, execution, collate).ok
