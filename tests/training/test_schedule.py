import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.training.optim.lr_scheduler import Trapezoid
from forerun.training.optim.step_budget import Fit, StepBudget, TimeBudget


def test_the_trapezoid():
    schedule = Trapezoid(2.0, StepBudget([Fit(0, 0, 100)]), decay_share=0.5)
    rates = [schedule(step) for step in (0, 3, 4, 50, 75, 99)]
    assert rates == pytest.approx([0.4, 1.6, 2.0, 2.0, 1.0, 0.04])


@given(st.integers(1, 500), st.floats(0.01, 1), st.none() | st.integers(0, 600))
def test_every_step_has_a_rate_that_rises_and_then_falls(total, decay_share, warmup_steps):
    schedule = Trapezoid(1.0, StepBudget([Fit(0, 0, total)]), decay_share, warmup_steps)
    rates = [round(schedule(step), 12) for step in range(total)]
    top = rates.index(max(rates))
    assert min(rates) > 0 and max(rates) <= 1 and schedule(total) == 0
    assert rates[: top + 1] == sorted(rates[: top + 1])
    assert rates[top:] == sorted(rates[top:], reverse=True)


def timed_run(fits, step_seconds, deadline, max_steps=None, closing_steps=0):
    """The rates, the seconds taken and the recorded fits of a run with a made-up clock."""
    recorded = list(fits)

    def record(fits):
        recorded[:] = fits

    budget = TimeBudget(
        fits, record, deadline_seconds=deadline, closing_steps=closing_steps, max_steps=max_steps
    )
    schedule, rates, seconds = Trapezoid(1.0, budget, 0.6), [], 0
    while len(rates) < budget.total(len(rates)):
        rates.append(schedule(len(rates)))
        took = step_seconds(len(rates), seconds)
        seconds += took
        budget.observe(len(rates), took, seconds)
    return rates, seconds, recorded


@given(st.integers(100, 100_000), st.floats(0.3, 3), st.floats(0.1, 0.9), st.integers())
def test_the_rate_has_decayed_when_the_time_is_up_whatever_the_speed_does(
    guess, slowdown, when, seed
):
    rng = random.Random(seed)

    def step_seconds(step, now):
        compiling = 30 * (step == 1)
        return compiling + rng.uniform(0.2, 0.3) * (slowdown if now > when * 600 else 1)

    rates, seconds, fits = timed_run([Fit(0, 0, guess)], step_seconds, 600)
    assert 585 < seconds < 606
    assert max(rates) == 1 and rates[-1] < 0.05
    assert all(a >= b for a, b in pairwise(rates[rates.index(1) :]))
    assert len(fits) < 200


@given(st.floats(0.1, 40), st.floats(30, 300), st.floats(0, 4))
def test_slow_steps_end_by_the_deadline_or_after_the_first(step, deadline, evaluation):
    guess = max(10, round(deadline / step))
    closing = 1 + min(evaluation, deadline / step / 5)
    _, seconds, _ = timed_run([Fit(0, 0, guess)], lambda *_: step, deadline, closing_steps=closing)
    ends_at = seconds + (closing - 1) * step
    assert seconds == step or ends_at <= deadline + max(1, deadline / 100)
    assert ends_at >= deadline - step - 1e-6


def test_a_first_step_that_compiles_does_not_end_the_run():
    _, seconds, _ = timed_run([Fit(0, 0, 900)], lambda step, _: 0.3 if step else 200, 300)
    assert seconds == pytest.approx(300, abs=1)


def test_no_evaluation_starts_that_would_delay_the_last():
    limits = {"deadline_seconds": 60, "closing_steps": 8}
    timed, counted = (TimeBudget([Fit(0, 0, 50)], print, max_steps=n, **limits) for n in (None, 50))
    assert [timed.has_time_to_evaluate(step) for step in (42, 43)] == [True, False]
    assert counted.has_time_to_evaluate(49)


def test_recorded_fits_are_replayed_whatever_the_clock_says_then():
    rates, _, fits = timed_run([Fit(0, 0, 50)], lambda step, now: 0.1 + step % 7 / 50, 60)
    assert timed_run(fits, lambda step, now: 5.0, 60)[::2] == (rates, fits)


def test_a_step_limit_holds_and_time_is_left_for_the_last_evaluation():
    assert len(timed_run([Fit(0, 0, 20)], lambda *_: 0.1, 60, max_steps=77)[0]) == 77
    assert timed_run([Fit(0, 0, 20)], lambda *_: 0.1, 60, closing_steps=50)[1] == pytest.approx(
        55, abs=0.3
    )
