"""Dropout that is fast on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 15


def dropout(values: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Drop some of `values`, and add the result to `residual` if that is given."""
    if rate * _LEVELS >= 1 and values.is_cpu and not torch.compiler.is_compiling():
        factors = _factors(values, rate)
        return values * factors if residual is None else torch.addcmul(residual, values, factors)
    values = F.dropout(values, rate)
    return values if residual is None else residual + values


def _factors(values: Tensor, rate: float) -> Tensor:
    """On a CPU torch draws one number for each value, on one thread, which is a tenth of a step.
    Cutting each 64-bit draw into four is five times as fast, at a rate exact to 1 in 32,768."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_().view(torch.int16)
    # 0 for the dropped levels and 1 for the rest; integer arithmetic is faster than comparing.
    keep = bits[: values.numel()].bitwise_and_(_LEVELS - 1).sub_(dropped - 1).clamp_(0, 1)
    return keep.view(values.shape).to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))
