import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiles import cpu_profile, links
from profiles import printed_by_nccl_tests as printed

from forerun import ProfileSettings, UserError, profile
from forerun.planning import hardware
from forerun.planning.nccl_tests import parse_tests, read_tests
from forerun.planning.profile import from_json, read_profile, to_json, write_profile
from forerun.settings.planning import Duration

PATH = Path("out.txt")
CONTENT = json.loads(json.dumps(to_json(cpu_profile(between=links(1e9)))))
ROWS = [(0, 9.5), (1024, 20.5), (1 << 20, 60.0), (1 << 30, 8000.0)]


@given(
    st.dictionaries(
        st.integers(64, 1 << 30).map(lambda n: 64 * n), st.integers(1, 10**7), min_size=1
    ),
    st.sampled_from([(2, 1), (8, 1), (16, 2)]),
    st.sampled_from(
        [("all_reduce", "sum"), ("all_gather", "none"), ("all_gather", ""), ("alltoall", "none")]
    ),
    st.sampled_from(["-1", ""]),
)
def test_a_table_is_read_as_it_was_printed(rows, cluster, kind, root):
    (test,) = parse_tests(printed(rows.items(), *cluster, *kind, root), PATH)
    assert (test.ranks, test.nodes, test.kind.replace("_", "")) == (
        *cluster,
        kind[0].replace("_", ""),
    )
    parts = cluster[0] if kind[0] == "all_gather" else 1
    expected = [(size // parts, pytest.approx(us / 1e6)) for size, us in sorted(rows.items())]
    assert [point[:2] for point in test.points()] == expected


@given(st.data())
def test_a_damaged_table_is_read_or_refused(data):
    text = printed(ROWS)
    first = data.draw(st.integers(0, len(text)))
    text = (
        text[:first]
        + data.draw(st.text(max_size=4))
        + text[first + data.draw(st.integers(0, 60)) :]
    )
    try:
        tests = parse_tests(text, PATH)
        assert all(point.seconds > 0 for test in tests for point in test.points())
    except UserError as error:
        assert error.path == PATH


def test_a_launchers_prefixes_and_colours_are_ignored():
    text = "".join(f"[1,0]<stdout>:\x1b[32m{line}\x1b[0m\n" for line in printed(ROWS).split("\n"))
    assert parse_tests(text, PATH) == parse_tests(printed(ROWS), PATH)


def test_older_output_and_tables_tell_their_kind_and_ranks(tmp_path):
    assert parse_tests(printed(ROWS, program=None), PATH)[0].kind == "all_reduce"
    gathered = printed(ROWS, program="all_gather", redop="none").partition("\n")[2]
    assert parse_tests(gathered, PATH)[0].kind == "all_gather"
    assert parse_tests(gathered, Path("alltoall.log"))[0].kind == "all_to_all"
    path = tmp_path / "table.csv"
    table = "size(B),count,type,time(ns),busbw(GB/s)\r\n\r\n6000000,1500000,float,100000,100.0\r\n"
    path.write_text(table, "utf-16")
    (test,) = read_tests(path)
    assert (test.kind, test.ranks, test.points()[0][:2]) == (
        "all_reduce",
        6,
        (6e6, pytest.approx(1e-4)),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nothing of the kind", "out.txt: has no table of nccl-tests"),
        (printed(ROWS, program="broadcast"), "is of broadcast_perf; use one of all_reduce"),
        (printed(ROWS, ranks=1), "must list two or more ranks"),
        (printed(ROWS).replace("60.0", "nan"), "out.txt:12: this row is cut short, or its cells"),
        (printed(ROWS).replace(" 1048576 ", " 1,048,576 "), "out.txt:12: this row"),
        (printed(ROWS).partition(" 8000")[0], "out.txt:13: this row is cut short"),
    ],
)
def test_what_cannot_be_used_is_named(text, message):
    with pytest.raises(UserError, match=message):
        [test.ranks for test in parse_tests(text, PATH)]


def test_a_profile_is_made_of_several_tests_and_never_overwritten(tmp_path):
    (log := tmp_path / "log").write_text(
        printed(ROWS, 4) + printed(ROWS, 8, 2) + printed(ROWS, 8, 2, "reduce_scatter")
    )
    settings = ProfileSettings(nccl_tests=[log], output=tmp_path / "p.json")
    profile(settings)
    found = read_profile(settings.output)
    assert (found.device.name, found.nodes, found.ranks_per_node) == ("A100 40 GB", 2, 4)
    assert (found.within.ranks, list(found.between.curves)) == (4, ["all_reduce", "reduce_scatter"])
    with pytest.raises(UserError, match="exists; add --overwrite"):
        profile(settings)


def test_a_profile_is_read_as_it_was_written(tmp_path):
    for each in (cpu_profile(within=links(1e9)), *map(hardware.described, hardware.GPUS)):
        write_profile(tmp_path / "p.json", each)
        written = json.loads((tmp_path / "p.json").read_text())
        assert json.loads(json.dumps(to_json(read_profile(tmp_path / "p.json")))) == written


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "has format version 2, and this forerun reads up to 1"),
        ({"format_version": None}, "is not a profile"),
        ({"nodes": "many"}, "is damaged: nodes: expected a whole number"),
        ({"device": {"kind": "cpu"}}, "is damaged: device.name is missing"),
    ],
)
def test_another_kind_of_profile_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        from_json(CONTENT | change, PATH)


@given(st.data())
def test_any_one_wrong_value_is_refused(data):
    content = inner = json.loads(json.dumps(CONTENT))
    while True:
        key = data.draw(
            st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner)))
        )
        if not isinstance(inner[key], dict | list) or data.draw(st.integers(0, 4)) == 0:
            break
        inner = inner[key]
    inner[key] = data.draw(st.sampled_from([[[]], {"a": {}}]))
    with pytest.raises(UserError, match="forerun profile"):
        from_json(content, PATH)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_durations(hours, minutes, seconds):
    total = 3600 * hours + 60 * minutes + seconds
    texts = (
        f"{hours}:{minutes:02}:{seconds:02}",
        total,
        f"{total}s",
        f"{total / 60}m",
        f"{total / 3600} H",
    )
    assert [Duration.from_value(text) for text in texts] == [pytest.approx(total)] * 5
    for wrong in (f"{hours}:{minutes:02}", f"-{total}", f"{total} weeks", "inf"):
        with pytest.raises(ValueError, match="such as 90m"):
            Duration.from_value(wrong)


@given(st.lists(st.integers(1, 4000), min_size=2, max_size=2))
def test_a_faster_network_is_never_slower(gigabits):
    slow, fast = (hardware.network_links(f"{each}Gbit/s") for each in sorted(gigabits))
    assert fast.curves["all_reduce"][-1].seconds <= slow.curves["all_reduce"][-1].seconds


def test_a_whole_suites_log_gives_the_tables_that_are_of_use():
    interrupted = printed(ROWS).replace("60.0", "node-0:900:900 [0] NCCL INFO comm\n")
    (test,) = parse_tests(printed(ROWS, program="broadcast") + interrupted, PATH)
    assert (test.kind, sorted(test.seconds)) == ("all_reduce", [1024, 1 << 30])


def test_only_the_gpus_that_have_a_sheet_are_recognised():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA RTX A1000", "NVIDIA H100 PCIe", "Tesla V100-SXM2-32GB"
    assert list(map(hardware.gpu_named, names)) == ["h100", None, None, None]
