"""A learning rate that follows the tokens processed by all layers (arXiv 2211.11586), so that
cheap steps use up less of the schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from forerun.data.curriculum.forecast import Forecast
from forerun.settings.data_efficiency import LayerTokenSchedule


@dataclass(frozen=True)
class LayerTokenRate:
    config: LayerTokenSchedule
    forecast: Forecast
    decay: Callable[[float], float]
    """From the progress after the warm-up to the share of the peak rate."""

    def share(self, layer_tokens: float, step: int, warmup_steps: int, total_steps: int) -> float:
        """Of the peak rate. `layer_tokens` are those up to and including `step`."""
        warmup, total = self.config.warmup_layer_tokens, self.config.total_layer_tokens
        if warmup is None:
            warmup = self.forecast.total(warmup_steps).undropped_layer_tokens
        if layer_tokens < warmup:
            if self.config.warmup_type == "log":
                return math.log1p(layer_tokens) / math.log1p(warmup)
            return layer_tokens / warmup
        if total is None:  # only the rest is forecast, so an error in it shrinks to nothing
            done, in_all = (self.forecast.total(each).layer_tokens for each in (step, total_steps))
            total = layer_tokens + in_all - done
        return self.decay(
            min((layer_tokens - warmup) / (total - warmup), 1) if total > warmup else 1
        )
