import gzip
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulator.traces import (
    ALL_GATHER,
    ALL_TO_ALL,
    BROADCAST,
    collective,
    compute,
    node,
    receive,
    send,
    trace,
)

import forerun
from forerun.files.errors import UserError
from forerun.simulator import (
    Collective,
    Compute,
    Group,
    Issue,
    RankClass,
    Receive,
    Send,
    Wait,
    Workload,
)
from forerun.simulator.chakra import reader
from forerun.simulator.chakra.writer import write_chakra

EXAMPLES = Path(__file__).parents[2] / "examples/simulator"
# A message takes 1,000 ns and one more for each byte, and a collective's step 10 ns on top.
LINK = {"bandwidth": "1GB/s", "latency": "1us"}


def ring_ns(size, ranks):
    return 10 + 2 * (ranks - 1) * (1010 + size // ranks)


def simulate(workload, **flags):
    return forerun.simulate(forerun.SimulateSettings(workload=workload, **flags))


def write(folder, *ranks):
    for rank, nodes in enumerate(ranks):
        content = nodes if isinstance(nodes, bytes) else trace(*nodes)
        (folder / f"t.{rank}.et").write_bytes(content)
    return folder / "t"


def ends(result):
    return [each["total_ns"] for each in result.to_json()["by_rank"]]


def system(folder, **keys):
    content = {"preferred-dataset-splits": 1, "local-mem-bw": 1e6}
    content |= {name.replace("_", "-"): value for name, value in keys.items()}
    (path := folder / "system.json").write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("name", ["all_reduce", "all_reduce.3.et"])
def test_upstreams_regression_case_takes_117780_cycles(test_data, name):
    folder = test_data / "simulator/astra2"
    result = simulate(
        folder / "workload" / name,
        network=folder / "regression/network_cfg.yml",
        system=folder / "regression/system_cfg.json",
    )
    assert ends(result) == [117_780] * 8
    assert result.exposed_comm_ns == 117_780


def test_a_trace_recorded_from_pytorch_runs_without_its_call_stack(test_data, tmp_path, caplog):
    with tarfile.open(test_data / "simulator/astra2/feeder_tests_trace.tar.gz") as archive:
        write(tmp_path, archive.extractfile("tests/data/chakra.0.et").read())
    fast, slow = (
        simulate(tmp_path / "t.0.et", ranks=8, bandwidth=each) for each in ("50GB/s", "0.1GB/s")
    )
    assert fast.compute_ns == slow.compute_ns < fast.total_ns < slow.total_ns
    assert "3,664 control dependencies" in caplog.text


def test_streams_overlap_and_each_takes_its_lowest_ready_id(tmp_path):
    nodes = [
        compute(3, 100),
        compute(1, 5),
        collective(2, 4000, [1]),
        collective(4, 400_000, [1]),
        compute(5, 50, is_cpu_op=True),
    ]
    result = simulate(write(tmp_path, nodes, nodes), **LINK)
    assert result.total_ns == 5000 + ring_ns(4000, 2) + ring_ns(400_000, 2)
    assert result.compute_ns == 105_000
    exposed = {layer.name: layer.exposed_comm_ns for layer in result.layers if layer.comm_ns}
    assert exposed == {"op2": 0, "op4": result.total_ns - 105_000}


def test_a_collective_waits_for_its_slowest_rank(tmp_path):
    ranks = [[compute(0, us), collective(1, 4000, [0]), compute(2, 1, [1])] for us in (7, 90)]
    assert ends(simulate(write(tmp_path, *ranks), **LINK)) == [91_000 + ring_ns(4000, 2)] * 2


def test_messages_are_matched_by_tag_and_a_send_does_not_wait(tmp_path):
    first = [send(0, 1, 500, tag=1), send(1, 1, 500, tag=2)]
    second = [receive(0, 0, 500, tag=2), compute(1, 10, [0]), receive(2, 0, 500, [1], tag=1)]
    assert ends(simulate(write(tmp_path, first, second), **LINK)) == [3000, 13_000]


@pytest.mark.parametrize("source", ["flag", "beside", "metadata"])
def test_process_groups_run_apart(tmp_path, source):
    groups = {"1": [0, 2], "2": [1, 3]}
    listed = json.dumps([{"pg_name": name, "ranks": ranks} for name, ranks in groups.items()])
    head = [node(9, 1, inputs=f"['{listed}']")] if source == "metadata" else []
    ranks = [[*head, collective(0, 4000 << r % 2, pg_name=str(1 + r % 2))] for r in range(4)]
    path = tmp_path / ("t.groups.json" if source == "beside" else "groups.json")
    path.write_text(json.dumps(groups))
    flags = {"comm_groups": path} if source == "flag" else {}
    result = simulate(write(tmp_path, *ranks), **LINK, **flags)
    assert ends(result) == [ring_ns(4000, 2), ring_ns(8000, 2)] * 2


def test_involved_dim_chooses_dimensions(tmp_path):
    nodes = [collective(0, 6000, involved_dim=[False, True])]
    result = simulate(write(tmp_path, *[nodes] * 6), units_count=(2, 3), **LINK)
    assert result.slowest.link_busy_ns == {"dimension 1": ring_ns(6000, 3)}


def test_a_broadcast_takes_its_recorded_time_or_else_the_networks(tmp_path):
    for micros, ns in ((25, 25_000), (0, 10 + 1010 + 2000)):
        nodes = [collective(0, 4000, kind=BROADCAST, micros=micros)]
        assert simulate(write(tmp_path, nodes, nodes), **LINK).total_ns == ns


def test_the_roofline_and_replay_only(tmp_path):
    nodes = [
        compute(0, 1, num_ops=8 * 10**6, tensor_size=1000),
        compute(1, 2, [0], num_ops=1000, tensor_size=500_000),
        collective(2, 4000, [1], micros=30),
    ]
    prefix = write(tmp_path, nodes, nodes)
    roofline = system(tmp_path, roofline_enabled=1, peak_perf=2, local_mem_bw=100)
    assert simulate(prefix, system=roofline, **LINK).compute_ns == 4000 + 5000
    replayed = system(tmp_path, replay_only=1)
    network = EXAMPLES / "network.yml"
    assert simulate(prefix, system=replayed, network=network, ranks=2).total_ns == 33_000


def test_the_scales_and_a_compressed_file(tmp_path):
    content = gzip.compress(trace(compute(0, 10), collective(1, 4000, [0])))
    result = simulate(write(tmp_path, content, content), compute_scale=3, comm_scale=2, **LINK)
    assert result.total_ns == 30_000 + ring_ns(8000, 2)


def test_uneven_all_to_alls_take_the_largest(tmp_path, caplog):
    ranks = [[collective(0, size, kind=ALL_TO_ALL)] for size in (4000, 8000)]
    assert simulate(write(tmp_path, *ranks), **LINK).total_ns == 10 + 1010 + 4000
    assert "the largest is used" in caplog.text


ONE = [compute(0, 1)]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (ONE, b"", "t.1.et: is empty"),
        (ONE, trace(), "t.1.et: has no nodes"),
        (ONE, trace(*ONE)[:-1], "t.1.et: is cut off or damaged: the message at byte 8"),
        (ONE, trace(b"\x0f"), "t.1.et: is damaged, or no Chakra trace"),
        (ONE, b'{"schema": "1.0.2-chakra"}', "t.1.et: is JSON"),
        (ONE, ONE * 2, "two nodes have the id 0"),
        (ONE, [compute(0, 1, [7])], "node 0 ('op0') depends on node 7, which is missing"),
        (ONE, [compute(0, 1, control=[0])], "has a cycle"),
        (ONE, [compute(0, 1, [2]), compute(1, 1, [2]), compute(2, 1, [1])], "has a cycle"),
        (ONE, trace(compute(0, 1, [0]), pid=1), "has a cycle"),
        (ONE, [node(0, 12)], "node 0 has the unknown type 12"),
        (ONE, [node(0, 7, comm_type=0)], "node 0 has no comm_size"),
        (ONE, [collective(0, -1)], "has a comm_size of -1"),
        (ONE, [collective(0, 1, kind=77)], "unknown comm_type 77"),
        (ONE, [node(0, 2)], "remote memory"),
        (ONE, [collective(0, 8, pg_name="5")], "--comm_groups"),
        (ONE, [send(0, 2, 8)], "joins ranks 1 and 2 of a cluster of 2"),
        (ONE, [collective(0, 8)], "never finish: rank 1 waits in node 0 ('op0') for rank 0"),
        ([send(0, 1, 9)], [receive(0, 0, 8)], "for 8 bytes with tag 0 from rank 0"),
        ([collective(0, 8)], [collective(0, 8, kind=ALL_GATHER)], "in the same order"),
        ([collective(0, 8)], [collective(0, 16)], "in the same order"),
    ],
)
def test_a_bad_trace_is_refused_with_its_file_and_cause(tmp_path, first, second, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        simulate(write(tmp_path, first, second), **LINK)
    assert caught.value.path == tmp_path / "t.1.et"


def test_every_rank_needs_its_file(tmp_path):
    prefix = write(tmp_path, ONE, ONE, ONE)
    with pytest.raises(UserError, match=r"files for 3 rank.*the network has 4"):
        simulate(prefix, ranks=4, **LINK)
    (tmp_path / "t.1.et").unlink()
    with pytest.raises(UserError, match=r"t\.1\.et: no such file"):
        simulate(prefix, **LINK)
    (tmp_path / "u.0.et").touch()
    with pytest.raises(UserError, match=r"holds 2 traces; name one, such as .*/t$"):
        simulate(tmp_path, **LINK)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_NODES", "MAX_DEPENDENCIES", "MAX_FILES"])
def test_each_limit_is_enforced(tmp_path, monkeypatch, limit):
    nodes = [compute(0, 1), compute(1, 1, [0]), compute(2, 1, [0, 1])]
    monkeypatch.setattr(reader, limit, 2)
    with pytest.raises(UserError, match="limit"):
        reader.read_trace(write(tmp_path, nodes, nodes, nodes))


@pytest.mark.parametrize(
    "flags", [{"num_passes": 2}, {"scheduling_policy": "FIFO"}, {"dp_overlap": 0.5}]
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, flags):
    with pytest.raises(UserError, match=f"--{next(iter(flags))} "):
        simulate(write(tmp_path, ONE, ONE), **LINK, **flags)


@st.composite
def graphs(draw):
    """Draw the nodes of a graph whose ids are in no useful order."""
    ids = draw(st.lists(st.integers(0, 2**63), min_size=1, max_size=10, unique=True))
    nodes = []
    for at, number in enumerate(ids):
        after = draw(st.lists(st.sampled_from(ids[:at]), max_size=3)) if at else []
        amount = draw(st.integers(1, 500))
        is_compute = draw(st.booleans())
        nodes.append((compute if is_compute else collective)(number, 2 * amount, after))
    return nodes


@given(graphs(), st.randoms(use_true_random=False))
def test_the_order_in_a_file_changes_nothing_and_times_add_up(tmp_path_factory, nodes, random):
    folder = tmp_path_factory.mktemp("trace")
    alike = simulate(write(folder, nodes, nodes), **LINK)
    shuffled = simulate(write(folder, nodes, random.sample(nodes, len(nodes))), **LINK)
    assert ends(alike) == ends(shuffled)
    comm_ns = sum(layer.comm_ns for layer in alike.layers)
    assert max(alike.compute_ns, comm_ns) <= alike.total_ns <= alike.compute_ns + comm_ns
    assert sum(layer.exposed_comm_ns for layer in alike.layers) == alike.exposed_comm_ns


@given(graphs(), st.data())
def test_a_damaged_file_runs_or_is_refused_by_name(tmp_path_factory, nodes, data):
    content = trace(*nodes)
    at = data.draw(st.integers(0, len(content) - 1))
    damaged = content[:at] + data.draw(st.binary(max_size=4)) + content[at + 1 :]
    try:
        outcome = simulate(write(tmp_path_factory.mktemp("trace"), damaged, damaged), **LINK).ranks
    except UserError as error:
        outcome = error.path.name
    assert outcome in (2, "t.0.et", "t.1.et")


def test_a_written_pipeline_runs_as_its_programs_say(tmp_path):
    reduce = Issue(0, "wg", Collective("all_reduce", 4000, Group("dp", 2)))
    tie = Issue(1, "wg", Collective("all_reduce", 8000, Group("pp", 2, 2)))
    last = [reduce, Wait(0, "wg")]
    first = [Compute(0, "fwd", 5000), Send(0, "fwd", "b", 500), *last]
    second = [Receive(0, "fwd", "a"), Compute(1, "fwd", 7000), *last]
    classes = [
        RankClass("a", 2, [*first, tie._replace(partners=("b",))]),
        RankClass("b", 2, [*second, tie._replace(partners=("a",))]),
    ]
    write_chakra(tmp_path / "t.et", Workload(["x", "y"], classes))
    groups = json.loads((tmp_path / "t.groups.json").read_text())
    assert sorted(groups.values()) == [[0, 1], [0, 2], [1, 3], [2, 3]]
    total_ns = 5000 + 1500 + 7000 + ring_ns(4000, 2) + ring_ns(8000, 2)
    assert ends(simulate(tmp_path / "t", **LINK)) == [total_ns] * 4


def test_a_text_workload_is_written_as_a_trace_and_nothing_is_replaced_unasked(tmp_path):
    output = tmp_path / "out/t.et"
    text = simulate(EXAMPLES / "dlrm.txt", ranks=4, timeline=output, **LINK)
    assert simulate(output.parent, **LINK).compute_ns == pytest.approx(text.compute_ns, abs=500)
    with pytest.raises(UserError, match="exists; add --overwrite"):
        simulate(EXAMPLES / "dlrm.txt", ranks=2, timeline=output, **LINK)
    simulate(EXAMPLES / "dlrm.txt", ranks=2, timeline=output, overwrite=True, **LINK)
    table = tmp_path / "ranks.csv"
    assert simulate(output, csv=table, report=tmp_path / "page.html", **LINK).ranks == 2
    assert len(table.read_text().splitlines()) == 3


def test_a_text_workload_starts_without_protobuf(tmp_path):
    shutil.copy(EXAMPLES / "dlrm.txt", tmp_path)
    script = (
        "import sys; from forerun.cli.main import main;"
        "main('simulate dlrm.txt --ranks 2 --bandwidth 1GB/s'.split());"
        "assert 'google.protobuf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
