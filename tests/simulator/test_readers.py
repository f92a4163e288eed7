import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulator.strategies import as_rows, models

from forerun.files.errors import UserError
from forerun.simulator import (
    Algorithm,
    Dimension,
    Parallelism,
    read_busbw,
    read_model,
    read_network,
    read_system,
)
from forerun.simulator.readers.cluster_files import parse_busbw, parse_network, parse_system
from forerun.simulator.readers.workload_file import parse_model
from forerun.simulator.schedules import SCHEDULES
from forerun.simulator.units import Amount, parse_bandwidth, parse_latency

EXAMPLES = Path(__file__).parents[2] / "examples/simulator"
FILE = Path("f")
GIB = 2**30 / 1e9
ROW = "x -1 1 NONE 0 2 NONE 0 3 ALLREDUCE 64 1"
READERS = {
    "network.yml": parse_network,
    "system.json": parse_system,
    "dlrm.txt": parse_model,
    "moe.txt": parse_model,
    "network.json": parse_network,
    "system.txt": parse_system,
    "busbw.yaml": parse_busbw,
}
any_model = st.sampled_from(list(SCHEDULES)).flatmap(models)


@given(
    any_model,
    st.sampled_from([" ", "\t", " \t\t", ",", ";"]),
    st.sampled_from(["\n", "\r\n", "\t\t\r\n\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "Model of my second try\n\n", "# a comment\n"]),
)
def test_a_workload_reads_the_same_however_it_was_saved(tmp_path, model, gap, end, encoding, title):
    text = title + "".join(gap.join(row) + end for row in as_rows(model))
    (tmp_path / "w").write_bytes(text.encode(encoding))
    assert read_model(tmp_path / "w") == model


@given(any_model, st.sampled_from([" ", "\n"]))
def test_line_breaks_do_not_matter_to_a_whole_file(model, gap):
    header, count, *rows = map(" ".join, as_rows(model))
    body = " ".join(rows).replace(" ", gap)
    assert parse_model(f"{header}{gap}{count}\n{body}", FILE) == model


def test_simai_is_recognised_by_its_keys():
    assert read_model(EXAMPLES / "moe.txt").simai == Parallelism(8, 2, 1, 4, 33554432, 256)
    assert read_model(EXAMPLES / "dlrm.txt").simai is None
    dlrm = parse_model(f"hybrid_dlrm DLRM_LAST_BOTTOM_LAYER: 0 pp_comm 7\n2\n{ROW}\n{ROW}", FILE)
    assert (dlrm.policy, dlrm.simai) == ("HYBRID_DLRM", Parallelism(pipeline_bytes=7))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "f: is empty"),
        ("DATA", "f:1: ends before the number of layers"),
        (f"DATA\n3\n{ROW}\n{ROW}", "f:2: says 3 layers, but 2 follow"),
        (f"DATA\n1\n{ROW}\n{ROW}", "f:2: says 1 layers, but 2 follow"),
        ("DATA\n0", "f:2: the number of layers must be at least 1"),
        (f"DATA\n99999999999\n{ROW}", "f:2: the number of layers must be at most 1,000,000"),
        (f"DATA\n2\n\n{ROW[:-2]}\n{ROW}", "f:4: a row has 12 fields, but this one has 11"),
        (f"DATA\n1\n{ROW.replace('UCE', 'UC')}", "f:3: unknown wg .*did you mean ALLREDUCE"),
        (f"DATA\n1\n{ROW.replace('UCE', 'UCE_EP')}", "f:3: unknown wg collective"),
        (f"DATA\n1\n{ROW.replace('64', '-64')}", "f:3: the wg size is negative"),
        (f"DATA\n1\n{ROW.replace('64', '6.4')}", "f:3: the wg size must be a whole number"),
        (f"DATTA\n1\n{ROW}", "f:1: unknown policy 'DATTA'; did you mean DATA"),
        (f"HYBRID_DLRM\n1\n{ROW}", "f:1: .*index of the last bottom layer"),
        (f"HYBRID_DLRM 1\n2\n{ROW}\n{ROW}", "f:1: .*leaves no top layer"),
        (f"HYBRID_TRANSFORMER\n1\n{ROW}", "f:1: .*model_parallel_NPU_group"),
        (f"DATA ep: 0\n1\n{ROW}", "f:1: ep must be at least 1"),
        (f"HYBRID_CUSTOMIZED\n1\n{ROW}", "f:3: a row has 13 fields"),
        (
            "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 2 checkpoints: 1 1 "
            f"checkpoint_initiates: 1 1\n2\n{ROW}\n{ROW}",
            "f:1: layer 1 starts a recomputation, but has no checkpoint below",
        ),
        ('{"topology-name": 1}', "f:1: is not a workload"),
    ],
)
def test_a_malformed_workload_gets_its_line_and_cause(text, message):
    with pytest.raises(UserError, match=f"^{message}"):
        parse_model(text, FILE)


