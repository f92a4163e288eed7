"""Dropout that is fast on a CPU."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 15


def drops_cheaply(values: Tensor, rate: float) -> bool:
    return rate * _LEVELS >= 1 and values.is_cpu and not torch.compiler.is_compiling()


def dropout(values: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Drop some of `values`, and add the result to `residual` if that is given."""
    if drops_cheaply(values, rate):
        (factors,) = dropout_factors([values.shape], rate, values.dtype)
        return values * factors if residual is None else torch.addcmul(residual, values, factors)
    values = F.dropout(values, rate)
    return values if residual is None else residual + values


def dropout_factors(
    shapes: Sequence[Sequence[int]], rate: float, dtype: torch.dtype
) -> list[Tensor]:
    """Return the factors for a tensor of each shape, the same as if they were drawn in turn.

    On a CPU torch draws one number for each value, on one thread, which is a tenth of a step.
    Cutting each 64-bit draw into four is five times as fast, at a rate exact to 1 in 32,768.
    """
    dropped, sizes = min(round(rate * _LEVELS), _LEVELS - 1), list(map(math.prod, shapes))
    draws = [-(-size // 4) for size in sizes]
    bits = torch.empty(sum(draws), dtype=torch.int64).random_().view(torch.int16)
    # 0 for the dropped levels and 1 for the rest; integer arithmetic is faster than comparing.
    keep = bits.bitwise_and_(_LEVELS - 1).sub_(dropped - 1).clamp_(0, 1)
    parts = keep.to(dtype).mul_(_LEVELS / (_LEVELS - dropped)).split([4 * each for each in draws])
    return [part[:size].view(shape) for part, size, shape in zip(parts, sizes, shapes, strict=True)]
