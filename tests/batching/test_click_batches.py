from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forerun.data.batching.keys import Key
from forerun.data.batching.sampling import Cursor
from forerun.data.clicks import batches as click_batches
from forerun.data.clicks.bags import IdDropout, Shard, gather_bags
from forerun.data.clicks.batches import hold_out, hold_out_latest, rank_slices
from forerun.data.clicks.rows import ClickRows


@given(st.integers(1, 60), st.integers(0, 20), st.integers(1, 70), st.integers(0, 9), st.data())
def test_each_epoch_has_every_training_row_once(rows, held, size, seed, data):
    training, evaluation = hold_out(range(rows + held), held, seed)
    batches = list(islice(training.shuffled(size, seed, Cursor()), 2 * rows // size + 2))
    stream = np.concatenate([numbers for numbers, _ in batches]).tolist()
    scored = [number for numbers in evaluation.in_order(size) for number in numbers]
    assert {len(numbers) for numbers, _ in batches} == {size}
    for epoch in (stream[:rows], stream[rows : 2 * rows]):
        assert sorted(epoch + scored) == list(range(rows + held))
    assert rows < 12 or stream[:rows] != stream[rows : 2 * rows]

    done = data.draw(st.integers(1, len(batches) - 1))
    numbers, cursor = next(training.shuffled(size, seed, batches[done - 1][1]))
    assert (numbers.tolist(), cursor) == (batches[done][0].tolist(), batches[done][1])


@given(st.lists(st.sampled_from([-np.inf, 0.0, 1.0, 2.5]), min_size=2, max_size=30), st.data())
def test_the_latest_rows_are_held_out_and_the_others_trained_on(monkeypatch, times, data):
    monkeypatch.setattr(click_batches, "_ROWS_AT_ONCE", 7)
    count = data.draw(st.integers(1, len(times) - 1))
    rows = ClickRows(None, None, np.zeros((len(times), 0)), None, times=np.array(times))
    training, evaluation = hold_out_latest(rows, count)
    in_time = sorted(range(len(times)), key=times.__getitem__)
    epoch, _ = next(training.shuffled(len(training), 0, Cursor()))
    assert sorted(epoch) == sorted(in_time[:-count])
    assert np.concatenate(list(evaluation.in_order(4))).tolist() == sorted(in_time[-count:])


def test_dropped_ids_go_to_the_shared_row_alike_in_any_batch():
    rows = ClickRows(None, None, np.full((2000, 2), 2, np.uint16), np.zeros(8000, np.uint32))
    dropout = IdDropout(np.array([1]), np.array([0.25]), np.array([3]), Key(7))
    shards = [Shard(0, 0, 4), Shard(1, 0, 4)]
    members = gather_bags(rows, np.arange(2000), shards, dropout).members.reshape(-1, 4)
    assert not members[:, :2].any() and set(members[:, 2:].ravel()) == {4, 7}
    assert 0.22 < (members[:, 2:] == 7).mean() < 0.28 and not rows.ids.any()
    some = np.arange(2000)[::-3].copy()
    assert (gather_bags(rows, some, shards, dropout).members.reshape(-1, 4) == members[some]).all()


@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_cover_a_batch_evenly(size, nranks):
    parts = [list(range(size))[share] for share in rank_slices(size, nranks)]
    assert [number for part in parts for number in part] == list(range(size))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


cells = st.lists(st.integers(0, 7), min_size=1, max_size=4)
bounds = st.tuples(st.integers(0, 3), st.integers(4, 8))


@given(
    st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=8),
    st.dictionaries(st.integers(0, 2), bounds),
    st.data(),
)
def test_bags_hold_the_ids_within_their_shards(log, held, data):
    counts = np.array([[len(cell) for cell in row] for row in log], np.uint16)
    ids = np.array([each for row in log for cell in row for each in cell], np.uint32)
    numbers = data.draw(st.lists(st.integers(0, len(log) - 1), max_size=6))
    shards = [Shard(table, *held[table]) for table in held]
    stacked = [(shard.table, row) for shard in shards for row in range(shard.first, shard.end)]
    expected = [
        [stacked.index((table, row)) for row in log[number][table] if first <= row < end]
        for number in numbers
        for table, first, end in shards
    ]

    def as_lists(bags):
        return [part.tolist() for part in np.split(bags.members, bags.offsets[1:])[:-1]]

    bags = gather_bags(ClickRows(None, None, counts, ids), np.array(numbers, np.int64), shards)
    assert as_lists(bags) == expected
    rows, transposed = bags.transposed()
    assert rows.tolist() == sorted({row for bag in expected for row in bag})
    assert as_lists(transposed) == [
        [index for index, bag in enumerate(expected) for member in bag if member == row]
        for row in rows
    ]