@pytest.mark.parametrize("given_as", ["trace.0.et", "trace", "renamed.txt", "trace.json", "."])
def test_a_chakra_trace_is_refused_by_name(tmp_path, given_as):
    for name in ("trace.0.et", "renamed.txt"):
        (tmp_path / name).write_bytes(b"\x07\x0a\x051.0.0\x04\x08\x01\x18\x07")
    (tmp_path / "trace.json").write_text('{"schema": "1.0.2-chakra.0.0.4", "nodes": []}')
    with pytest.raises(UserError, match="is a Chakra execution trace"):
        read_model(tmp_path / given_as)


def test_real_astra_sim_2_files_are_told_from_the_first_versions(test_data):
    folder = test_data / "simulator/chakra"
    with pytest.raises(UserError, match="ASTRA-sim 2"):
        read_model(folder / "all_to_all.3.et")
    ring = Dimension("Ring", 4, 50 * 2**30 / 1e9, 500, version=2)
    assert read_network(folder / "Ring_4npus.yml").dimensions == [ring]
    system = read_system(folder / "Ring_4chunks.json")
    assert (system.version, system.chunks, system.memory_bytes_per_ns) == (2, 4, 1600)
    assert system.roofline_flops_per_ns is None


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("network.yml", "[ 8, 2 ]", "[ 8 ]", "f:3: npus_count has 1 entries, and topology 2"),
        ("network.yml", "25.0", "0", "f:4: bandwidth must be above 0"),
        ("network.yml", "latency", "latancy", "f:5: unknown key 'latancy'; did you mean latency"),
        ("network.yml", "latency", "#", "f: has no latency"),
        ("system.json", '"ring"', '"rung"', "f:4: unknown algorithm"),
        ("system.json", '"local-mem-bw"', '"peak-perf"', "f: has no local-mem-bw"),
        ("system.json", 'all-implementation"', 'all-implementation-custom"', "f:5: .* custom"),
        ("system.json", "2000", '2000, "roofline-enabled": 1', "f: has no peak-perf"),
    ],
)
def test_a_malformed_file_of_astra_sim_2_gets_its_line_and_cause(name, old, new, message):
    with pytest.raises(UserError, match=f"^{message}"):
        READERS[name]((EXAMPLES / name).read_text().replace(old, new), FILE)


def test_the_example_network_system_and_table():
    outer = read_network(EXAMPLES / "network.json").dimensions[1]
    assert outer == Dimension("Switch", 8, 5 * 2**30 / 1e9, 1000, 1, 250, 200, 400, 900, 0)
    system = read_system(EXAMPLES / "system.txt")
    assert (system.priority, system.chunks, system.endpoint_ns) == ("LIFO", 2, 20)
    assert system.algorithms["all_to_all"] == [Algorithm("direct", window=1)] * 2
    table = read_busbw(EXAMPLES / "busbw.yaml").bytes_per_ns
    assert (len(table), table["EP", "alltoall"]) == (13, pytest.approx(35 * GIB))


