from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import make_documents, prepare, write_documents

from forerun.data.batching import sampling
from forerun.data.batching.examples import evaluation_examples
from forerun.data.batching.held_out import hold_out
from forerun.data.batching.mixing import JoinedExamples, MixedExamples, interleave
from forerun.data.batching.pairs import evaluation_pairs
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sampling import Cursor, TokenBudgetSampler, load_batch
from forerun.data.batching.sequences import MaskedBatch


@pytest.fixture(scope="module")
def stores(tmp_path_factory, vocab_file):
    """The documents of the first are long, those of the second short, and the third is tiny."""
    folder = tmp_path_factory.mktemp("stores")
    texts = make_documents(30, 1, 30), make_documents(90, 2, 2), make_documents(4, 3)
    files = [write_documents(folder / f"{n}.txt", each) for n, each in enumerate(texts)]
    return [prepare(file, file.with_suffix(""), vocab_file=vocab_file) for file in files]


def examples_of(stores, pairs=False):
    if pairs:
        return [evaluation_pairs(store, 64, random_next=True) for store in stores]
    return [evaluation_examples(store, 64) for store in stores]


def texts(batch):
    ids = batch.input_ids.copy()
    ids[batch.masked_positions] = batch.masked_labels
    return [tuple(each) for each in np.split(ids, batch.offsets[1:-1])]


def epoch_of(examples, epoch):
    return examples.load(epoch, examples.shuffled(epoch, np.arange(examples.count(epoch))))


def same(first, second):
    return all(np.array_equal(value, vars(second)[name]) for name, value in vars(first).items())


@given(st.lists(st.integers(0, 300), min_size=1, max_size=9).filter(any))
def test_interleaving_keeps_each_sequence_in_order_and_evenly_spread(counts):
    parts, indices = interleave(np.arange(sum(counts)), np.array(counts))
    for part, count in enumerate(counts):
        assert indices[parts == part].tolist() == list(range(count))
        even = np.arange(1, sum(counts) + 1) * count / sum(counts)
        assert np.abs(np.cumsum(parts == part) - even).max() <= 4


@given(st.integers(0, 4 * 10**12 - 400))
def test_interleaving_trillions_does_not_overflow(first):
    parts, indices = interleave(np.arange(first, first + 400), np.array([3, 1]) * 10**12)
    assert np.bincount(parts).tolist() == [300, 100]
    assert (np.diff(indices[parts == 0]) == 1).all()
    assert indices[parts == 0][0] == first * 3 // 4


@pytest.mark.parametrize("pairs", [False, True])
def test_an_epoch_of_joined_stores_has_every_example_of_each_once(stores, pairs):
    parts = examples_of(stores, pairs)
    for epoch in range(2):
        expected = [text for part in parts for text in texts(epoch_of(part, epoch))]
        found = texts(epoch_of(JoinedExamples(parts), epoch))
        assert sorted(found) == sorted(expected) and found != expected


weights = st.lists(st.sampled_from([0, 0.2, 1, 3, 10]), min_size=3, max_size=3).filter(any)


@settings(max_examples=15)
@given(weights, st.booleans())
def test_a_part_supplies_its_share_of_tokens_epoch_after_epoch_of_its_own(stores, weights, pairs):
    parts, shares = examples_of(stores, pairs), np.array(weights) / sum(weights)
    mixed = MixedExamples(parts, shares)
    counts = [round(each * part.count(0)) for each, part in zip(mixed.repeats, parts, strict=True)]
    owners = np.tile(interleave(np.arange(mixed.count(0)), np.array(counts))[0], 3)
    found = [text for epoch in range(3) for text in texts(epoch_of(mixed, epoch))]
    for index, part in enumerate(parts):
        own = [text for text, owner in zip(found, owners, strict=True) if owner == index]
        stream = (text for epoch in range(999) for text in texts(epoch_of(part, epoch)))
        assert own == list(islice(stream, len(own)))
        share = sum(map(len, own)) / sum(map(len, found))
        assert share == pytest.approx(shares[index], abs=0.03 if pairs else 0.01)


@settings(max_examples=25)
@given(weights, st.booleans(), st.integers(1, 99), st.integers(0, 6), st.integers(20, 200))
def test_a_mixed_batch_follows_from_its_cursor_alone(
    stores, monkeypatch, weights, pairs, rows, skipped, window
):
    def batches(cursor):
        mixed = MixedExamples(examples_of(stores, pairs), np.array(weights) / sum(weights))
        for indices, after in TokenBudgetSampler(rows * 64).sample(mixed, cursor):
            yield load_batch(mixed, indices), after

    *_, (_, cursor), (expected, after) = islice(batches(Cursor()), skipped + 2)
    monkeypatch.setattr(sampling, "_WINDOW", window)
    batch, again = next(batches(cursor))
    assert same(batch, expected) and again == after


@settings(max_examples=25)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=12), st.booleans(), st.booleans())
def test_examples_come_in_the_order_asked_for(stores, numbers, pairs, is_mixed):
    parts, numbers = examples_of(stores, pairs), np.array(numbers) * 2 % 190
    examples = MixedExamples(parts, [0.5, 0.3, 0.2]) if is_mixed else JoinedExamples(parts)
    numbers %= examples.count(0)
    batch = examples.load(0, numbers)
    assert same(batch, MaskedBatch.join([examples.load(0, np.array([n])) for n in numbers]))
    assert np.array_equal(examples.lengths(0, numbers), np.diff(batch.offsets))
    if not is_mixed:
        ids, offsets = examples.unmasked(numbers)
        assert [tuple(each) for each in np.split(ids, offsets[1:-1])] == texts(batch)


class Sized(SimpleNamespace):
    """All that holding out reads of a store."""

    def __init__(self, lengths):
        starts = offsets_of(np.array(lengths))
        super().__init__(document_starts=starts, tokens=range(starts[-1]))

    def __len__(self):
        return len(self.document_starts) - 1


sizes = st.sampled_from([1, 7, 90, 1500, 20_000, 700_000, 30_000_000])


@settings(max_examples=150)
@given(st.lists(st.tuples(sizes, st.sampled_from([1, 2, 45, 3000])), min_size=1, max_size=4))
def test_about_2_percent_is_held_out_whatever_the_documents_sizes(kinds):
    store = Sized([size for size, count in kinds for _ in range(count)])
    (held,) = hold_out([store])
    target = np.ceil(min(0.02 * len(store.tokens), 200_000))
    assert len(held) == pytest.approx(target, rel=0.101)
    starts = store.document_starts
    documents = np.searchsorted(starts, held.starts, "right") - 1
    assert (held.ends == starts[documents + 1]).all() and (np.diff(documents) > 0).all()


def test_two_books_each_give_their_end_and_headings_do_not_stand_for_them():
    (held,) = hold_out([Sized([700_000, *[5] * 3000, 700_000])])
    first, *headings, last = held.ends - held.starts
    assert min(first, last) > 12_000 and sum(headings) < 2000


def test_ordinary_documents_are_held_out_whole():
    store = Sized(np.random.default_rng(0).integers(20, 900, 2000))
    assert set(hold_out([store])[0].starts) <= set(store.document_starts)


@pytest.mark.parametrize(("stores", "documents"), [(3, 500), (100, 100), (1000, 2000)])
def test_many_stores_together_give_as_much_as_one(stores, documents):
    held = hold_out([Sized([300] * documents)] * stores)
    expected = min(0.02 * 300 * documents * stores, 200_000)
    assert sum(len(each) for each in held if each) == pytest.approx(expected, rel=0.1)
