from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import contents, make_documents, prepare, write_documents

from forerun.data.batching import sampling, spans
from forerun.data.batching.examples import evaluation_examples
from forerun.data.batching.sampling import (
    Cursor,
    TokenBudgetSampler,
    load_batch,
    prefetched,
    shard_for_rank,
)
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.spans import example_starts, held_out_tokens


def packed_batches(examples, tokens, cursor):
    sample = TokenBudgetSampler(tokens).sample(examples, cursor)
    return ((load_batch(examples, indices), after) for indices, after in sample)


def same(first, second):
    return all(np.array_equal(value, vars(second)[name]) for name, value in vars(first).items())


@given(st.integers(3, 200))
def test_spans_cover_every_token_once_within_documents_and_between_words(store, room):
    starts = example_starts(store, room)
    assert (starts[0], starts[-1]) == (0, len(store.tokens))
    assert np.diff(starts).min() >= 1 and np.diff(starts).max() <= room
    assert set(store.document_starts) <= set(starts)
    assert store.starts_word(starts[:-1]).all()
    assert (
        np.diff(starts)[~np.isin(starts[1:], store.document_starts)].min(initial=room) >= room - 1
    )


def test_an_example_is_its_span_between_cls_and_sep_with_positions_from_zero(store):
    batch = evaluation_examples(store, 512).load(0, np.array([4, 2]))
    batch.input_ids[batch.masked_positions] = batch.masked_labels
    rows = [[2, *contents(store)[index], 3] for index in (4, 2)]
    assert batch.input_ids.tolist() == rows[0] + rows[1]
    assert batch.positions.tolist() == [*range(len(rows[0])), *range(len(rows[1]))]


@given(st.integers(1, 500))
def test_each_epoch_has_every_example_once_and_batches_are_full(store, rows):
    examples, seen = evaluation_examples(store, 32), {}
    for indices, after in TokenBudgetSampler(rows * 32).sample(examples, Cursor()):
        assert (rows - 1) * 32 < sum(examples.lengths(*part).sum() for part in indices) <= rows * 32
        for epoch, numbers in indices:
            seen.setdefault(epoch, []).extend(numbers.tolist())
        if after.epoch >= 2:
            break
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(examples.count(0)))
    assert seen[0] != seen[1]


@given(st.integers(1, 60), st.integers(0, 12), st.integers(1, 100))
def test_a_batch_follows_from_its_cursor_alone(store, monkeypatch, rows, skipped, window):
    examples = evaluation_examples(store, 32)
    *_, (_, cursor), (expected, after) = islice(
        packed_batches(examples, rows * 32, Cursor()), skipped + 2
    )
    monkeypatch.setattr(sampling, "_WINDOW", window)
    batch, again = next(packed_batches(examples, rows * 32, cursor))
    assert same(batch, expected) and again == after


@given(st.integers(1, 30))
def test_micro_batches_are_even_and_add_up_to_the_batch(store, parts):
    batch, _ = next(packed_batches(evaluation_examples(store, 32), 16 * 32, Cursor()))
    pieces = batch.split(parts)
    assert len(pieces) <= parts and same(MaskedBatch.join(pieces), batch)
    assert max(len(piece.input_ids) for piece in pieces) <= len(batch.input_ids) / parts + 32


def test_steps_for_some_epochs_are_counted_or_closely_estimated(store):
    examples = evaluation_examples(store, 32)
    for epochs, tolerance in ((2, 0), (80, 0.005)):
        sample = enumerate(TokenBudgetSampler(256).sample(examples, Cursor()), 1)
        actual = next(steps for steps, (_, after) in sample if after.epoch >= epochs)
        assert TokenBudgetSampler(256).steps_until(examples, Cursor(), epochs) == pytest.approx(
            actual, rel=tolerance
        )


def test_whole_documents_are_held_out_and_never_trained_on(store, monkeypatch):
    held, whole = held_out_tokens(store)
    assert whole and {*held.starts, *held.ends} <= set(store.document_starts)
    assert 0.02 <= len(held) / len(store.tokens) <= 0.04
    training, evaluation, everything = (evaluation_examples(store, 32) for _ in range(3))
    training.leave_out(held)
    evaluation.keep(held)
    rows = [
        {tuple(each.load(0, np.array([n])).input_ids) for n in range(each.count(0))}
        for each in (training, evaluation, everything)
    ]
    assert rows[0].isdisjoint(rows[1]) and rows[0] | rows[1] == rows[2]
    monkeypatch.setattr(spans, "MAX_HELD_OUT_TOKENS", 100)
    assert 0 < len(held_out_tokens(store)[0]) <= 100


def test_a_heading_is_not_all_that_is_held_out(tmp_path, vocab_file):
    chapters = [[line for each in make_documents(40, seed) for line in each] for seed in range(3)]
    corpus = write_documents(tmp_path / "a.txt", [["A cat"], *chapters])
    held, whole = held_out_tokens(prepare(corpus, tmp_path / "store", vocab_file=vocab_file))
    assert whole and len(held) > 1000


@pytest.mark.parametrize("ahead", [0, 2])
def test_prefetching_keeps_the_order_and_passes_errors_on(ahead):
    items = prefetched((1 / n for n in (1, 2, 0)), ahead)
    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)


@given(
    st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=30), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_the_ranks_shares_are_the_batch_and_differ_by_at_most_an_example(epochs, nranks):
    indices = [(epoch, np.array(numbers)) for epoch, numbers in enumerate(epochs)]
    lengths = np.concatenate(epochs) % 100 + 3
    shares = [shard_for_rank(indices, lengths, rank, nranks) for rank in range(nranks)]

    def flat(indices):
        return [(epoch, number) for epoch, numbers in indices for number in numbers]

    assert [each for share in shares for each in flat(share)] == flat(indices)
    tokens = [sum(number % 100 + 3 for _, number in flat(share)) for share in shares]
    assert max(tokens) <= sum(tokens) / nranks + 102
