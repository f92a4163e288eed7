"""How often to save, and how long a run takes, when its nodes fail at random.

The formulas are those of Daly, "A higher order estimate of the optimum checkpoint interval for
restart dumps" (2006). A failure loses the work since the last checkpoint, and may also strike
during a save or a restart.
"""

import math

_LARGEST_EXPONENT = 50.0  # Past this a run never ends, and the exact figure would only overflow.


def best_interval(checkpoint_seconds: float, mtbf_seconds: float) -> float:
    """Return the work between two checkpoints that makes the expected time least."""
    ratio = checkpoint_seconds / (2 * mtbf_seconds)
    if ratio >= 1:
        return mtbf_seconds
    young = math.sqrt(2 * checkpoint_seconds * mtbf_seconds)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - checkpoint_seconds


def expected_seconds(
    work_seconds: float,
    interval_seconds: float,
    checkpoint_seconds: float,
    restart_seconds: float,
    mtbf_seconds: float,
) -> float:
    """Return the mean time to finish the work, with a checkpoint after each interval of it."""
    segment = min((interval_seconds + checkpoint_seconds) / mtbf_seconds, _LARGEST_EXPONENT)
    restart = min(restart_seconds / mtbf_seconds, _LARGEST_EXPONENT)
    return mtbf_seconds * math.exp(restart) * math.expm1(segment) * work_seconds / interval_seconds
