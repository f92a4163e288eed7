from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import TOKENS

from forerun.data.batching.examples import SpanExamples, evaluation_examples
from forerun.data.batching.masking import Masker
from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sequences import Sequences
from forerun.settings.batching import MaskSettings

MASK, FIRST_ORDINARY = TOKENS.index("[MASK]"), 5
MODES = {
    "token": {},
    "word": {"do_whole_word_mask": True},
    "ngram": {"do_whole_word_mask": True, "ngram": 3},
}


def examples_of(store, length=64, seed=0, **settings):
    return SpanExamples(store, length, Masker(store.vocabulary, MaskSettings(**settings)), seed)


def everything(examples, epoch=0):
    return examples.load(epoch, np.arange(examples.count(epoch)))


def unmasked(batch):
    ids = batch.input_ids.copy()
    ids[batch.masked_positions] = batch.masked_labels
    return ids


@given(
    st.lists(st.lists(st.integers(1, len(TOKENS) - 1), max_size=30), min_size=1, max_size=5),
    st.floats(0.01, 1),
    st.none() | st.integers(1, 10),
    st.booleans(),
    st.integers(1, 4),
)
def test_any_example_gets_whole_units_within_its_budget(store, rows, share, cap, words, ngram):
    rows = [[2, *row, 3] for row in rows]
    ids, offsets = np.concatenate(rows), offsets_of(np.array([len(row) for row in rows]))
    starts_word, keys = (
        store.vocabulary.boundaries.starts[ids],
        np.arange(len(rows), dtype=np.uint64),
    )
    settings = MaskSettings(
        masked_lm_prob=share, max_predictions_per_seq=cap, do_whole_word_mask=words, ngram=ngram
    )
    batch = Masker(store.vocabulary, settings)(Sequences(ids, 0 * ids, offsets, starts_word, keys))
    masked, ordinary = np.isin(np.arange(len(ids)), batch.masked_positions), ids >= FIRST_ORDINARY
    assert (unmasked(batch) == ids).all() and not masked[~ordinary].any()
    pieces = np.flatnonzero(~starts_word & np.roll(ordinary, 1))
    assert not words or (masked[pieces] == masked[pieces - 1]).all()
    for start, end in pairwise(offsets):
        budget = min(cap or 99, max(1, round((end - start) * share)))
        assert masked[start:end].sum() <= budget
        if not words and ngram == 1:
            assert masked[start:end].sum() == min(budget, ordinary[start:end].sum())


def test_every_position_is_masked_as_often(store):
    examples = examples_of(store, 16)
    full = np.flatnonzero(examples.lengths(0, np.arange(examples.count(0))) == 16)
    batches = [examples.load(epoch, full) for epoch in range(20)]
    counts = np.bincount(np.concatenate([batch.masked_positions % 16 for batch in batches]))[1:]
    assert counts == pytest.approx([counts.mean()] * 14, rel=0.05)


@pytest.mark.parametrize("mode", MODES)
def test_rate_and_80_10_10_and_no_special_tokens(store, mode):
    examples = examples_of(store, masked_lm_prob=0.25, **MODES[mode])
    batches = [everything(examples, epoch) for epoch in range(10)]
    shown = np.concatenate([batch.input_ids[batch.masked_positions] for batch in batches])
    labels = np.concatenate([batch.masked_labels for batch in batches])
    assert len(labels) / (10 * examples.tokens) == pytest.approx(0.25, abs=0.005)
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.01)
    assert labels.min() >= FIRST_ORDINARY
    assert set(shown) == {MASK, *range(FIRST_ORDINARY, len(TOKENS))}
    assert (unmasked(batches[0]) == unmasked(batches[1])).all()


@pytest.mark.parametrize("mode", MODES)
def test_words_are_half_masked_only_with_token_masks(store, mode):
    batch = everything(examples_of(store, **MODES[mode]))
    masked = np.isin(np.arange(len(batch.input_ids)), batch.masked_positions)
    pieces = np.flatnonzero(~store.vocabulary.boundaries.starts[unmasked(batch)])
    assert (masked[pieces] != masked[pieces - 1]).any() == (mode == "token")


@pytest.mark.parametrize(("shorter", "weights"), [(True, [6, 3, 2]), (False, [2, 3, 6])])
def test_span_lengths_follow_their_weights(store, shorter, weights):
    """With a budget of three, the first span drawn is never shortened; few others touch it."""
    examples = examples_of(
        store, 256, ngram=3, favor_shorter_ngram=shorter, max_predictions_per_seq=3
    )
    batches = [everything(examples, epoch) for epoch in range(40)]
    gaps = np.diff(np.concatenate([b.masked_positions for b in batches]).reshape(-1, 3), axis=1)
    assert (gaps == 1).all(axis=1).mean() == pytest.approx(weights[2] / 11, abs=0.03)


@pytest.mark.parametrize("mode", MODES)
def test_masks_depend_on_seed_epoch_and_example_alone(store, mode):
    def masks(seed=0, epoch=0, beside=()):
        batch = examples_of(store, seed=seed, **MODES[mode]).load(epoch, np.array([*beside, 7]))
        last = batch.slice(len(beside), len(beside) + 1)
        return last.input_ids.tolist(), last.masked_positions.tolist()

    assert masks() == masks(beside=[3, 50, 9])
    assert masks(seed=1) != masks() != masks(epoch=1)


def test_evaluation_masks_15_percent_of_single_tokens(store):
    batch = everything(evaluation_examples(store, 64))
    counts = np.diff(np.searchsorted(batch.masked_positions, batch.offsets))
    assert counts.tolist() == [max(1, round(0.15 * length)) for length in np.diff(batch.offsets)]
