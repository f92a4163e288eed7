"""ASTRA-sim's cost rules, against cases worked out on paper and against plain replays."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.files.errors import UserError
from forerun.simulator import Algorithm, Collective, Dimension, Group, Network, NetworkCosts, System
from forerun.simulator.algorithms import DirectExchange, phase_ns
from forerun.simulator.costs import split
from forerun.simulator.network import Axis, PhaseRanks

TOPOLOGIES = st.sampled_from(["Ring", "FullyConnected", "Switch"])


def dimension(topology, units, latency_ns=100):
    """One on which a message moves a byte a nanosecond."""
    links = units - 1 if topology == "FullyConnected" else 1
    return Dimension(topology, units, 1, latency_ns, max(1, links))


def phases(dimensions, kind, size_bytes, group=None, **system):
    network = Network(dimensions)
    collective = Collective(kind, size_bytes, group or Group("dp", network.ranks))
    (chunks,) = NetworkCosts(network, System(**system)).route(collective)
    return [(link.name, ns) for link, ns in chunks.phases]


@pytest.mark.parametrize(
    ("shape", "distance", "ns"),
    [
        (Dimension("Ring", 8, 2, 100, links=2), 3, 300 + 250),
        (Dimension("Ring", 8, 2, 100, links=3), 7, 100 + 250),
        (Dimension("Ring", 8, 2, 100, links=1), 1, 100 + 500),
        (Dimension("FullyConnected", 4, 2, 100, links=7), 3, 100 + 250),
        (Dimension("Switch", 8, 2, 100, 4, nic_latency_ns=7, router_latency_ns=5), 1, 344),
        (Dimension("Ring", 8, 2, hbm_latency_ns=50, hbm_bytes_per_ns=4, hbm_scale=3), 1, 900),
    ],
)
def test_one_message_of_a_thousand_bytes(shape, distance, ns):
    assert shape.message_ns(1000, distance) == ns


@pytest.mark.parametrize(
    ("algorithm", "kind", "steps_ns"),
    [
        # 800 bytes on a ring of 4; a step is its hops × 100, its bytes and 10 at the endpoint.
        (Algorithm("ring"), "reduce_scatter", 3 * 310),
        (Algorithm("ring"), "all_gather", 3 * 910),
        (Algorithm("ring"), "all_reduce", 6 * 310),
        (Algorithm("ring"), "all_to_all", 6 * 310),
        (Algorithm("direct"), "all_to_all", 410),
        (Algorithm("direct"), "all_reduce", 410 + 410),
        (Algorithm("direct", window=1), "all_to_all", 310 + 410 + 310),
        (Algorithm("direct", window=2), "all_to_all", 310 + 310),
        (Algorithm("halvingDoubling"), "reduce_scatter", 510 + 410),
        (Algorithm("halvingDoubling"), "all_gather", 1010 + 1710),
        (Algorithm("halvingDoubling"), "all_reduce", 2 * (510 + 410)),
        (Algorithm("doubleBinaryTree"), "all_reduce", 2 * (910 + 1010)),
    ],
)
def test_one_phase(algorithm, kind, steps_ns):
    found = phases([dimension("Ring", 4)], kind, 800, algorithms={kind: [algorithm]})
    assert found == [("dimension 0", 10 + steps_ns)]


def test_reducing_costs_three_nanoseconds_for_each_half_megabyte():
    ((_, ns),) = phases([dimension("Ring", 2, 0)], "reduce_scatter", 2_400_000, endpoint_ns=0)
    assert ns == 1_200_000 + 6


def test_an_all_reduce_scatters_on_inner_dimensions_unless_told_not_to():
    torus = [dimension("Ring", 2, 0), dimension("Ring", 1, 0), dimension("Ring", 2, 0)]
    assert phases(torus, "all_reduce", 800, endpoint_ns=0) == [
        ("dimension 0", 400),
        ("dimension 2", 400),
        ("dimension 0", 400),
    ]
    assert phases(torus, "all_reduce", 800, endpoint_ns=0, hierarchical_all_reduce=False) == [
        ("dimension 0", 800),
        ("dimension 2", 800),
    ]
    assert phases(torus, "all_gather", 8, endpoint_ns=0) == [
        ("dimension 2", 8),
        ("dimension 0", 16),
    ]


def test_a_group_that_ends_inside_a_dimension_splits_it():
    ring = [dimension("Ring", 16)]
    assert phases(ring, "all_gather", 1, Group("tp", 4), endpoint_ns=0) == [
        ("dimension 0 (4 adjacent)", 101 + 101 + 301)
    ]
    assert phases(ring, "all_gather", 1, Group("dp", 4, 4), endpoint_ns=0) == [
        ("dimension 0 (4, 4 apart)", 3 * 401)
    ]


def test_a_message_takes_the_highest_dimension_that_it_crosses():
    dimensions = [dimension("Ring", 4), dimension("Ring", 8, 1000)]
    assert phases(dimensions, "send", 50, Group("pp", 2, 8)) == [("dimension 1", 2000 + 50 + 20)]


def test_a_tree_needs_no_power_of_two():
    algorithms = {"all_reduce": [Algorithm("doubleBinaryTree")]}
    found = phases([dimension("Switch", 5)], "all_reduce", 90, algorithms=algorithms)
    assert found == [("dimension 0", 10 + 6 * 300)]


@pytest.mark.parametrize(
    ("units", "kind", "algorithms", "group", "cause"),
    [
        ([6], "all_reduce", ["halvingDoubling"], None, "power of two ranks, not 6"),
        ([4], "all_to_all", ["halvingDoubling"], None, "cannot be done"),
        ([4, 4], "all_reduce", ["ring"], None, "network's 2 dimension.*has 1"),
        ([4], "all_reduce", ["ring", "ring"], None, "network's 1 dimension.*has 2"),
        ([4, 3], "all_reduce", ["ring", "ring"], Group("tp", 6), "does not fit evenly"),
    ],
)
def test_what_upstream_gets_silently_wrong_is_refused(units, kind, algorithms, group, cause):
    system = {kind: [Algorithm(name) for name in algorithms]}
    with pytest.raises(UserError, match=cause):
        phases([dimension("Ring", n) for n in units], kind, 800, group, algorithms=system)


@given(st.integers(0, 10**6), st.integers(1, 64))
def test_chunks_hold_every_byte_once(size_bytes, chunks):
    pieces = split(size_bytes, chunks)
    assert sum(copies * size for copies, size in pieces) == size_bytes
    assert sum(copies for copies, _ in pieces) <= 2 * chunks


@st.composite
def peers(draw):
    """A part of one dimension, or the whole of several."""
    if draw(st.booleans()):
        inner, units, outer = (draw(st.integers(least, 5)) for least in (1, 2, 1))
        whole = dimension(draw(TOPOLOGIES), inner * units * outer, draw(st.integers(0, 50)))
        return PhaseRanks([Axis(0, whole, units, inner)], draw(st.integers(1, 60)))
    shapes = st.builds(dimension, TOPOLOGIES, st.integers(2, 4), st.integers(0, 500))
    dimensions = draw(st.lists(shapes, min_size=1, max_size=3))
    return PhaseRanks([Axis(i, each, each.units) for i, each in enumerate(dimensions)], 10)


@given(peers(), st.sampled_from(["all_gather", "all_reduce", "all_to_all"]))
def test_the_ring_formula_equals_a_replay_of_every_rank(peers, kind):
    n = peers.count
    size_bytes, steps = {
        "all_gather": (7 * n, n - 1),
        "all_reduce": (7, 2 * (n - 1)),
        "all_to_all": (7, n * (n - 1) // 2),
    }[kind]
    hops = [peers.step_ns(size_bytes, (rank - 1) % n, rank) for rank in range(n)]
    clocks = [0] * n
    for _ in range(steps):
        clocks = [clocks[rank - 1] + hops[rank] for rank in range(n)]
    assert phase_ns(Algorithm("ring"), kind, 7 * n, peers) == peers.endpoint_ns + max(clocks)


@given(TOPOLOGIES, st.integers(2, 24), st.integers(0, 40), st.integers(1, 60), st.data())
def test_the_direct_formulas_equal_a_replay(topology, units, latency_ns, endpoint_ns, data):
    peers = PhaseRanks([Axis(0, dimension(topology, units, latency_ns), units)], endpoint_ns)
    for window in (data.draw(st.integers(1, units - 1)), units - 1):
        for rounds in (1, 2):
            exchange = DirectExchange(peers, 200, 3, window, rounds)
            assert exchange.time_ns() == exchange.replayed_ns()


def test_a_billion_ranks_are_multiplied_and_not_replayed():
    n = 10**9
    switch = [dimension("Switch", n, 0)]
    assert phases(switch, "all_reduce", n, endpoint_ns=0) == [("dimension 0", 2 * (n - 1))]
    assert phases(switch, "all_to_all", n, endpoint_ns=0) == [("dimension 0", n - 1)]
