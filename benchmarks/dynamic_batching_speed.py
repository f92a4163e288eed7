"""Dynamic batching against DeepSpeed's `batch_by_seqlens`, and its growth to ten million examples.

Both sort an epoch by length, pack it and group the packs into steps. forerun's time includes
making every step as training gets it: its examples, their lengths, its cursor and its rate.
"""

import argparse
import math
import statistics
import sys
from functools import partial
from itertools import pairwise

import numpy as np
from deepspeed.runtime.data_pipeline.data_sampling.variable_batch_size_and_lr import (
    batch_by_seqlens,
)
from measuring import judge, machine, print_rates, rates

from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.curriculum_sampler import DynamicBatchSampler
from forerun.data.batching.packing import PackRules
from forerun.data.batching.sampling import Cursor
from forerun.data.curriculum.difficulty import Ranking
from forerun.data.curriculum.schedules import Schedules
from forerun.settings.deepspeed import read_deepspeed_config

LONGEST, MAX_TOKENS, PACKS = 512, 4096, 8
BATCHING = {"enabled": True, "max_tokens": MAX_TOKENS, "sequence_picking_order": "seqlen"}
CONFIG = {"data_efficiency": {"data_sampling": {"dynamic_batching": BATCHING}}}
EFFICIENCY = read_deepspeed_config(CONFIG).efficiency


def forerun_steps(lengths):
    sampler = DynamicBatchSampler(
        efficiency=EFFICIENCY,
        by_length=Ranking.by(lengths),
        rules=PackRules(MAX_TOKENS),
        packs_per_step=PACKS,
        special_tokens=2,
    )
    for step in BatchScheduler(Schedules(EFFICIENCY, {}, LONGEST), sampler, 2).steps(Cursor()):
        yield step
        if step.cursor.epoch:
            return


def forerun_epoch(lengths):
    return sum(len(step.lengths) for step in forerun_steps(lengths))


def peer_packs(lengths):
    options = {"sequence_picking_order": "seqlen", "effective_batch_size": PACKS}
    return [ids for _, ids in batch_by_seqlens(lengths, MAX_TOKENS, **options)[0]]


def peer_epoch(lengths):
    peer_packs(lengths)
    return len(lengths)


def random_lengths(count):
    return np.random.default_rng(0).integers(8, LONGEST + 1, count)


def have_the_same_packs(lengths):
    """DeepSpeed's are a prefix of forerun's, since it loses an epoch's last examples."""
    ours = [
        step.numbers[first:last].tolist()
        for step in forerun_steps(lengths)
        for first, last in pairwise(step.pack_offsets)
    ]
    theirs = peer_packs(lengths.tolist())[:-1]
    return bool(theirs) and ours[: len(theirs)] == theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(machine())
    if not have_the_same_packs(random_lengths(1000)):
        sys.exit("the two do not make the same packs")

    lengths = random_lengths(4000)
    contenders = {
        "forerun": partial(forerun_epoch, lengths),
        "DeepSpeed": partial(peer_epoch, lengths.tolist()),  # faster than on an array
    }
    measured = rates(contenders, rounds)
    print_rates(measured, "examples/s")
    met = judge("at 4,000 examples, times DeepSpeed", *measured.values(), at_least=100)

    counts = [10**power for power in range(4, 8)]
    measured = rates({n: partial(forerun_epoch, random_lengths(n)) for n in counts}, rounds)
    for count, values in measured.items():
        print(f"  {count:12,} examples: {count / statistics.median(values):8.3f} s")
    first, last = (
        [1 / (rate * math.log(count)) for rate in measured[count]]
        for count in (counts[0], counts[-1])
    )
    met &= judge("time over n log n, ten million against ten thousand", last, first, at_most=1.25)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
