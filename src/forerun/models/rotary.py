"""Rotary positions (arXiv 2104.09864): queries and keys are turned by their places."""

import torch
from torch import Tensor

from forerun.models.attention import Layout


def frequencies(theta: float, head_size: int, device: torch.device | None = None) -> Tensor:
    """In radians for each position. Dimension i is paired with i + head_size / 2."""
    result: Tensor = 1 / theta ** (torch.arange(0, head_size, 2, device=device) / head_size)
    return result


class RotaryLayout:
    """A layout that knows where its tokens stand, and has a `local` twin for near tokens only."""

    def __init__(self, full: Layout, local: Layout, of_queries: Tensor, of_keys: Tensor) -> None:
        self._full, self.local = full, local
        self._positions = of_queries, of_keys
        self._turns: dict[float, tuple[Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        return self._full.attend(queries, keys_values, dropout_rate)

    def rotate(self, queries: Tensor, keys_values: Tensor, theta: float) -> tuple[Tensor, Tensor]:
        """Both come from weights that are `paired`."""
        if theta not in self._turns:
            rates = frequencies(theta, queries.shape[-1], queries.device)
            angles = (each[:, None, None] * rates for each in self._positions)
            of_queries, of_keys = (torch.complex(each.cos(), each.sin()) for each in angles)
            # Values are turned by nothing, which costs less than taking them apart from the keys.
            self._turns[theta] = of_queries, torch.stack([of_keys, torch.ones_like(of_keys)], 1)
        for_queries, for_keys = self._turns[theta]
        return _turn(queries, for_queries), _turn(keys_values, for_keys)


def paired(qkv: Tensor, heads: int) -> Tensor:
    """A fused projection's weight or bias, with the rows that turn together side by side. Scores
    do not depend on the rows' order, and a turn becomes one complex product."""
    turned, values = qkv.split(2 * len(qkv) // 3)
    return torch.cat(
        [turned.unflatten(0, (2 * heads, 2, -1)).transpose(1, 2).flatten(0, 2), values]
    )


def _turn(values: Tensor, turns: Tensor) -> Tensor:
    numbers = torch.view_as_complex(values.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * turns).flatten(-2).to(values.dtype)
