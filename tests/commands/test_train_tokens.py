"""`--train_tokens` ends a run with the step that reaches it."""

from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiles import cpu_profile
from samples import read_lines, train

import forerun
from forerun import TrainSettings, UserError
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.planning.profile import write_profile


def parsed(value):
    return TrainSettings(data_dir=".", output_dir=".", train_tokens=value).train_tokens


@pytest.mark.parametrize(
    ("text", "count"),
    [("100B", 10**11), ("1.5e9", 15 * 10**8), ("300M", 3 * 10**8), ("2.3 t", 23 * 10**11), (7, 7)],
)
def test_counts_are_read_as_people_write_them(text, count):
    assert parsed(text) == count and type(parsed(text)) is int


@given(st.integers(1, 999_999), st.sampled_from("kKmMbBtT"))
def test_a_suffix_is_exact(thousandths, suffix):
    text = f"{thousandths // 1000}.{thousandths % 1000:03}{suffix}"
    assert parsed(text) == thousandths * 1000 ** "kmbt".index(suffix.lower())


@pytest.mark.parametrize("text", ["1GB", "B", "-1M", "0k", "0.0001k", "1,5B", "1e99"])
def test_other_text_is_refused(text):
    with pytest.raises(UserError, match="--train_tokens"):
        parsed(text)


@pytest.mark.parametrize(
    "flags",
    [{}, {"global_batch_size": None, "train_batch_size": 5, "sentence_order_prediction": True}],
)
def test_a_run_and_its_branch_end_with_the_step_that_reaches_the_limit(job, tmp_path, flags):
    def last_steps(folder):
        return read_lines(folder / "metrics.jsonl")[-2:]

    train(job | flags, num_train_steps=None, train_tokens="2k", print_steps=1)
    before, last = last_steps(job["output_dir"])
    assert before["tokens"] < 2000 <= last["tokens"]
    assert last["learning_rate"] < before["learning_rate"]

    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "longer", "print_steps": 1}
    with pytest.raises(UserError, match="at its end"):
        train(branch, train_tokens="1k")
    train(branch, train_tokens="3k")
    before, last = last_steps(tmp_path / "longer")
    assert before["tokens"] < 3000 <= last["tokens"]


def test_an_earlier_limit_wins(job):
    assert train(job, train_tokens="1M", num_train_steps=2)["step"] == 2


def test_a_long_run_is_estimated_within_a_percent(job, monkeypatch):
    count_steps, totals = BatchScheduler.steps_for_tokens, []

    def spy(scheduler, cursor, tokens):
        steps = count_steps(scheduler, cursor, tokens)
        totals.append(sum(step.work.tokens for step in islice(scheduler.steps(cursor), steps)))
        return steps

    monkeypatch.setattr(BatchScheduler, "steps_for_tokens", spy)
    train(job, num_train_steps=None, train_tokens="1M", stop_after_step=1)
    assert totals == [pytest.approx(1e6, rel=0.01)]


def test_a_plan_has_the_steps_of_the_run(job, tmp_path):
    job |= {"num_train_steps": None, "train_tokens": "3k"}
    write_profile(profile := tmp_path / "profile.json", cpu_profile())
    plan = forerun.plan(forerun.TrainPlanSettings(**job, profile=profile, nodes=1))[0]
    assert plan.steps == train(job)["step"] and "--train_tokens 3000" in plan.command
