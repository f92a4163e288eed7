"""Rotary positions (arXiv 2104.09864): queries and keys are rotated by their positions."""

import torch
from torch import Tensor

from forerun.models.attention import Layout


def frequencies(theta: float, head_size: int, device: torch.device | None = None) -> Tensor:
    """Return radians per position. Dimension i is paired with i + head_size / 2."""
    result: Tensor = 1 / theta ** (torch.arange(0, head_size, 2, device=device) / head_size)
    return result


class RotaryLayout:
    """A layout with its tokens' positions, and a `local` layout for sliding-window attention."""

    def __init__(
        self, full: Layout, local: Layout, query_positions: Tensor, key_positions: Tensor
    ) -> None:
        self._full, self.local = full, local
        self._positions = query_positions, key_positions
        self._rotations: dict[float, tuple[Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        return self._full.attend(queries, keys_values, dropout_rate)

    def rotate(self, queries: Tensor, keys_values: Tensor, theta: float) -> tuple[Tensor, Tensor]:
        """Both inputs must come from weights that went through `interleave`."""
        if theta not in self._rotations:
            rates = frequencies(theta, queries.shape[-1], queries.device)
            angles = [positions[:, None, None] * rates for positions in self._positions]
            query, key = (torch.complex(angle.cos(), angle.sin()) for angle in angles)
            # Values are multiplied by one, which costs less than splitting them from the keys.
            self._rotations[theta] = query, torch.stack([key, torch.ones_like(key)], 1)
        for_queries, for_keys = self._rotations[theta]
        return _rotate(queries, for_queries), _rotate(keys_values, for_keys)


def interleave(qkv: Tensor, heads: int) -> Tensor:
    """Put the rows of a fused projection's weight or bias that rotate together side by side.
    Scores do not depend on the rows' order, and a rotation becomes one complex product."""
    rotated, values = qkv.split(2 * len(qkv) // 3)
    return torch.cat(
        [rotated.unflatten(0, (2 * heads, 2, -1)).transpose(1, 2).flatten(0, 2), values]
    )


def _rotate(values: Tensor, rotations: Tensor) -> Tensor:
    numbers = torch.view_as_complex(values.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * rotations).flatten(-2).to(values.dtype)
