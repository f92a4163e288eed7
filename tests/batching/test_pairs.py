import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import prepare, write_documents

from forerun import UserError
from forerun.data.batching import pairs
from forerun.data.batching.examples import SpanExamples
from forerun.data.batching.masking import Masker
from forerun.data.batching.pairs import PairExamples
from forerun.data.batching.sampling import Cursor, FixedSizeSampler
from forerun.data.batching.spans import held_out_tokens
from forerun.settings.batching import ExampleSettings, MaskSettings


def examples_of(store, length=48, seed=0, kind=PairExamples, **settings):
    masker = Masker(store.vocabulary, MaskSettings(ngram=3))
    return kind(store, length, masker, seed, ExampleSettings(**settings))


def places(examples, epoch=0):
    """A's start and end, B's start and end, and the label, each as an array."""
    found = [spans for _, spans in examples._locate(epoch, np.arange(examples.count(epoch)))]
    starts, ends = (
        np.concatenate([getattr(s, name) for s in found]) for name in ("starts", "ends")
    )
    labels = np.concatenate([spans.pair_labels for spans in found])
    return starts[:, 0], ends[:, 0], starts[:, 1], ends[:, 1], labels


def document_of(store, tokens):
    return np.searchsorted(store.document_starts, tokens, "right") - 1


@given(
    st.integers(5, 200), st.booleans(), st.floats(0, 1), st.sampled_from([-1, 7, 50]), st.integers()
)
def test_pairs_fit_and_their_labels_are_true(store, length, random_next, short, queue, seed):
    examples = examples_of(
        store,
        length,
        seed,
        random_next_sentence=random_next,
        short_seq_prob=short,
        random_queue_size=queue,
    )
    a_start, a_end, b_start, b_end, labels = places(examples)
    assert (a_end > a_start).all() and (b_end > b_start).all()
    assert (a_end - a_start + b_end - b_start).max() <= length - 3
    a, b = document_of(store, a_start), document_of(store, b_start)
    assert (a == document_of(store, a_end - 1)).all() and (b == document_of(store, b_end - 1)).all()
    assert (((a == b) & (a_end <= b_start)) == (labels == 0)).all()
    assert ((a != b) == (labels == 1) & random_next).all()
    if queue > 0:
        last = len(store) // queue - 1
        assert (np.minimum(a // queue, last) == np.minimum(b // queue, last)).all()
    assert set(a) == set(range(len(store)))


def test_with_room_to_spare_no_text_is_lost_and_cuts_fall_between_sentences(store):
    a_start, a_end, b_start, b_end, labels = places(examples_of(store, 512, short_seq_prob=0))
    assert (a_end - a_start + b_end - b_start).sum() == len(store.tokens)
    assert np.isin([a_start, a_end, b_start, b_end], store.sentence_starts).all()

    examples = examples_of(store, 512, short_seq_prob=0, random_next_sentence=True)
    a_start, a_end, b_start, b_end, labels = places(examples)
    lost = len(store.tokens) - (a_end - a_start + (b_end - b_start) * (1 - labels)).sum()
    assert 0 <= lost <= len(store) / 10  # a displaced last token cannot make a pair alone


@pytest.mark.parametrize("random_next", [False, True])
def test_labels_are_half_and_half_even_for_one_sentence_documents(
    tmp_path, vocab_file, random_next
):
    corpus = write_documents(tmp_path / "a.txt", [["The reddish cats watched a dog."]] * 50)
    store = prepare(corpus, tmp_path / "s", vocab_file=vocab_file, keep_duplicates=True)
    *_, labels = places(examples_of(store, dupe_factor=60, random_next_sentence=random_next))
    assert labels.mean() == pytest.approx(0.5, abs=0.03)


def test_an_example_is_cls_a_sep_b_sep_and_no_span_crosses_over(store):
    examples = examples_of(store)
    a_start, a_end, b_start, b_end, labels = (each[5] for each in places(examples))
    batch = examples.load(0, np.array([5]))
    batch.input_ids[batch.masked_positions] = batch.masked_labels
    a, b = store.tokens[a_start:a_end].tolist(), store.tokens[b_start:b_end].tolist()
    assert batch.input_ids.tolist() == [2, *a, 3, *b, 3]
    assert batch.segment_ids.tolist() == [0] * (len(a) + 2) + [1] * (len(b) + 1)
    assert batch.pair_labels.tolist() == [labels]

    masker = Masker(
        store.vocabulary,
        MaskSettings(ngram=2, favor_shorter_ngram=False, max_predictions_per_seq=2),
    )
    short = PairExamples(store, 9, masker, 0, ExampleSettings())
    batch = short.load(0, np.arange(short.count(0)))
    full = np.repeat(batch.prediction_counts == 2, batch.prediction_counts)
    first, second = batch.masked_positions[full].reshape(-1, 2).T
    across = (second - first == 2) & (batch.segment_ids[first] != batch.segment_ids[second])
    assert across.mean() < 0.06  # by chance alone; were spans to cross, over a tenth


@pytest.mark.parametrize("kind", [PairExamples, SpanExamples])
def test_epochs_repeat_their_passes_only_with_a_dupe_factor(store, kind):
    def rows(examples, epoch):
        numbers = examples.shuffled(epoch, np.arange(examples.count(epoch)))
        batch = examples.load(epoch, numbers)
        return [tuple(row) for row in np.split(batch.input_ids, batch.offsets[1:-1])]

    fresh = examples_of(store, kind=kind, random_queue_size=25)
    fixed = examples_of(store, kind=kind, random_queue_size=25, dupe_factor=3)
    assert sorted(rows(fixed, 0)) == sorted(rows(fixed, 1)) and rows(fixed, 0) != rows(fixed, 1)
    assert sorted(rows(fixed, 0)) == sorted(row for epoch in range(3) for row in rows(fresh, epoch))
    assert len(set(rows(fresh, 0)) & set(rows(fresh, 1))) < 5


def test_held_out_text_is_in_no_training_pair(store):
    held, _ = held_out_tokens(store)
    examples = examples_of(store, random_next_sentence=True, dupe_factor=20)
    examples.leave_out(held)
    a_start, _, b_start, _, _ = places(examples)
    used = {*document_of(store, a_start), *document_of(store, b_start)}
    assert used == set(range(len(store))) - set(document_of(store, held.starts))


def test_a_large_table_is_kept_on_disk_with_the_same_pairs(store, monkeypatch):
    expected = places(examples_of(store))
    monkeypatch.setattr(pairs, "_MAX_ROWS_IN_MEMORY", 1)
    assert np.array_equal(places(examples_of(store)), expected)


def test_one_document_has_no_partner(tmp_path, vocab_file):
    corpus = write_documents(tmp_path / "a.txt", [["The cat.", "A dog."] * 50])
    store = prepare(corpus, tmp_path / "s", vocab_file=vocab_file, input_format="sentences")
    with pytest.raises(UserError, match="two documents"):
        examples_of(store, 16, random_next_sentence=True).count(0)


@given(st.integers(1, 100), st.integers(1, 3))
def test_batches_by_count_are_whole_and_their_number_is_known(store, size, epochs):
    examples, sampler, seen = examples_of(store), FixedSizeSampler(size), set()
    for steps, (((epoch, numbers),), after) in enumerate(sampler.sample(examples, Cursor()), 1):
        seen |= {(epoch, number) for number in numbers}
        assert len(seen) == steps * size
        if after.epoch == epochs:
            break
    assert steps == sampler.steps_until(examples, Cursor(), epochs)
    assert steps == sum(examples.count(epoch) // size for epoch in range(epochs))
