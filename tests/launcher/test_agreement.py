"""The parts of a rendezvous that need no process."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.cluster.discovery import discover
from forerun.launcher.coordinator import Connection, Coordinator, assign_ranks
from forerun.launcher.exits import ExitReason, root_cause
from forerun.launcher.messages import (
    AttemptResult,
    AttemptStart,
    JoinRequest,
    WorkersExited,
    decode,
    encode,
)
from forerun.settings.cluster import ClusterSettings


def member(task, **changes):
    fields = {
        "launcher_rank": task,
        "max_launchers": 2,
        "node_rank": None,
        "processes": 1,
        "is_coordinator": task == 0,
        "hostname": "a",
        "address": "127.0.0.1",
        "cores": [0, 1],
        "devices": [],
    }
    return JoinRequest(**fields | changes)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3)), min_size=1), st.randoms())
def test_ranks_count_node_by_node_whatever_the_order_of_arrival(tasks, random):
    members = [member(n, hostname=host, processes=count) for n, (host, count) in enumerate(tasks)]
    random.shuffle(members)
    hosts = list(dict.fromkeys(host for host, _ in tasks))
    workers = sorted(
        (assignment.first_rank + n, each.hostname, assignment.node_rank, assignment.local_ranks)
        for each, assignment in zip(members, assign_ranks(members), strict=True)
        for n in range(each.processes)
    )
    expected = [(host, n) for host in hosts for n in range(sum(c for h, c in tasks if h == host))]
    assert [(host, local[rank]) for rank, host, _, local in workers] == expected
    assert [(rank, node) for rank, _, node, _ in workers] == [
        (rank, hosts.index(host)) for rank, (host, _) in enumerate(expected)
    ]


def test_tasks_share_only_the_cores_that_they_have_in_common():
    members = [member(0), member(1), member(2, cores=[2, 3]), member(3, hostname="b", processes=4)]
    assert [each.workers_on_these_cores for each in assign_ranks(members)] == [2, 2, 1, 4]


@pytest.mark.parametrize(
    ("kinds", "cause"),
    [
        ("peer_failure crash user_error", "user_error"),
        ("peer_failure death crash", "death"),
        ("signal death", "signal"),
        ("signal stopped", "stopped"),
        ("regroup stopped death", "regroup"),
        ("regroup signal", "signal"),
    ],
)
def test_the_cause_is_told_from_its_results(kinds, cause):
    assert root_cause([ExitReason(kind, "") for kind in kinds.split()]).kind == cause


@given(
    st.builds(JoinRequest)
    | st.builds(AttemptStart)
    | st.builds(AttemptResult)
    | st.builds(ExitReason)
)
def test_messages_read_back(message):
    assert decode(encode(message)) == message


@given(st.binary() | st.builds(AttemptResult).map(encode), st.data())
def test_any_line_is_a_message_or_refused(line, data):
    cut = data.draw(st.integers(0, len(line)))
    with suppress(ValueError):
        assert isinstance(decode(line[:cut] + line[cut + 1 :]), AttemptResult)


@pytest.fixture
def rendezvous():
    """A coordinator whose two launchers have met, their connections, and what the first heard."""
    settings = ClusterSettings(ips="a,b", peer_timeout_seconds=10)
    coordinator = Coordinator(discover(settings, {"NODE_RANK": "0"}), settings, lambda: 1)
    heard = []
    connections = [
        Connection(heard.append, lambda: None, "127.0.1.1"),
        Connection(lambda _: None, lambda: None, "192.0.2.1"),
    ]
    coordinator.receive(connections[0], member(0))
    coordinator.receive(connections[1], member(1, hostname="b", address="192.0.2.2"))
    return coordinator, connections, heard


def test_the_master_learns_its_own_address_from_the_others(rendezvous):
    _, _, heard = rendezvous
    assert heard[0].assignment.addresses == ["192.0.2.1", "192.0.2.2"]


def test_a_silent_launcher_is_given_up_and_then_missed(rendezvous):
    coordinator, (first, _), heard = rendezvous

    def news_after(seconds):
        for _ in range(seconds):
            coordinator.tick()
            coordinator.hear(first)
        return heard[-1]

    assert isinstance(news_after(10), AttemptStart)
    lost = ExitReason("lost", "the launcher of rank 1 has been silent for 10 s")
    assert news_after(1) == lost
    coordinator.receive(first, WorkersExited())
    assert heard[-1] == AttemptResult(lost, is_final=False)
    coordinator.receive(first, member(0))
    assert news_after(11).cause.message == "rank 1 (on b) did not arrive within 10 s"