@given(st.floats(0.001, 10**6), st.sampled_from(["title\n", ""]), st.sampled_from([",", ""]))
def test_a_bus_bandwidth_with_or_without_title_and_comma(value, title, comma):
    text = f"{title}dp:\n  # measured\n  allreduce{comma}: {value!r}  # twice\n  alltoall: null"
    assert parse_busbw(text, FILE).bytes_per_ns == {("DP", "allreduce"): pytest.approx(value * GIB)}


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("network.json", "[8, 8]", "[8]", "f:6: units-count has 1 entries, but .* is 2"),
        ("network.json", "[8, 8]", "[8, 2.5]", "f:6: units-count takes whole numbers"),
        ("network.json", "[23, 5]", "[23, 0]", "f:8: link-bandwidth must be above 0"),
        ("network.json", "[23, 5]", "[23, NaN]", "f:8: link-bandwidth must be above 0"),
        ("network.json", "[0, 250]", "[0, -1]", "f:10: nic-latency must be 0 or more"),
        ("network.json", '"Switch"]', '"Swich"]', "f:4: unknown topology .*mean Switch"),
        ("network.json", "link-latency", "link-latncy", 'f: has no "link-latency".*link-latncy'),
        ("network.json", "[6, 1],", "[6, 1]", "f:8: is not valid JSON"),
        ("system.txt", "LIFO", "SJF", "f:1: unknown scheduling-policy"),
        ("system.txt", "splits: 2", "splits: 0", "f:2: .*at least 1"),
        ("system.txt", "endpoint-delay: 20", "endpoint-dely: 2", "f:4: .*mean endpoint-delay"),
        ("system.txt", "endpoint-delay: 20", "model-shared-bus: 1", "f:4: .*is not simulated"),
        ("system.txt", "endpoint-delay: 20", "scheduling-policy: FIFO", "f:4: .*on line 1"),
        ("system.txt", "direct1_direct1", "ring2_ring", "f:9: only direct takes a window"),
        ("system.txt", "direct1_direct1", "ring_oneRing", "f:9: .*stand alone"),
        ("system.txt", "scheduling-policy: LIFO", "", "f: has no scheduling-policy"),
        ("busbw.yaml", "220", "-3", "f:3: a bandwidth is a number"),
        ("busbw.yaml", "220", "22,5", "f:3: a bandwidth is a number"),
        ("busbw.yaml", "DP:", "", "f:8: TP allreduce was already given on line 3"),
        ("busbw.yaml", "busbw:", "bw:", "f:18: unknown PP entry"),
    ],
)
def test_a_malformed_cluster_file_gets_its_line_and_cause(name, old, new, message):
    with pytest.raises(UserError, match=f"^{message}"):
        READERS[name]((EXAMPLES / name).read_text().replace(old, new), FILE)


@pytest.mark.parametrize("name", READERS)
@given(st.data())
def test_a_damaged_file_is_read_or_refused_by_name(name, data):
    text = (EXAMPLES / name).read_text()
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.sampled_from([0, 1, 3, 20, len(text)]))
    junk = data.draw(st.text('0-9e.:,_"[]{}\n ²x', max_size=4) | st.just("9" * 5000))
    try:
        assert READERS[name](text[:start] + junk + text[end:], FILE)
    except UserError as error:
        assert error.path == FILE and len(error.cause) < 500


@given(st.data(), st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists))
def test_any_json_value_in_a_network_is_read_or_refused(data, value):
    content = json.loads((EXAMPLES / "network.json").read_text())
    content[data.draw(st.sampled_from(sorted(content)))] = data.draw(
        st.sampled_from([value, [value, value]])
    )
    with contextlib.suppress(UserError):
        assert parse_network(json.dumps(content), FILE).ranks >= 1


@pytest.mark.parametrize(
    ("parse", "text", "amount"),
    [
        (parse_bandwidth, "25GB/s", Amount(25)),
        (parse_bandwidth, "25 GBps", Amount(25)),
        (parse_bandwidth, "1GiB/s", Amount(GIB)),
        (parse_bandwidth, "200Gbit/s", Amount(25)),
        (parse_bandwidth, "200Gb/s", Amount(25)),
        (parse_bandwidth, "800mbps", Amount(0.1)),
        (parse_bandwidth, "0.5x", Amount(0.5, relative=True)),
        (parse_latency, "1.5us", Amount(1500)),
        (parse_latency, "2e-3 ms", Amount(2000)),
        (parse_latency, "0", Amount(0)),
    ],
)
def test_units(parse, text, amount):
    assert parse(text) == amount


@pytest.mark.parametrize("text", ["25", "25gb/s", "0GB/s", "-1GB/s", "1e999GB/s", "fast", "5us"])
def test_an_unclear_bandwidth_is_refused(text):
    with pytest.raises(UserError, match=text):
        parse_bandwidth(text)
