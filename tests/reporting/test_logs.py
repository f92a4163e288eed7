import json

from hypothesis import given
from hypothesis import strategies as st

from forerun.reporting.pages.render import AxisScale, short
from forerun.training.logs import GrowingLog, last_step, parse_line, sample_log


def write_log(path, count, tail=""):
    path.write_text("".join(f'{{"step": {step}}}\n' for step in range(1, count + 1)) + tail)
    return path


@given(st.integers(0, 400), st.integers(5, 50), st.sampled_from(["", '{"step": 99', '{"step": 7}']))
def test_a_sample_is_small_and_has_both_ends(tmp_path, count, most, cut_off):
    log = write_log(tmp_path / "log", count, cut_off)
    lines, is_thinned = sample_log(log, most)
    steps = [line["step"] for line in lines]
    assert last_step(log) == count
    if is_thinned:
        assert (steps[0], steps[-1]) == (1, count) and most // 2 < len(steps) <= most + 2
        assert steps == sorted(set(steps))
    else:
        assert steps == list(range(1, count + 1)) and count <= most


@given(
    st.binary() | st.recursive(st.floats() | st.text(), st.lists).map(json.dumps).map(str.encode)
)
def test_a_damaged_line_is_passed_over(junk):
    assert parse_line(junk + b"\n") is None


def test_a_line_gives_its_finite_numbers():
    line = b'{"step": 3, "loss": null, "a": NaN, "b": true, "c": "1", "d": {"e": 2.5}}\r\n'
    assert parse_line(line) == {"step": 3, "d.e": 2.5}


def test_a_growing_log_gives_each_line_once_it_is_whole(tmp_path):
    log = GrowingLog(tmp_path / "log")
    assert list(log) == []
    write_log(tmp_path / "log", 2, '{"step": ')
    assert list(log) == [{"step": 1}, {"step": 2}]
    write_log(tmp_path / "log", 3)
    assert list(log) == [{"step": 3}]


@given(st.lists(st.floats(-1e100, 1e100), max_size=4), st.booleans())
def test_a_scale_holds_its_values_and_has_a_few_distinct_ticks(values, padded):
    scale = AxisScale.spanning(values, padded=padded)
    assert all(0 <= scale.percent(value) <= 100 for value in values)
    places, labels = zip(*scale.ticks, strict=True)
    assert 2 <= len(set(labels)) == len(labels) <= 7 and 0 <= min(places) < max(places) <= 100


def test_short_numbers():
    values = 0, 0.25, 3e-5, 999, 999.9, 12_345, -2e9
    assert list(map(short, values)) == ["0", "0.25", "3e-5", "999", "1k", "12.3k", "-2G"]
