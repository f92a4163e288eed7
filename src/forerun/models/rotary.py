"""Rotary positions (arXiv 2104.09864): queries and keys are rotated by their positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from forerun.models.attention import Layout


def frequencies(theta: float, head_size: int, device: torch.device | None = None) -> Tensor:
    """Return radians per position. Dimension i is paired with i + head_size / 2."""
    result: Tensor = 1 / theta ** (torch.arange(0, head_size, 2, device=device) / head_size)
    return result


class DistinctTokens(NamedTuple):
    """Positions enter only after the first layer's projection, so all copies of a token share it.
    In a masked batch of 4,096 tokens, about one in three is distinct."""

    firsts: Tensor
    """[distinct] the index of each token's first copy."""
    owners: Tensor
    """[tokens] each token's place among those."""


class RotaryLayout:
    """A layout with its tokens' positions, and a `local` layout for sliding-window attention."""

    def __init__(
        self,
        full: Layout,
        local: Layout,
        query_positions: Tensor,
        key_positions: Tensor,
        distinct: DistinctTokens | None = None,
    ) -> None:
        self._full, self.local, self.distinct = full, local, distinct
        self._positions = query_positions, key_positions
        self._rotations: dict[float, tuple[Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        return self._full.attend(queries, keys_values, dropout_rate)

    def arrange(self, qkv: Tensor, heads: int) -> Tensor:
        """Order the rows of a fused projection's weight or bias as `rotate` needs them."""
        return interleave(qkv, heads)

    def rotate(self, queries: Tensor, keys_values: Tensor, theta: float) -> tuple[Tensor, Tensor]:
        """Both inputs must come from weights that went through `arrange`."""
        if theta not in self._rotations:
            rates = frequencies(theta, queries.shape[-1], queries.device)
            angles = [positions[:, None, None] * rates for positions in self._positions]
            query, key = (torch.complex(angle.cos(), angle.sin()) for angle in angles)
            # Values are multiplied by one, which costs less than splitting them from the keys.
            self._rotations[theta] = query, torch.stack([key, torch.ones_like(key)], 1)
        for_queries, for_keys = self._rotations[theta]
        return _rotate(queries, for_queries), _rotate(keys_values, for_keys)


class FusedRotaryLayout(RotaryLayout):
    """Rotates in real numbers and leaves the values alone. Complex products are the fastest on a
    CPU, but Inductor generates no code for them, while it fuses all of this into one kernel."""

    def arrange(self, qkv: Tensor, heads: int) -> Tensor:
        return qkv

    def rotate(self, queries: Tensor, keys_values: Tensor, theta: float) -> tuple[Tensor, Tensor]:
        # A compiled graph may not write to the layout, and shares equal tables by itself.
        tables = {} if torch.compiler.is_compiling() else self._rotations
        if theta not in tables:
            size, (of_queries, of_keys) = queries.shape[-1], self._positions
            table = _cos_sin(of_keys, theta, size)
            is_shared = of_queries is of_keys
            tables[theta] = table if is_shared else _cos_sin(of_queries, theta, size), table
        (for_queries, for_keys), (keys, values) = tables[theta], keys_values.unbind(1)
        keys_values = torch.stack([_rotate_halves(keys, for_keys), values], 1)
        return _rotate_halves(queries, for_queries), keys_values


@torch.library.custom_op("forerun::rotary_cos_sin", mutates_args=())
def _cos_sin(positions: Tensor, theta: float, head_size: int) -> Tensor:
    """Return [2, tokens, 1, 2, head size / 2]: the cosines, and the sines with the sign of each
    half. As an operator this is opaque to Inductor, which would repeat it for every head."""
    angles = positions[:, None, None] * frequencies(theta, head_size, positions.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, cos], 2), torch.stack([-sin, sin], 2)])


@_cos_sin.register_fake
def _cos_sin_shape(positions: Tensor, theta: float, head_size: int) -> Tensor:
    return positions.new_empty((2, positions.shape[0], 1, 2, head_size // 2), dtype=torch.float32)


def _rotate_halves(values: Tensor, table: Tensor) -> Tensor:
    halves, (cos, sin) = values.unflatten(-1, (2, -1)), table.unbind()
    rotated: Tensor = halves * cos + halves.flip(-2) * sin
    return rotated.flatten(-2).to(values.dtype)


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
