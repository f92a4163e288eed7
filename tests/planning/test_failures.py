import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.planning.failures import best_interval, expected_seconds


def test_the_expected_time_is_the_mean_of_runs_that_fail_at_random():
    draws, interval, checkpoint, restart, mtbf = random.Random(0), 50, 5, 20, 200

    def one_segment():
        spent, needed = 0, interval + checkpoint
        while (failure := draws.expovariate(1 / mtbf)) < needed:
            spent, needed = spent + failure, restart + interval + checkpoint
        return spent + needed

    mean = statistics.mean(one_segment() for _ in range(20_000))
    assert expected_seconds(10 * interval, interval, checkpoint, restart, mtbf) == pytest.approx(
        10 * mean, rel=0.01
    )


@given(st.floats(0.1, 1e3), st.floats(1e3, 1e8), st.sampled_from([0.5, 0.9, 1.1, 2]))
def test_no_other_interval_is_better_than_the_best(checkpoint, mtbf, factor):
    best = best_interval(checkpoint, mtbf)
    least, other = (
        expected_seconds(1e6, each, checkpoint, 60, mtbf) for each in (best, best * factor)
    )
    assert 1e6 < least <= other
