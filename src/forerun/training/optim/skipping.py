"""Skipping an update on the device, so that the host need not wait to learn whether to."""

import torch
from torch import Tensor


class SkippableOptimizer(torch.optim.Optimizer):
    """As in torch's fused optimizers, a step changes nothing while `found_inf` holds 1."""

    found_inf: Tensor | None = None
    """A float scalar on the device. It stays None where the host decides whether to step."""

    def zero_if_skipped(self, gradients: list[Tensor]) -> None:
        """No factor can cancel a NaN, so such gradients must be overwritten first."""
        if self.found_inf is not None:
            is_skipped = self.found_inf.bool()
            for gradient in gradients:
                gradient.masked_fill_(is_skipped, 0)

    def multiply(self, values: list[Tensor], factor: float, *, if_skipped: float) -> None:
        if self.found_inf is None:
            torch._foreach_mul_(values, factor)
        else:
            torch._foreach_mul_(values, torch.where(self.found_inf.bool(), if_skipped, factor))

    def update_averages(self, averages: list[Tensor], gradients: list[Tensor], beta: float) -> None:
        """The gradients must have gone through `zero_if_skipped`."""
        if self.found_inf is None:
            torch._foreach_lerp_(averages, gradients, 1 - beta)
        else:
            self.multiply(averages, beta, if_skipped=1.0)
            torch._foreach_add_(averages, gradients, alpha=1 - beta)
