"""What a user should know of a config before it is used."""

import logging

from forerun.data.curriculum.schedules import rate_factor
from forerun.settings.data_efficiency import BATCHING_PATH, DynamicBatching

logger = logging.getLogger(__name__)

_LARGE_RATE_FACTOR = 4


def tell_of_rate_factors(config: DynamicBatching, fewest: int, most: int, packs: int) -> None:
    """For steps of so many packs, with from `fewest` to `most` examples."""
    low, high = (rate_factor(config, examples, packs) for examples in (fewest, most))
    logger.info(
        "Dynamic batches: %d packs of up to %d tokens a step, with %s examples a pack; "
        "the learning rate is multiplied by %s.",
        *(packs, config.max_tokens, _span(fewest / packs, most / packs), _span(low, high)),
    )
    if high >= _LARGE_RATE_FACTOR:
        logger.warning(
            "%s.lr_scaling_method is %s, which multiplies the learning rate by up to %.3g; "
            'unless the rate was tuned for that, say "none"',
            *(BATCHING_PATH, config.lr_scaling_method, high),
        )


def warn_of_left_out(config: DynamicBatching, too_long: int, in_small_packs: int, of: str) -> None:
    causes = {
        f"longer than max_tokens, {config.max_tokens}": too_long,
        f"in packs under min_batch_size, {config.min_batch_size}": in_small_packs,
    }
    if too_long or in_small_packs:
        logger.warning(
            "dynamic batching leaves out %s of %s: %s",
            *(f"{too_long + in_small_packs:,}", of),
            "; ".join(f"{count:,} {cause}" for cause, count in causes.items() if count),
        )


def _span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{each:.3g}" for each in (low, high)))
