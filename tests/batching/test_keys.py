import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forerun.data.batching.keys import Purpose, keys_for, make_key, permute


def test_the_generator_is_splitmix64():
    """A run under way must draw the same numbers in every release."""
    assert keys_for(np.uint64(0), np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(st.integers(1, 3000), st.integers())
def test_a_permutation_has_everything_once_and_can_be_read_anywhere(size, seed):
    key = make_key(seed, Purpose.ORDER)
    order = permute(np.arange(size), size, key)
    assert sorted(order) == list(range(size))
    assert permute(np.array([size // 2]), size, key)[0] == order[size // 2]


def test_every_item_is_as_likely_in_every_place():
    orders = np.array([permute(np.arange(10), 10, make_key(s, Purpose.ORDER)) for s in range(2000)])
    counts = np.array([np.bincount(column, minlength=10) for column in orders.T])
    assert counts.min() > 145 and counts.max() < 255


def test_a_huge_permutation_needs_no_memory():
    values = permute(np.arange(1000), 10**13, make_key(0, Purpose.ORDER))
    assert len(set(values)) == 1000 and values.max() < 10**13
    assert abs(values.mean() / 10**13 - 0.5) < 0.05
