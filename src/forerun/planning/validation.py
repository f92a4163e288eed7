"""The real runs that plans for `train` and `dlrm` were compared with, and the range that they give.

docs/planning-results.md has the runs, and `benchmarks/plan_accuracy.py` repeats them.
"""

from collections.abc import Sequence

from forerun.planning.device_costs import DeviceCosts
from forerun.planning.plans import Accuracy
from forerun.planning.profile import STEADY_DRIFT

ON_MEASURED_CPUS = Accuracy(
    0.17,
    "nine in ten of 24 runs on two virtual cores (a profile from a slow minute was up to 62% off)",
)
DLRM_ACROSS_NODES = Accuracy(
    0.29, "nine in ten runs of three DLRMs at 1 Gbit, nearly all of them slower than planned"
)
_ON_GPUS = Accuracy(0.25, "published GPT runs")
_UNLIKE_SHARE = 0.25  # Nothing measures this. It is about the worst error in the main table.
_MAX_RANKS = 4  # This is twice the most that were checked.


def accuracy_of(costs: DeviceCosts, nearest: Accuracy, untried: Sequence[str]) -> Accuracy:
    """Start from the `nearest` runs on CPUs, and widen their range for what they do not cover.
    `untried` lists what the model or its training has that none of them had."""
    profile, ranks = costs.profile, costs.nodes * costs.ranks_per_node
    device, unlike = profile.device, list(untried)
    if ranks > _MAX_RANKS:
        unlike.append(f"{ranks:,} ranks")
    used = (profile.within, costs.ranks_per_node), (profile.between, costs.nodes)
    if any(links and not links.measured and members > 1 for links, members in used):
        unlike.append("links that were not measured")

    accuracy = nearest
    if device.kind != "cpu":
        reason = "this job is unlike them: no run of forerun's own has been timed on such a device"
        accuracy = _ON_GPUS.widened(_UNLIKE_SHARE, reason)
    elif unlike:
        reason = f"this job is unlike them, with {', '.join(unlike)}"
        accuracy = nearest.widened(_UNLIKE_SHARE, reason)
    if (drift := max((each.drift for each in device.timings), default=0)) > STEADY_DRIFT:
        reason = f"the machine's speed drifted by {drift:.0%} while it was profiled"
        accuracy = accuracy.widened(drift / 2, reason)
    return accuracy
