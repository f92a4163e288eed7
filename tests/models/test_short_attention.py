"""The CPU's attention with dropout, against the same formula left to autograd."""

from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from forerun.data.batching.ragged import offsets_of, ranges
from forerun.models import attention


@given(
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=6).map(np.array),
    heads=st.integers(1, 3),
    stride=st.integers(1, 7),
    radius=st.sampled_from([None, 5]),
)
def test_it_drops_the_same_weights_and_has_the_same_gradients(lengths, heads, stride, radius):
    offsets, positions = offsets_of(lengths), ranges(0, lengths)
    selected = np.arange(0, offsets[-1], stride)
    window = radius and attention.Window(radius, positions[selected], positions)
    shape = np.searchsorted(selected, offsets), offsets, len(selected) + 2, torch.device("cpu")
    layout = attention.GroupedLayout(*shape, window)

    def results():
        torch.manual_seed(0)
        queries = torch.randn(len(selected) + 2, heads, 4, requires_grad=True)
        keys_values = torch.randn(offsets[-1], 2, heads, 4, requires_grad=True)
        context = layout.attend(queries, keys_values, 0.3)[: len(selected)]
        return context, torch.autograd.grad(context, (queries, keys_values), context.cos())

    with patch.object(attention, "drops_cheaply", return_value=False):
        expected = results()
    torch.testing.assert_close(results(), expected)
