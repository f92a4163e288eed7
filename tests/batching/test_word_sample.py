import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forerun.data.batching.negative_samples import NegativeSampler

ZIPF = np.random.default_rng(0).permutation(100_000 // np.arange(1, 501))


@given(st.lists(st.integers(0, 10**12), min_size=2, max_size=80), st.integers(0, 9), st.data())
def test_a_sample_is_so_many_distinct_words_whatever_the_counts(counts, unseen, data):
    words = len(counts) + unseen
    size, step = data.draw(st.integers(1, words - 1)), data.draw(st.integers(0, 10**9))
    ids, log_weights = NegativeSampler(np.array(counts), words, size, seed=1).at(step)
    assert len(ids) == size and (np.diff(ids) > 0).all() and 0 <= ids[0] <= ids[-1] < words
    assert np.isfinite(log_weights).all() and (log_weights >= 0).all()


def test_on_average_every_word_counts_once():
    sampler, totals = NegativeSampler(ZIPF, 500, 100, seed=0), np.zeros(500)
    for ids, log_weights in map(sampler.at, range(4000)):
        totals[ids] += np.exp(log_weights) / 4000
    np.testing.assert_allclose(totals, 1, atol=0.2)
    np.testing.assert_allclose(totals[ZIPF.argmax()], 1)  # it is in every sample


def test_a_sample_follows_from_the_seed_and_the_step():
    def ids(seed, step):
        return NegativeSampler(ZIPF, 500, 100, seed).at(step).ids.tolist()

    assert ids(0, 7) == ids(0, 7)
    assert ids(0, 8) != ids(0, 7) != ids(1, 7)
