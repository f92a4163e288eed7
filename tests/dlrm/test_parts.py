import clicks
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import results

from forerun import ParallelContext, ParallelStrategy, discover
from forerun.models.dlrm import model as dlrm
from forerun.tasks.dlrm.task import click_metrics
from forerun.training.optim.sparse import RowAdagrad, RowSgd


@pytest.mark.parametrize("kind", [RowSgd, RowAdagrad])
def test_an_update_touches_only_its_rows(kind):
    weight = torch.full((6, 2), torch.nan)
    weight[[1, 4]] = 1
    optimizer = kind(weight, lr_factor=2)
    gradient = torch.tensor([[3.0, 3.0], [1.0, -7.0]])
    optimizer.step(torch.tensor([4, 1]), gradient, 0.25)
    divisors = torch.tensor([[3.0], [5.0]]) if kind is RowAdagrad else 1
    torch.testing.assert_close(weight[[4, 1]], 1 - 0.5 * gradient / divisors)
    assert weight[[0, 2, 3, 5]].isnan().all()
    for sums in optimizer.state.values():
        assert sums.tolist() == [0, 25, 0, 0, 9, 0]


@given(st.integers(0, 40), st.integers(0, 40))
def test_a_row_starts_the_same_in_any_shard(monkeypatch, first, count):
    monkeypatch.setattr(dlrm, "_ELEMENTS_AT_ONCE", 50)
    table, shard, other = torch.empty(80, 3), torch.empty(count, 3), torch.empty(80, 3)
    dlrm.initialize_rows(table, seed=1, table=2, first=0)
    dlrm.initialize_rows(shard, seed=1, table=2, first=first)
    dlrm.initialize_rows(other, seed=1, table=3, first=0)
    assert torch.equal(shard, table[first : first + count])
    assert len(torch.cat([table, other]).unique()) == 480


@pytest.mark.parametrize("top", [[], [2], [2, 2]])
def test_a_new_model_adds_up_the_dot_products(top):
    layers = dlrm.DenseLayers(dlrm.DlrmConfig(1, [5, 5], 2, [], top))
    layers.initialize(seed=0)
    for each in layers.bottom.parameters():
        each.detach().zero_()
    pooled = torch.tensor([[[1.0, 2.0], [3.0, 1.0]], [[1.0, 2.0], [-3.0, 0.0]]])
    logits = layers(torch.zeros(2, 1), pooled) - layers.top[-1].bias
    assert logits.tolist() == pytest.approx([5, -3])


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1))
def test_auc_is_the_share_of_pairs_in_order(rows):
    logits, labels = torch.tensor(rows, dtype=torch.float32).T.contiguous()
    with ParallelContext() as context:
        metrics = click_metrics(logits, labels, context)
    pairs = [(a > b) + (a == b) / 2 for a, high in rows if high for b, low in rows if not low]
    assert metrics.get("auc") == (pytest.approx(np.mean(pairs)) if pairs else None)
    losses = [np.log1p(np.exp(-logit if label else logit)) for logit, label in rows]
    assert metrics["log_loss"] == pytest.approx(np.mean(losses))


def metrics_of_parts(rank, cases):
    with ParallelContext(ParallelStrategy.from_cluster(discover(), 1, 30)) as context:
        return [click_metrics(*case[rank], context) for case in cases]


def test_metrics_are_exact_however_the_rows_lie_on_ranks():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5000, generator=generator).round(decimals=1)
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    labels, order = labels.sort()  # so that a rank may have only one kind
    logits = logits[order]
    cuts = [1600, 1700, 1700], [0, 4999, 1], [100, 4900, 0]
    cases = [list(zip(logits.split(cut), labels.split(cut), strict=True)) for cut in cuts]
    loss = torch.nn.functional.binary_cross_entropy(logits.double().sigmoid(), labels.double())
    exact = clicks.auc_by_ranks(logits.numpy(), labels.numpy()), loss.item()
    for found in results(3, metrics_of_parts, cases):
        for metrics in found:
            assert (metrics["auc"], metrics["log_loss"]) == pytest.approx(exact, abs=1e-12)
