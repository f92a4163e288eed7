import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import UserError
from forerun.distributed.placement import TableSpec, place


def tables_of(*sizes):
    return [TableSpec(f"t{index}", rows, lookups) for index, (rows, lookups) in enumerate(sizes)]


@given(
    st.lists(st.tuples(st.integers(1, 60), st.floats(1, 30)), min_size=1, max_size=9),
    st.integers(1, 5),
    st.integers(0, 100),
    st.integers(0, 20),
)
def test_every_row_has_one_home_and_every_rank_fits(sizes, nranks, slack, small):
    tables, total = tables_of(*sizes), sum(rows for rows, _ in sizes)
    least = -(-total // nranks)
    with pytest.raises(UserError):
        place(tables, nranks, row_bytes=8, rank_bytes=8 * least - 1, replicate_up_to=small)
    room = 8 * (least + slack)
    placement = place(tables, nranks, row_bytes=8, rank_bytes=room, replicate_up_to=small)

    shards = [*placement.replicated, *(shard for own in placement.shards for shard in own)]
    homes = sorted((table, row) for table, first, end in shards for row in range(first, end))
    assert homes == [(table, row) for table, (rows, _) in enumerate(sizes) for row in range(rows)]
    assert all(shard.rows == tables[shard.table].rows <= small for shard in placement.replicated)
    for rank, own in enumerate(placement.shards):
        assert placement.bytes_on(rank) <= room
        assert len({shard.table for shard in own if shard.rows}) == len(own)
    lookups = sum(map(placement.lookups_on, range(nranks)))
    assert lookups == pytest.approx(sum(each for _, each in sizes))


def test_memory_and_lookups_are_both_balanced():
    tables = tables_of(*[(1000, 1), (100, 20)] * 4, *[(100, 1)] * 8)
    placement = place(tables, 4, row_bytes=1, rank_bytes=10**6, replicate_up_to=0)
    assert {(placement.bytes_on(rank), placement.lookups_on(rank)) for rank in range(4)} == {
        (1300, 23)
    }


def test_a_large_table_is_split_and_a_small_one_replicated():
    tables = tables_of((3000, 2), (10, 1), (500, 1))
    assert place(
        tables, 2, row_bytes=1000, rank_bytes=2_100_000, replicate_up_to=64
    ).describe() == [
        "rank 0: 2.0 MB, 2.5 look-ups a sample: t0 (rows 0 to 1,499 of 3,000), t2 (500 rows)",
        "rank 1: 1.5 MB, 1.5 look-ups a sample: t0 (rows 1,500 to 2,999 of 3,000)",
        "every rank: t1 (10 rows)",
    ]
    with pytest.raises(UserError, match=r"need 3.5 MB.* 1.0 MB on each of 2 .*t0 with 3,000 rows"):
        place(tables, 2, row_bytes=1000, rank_bytes=10**6, replicate_up_to=64)
