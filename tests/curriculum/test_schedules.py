import math

import numpy as np
import pytest
from ds_configs import config, dropping, metric
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.data.curriculum.schedules import LayerTokenDecay, Ramp, Schedules
from forerun.data.curriculum.step_plan import Forecast, TokenCounts, sampled_steps
from forerun.settings.data_efficiency import LayerTokenSchedule
from forerun.settings.deepspeed import read_deepspeed_config


def schedules(functions=None, **efficiency):
    return Schedules(
        read_deepspeed_config(config(**efficiency)).efficiency, functions or {}, 64, shortest=3
    )


@given(
    low=st.integers(1, 300),
    span=st.integers(0, 300),
    steps=st.integers(1, 40),
    multiple=st.integers(1, 32),
    root=st.sampled_from([0.001, 0.5, 1, 2, 3]),
)
def test_a_ramp_rises_by_multiples_within_its_limits(low, span, steps, multiple, root):
    ramp = Ramp(low, low + span, steps, multiple, root)
    values = [ramp(step) for step in (*range(2 * steps), 10**15)]
    assert values == sorted(values) and values[0] >= low and values[-1] == low + span
    assert all(value % multiple == 0 or value == low + span for value in values)


def test_a_custom_schedule_is_the_users_function():
    metrics = {"voc": metric(1, 99, schedule_type="custom")}
    assert schedules({"voc": lambda step: step**2}, metrics=metrics).at(7).difficulties == {
        "voc": 49
    }
    with pytest.raises(
        UserError, match=r"voc\.schedule_type: custom needs .* --schedule_functions"
    ):
        schedules(metrics=metrics)
    with pytest.raises(UserError, match="schedule of voc gives no number at step 2"):
        schedules({"voc": lambda step: None}, metrics=metrics).at(2)


def test_kept_tokens_are_a_share_of_the_curriculums_length():
    metrics = {"seqlen_truncate": metric(8, 48, 5, selects=False)}
    both = schedules(metrics=metrics, ltd=dropping(16, 16))
    assert not both.at(1).drops
    assert both.at(3).kept_counts(np.array([32, 9, 1])).tolist() == [16, 5, 1]
    assert both.at(3).work(np.array([64, 9]), 2) == TokenCounts(2, 41, 41 + 21, 82, 146)


def test_a_length_with_no_room_for_text_is_refused():
    with pytest.raises(UserError, match=r"seqlen_reshape\.min_difficulty: step 1 would cut"):
        schedules(metrics={"seqlen_reshape": metric(2, 3, selects=False)}).at(1)


def test_a_forecast_is_exact_at_first_and_close_later():
    forecast = Forecast(TokenCounts(*[math.sqrt(step)] * 5) for step in sampled_steps())
    exact = np.sqrt(np.arange(200_001)).cumsum()
    assert forecast.total(999).tokens == pytest.approx(exact[999], rel=1e-12)
    assert forecast.total(200_000).tokens == pytest.approx(exact[-1], rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "step", "share"),
    [
        ({"warmup_layer_tokens": 200}, 1, 0.25),
        ({"warmup_layer_tokens": 200, "warmup_type": "log"}, 1, math.log(51) / math.log(201)),
        ({"warmup_layer_tokens": 200, "total_layer_tokens": 600}, 6, 0.75),
        ({"warmup_layer_tokens": 200, "total_layer_tokens": 600}, 13, 0),
        ({}, 5, 0.5),  # five steps without dropping take ten with it
        ({}, 15, 0.5),
        ({}, 20, 0),
    ],
)
def test_the_rate_follows_layer_tokens(keys, step, share):
    forecast = Forecast(TokenCounts(1, 25, 50, 100, 100) for _ in sampled_steps())
    rate = LayerTokenDecay(LayerTokenSchedule(**keys), forecast, lambda progress: 1 - progress)
    assert rate.share(50 * step, step, warmup_steps=5, total_steps=20) == pytest.approx(share)
