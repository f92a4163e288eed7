import clicks
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import results
from sklearn.metrics import log_loss, roc_auc_score

from forerun import ParallelContext, ParallelStrategy, discover
from forerun.models.dlrm import model as dlrm
from forerun.tasks.dlrm.metrics import evaluate_clicks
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
        metrics = evaluate_clicks(logits, labels, context).metrics
    pairs = [(a > b) + (a == b) / 2 for a, high in rows if high for b, low in rows if not low]
    assert metrics.get("auc") == (pytest.approx(np.mean(pairs)) if pairs else None)
    losses = [np.log1p(np.exp(-logit if label else logit)) for logit, label in rows]
    assert metrics["log_loss"] == pytest.approx(np.mean(losses))


def metrics_of_parts(rank, cases):
    with ParallelContext(ParallelStrategy.from_cluster(discover(), 1, 30)) as context:
        parts = (case[rank] for case in cases)
        return [evaluate_clicks(*part[:2], context, *part[2:]).metrics for part in parts]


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
    random = np.random.default_rng(0)
    weights, users = random.integers(0, 4, 5000).astype("f4"), random.integers(0, 100, 5000, "u4")
    columns = logits, labels, weights, users
    weighted = [[column[part] for column in columns] for part in np.split(np.arange(5000), [9, 9])]
    expected = weighted_metrics(logits.double().sigmoid().numpy(), labels.numpy(), weights, users)
    for *found, found_weighted in results(3, metrics_of_parts, [*cases, weighted]):
        for metrics in found:
            assert (metrics["auc"], metrics["log_loss"]) == pytest.approx(exact, abs=1e-12)
        assert {name: found_weighted[name] for name in expected} == pytest.approx(expected)


def weighted_metrics(predicted, labels, weights, users):
    groups = [(users == user) & (weights > 0) for user in np.unique(users)]
    groups = [rows for rows in groups if len(set(labels[rows])) == 2]
    aucs = [roc_auc_score(labels[g], predicted[g], sample_weight=weights[g]) for g in groups]
    return {
        "auc": roc_auc_score(labels, predicted, sample_weight=weights),
        "log_loss": log_loss(labels, predicted, sample_weight=weights),
        "calibration": weights @ predicted / (weights @ labels),
        "user_auc": np.average(aucs, weights=[weights[rows].sum() for rows in groups]),
    }


def test_calibration_compares_the_rates_in_each_range():
    logits = torch.tensor([0.25] * 4 + [0.75] * 4).logit()
    with ParallelContext() as context:
        metrics, bins = evaluate_clicks(logits, torch.tensor([1, 0, 0, 0, 1, 0, 0, 0]), context)
    assert (metrics["calibration"], metrics["calibration_error"]) == pytest.approx((2, 0.25))
    assert [list(each.values()) for each in bins] == [
        pytest.approx([0.2, 0.3, 4, 0.25, 0.25]),
        pytest.approx([0.7, 0.8, 4, 0.75, 0.25]),
    ]
